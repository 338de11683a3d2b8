//! Text to token ids and back: tokenizers, chat templates and streaming.

mod chat;
mod conventions;
mod export;
mod families;
mod folder;
mod gguf;
mod guard;
mod jinja;
mod stream;
mod tokenizer;

use crate::Result;
use crate::checkpoint::{Checkpoint, Gguf};

pub use chat::Chat;
pub(crate) use export::gguf_metadata;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;

/// The ids that a checkpoint declares to end a generation. They need no tokenizer.
pub(crate) fn declared_end_tokens(checkpoint: &Checkpoint) -> Result<Vec<u32>> {
    match checkpoint.gguf() {
        Some(file) => end_tokens_in(file),
        None => checkpoint.folder().map_or(Ok(Vec::new()), folder::end_tokens),
    }
}

pub(crate) fn end_tokens_in(file: &Gguf) -> Result<Vec<u32>> {
    gguf::end_tokens(file.metadata())
}
