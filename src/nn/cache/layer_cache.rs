//! What one layer remembers: keys and values, recurrent state, or both.

use std::fmt;

use super::cross::{self, Cross};
use super::key_values::KeyValues;
use super::packed::Packed;
use crate::{AttentionOptions, Tensor};

/// The part of a [`KvCache`](crate::nn::KvCache) that belongs to one layer.
///
/// It holds keys and values, or fixed-size recurrent state, or both. A layer only reads and adds to
/// it: a [`Session`](crate::model::Session) rewinds, forks and batches it.
#[derive(Clone)]
pub struct LayerCache {
    pub(super) key_values: KeyValues,
    /// By slot.
    pub(super) states: Vec<Option<Tensor>>,
    pub(super) cross: Option<Cross>,
    /// While several sequences share a pass, it stands in for theirs and holds nothing itself.
    pub(super) packed: Option<Packed<Self>>,
}

impl LayerCache {
    pub(super) fn new(key_values: KeyValues) -> Self {
        Self { key_values, states: Vec::new(), cross: None, packed: None }
    }

    /// Adds `key` and `value` to the cache, and gives the causal attention of `query` over it.
    ///
    /// All are `[batch, heads, tokens, head_dim]`, and the keys and values may have fewer heads.
    #[track_caller]
    pub fn attend(&mut self, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        self.attend_with(query, key, value, &AttentionOptions::new())
    }

    /// [`attend`](Self::attend) with options. It is causal unless they say otherwise.
    ///
    /// A mask has a column for every token so far, the new ones included. With a window, the layer
    /// forgets the tokens that have left it.
    #[track_caller]
    pub fn attend_with(
        &mut self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: &AttentionOptions,
    ) -> Tensor {
        self.add_and_attend(query, &[key, value], 0, options)
    }

