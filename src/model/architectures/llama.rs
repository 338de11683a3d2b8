//! Llama, and with it Mistral (a sliding window) and Mixtral (experts).
//!
//! The fields are named after the tensors of a GGUF file.

use crate::model::CausalLm;
use crate::model::loading::Config;
use crate::nn::{
    Activation, Embedding, Forward, KvCache, LayerCache, Linear, MixtureOfExperts, Module, RMSNorm,
};
use crate::{AttentionOptions, Context, Pairing, RopeConfig, Tensor};

#[derive(Module)]
pub(in crate::model) struct Llama {
    token_embd: Embedding,
    blk: Vec<Block>,
    output_norm: RMSNorm,
    output: Linear,
    context_length: usize,
}

impl Llama {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let rope = config.rope.paired(Pairing::Interleaved);
        Self::with_attention(ctx, config, |layer| Attention::new(ctx, config, layer, &rope))
    }

    pub fn with_attention(ctx: &Context, config: &Config, of: impl Fn(usize) -> Attention) -> Self {
        let block = |layer| Block {
            attn_norm: config.rms_norm(ctx, config.width),
            attention: of(layer),
            ffn_norm: config.rms_norm(ctx, config.width),
            mlp: feed_forward(ctx, config, layer),
        };
        let token_embd = Embedding::new(ctx, config.vocab_size, config.width);
        Self {
            blk: (0..config.layers).map(block).collect(),
            output_norm: config.rms_norm(ctx, config.width),
            output: config.head(&token_embd),
            token_embd,
            context_length: config.context_length,
        }
    }
}

impl CausalLm for Llama {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let mut x = self.token_embd.forward(tokens);
        for (layer, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, positions, cache.layer(layer));
        }
        x
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        self.output.forward(&self.output_norm.forward(hidden))
    }

    fn vocab_size(&self) -> usize {
        self.token_embd.weight.size(0)
    }

    fn context_length(&self) -> usize {
        self.context_length
    }
}

#[derive(Module)]
struct Block {
    attn_norm: RMSNorm,
    #[module(flatten)]
    attention: Attention,
    ffn_norm: RMSNorm,
    #[module(flatten)]
    mlp: Box<dyn Forward>,
}

impl Block {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let x = x + self.attention.forward(&self.attn_norm.forward(x), positions, cache);
        &x + self.mlp.forward(&self.ffn_norm.forward(&x))
    }
}

#[derive(Module)]
pub(in crate::model) struct Attention {
    attn_q: Linear,
    attn_k: Linear,
    attn_v: Linear,
    attn_output: Linear,
    attn_q_norm: Option<RMSNorm>,
    attn_k_norm: Option<RMSNorm>,
    head_dim: usize,
    rope: RopeConfig,
    options: AttentionOptions,
}

impl Attention {
    pub fn new(ctx: &Context, config: &Config, layer: usize, rope: &RopeConfig) -> Self {
        let Config { width, heads, kv_heads, head_dim, .. } = *config;
        Self {
            attn_q: config.linear(ctx, "attn_q", width, heads * head_dim),
            attn_k: config.linear(ctx, "attn_k", width, kv_heads * head_dim),
            attn_v: config.linear(ctx, "attn_v", width, kv_heads * head_dim),
            attn_output: config.linear(ctx, "attn_output", heads * head_dim, width),
            attn_q_norm: None,
            attn_k_norm: None,
            head_dim,
            rope: rope.clone(),
            options: config.attention(layer),
        }
    }

    /// Normalizes each head of the queries and the keys, as Qwen3 and Gemma 3 do.
    pub fn normalized(self, ctx: &Context, config: &Config) -> Self {
        let norm = || Some(config.rms_norm(ctx, config.head_dim));
        Self { attn_q_norm: norm(), attn_k_norm: norm(), ..self }
    }

    pub fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [b, t, _] = x.dims();
        let heads = |projection: &Linear, norm: Option<&RMSNorm>| {
            let y = projection.forward(x).reshape((b, t, -1, self.head_dim));
            norm.map(|norm| norm.forward(&y)).unwrap_or(y).transpose(1, 2)
        };
        let q = heads(&self.attn_q, self.attn_q_norm.as_ref()).rope(positions, &self.rope);
        let k = heads(&self.attn_k, self.attn_k_norm.as_ref()).rope(positions, &self.rope);
        let v = heads(&self.attn_v, None);
        let mixed = cache.attend_with(&q, &k, &v, &self.options);
        self.attn_output.forward(&mixed.transpose(1, 2).reshape((b, t, -1)))
    }
}

#[derive(Module)]
struct Mlp {
    ffn_gate: Linear,
    ffn_up: Linear,
    ffn_down: Linear,
    activation: Activation,
}

impl Forward for Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        let gate = self.activation.forward(&self.ffn_gate.forward(x));
        self.ffn_down.forward(&(gate * self.ffn_up.forward(x)))
    }
}

/// One MLP, or a mixture of them.
pub(in crate::model) fn feed_forward(
    ctx: &Context,
    config: &Config,
    layer: usize,
) -> Box<dyn Forward> {
    let Config { width, hidden, activation, .. } = *config;
    match config.experts_in(layer) {
        None => Box::new(Mlp {
            ffn_gate: config.linear(ctx, "ffn_gate", width, hidden),
            ffn_up: config.linear(ctx, "ffn_up", width, hidden),
            ffn_down: config.linear(ctx, "ffn_down", hidden, width),
            activation,
        }),
        Some(experts) => Box::new(
            MixtureOfExperts::new(ctx, width, experts.hidden, experts.count, experts.used)
                .normalize(experts.normalize)
                .activation(activation),
        ),
    }
}
