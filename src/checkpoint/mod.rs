//! Model files: GGUF and safetensors, reading and writing.

mod deserialize;
mod folder;
mod gguf;
mod json;
mod metadata;
mod open;
mod output;
mod safetensors;
mod stored;

pub use gguf::Gguf;
pub(crate) use json::read_json;
pub use metadata::{Array, Metadata, Value};
pub use open::Checkpoint;
pub(crate) use output::{Entry, Writer};
pub use stored::StoredTensor;
