//! What all of a model's layers remember.

use std::fmt;

use super::key_values::KeyValues;
use super::packed::Packed;
use super::shared_inputs::SharedInputs;
use crate::nn::LayerCache;
use crate::{DType, Error, Result, Tensor};

/// The keys and values of the tokens so far, and any recurrent state, for each layer of a model.
///
/// It grows with use, and each row of a batch has its own length. A clone shares memory with the
/// original until one of them is written to.
///
/// ```
/// use ggml_torch::nn::KvCache;
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let (q, kv) = (ctx.randn((1, 4, 3, 16)), ctx.randn((1, 2, 3, 16)));
/// let mut cache = KvCache::new();
/// cache.layer(0).attend(&q, &kv, &kv).eval()?;
///
/// let fork = cache.clone();
/// cache.truncate(1)?;
/// assert_eq!((cache.len(), fork.len()), (1, 3));
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct KvCache {
    dtype: DType,
    pub(super) layers: Vec<LayerCache>,
    inputs: SharedInputs,
    pub(super) packed: Option<Packed<Self>>,
}

impl KvCache {
    /// An empty cache of F16 values.
    pub fn new() -> Self {
        Self {
            dtype: DType::F16,
            layers: Vec::new(),
            inputs: SharedInputs::default(),
            packed: None,
        }
    }

    /// An empty cache of F16, F32 or Q8_0 values.
    ///
    /// Q8_0 takes 53% of F16's memory. Its blocks have 32 values, so a layer whose heads are no
    /// multiple of that keeps F16.
    pub fn with_dtype(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F16 | DType::F32 | DType::Q8_0 => Ok(Self { dtype, ..Self::new() }),
            _ => {
                Err(Error::InvalidArgument(format!("a cache holds f16, f32 or q8_0, not {dtype}")))
            }
        }
    }

    /// The part for layer `index`, which is made on first use.
    pub fn layer(&mut self, index: usize) -> &mut LayerCache {
        if index >= self.layers.len() {
            let unused = LayerCache::new(KeyValues::new(self.dtype, self.inputs.clone()));
            let more = (index - self.layers.len()).saturating_add(1);
            crate::tensor::must(crate::fallible::reserve(&mut self.layers, more));
            for at in self.layers.len()..=index {
                let packed = self.packed.as_mut().map(|packed| packed.take_layer(at));
                self.layers.push(LayerCache { packed, ..unused.clone() });
            }
        }
        &mut self.layers[index]
    }

    /// The number of tokens in the longest row of keys and values.
    ///
    /// Recurrent state does not count its tokens, so this stays 0 for a model with no attention.
    pub fn len(&self) -> usize {
        match &self.packed {
            Some(packed) => packed.len(&self.layers),
            None => self.key_values().map(KeyValues::len).max().unwrap_or(0),
        }
    }

    /// Whether it holds neither tokens nor recurrent state.
    pub fn is_empty(&self) -> bool {
        self.refuse_packing();
        self.len() == 0 && !self.has_state()
    }

    /// The number of tokens in each row.
    pub(crate) fn lengths(&self) -> Vec<usize> {
        self.key_values()
            .max_by_key(|layer| layer.len())
            .map(KeyValues::lengths)
            .unwrap_or_default()
    }

    /// Forgets every token and all recurrent state, and keeps the memory for keys and values.
    pub fn reset(&mut self) {
        self.refuse_packing();
        for layer in &mut self.layers {
            layer.key_values.truncate(0);
            layer.states.clear();
        }
    }

    /// Keeps the first `len` tokens of each row. With 0 it is [`reset`](Self::reset).
    ///
    /// It fails, and changes nothing, if recurrent state may hold later tokens, or if a sliding
    /// window has already forgotten what the next token would see. To come back to such a point,
    /// keep a clone. Without state, undoing the last call of [`LayerCache::attend`] always works,
    /// also when its evaluation failed.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        self.refuse_packing();
        if len == 0 {
            self.reset();
            return Ok(());
        }
        let refuse = |why: &str| {
            Err(Error::InvalidArgument(format!("the cache cannot go back that far: {why}")))
        };
        if self.has_state() && !(1..=len).contains(&self.len()) {
            return refuse("recurrent state cannot be cut back");
        }
        if !self.key_values().all(|layer| layer.can_truncate(len)) {
            return refuse("a sliding window has forgotten those tokens");
        }
        self.layers.iter_mut().for_each(|layer| layer.key_values.truncate(len));
        Ok(())
    }

    /// Sequences that share a pass have no one length.
    fn refuse_packing(&self) {
        self.packed.iter().for_each(Packed::refuse);
    }

    /// A new cache of the same type.
    pub(crate) fn blank(&self) -> Self {
        Self { dtype: self.dtype, ..Self::new() }
    }

    /// An empty cache of the same type, for another sequence that reads the same encoder's output.
    pub(crate) fn emptied(&self) -> Self {
        let mut empty = self.blank();
        for (index, layer) in self.layers.iter().enumerate().filter(|(_, at)| at.cross.is_some()) {
            empty.layer(index).cross.clone_from(&layer.cross);
        }
        empty
    }

    /// The keys and values of an encoder's output.
    pub(crate) fn cross_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(|layer| &layer.cross).flat_map(|cross| &cross.0)
    }

    pub(crate) fn has_cross(&self) -> bool {
        self.cross_tensors().next().is_some()
    }

    /// Moves the keys and values to memory of their own. The copying is pending.
    pub(crate) fn unshare(&mut self) {
        self.inputs = SharedInputs::default();
        self.layers.iter_mut().for_each(|layer| layer.key_values.unshare(self.inputs.clone()));
    }

    /// Copies each state that is one row of a batch's, to let go of the rest. That is pending too.
    pub(crate) fn unshare_states(&mut self) {
        for state in self.layers.iter_mut().flat_map(|layer| &mut layer.states).flatten() {
            if state.numel() < state.whole().numel() {
                *state = state.deep_clone();
            }
        }
    }

    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        let states = self.states().map(|state| state.dtype().bytes(state.numel()));
        self.key_values().map(KeyValues::bytes).chain(states).sum()
    }

    /// All the tensors that it holds. Evaluating them fills the cache and no more.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.key_values().flat_map(KeyValues::tensors).chain(self.states())
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(LayerCache::states)
    }

    pub(crate) fn has_state(&self) -> bool {
        self.states().next().is_some()
    }

    pub(crate) fn has_window(&self) -> bool {
        self.key_values().any(KeyValues::has_window)
    }

    /// Whether a sliding window would forget tokens to make room for `tokens` more.
    pub(crate) fn would_forget(&self, tokens: usize) -> bool {
        self.key_values().any(|layer| layer.would_forget(tokens))
    }

    fn key_values(&self) -> impl Iterator<Item = &KeyValues> {
        self.layers.iter().map(|layer| &layer.key_values)
    }
}

impl Default for KvCache {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut summary = f.debug_struct("KvCache");
        summary
            .field("dtype", &self.dtype)
            .field("layers", &self.layers.len())
            .field("lengths", &self.lengths())
            .finish()
    }
}
