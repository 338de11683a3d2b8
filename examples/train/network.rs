//! A small Llama over bytes. Its fields have llama.cpp's names, so any GGUF reader can run it.

use ggml_torch::model::CausalLm;
use ggml_torch::nn::{Embedding, Forward, KvCache, LayerCache, Linear, Module, RMSNorm};
use ggml_torch::{Context, Pairing, RopeConfig, Tensor, s};

/// Every byte, and four more tokens.
pub const VOCAB: usize = 260;
pub const WIDTH: usize = 128;
pub const HIDDEN: usize = 384;
pub const HEADS: usize = 4;
pub const LAYERS: usize = 4;
pub const CONTEXT: usize = 128;
pub const ROPE_BASE: f32 = 10_000.0;
pub const EPS: f32 = 1e-5;

#[derive(Module)]
struct Block {
    attn_norm: RMSNorm,
    attn_q: Linear,
    attn_k: Linear,
    attn_v: Linear,
    attn_output: Linear,
    ffn_norm: RMSNorm,
    ffn_gate: Linear,
    ffn_up: Linear,
    ffn_down: Linear,
    rope: RopeConfig,
}

impl Block {
    fn new(ctx: &Context) -> Self {
        let linear = |from, to| Linear::new(ctx, from, to).bias(false);
        Self {
            attn_norm: RMSNorm::new(ctx, WIDTH).eps(EPS),
            attn_q: linear(WIDTH, WIDTH),
            attn_k: linear(WIDTH, WIDTH),
            attn_v: linear(WIDTH, WIDTH),
            attn_output: linear(WIDTH, WIDTH),
            ffn_norm: RMSNorm::new(ctx, WIDTH).eps(EPS),
            ffn_gate: linear(WIDTH, HIDDEN),
            ffn_up: linear(WIDTH, HIDDEN),
            ffn_down: linear(HIDDEN, WIDTH),
            rope: RopeConfig::new(Pairing::Interleaved, WIDTH / HEADS, ROPE_BASE),
        }
    }

    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [b, t, _] = x.dims();
        let heads = |y: Tensor| y.reshape((b, t, HEADS, -1)).transpose(1, 2);

        let h = self.attn_norm.forward(x);
        let q = heads(self.attn_q.forward(&h)).rope(positions, &self.rope);
        let k = heads(self.attn_k.forward(&h)).rope(positions, &self.rope);
        let v = heads(self.attn_v.forward(&h));
        let mixed = cache.attend(&q, &k, &v).transpose(1, 2).reshape((b, t, -1));
        let x = x + self.attn_output.forward(&mixed);

        let h = self.ffn_norm.forward(&x);
        x + self.ffn_down.forward(&(self.ffn_gate.forward(&h).silu() * self.ffn_up.forward(&h)))
    }
}

#[derive(Module)]
pub struct Transformer {
    token_embd: Embedding,
    blk: Vec<Block>,
    output_norm: RMSNorm,
    output: Linear,
}

impl Transformer {
    pub fn new(ctx: &Context) -> Self {
        Self {
            token_embd: Embedding::new(ctx, VOCAB, WIDTH),
            blk: (0..LAYERS).map(|_| Block::new(ctx)).collect(),
            output_norm: RMSNorm::new(ctx, WIDTH).eps(EPS),
            output: Linear::new(ctx, WIDTH, VOCAB).bias(false),
        }
    }

    /// How badly each token of `windows`, which is `[batch, time]`, predicts the next.
    pub fn loss(&self, windows: &Tensor) -> Tensor {
        let (tokens, next) = (windows.index(s![.., ..-1]), windows.index(s![.., 1..]));
        let positions = tokens.context().arange(tokens.size(1)).expand_as(&tokens);
        let logits = self.logits(&self.forward(&tokens, &positions, &mut KvCache::new()));
        logits.flatten(0, 1).cross_entropy(&next.flatten(0, 1))
    }
}

impl CausalLm for Transformer {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let mut x = self.token_embd.forward(tokens);
        for (index, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, positions, cache.layer(index));
        }
        x
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        self.output.forward(&self.output_norm.forward(hidden))
    }

    fn vocab_size(&self) -> usize {
        VOCAB
    }

    fn context_length(&self) -> usize {
        CONTEXT
    }
}
