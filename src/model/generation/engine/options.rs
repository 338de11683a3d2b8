//! An engine's settings, and its figures.

use crate::DType;
use crate::model::generation::sampling::setters;

/// The limits of an [`Engine`](super::Engine).
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineOptions {
    pub(super) parallel: usize,
    pub(super) max_waiting: usize,
    pub(super) capacity: Option<usize>,
    pub(super) cache_dtype: DType,
    pub(super) prefix_cache_bytes: usize,
    pub(super) prefill_chunk: usize,
}

impl EngineOptions {
    /// The default options.
    pub fn new() -> Self {
        Self {
            parallel: 16,
            max_waiting: 1024,
            capacity: None,
            cache_dtype: DType::F16,
            prefix_cache_bytes: 1 << 30,
            prefill_chunk: 128,
        }
    }

    /// The most tokens in each sequence, as for [`Session::with_capacity`](crate::model::Session::with_capacity).
    /// The default is the model's context length.
    pub fn capacity(self, tokens: usize) -> Self {
        Self { capacity: Some(tokens), ..self }
    }

    setters! {
        /// How many requests run at once. The default is 16.
        parallel: usize,
        /// How many more may wait for a place. The default is 1,024.
        max_waiting: usize,
        /// The type of the KV caches. The default is F16.
        cache_dtype: DType,
        /// The memory for the caches of finished requests, which later prompts reuse. The default
        /// is 1 GiB.
        prefix_cache_bytes: usize,
        /// How many tokens of prompts one step reads. Fewer make the pauses in other replies
        /// shorter, and prompts slower. The default is 128.
        prefill_chunk: usize,
    }
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// What an [`Engine`](super::Engine) holds, and what it has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests that have a place.
    pub running: usize,
    /// The requests that wait for one.
    pub waiting: usize,
    /// The tokens in the caches of running requests.
    pub kv_tokens: usize,
    /// The memory of those caches, with recurrent state and its snapshots.
    pub kv_bytes: usize,
    /// The tokens in the caches of finished requests.
    pub prefix_cache_tokens: usize,
    /// The memory of those caches.
    pub prefix_cache_bytes: usize,
    /// The tokens in all the prompts that were started.
    pub prompt_tokens: u64,
    /// How many of those came from a cache.
    pub reused_tokens: u64,
    /// The tokens that were generated, end tokens included.
    pub generated_tokens: u64,
    /// The passes through the model.
    pub passes: u64,
}
