//! GPT-2: learned positions, layer norms and no gate.

use crate::model::CausalLm;
use crate::model::loading::Config;
use crate::nn::{Activation, Embedding, Forward, KvCache, LayerCache, LayerNorm, Linear, Module};
use crate::{AttentionOptions, Context, Tensor};

#[derive(Module)]
pub(in crate::model) struct Gpt2 {
    token_embd: Embedding,
    position_embd: Embedding,
    blk: Vec<Block>,
    output_norm: LayerNorm,
    output: Linear,
}

impl Gpt2 {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let Config { width, hidden, heads, activation, .. } = *config;
        let norm = || LayerNorm::new(ctx, width).eps(config.eps);
        let block = |layer| Block {
            attn_norm: norm(),
            attn_qkv: Linear::new(ctx, width, 3 * width),
            attn_output: Linear::new(ctx, width, width),
            ffn_norm: norm(),
            ffn_up: Linear::new(ctx, width, hidden),
            ffn_down: Linear::new(ctx, hidden, width),
            activation,
            heads,
            options: config.attention(layer),
        };
        let token_embd = Embedding::new(ctx, config.vocab_size, width);
        Self {
            position_embd: Embedding::new(ctx, config.context_length, width),
            blk: (0..config.layers).map(block).collect(),
            output_norm: norm(),
            output: config.head(&token_embd),
            token_embd,
        }
    }
}

impl CausalLm for Gpt2 {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let mut x = self.token_embd.forward(tokens) + self.position_embd.forward(positions);
        for (layer, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, cache.layer(layer));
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
        self.position_embd.weight.size(0)
    }

    fn max_length(&self) -> Option<usize> {
        Some(self.context_length())
    }
}

#[derive(Module)]
struct Block {
    attn_norm: LayerNorm,
    attn_qkv: Linear,
    attn_output: Linear,
    ffn_norm: LayerNorm,
    ffn_up: Linear,
    ffn_down: Linear,
    activation: Activation,
    heads: usize,
    options: AttentionOptions,
}

impl Block {
    fn forward(&self, x: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [b, t, _] = x.dims();
        let qkv = self.attn_qkv.forward(&self.attn_norm.forward(x));
        let qkv = qkv.reshape((b, t, 3 * self.heads, -1)).transpose(1, 2).chunk(3, 1);
        let mixed = cache.attend_with(&qkv[0], &qkv[1], &qkv[2], &self.options);
        let x = x + self.attn_output.forward(&mixed.transpose(1, 2).reshape((b, t, -1)));

        let hidden = self.activation.forward(&self.ffn_up.forward(&self.ffn_norm.forward(&x)));
        x + self.ffn_down.forward(&hidden)
    }
}
