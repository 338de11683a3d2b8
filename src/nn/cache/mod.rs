//! All that a model remembers of a sequence.

mod cross;
mod key_values;
mod kv_cache;
mod layer_cache;
mod packed;
mod saved;
mod shared_inputs;
mod snapshot;

pub use kv_cache::KvCache;
pub use layer_cache::LayerCache;
pub(crate) use snapshot::Snapshot;
