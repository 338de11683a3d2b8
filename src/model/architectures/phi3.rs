//! Phi-3: fused projections, and other RoPE frequencies once a sequence is long.

use crate::model::CausalLm;
use crate::model::loading::Config;
use crate::nn::{Activation, Embedding, Forward, KvCache, LayerCache, Linear, Module, RMSNorm};
use crate::{AttentionOptions, Context, Pairing, RopeConfig, Tensor};

#[derive(Module)]
pub(in crate::model) struct Phi3 {
    token_embd: Embedding,
    blk: Vec<Block>,
    output_norm: RMSNorm,
    output: Linear,
    short_rope: RopeConfig,
    long_rope: RopeConfig,
    short_length: Option<usize>,
    context_length: usize,
}

impl Phi3 {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let token_embd = Embedding::new(ctx, config.vocab_size, config.width);
        Self {
            blk: (0..config.layers).map(|layer| Block::new(ctx, config, layer)).collect(),
            output_norm: config.rms_norm(ctx, config.width),
            output: config.head(&token_embd),
            token_embd,
            short_rope: config.rope.paired(Pairing::Halves),
            long_rope: config.rope.long().paired(Pairing::Halves),
            short_length: config.rope.short_length(),
            context_length: config.context_length,
        }
    }

    fn run(&self, tokens: &Tensor, at: &Tensor, rope: &RopeConfig, cache: &mut KvCache) -> Tensor {
        let mut x = self.token_embd.forward(tokens);
        for (layer, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, at, rope, cache.layer(layer));
        }
        x
    }
}

impl CausalLm for Phi3 {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.run(tokens, positions, &self.short_rope, cache)
    }

    fn forward_long(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.run(tokens, positions, &self.long_rope, cache)
    }

    fn short_length(&self) -> Option<usize> {
        self.short_length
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
    attn_qkv: Linear,
    attn_output: Linear,
    ffn_norm: RMSNorm,
    /// The gate, then the values that it scales.
    ffn_up: Linear,
    ffn_down: Linear,
    activation: Activation,
    heads: usize,
    kv_heads: usize,
    options: AttentionOptions,
}

impl Block {
    fn new(ctx: &Context, config: &Config, layer: usize) -> Self {
        let Config { width, hidden, heads, kv_heads, head_dim, activation, .. } = *config;
        Self {
            attn_norm: config.rms_norm(ctx, width),
            attn_qkv: config.linear(ctx, "attn_qkv", width, (heads + 2 * kv_heads) * head_dim),
            attn_output: config.linear(ctx, "attn_output", heads * head_dim, width),
            ffn_norm: config.rms_norm(ctx, width),
            ffn_up: config.linear(ctx, "ffn_up", width, 2 * hidden),
            ffn_down: config.linear(ctx, "ffn_down", hidden, width),
            activation,
            heads,
            kv_heads,
            options: config.attention(layer),
        }
    }

    fn forward(
        &self,
        x: &Tensor,
        at: &Tensor,
        rope: &RopeConfig,
        cache: &mut LayerCache,
    ) -> Tensor {
        let ([b, t, _], Self { heads, kv_heads, .. }) = (x.dims(), self);
        let qkv = self.attn_qkv.forward(&self.attn_norm.forward(x));
        let qkv = qkv.reshape((b, t, heads + 2 * kv_heads, -1)).transpose(1, 2);
        let qkv = qkv.split_with_sizes([*heads, *kv_heads, *kv_heads], 1);
        let (q, k) = (qkv[0].rope(at, rope), qkv[1].rope(at, rope));
        let mixed = cache.attend_with(&q, &k, &qkv[2], &self.options);
        let x = x + self.attn_output.forward(&mixed.transpose(1, 2).reshape((b, t, -1)));

        let gate_up = self.ffn_up.forward(&self.ffn_norm.forward(&x)).chunk(2, -1);
        x + self.ffn_down.forward(&(self.activation.forward(&gate_up[0]) * &gate_up[1]))
    }
}
