//! Grouped-query attention.

use super::Layer;
use crate::model::loading::GgufConfig;
use crate::nn::{Forward, LayerCache, Linear, Module, RMSNorm};
use crate::{AttentionOptions, Result, RopeConfig, Tensor};

/// Causal grouped-query attention: `attn_q`, `attn_k`, `attn_v` and `attn_output`.
#[derive(Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct Attention {
    /// Makes the queries.
    pub attn_q: Linear,
    /// Makes the keys.
    pub attn_k: Linear,
    /// Makes the values.
    pub attn_v: Linear,
    /// Mixes the heads.
    pub attn_output: Linear,
    /// Normalizes each head of the queries, or all of them together if it is that wide.
    pub attn_q_norm: Option<RMSNorm>,
    /// Likewise for the keys.
    pub attn_k_norm: Option<RMSNorm>,
    /// The scale and the window.
    pub options: AttentionOptions,
    head_dim: usize,
    rope: Option<RopeConfig>,
}

impl Attention {
    /// The attention of block `layer`, with its own heads and window.
    pub fn new(config: &GgufConfig, layer: usize, rope: Option<&RopeConfig>) -> Result<Self> {
        let (width, head_dim) = (config.width()?, config.head_dim()?);
        let (heads, kv_heads) = config.heads(layer)?;
        Ok(Self {
            attn_q: config.linear("attn_q", width, heads * head_dim),
            attn_k: config.linear("attn_k", width, kv_heads * head_dim),
            attn_v: config.linear("attn_v", width, kv_heads * head_dim),
            attn_output: config.linear("attn_output", heads * head_dim, width),
            attn_q_norm: None,
            attn_k_norm: None,
            options: config.attention_options(layer)?,
            head_dim,
            rope: rope.cloned(),
        })
    }

    /// Normalizes each head of the queries and the keys.
    pub fn normalized(self, config: &GgufConfig) -> Result<Self> {
        let norm = || config.rms_norm(self.head_dim).map(Some);
        Ok(Self { attn_q_norm: norm()?, attn_k_norm: norm()?, ..self })
    }

    /// The queries, keys and values of `x`, each `[batch, heads, tokens, head_dim]`.
    pub fn project(&self, x: &Tensor, positions: &Tensor) -> [Tensor; 3] {
        let [b, t, _] = x.dims();
        let heads = |projection: &Linear, norm: Option<&RMSNorm>| {
            let mut y = projection.forward(x);
            if let Some(norm) = norm {
                y = norm.forward(&y.reshape((b, t, -1, norm.weight.numel())));
            }
            y.reshape((b, t, -1, self.head_dim)).transpose(1, 2)
        };
        let turned =
            |x: Tensor| self.rope.as_ref().map(|rope| x.rope(positions, rope)).unwrap_or(x);
        let q = turned(heads(&self.attn_q, self.attn_q_norm.as_ref()));
        let k = turned(heads(&self.attn_k, self.attn_k_norm.as_ref()));
        [q, k, heads(&self.attn_v, None)]
    }

    /// The layer's result from the attention of each head, `[batch, heads, tokens, head_dim]`.
    pub fn mix(&self, heads: &Tensor) -> Tensor {
        self.attn_output.forward(&heads.transpose(1, 2).flatten(2, 3))
    }
}

impl Layer for Attention {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [q, k, v] = self.project(x, positions);
        self.mix(&cache.attend_with(&q, &k, &v, &self.options))
    }
}

/// # Attention
impl GgufConfig {
    /// The heads of the queries in block `layer`, and those of the keys and values.
    pub fn heads(&self, layer: usize) -> Result<(usize, usize)> {
        const HEADS: &str = "attention.head_count";
        const KV_HEADS: &str = "attention.head_count_kv";
        let heads = self.layer_count(HEADS, layer)?;
        let heads = heads.ok_or_else(|| self.invalid(HEADS, "is missing or 0"))?;
        let stated = self.get::<serde::de::IgnoredAny>(KV_HEADS)?.is_some();
        let kv_heads = if stated { self.layer_count(KV_HEADS, layer)?.unwrap_or(0) } else { heads };
        if !heads.is_multiple_of(kv_heads) {
            let why = format!("is {kv_heads}, which does not divide the {heads} heads");
            return Err(self.invalid(KV_HEADS, why));
        }
        Ok((heads, kv_heads))
    }

    /// `attention.key_length`, or else the width that each head has of the embedding.
    pub fn head_dim(&self) -> Result<usize> {
        const KEYS: &str = "attention.key_length";
        let head_dim = match self.get::<usize>(KEYS)? {
            Some(_) => self.count(KEYS)?,
            None => self.width()? / self.count("attention.head_count")?,
        };
        if !(1..=1 << 12).contains(&head_dim) {
            return Err(self.invalid(KEYS, format!("would be {head_dim}, not from 1 to 4096")));
        }
        if self.get("attention.value_length")?.is_some_and(|size: usize| size != head_dim) {
            return Err(self.invalid("attention.value_length", "differs from the key length"));
        }
        Ok(head_dim)
    }

    /// The sliding window of block `layer`.
    ///
    /// `attention.sliding_window_pattern` is a flag for each layer, or a period whose last layer
    /// sees everything. With none, or a period of 0, every layer slides.
    pub fn window(&self, layer: usize) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let slides = match self.layer_entry(PATTERN, layer)? {
            Some(slides) => slides,
            None => !(layer + 1).is_multiple_of(self.get(PATTERN)?.unwrap_or(0)),
        };
        Ok(self.get("attention.sliding_window")?.filter(|&size: &usize| slides && size > 0))
    }

    /// `attention.scale` and the window, for block `layer`.
    pub fn attention_options(&self, layer: usize) -> Result<AttentionOptions> {
        let mut options = AttentionOptions::new();
        if let Some(scale) = self.positive("attention.scale")? {
            options = options.scale(scale);
        }
        if let Some(size) = self.window(layer)? {
            options = options.window(size);
        }
        Ok(options)
    }
}
