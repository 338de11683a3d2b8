//! Files, architectures, saving and converting.

mod architectures;
mod convert;
mod embedding;
mod folders;
mod gguf;
mod llama_cpp;
mod mutation;
mod pretrained;
mod published;
mod refusals;
mod registered;
mod released;
mod saving;
mod support;
