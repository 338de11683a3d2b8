//! The built-in families of models.

pub(super) mod gemma3;
pub(super) mod gpt2;
pub(super) mod llama;
pub(super) mod phi3;
pub(super) mod qwen;
