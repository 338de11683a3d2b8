//! Model files: GGUF and safetensors, reading and writing.

mod deserialize;
mod folder;
mod gguf;
mod json;
mod metadata;
mod open;
mod output;
mod safetensors;
mod state;
mod stored;

pub use gguf::Gguf;
pub(crate) use json::read_json;
pub use metadata::{Array, Metadata, Value};
pub use open::Checkpoint;
pub(crate) use output::{Entry, Writer};
pub use state::{save_gguf, save_safetensors};
pub use stored::StoredTensor;
