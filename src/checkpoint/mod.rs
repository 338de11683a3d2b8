//! Model files: GGUF and safetensors, reading and writing.

mod deserialize;
mod gguf;
mod metadata;
mod stored;

pub use gguf::Gguf;
pub use metadata::{Array, Metadata, Value};
pub use stored::StoredTensor;
