//! Model files: GGUF and safetensors, reading and writing.

mod deserialize;
mod folder;
mod gguf;
mod json;
mod metadata;
mod open;
mod output;
mod pretrained;
mod replace;
mod safetensors;
mod state;
mod stored;

pub use gguf::Gguf;
pub(crate) use json::read_json;
pub use metadata::{Array, Metadata, Value};
pub use open::Checkpoint;
pub(crate) use output::{Entry, Writer};
pub use pretrained::save_pretrained;
pub(crate) use replace::replace;
pub use state::{save_gguf, save_safetensors};
pub use stored::StoredTensor;
#[cfg(feature = "export")]
pub(crate) use stored::{Encoding, Source, mistaken_download};
