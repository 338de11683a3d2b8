//! Text to token ids and back: tokenizers, chat templates, streaming, and replies with tool calls.

mod bytes;
mod chat;
mod conventions;
mod decode;
mod end_markers;
mod export;
mod families;
mod folder;
mod gguf;
mod guard;
mod jinja;
mod overrides;
mod probe;
mod python;
mod reply;
mod stream;
mod templates;
#[cfg(feature = "grammar")]
mod token_trie;
mod tokenizer;
mod whole;
mod windows;
mod wordpiece;

use crate::Result;
use crate::checkpoint::{Checkpoint, Gguf};

pub use chat::Chat;
pub(crate) use export::{gguf_metadata, gguf_metadata_of_whole};
#[cfg(feature = "grammar")]
pub(crate) use reply::check_grammar_size;
pub use reply::{Reply, ReplyFormat, ReplyParser, ToolCall};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
pub(crate) use whole::whole_metadata;

/// The ids that end a generation, as far as they are known without building a tokenizer.
pub(crate) fn declared_end_tokens(checkpoint: &Checkpoint) -> Result<Vec<u32>> {
    match checkpoint.gguf() {
        Some(file) => end_tokens_in(file),
        None => checkpoint.folder().map_or(Ok(Vec::new()), folder::end_tokens),
    }
}

pub(crate) fn end_tokens_in(file: &Gguf) -> Result<Vec<u32>> {
    gguf::end_tokens(file.metadata())
}
