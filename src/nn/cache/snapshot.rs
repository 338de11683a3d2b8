//! What a cache needs to come back to a point that truncating cannot reach.

use super::key_values::KeyValues;
use crate::Tensor;
use crate::nn::KvCache;

/// The recurrent state at some point, and the sliding windows that have moved on since.
///
/// It shares no keys that the cache still writes to, as that would make each write a copy.
#[derive(Clone)]
pub(crate) struct Snapshot {
    /// The number of tokens so far.
    pub(super) len: usize,
    pub(super) layers: Vec<Layer>,
}

#[derive(Clone)]
pub(super) struct Layer {
    pub states: Vec<Option<Tensor>>,
    /// `None` while the cache's own keys and values reach back to the snapshot.
    pub retired: Option<KeyValues>,
}

impl Snapshot {
    /// Of a cache that has seen `len` tokens. Nothing is copied.
    pub fn of(cache: &KvCache, len: usize) -> Self {
        let states = cache.layers.iter().map(|layer| layer.states.clone());
        Self { len, layers: states.map(|states| Layer { states, retired: None }).collect() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Takes over the windows that `cache` will move away from when it is given `tokens` more.
    pub fn keep_windows(&mut self, cache: &KvCache, tokens: usize) {
        for (saved, layer) in self.layers.iter_mut().zip(&cache.layers) {
            if saved.retired.is_none() && layer.key_values.would_forget(tokens) {
                saved.retired = Some(layer.key_values.clone());
            }
        }
    }

    /// Whether it can bring `cache` back to `len` tokens, which are no more than its own.
    pub fn reaches(&self, cache: &KvCache, len: usize) -> bool {
        self.layers.iter().zip(&cache.layers).all(|(saved, layer)| {
            (len == self.len || saved.states.is_empty())
                && saved.retired.as_ref().unwrap_or(&layer.key_values).can_truncate(len)
        })
    }

    /// Brings `cache` back to a length that this [`reaches`](Self::reaches).
    pub fn restore(&self, cache: &mut KvCache, len: usize) {
        for (index, layer) in cache.layers.iter_mut().enumerate() {
            let saved = self.layers.get(index);
            layer.states = saved.map(|saved| saved.states.clone()).unwrap_or_default();
            let retired = saved.and_then(|saved| saved.retired.as_ref());
            if let Some(retired) = retired.filter(|_| !layer.key_values.can_truncate(len)) {
                layer.key_values = retired.clone();
            }
            layer.key_values.truncate(len);
        }
    }

    /// The memory that it keeps alive.
    pub fn bytes(&self) -> usize {
        let tensors = self.layers.iter().flat_map(|layer| {
            layer.states.iter().flatten().chain(layer.retired.iter().flat_map(KeyValues::tensors))
        });
        tensors.map(|tensor| tensor.dtype().bytes(tensor.whole().numel())).sum()
    }
}
