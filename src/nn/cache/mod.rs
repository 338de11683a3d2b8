//! All that a model remembers of a sequence.

mod kv_cache;
mod layer_cache;

pub use kv_cache::KvCache;
pub use layer_cache::LayerCache;
