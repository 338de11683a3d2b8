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

pub use chat::Chat;
pub(crate) use export::gguf_metadata;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
