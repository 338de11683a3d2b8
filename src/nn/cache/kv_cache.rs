//! The keys and values of all of a model's attention layers.

use std::fmt;

use super::layer_cache::SharedInputs;
use crate::nn::LayerCache;
use crate::{DType, Error, Result, Tensor};

/// The keys and values of the tokens so far, for each attention layer of a model.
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
    layers: Vec<LayerCache>,
    inputs: SharedInputs,
}

impl KvCache {
    /// An empty cache of F16 values.
    pub fn new() -> Self {
        Self { dtype: DType::F16, layers: Vec::new(), inputs: SharedInputs::default() }
    }

    /// An empty cache of F16 or F32 values.
    pub fn with_dtype(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F16 | DType::F32 => Ok(Self { dtype, ..Self::new() }),
            _ => Err(Error::InvalidArgument(format!("a cache holds f16 or f32, not {dtype}"))),
        }
    }

    /// The part for attention layer `index`, which is made on first use.
    pub fn layer(&mut self, index: usize) -> &mut LayerCache {
        if index >= self.layers.len() {
            self.layers.resize(index + 1, LayerCache::new(self.dtype, self.inputs.clone()));
        }
        &mut self.layers[index]
    }

    /// The number of tokens in the longest row.
    pub fn len(&self) -> usize {
        self.layers.iter().map(LayerCache::len).max().unwrap_or(0)
    }

    /// Whether it holds no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of tokens in each row.
    pub(crate) fn lengths(&self) -> Vec<usize> {
        self.layers
            .iter()
            .max_by_key(|layer| layer.len())
            .map(LayerCache::lengths)
            .unwrap_or_default()
    }

    /// Forgets every token, and keeps the memory.
    pub fn reset(&mut self) {
        self.layers.iter_mut().for_each(|layer| layer.truncate(0));
    }

    /// Keeps the first `len` tokens of each row.
    ///
    /// It fails, and changes nothing, if a sliding window has already forgotten what the next token
    /// would see. Undoing the last call of [`LayerCache::attend`] always works, also when its
    /// evaluation failed.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        if !self.layers.iter().all(|layer| layer.can_truncate(len)) {
            let reason =
                "the cache cannot go back that far: a sliding window has forgotten those tokens";
            return Err(Error::InvalidArgument(reason.into()));
        }
        self.layers.iter_mut().for_each(|layer| layer.truncate(len));
        Ok(())
    }

    /// A batch of the given rows, each from a cache of one model that has been used.
    ///
    /// The copying is pending: evaluate the [`tensors`](Self::tensors) to let go of the sources.
    pub(crate) fn from_rows(rows: &[(&Self, usize)]) -> Self {
        let Some(&(first, _)) = rows.first() else { return Self::new() };
        let layer = |index: usize| {
            let sources: Vec<_> =
                rows.iter().map(|&(cache, row)| (&cache.layers[index], row)).collect();
            let capacity = sources.iter().map(|(layer, _)| layer.used() + 1).max().unwrap_or(0);
            let unused = || LayerCache::new(first.dtype, first.inputs.clone());
            LayerCache::from_rows(&sources, usize::MAX, capacity).unwrap_or_else(unused)
        };
        Self {
            dtype: first.dtype,
            layers: (0..first.layers.len()).map(layer).collect(),
            inputs: first.inputs.clone(),
        }
    }

    /// The tensors that hold the keys and values. Evaluating them fills the cache and no more.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(LayerCache::tensors)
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

impl fmt::Debug for LayerCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LayerCache")
            .field("lengths", &self.lengths())
            .field("capacity", &self.capacity())
            .finish()
    }
}
