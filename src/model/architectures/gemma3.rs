//! Gemma 3's text model: norms on both sides of each sublayer, and mostly sliding attention.

use super::llama::{Attention, feed_forward};
use crate::model::CausalLm;
use crate::model::loading::Config;
use crate::nn::{Embedding, Forward, KvCache, LayerCache, Linear, Module, RMSNorm};
use crate::{Context, Pairing, Tensor};

#[derive(Module)]
pub(in crate::model) struct Gemma3 {
    token_embd: Embedding,
    blk: Vec<Block>,
    output_norm: RMSNorm,
    output: Linear,
    logit_cap: Option<f32>,
    context_length: usize,
}

impl Gemma3 {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let global = config.rope.paired(Pairing::Halves);
        let local = config.rope.local().paired(Pairing::Halves);
        let norm = || config.rms_norm(ctx, config.width);
        let block = |layer| {
            let rope = if config.window(layer).is_some() { &local } else { &global };
            Block {
                attn_norm: norm(),
                attention: Attention::new(ctx, config, layer, rope).normalized(ctx, config),
                post_attention_norm: norm(),
                ffn_norm: norm(),
                mlp: feed_forward(ctx, config, layer),
                post_ffw_norm: norm(),
            }
        };
        let token_embd = Embedding::new(ctx, config.vocab_size, config.width);
        Self {
            blk: (0..config.layers).map(block).collect(),
            output_norm: norm(),
            output: config.head(&token_embd),
            token_embd,
            logit_cap: config.logit_cap,
            context_length: config.context_length,
        }
    }
}

impl CausalLm for Gemma3 {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let width = self.token_embd.weight.size(1);
        let mut x = self.token_embd.forward(tokens) * (width as f32).sqrt();
        for (layer, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, positions, cache.layer(layer));
        }
        x
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        let logits = self.output.forward(&self.output_norm.forward(hidden));
        self.logit_cap.map(|cap| (&logits / cap).tanh() * cap).unwrap_or(logits)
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
    post_attention_norm: RMSNorm,
    ffn_norm: RMSNorm,
    #[module(flatten)]
    mlp: Box<dyn Forward>,
    post_ffw_norm: RMSNorm,
}

impl Block {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let mixed = self.attention.forward(&self.attn_norm.forward(x), positions, cache);
        let x = x + self.post_attention_norm.forward(&mixed);
        &x + self.post_ffw_norm.forward(&self.mlp.forward(&self.ffn_norm.forward(&x)))
    }
}
