//! A stack of layers between an embedding and a head.

use super::keyed::Keyed;
use crate::model::CausalLm;
use crate::model::loading::GgufConfig;
use crate::nn::{Embedding, Forward, KvCache, LayerCache, Linear, Module, RMSNorm};
use crate::{Result, Tensor};

/// A module that mixes each token with those before it: attention, a recurrence, or a whole block.
pub trait Layer: Module {
    /// Maps `x`, which is `[batch, tokens, width]`, at `positions`. All that the layer remembers of
    /// earlier tokens is in `cache`.
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor;
}

/// The usual language model: `token_embd`, a [`Layer`] in each `blk`, `output_norm` and `output`.
#[derive(Module)]
#[must_use]
pub struct Decoder {
    token_embd: Embedding,
    blk: Vec<Box<dyn Layer>>,
    #[module(flatten)]
    output_norm: Keyed<RMSNorm>,
    output: Linear,
    embedding_scale: Option<f32>,
    input_scale: Option<f32>,
    logit_divisor: Option<f32>,
    logit_cap: Option<f32>,
    context_length: usize,
}

impl Decoder {
    /// `block` declares the block with each number.
    pub fn new<L: Layer>(config: &GgufConfig, block: impl Fn(usize) -> Result<L>) -> Result<Self> {
        let (layers, width) = (config.layers()?, config.width()?);
        let token_embd = config.token_table(width)?;
        let boxed = |layer| Ok(Box::new(block(layer)?) as Box<dyn Layer>);
        Ok(Self {
            blk: (0..layers).map(boxed).collect::<Result<_>>()?,
            output_norm: Keyed::new("output_norm", config.rms_norm(width)?),
            output: config.head(&token_embd),
            token_embd,
            embedding_scale: None,
            input_scale: None,
            logit_divisor: None,
            logit_cap: None,
            context_length: config.count("context_length")?,
        })
    }

    /// Multiplies the embeddings of tokens.
    pub fn embedding_scale(self, scale: Option<f32>) -> Self {
        Self { embedding_scale: scale, ..self }
    }

    /// Multiplies the first layer's input, and so [`SoftTokens`](crate::model::SoftTokens) too.
    pub fn input_scale(self, scale: Option<f32>) -> Self {
        Self { input_scale: scale, ..self }
    }

    /// Divides the logits.
    pub fn logit_divisor(self, divisor: Option<f32>) -> Self {
        Self { logit_divisor: divisor, ..self }
    }

    /// Squashes the logits to `cap * tanh(logit / cap)`.
    pub fn logit_cap(self, cap: Option<f32>) -> Self {
        Self { logit_cap: cap, ..self }
    }

    /// Another key for `output_norm`.
    pub fn output_norm_key(mut self, key: &str) -> Self {
        self.output_norm.key = key.into();
        self
    }

    fn embed(&self, tokens: &Tensor) -> Tensor {
        scaled(self.token_embd.forward(tokens), self.embedding_scale)
    }

    fn run(&self, embeddings: Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let mut x = scaled(embeddings, self.input_scale);
        for (layer, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, positions, cache.layer(layer));
        }
        x
    }
}

impl CausalLm for Decoder {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.run(self.embed(tokens), positions, cache)
    }

    fn input_embeddings(&self, tokens: &Tensor) -> Option<Tensor> {
        Some(self.embed(tokens))
    }

    fn forward_embeddings(
        &self,
        embeddings: &Tensor,
        _: &Tensor,
        positions: &Tensor,
        cache: &mut KvCache,
    ) -> Option<Tensor> {
        Some(self.run(embeddings.clone(), positions, cache))
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        let logits = self.output.forward(&self.output_norm.forward(hidden));
        let logits = scaled(logits, self.logit_divisor.map(f32::recip));
        self.logit_cap.map(|cap| (&logits / cap).tanh() * cap).unwrap_or(logits)
    }

    fn last_hidden_state(&self, hidden: &Tensor) -> Tensor {
        self.output_norm.forward(hidden)
    }

    fn vocab_size(&self) -> usize {
        self.token_embd.weight.size(0)
    }

    fn context_length(&self) -> usize {
        self.context_length
    }
}

/// The usual block: `attn_norm` and a mixer, then `ffn_norm` and a feed-forward part, each added to
/// its input. The keys of both parts lie directly in the block.
#[derive(Module)]
#[must_use]
pub struct Block {
    attn_norm: RMSNorm,
    #[module(flatten)]
    mixer: Box<dyn Layer>,
    #[module(flatten)]
    ffn_norm: Keyed<RMSNorm>,
    #[module(flatten)]
    feed_forward: Box<dyn Forward>,
    residual_scale: Option<f32>,
}

impl Block {
    /// A block of these two parts.
    pub fn new(
        config: &GgufConfig,
        mixer: Box<dyn Layer>,
        feed_forward: Box<dyn Forward>,
    ) -> Result<Self> {
        let norm = || config.rms_norm(config.width()?);
        let (attn_norm, ffn_norm) = (norm()?, Keyed::new("ffn_norm", norm()?));
        Ok(Self { attn_norm, mixer, ffn_norm, feed_forward, residual_scale: None })
    }

    /// Multiplies each part's result before it is added.
    pub fn residual_scale(self, scale: Option<f32>) -> Self {
        Self { residual_scale: scale, ..self }
    }

    /// Another key for `ffn_norm`.
    pub fn ffn_norm_key(mut self, key: &str) -> Self {
        self.ffn_norm.key = key.into();
        self
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let mixed = self.mixer.forward(&self.attn_norm.forward(x), positions, cache);
        let x = x + scaled(mixed, self.residual_scale);
        &x + scaled(self.feed_forward.forward(&self.ffn_norm.forward(&x)), self.residual_scale)
    }
}

fn scaled(x: Tensor, factor: Option<f32>) -> Tensor {
    factor.map(|factor| &x * factor).unwrap_or(x)
}