    /// [`attend_with`](Self::attend_with) where each value is the first `value_dim` elements of its
    /// key, so that only the keys are stored. This is multi-head latent attention (MLA).
    ///
    /// ```
    /// # let ctx = ggml_torch::Context::cpu()?;
    /// let (q, latent) = (ctx.randn((1, 4, 3, 24)), ctx.randn((1, 1, 3, 24)));
    /// let mut cache = ggml_torch::nn::KvCache::new();
    /// let mixed = cache.layer(0).attend_latent(&q, &latent, 16, &Default::default());
    /// assert_eq!(mixed.sizes(), [1, 4, 3, 16]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn attend_latent(
        &mut self,
        query: &Tensor,
        key: &Tensor,
        value_dim: usize,
        options: &AttentionOptions,
    ) -> Tensor {
        assert!(
            key.sizes().last().is_some_and(|&width| value_dim <= width),
            "attend_latent: keys {:?} do not hold values of {value_dim} elements",
            key.sizes()
        );
        self.add_and_attend(query, &[key], value_dim, options)
    }

    #[track_caller]
    fn add_and_attend(
        &mut self,
        query: &Tensor,
        new: &[&Tensor],
        value_dim: usize,
        options: &AttentionOptions,
    ) -> Tensor {
        match &mut self.packed {
            Some(packed) => packed.attend(query, new, value_dim, options),
            None => self.key_values.attend(query, new, value_dim, options),
        }
    }

    /// The attention of a later layer's `query` over this layer's keys and values, once this layer
    /// has added the same tokens. Nothing is written.
    ///
    /// If this layer has a window, `options` must have one that is no wider.
    ///
    /// ```
    /// # let ctx = ggml_torch::Context::cpu()?;
    /// let (q, kv) = (ctx.randn((1, 4, 3, 16)), ctx.randn((1, 2, 3, 16)));
    /// let mut cache = ggml_torch::nn::KvCache::new();
    /// let first = cache.layer(0).attend(&q, &kv, &kv);
    /// let second = cache.layer(0).attend_shared(&first, &Default::default());
    /// assert_eq!((second.sizes(), cache.len()), (q.sizes(), 3));
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn attend_shared(&self, query: &Tensor, options: &AttentionOptions) -> Tensor {
        match &self.packed {
            Some(packed) => packed.attend_shared(query, options),
            None => self.key_values.attend_shared(query, options),
        }
    }

    /// Keeps the keys and values of an encoder's output for [`attend_cross`](Self::attend_cross),
    /// in the cache's dtype. Both are `[batch, heads, tokens, head_dim]`.
    ///
    /// They are no part of the sequence, so they outlast [`reset`](crate::nn::KvCache::reset).
    #[track_caller]
    pub fn set_cross(&mut self, key: &Tensor, value: &Tensor) {
        let (k, v) = (key.sizes(), value.sizes());
        assert!(
            k.len() == 4 && v.len() == 4 && k[..3] == v[..3],
            "set_cross: keys {k:?} and values {v:?} are not one [batch, heads, tokens, _]"
        );
        self.packed.iter().for_each(Packed::refuse);
        let is_training = key.requires_grad() || value.requires_grad();
        let dtype = self.key_values.dtype_for([k[3], v[3]].into_iter());
        // Each head's rows lie together, so that attention reads memory in order.
        let kept = |x: &Tensor| if is_training { x.clone() } else { x.to(dtype).contiguous() };
        self.cross = Some(Cross([kept(key), kept(value)]));
    }

    /// The cross-attention of `query` over what [`set_cross`](Self::set_cross) kept.
    ///
    /// ```
    /// # let ctx = ggml_torch::Context::cpu()?;
    /// let (q, encoded) = (ctx.randn((1, 4, 3, 16)), ctx.randn((1, 4, 50, 16)));
    /// let mut cache = ggml_torch::nn::KvCache::new();
    /// cache.layer(0).set_cross(&encoded, &encoded);
    /// assert_eq!(cache.layer(0).attend_cross(&q, &Default::default()).sizes(), q.sizes());
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn attend_cross(&self, query: &Tensor, options: &AttentionOptions) -> Tensor {
        match &self.packed {
            Some(packed) => packed.attend_cross(query, options),
            None => cross::required(self.cross.as_ref()).attend(query, options),
        }
    }

    /// The recurrent state that [`set_state`](Self::set_state) left in `slot`, or `None` at the
    /// start of a sequence.
    ///
    /// ```
    /// # let ctx = ggml_torch::Context::cpu()?;
    /// let mut cache = ggml_torch::nn::KvCache::new();
    /// for _ in 0..3 {
    ///     let before = cache.layer(0).state(0).unwrap_or_else(|| ctx.zeros((1, 2)));
    ///     cache.layer(0).set_state(0, before * 0.5 + 1.0);
    /// }
    /// assert_eq!(cache.layer(0).state(0).unwrap().to_vec::<f32>()?, [1.75; 2]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn state(&self, slot: usize) -> Option<Tensor> {
        match &self.packed {
            Some(packed) => packed.state(slot),
            None => self.states.get(slot)?.clone(),
        }
    }

    /// Keeps `state` for the next tokens. Slots count from 0.
    ///
    /// Its first dimension is the batch, and its other sizes must not depend on the tokens. It keeps
    /// its own dtype, and gradients flow through it.
    #[track_caller]
    pub fn set_state(&mut self, slot: usize, state: Tensor) {
        assert!(state.dim() > 0, "set_state: the first dimension is the batch, but there is none");
        // The end of a prompt's activations would keep all of them alive.
        let is_small_view = 2 * state.numel() < state.whole().numel();
        let state = if is_small_view { state.deep_clone() } else { state };
        match &mut self.packed {
            Some(packed) => packed.set_state(slot, &state),
            None => *self.slot(slot) = Some(state),
        }
    }

    #[track_caller]
    pub(super) fn slot(&mut self, slot: usize) -> &mut Option<Tensor> {
        if slot >= self.states.len() {
            let more = (slot - self.states.len()).saturating_add(1);
            crate::tensor::must(crate::fallible::reserve(&mut self.states, more));
            self.states.resize(slot + 1, None);
        }
        &mut self.states[slot]
    }

    pub(super) fn states(&self) -> impl Iterator<Item = &Tensor> {
        self.states.iter().flatten()
    }
}

impl fmt::Debug for LayerCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LayerCache")
            .field("lengths", &self.key_values.lengths())
            .field("capacity", &self.key_values.capacity())
            .field("states", &Vec::from_iter(self.states().map(Tensor::sizes)))
            .finish()
    }
}
