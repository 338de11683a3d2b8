//! PyTorch's `Decoder`.

use ggml_torch::nn::{Embedding, Forward, Linear, Module};
use ggml_torch::{AttentionOptions, Context, Tensor, s};

#[derive(Module)]
struct Block {
    scale: Tensor,
    qkv: Linear,
    out: Linear,
}

impl Block {
    fn new(ctx: &Context) -> Self {
        Self { scale: ctx.zeros(32), qkv: Linear::new(ctx, 32, 24), out: Linear::new(ctx, 8, 32) }
    }

    fn forward(&self, x: &Tensor, mask: &Tensor) -> Tensor {
        let qkv = self.qkv.forward(&x.rms_norm(32, Some(&self.scale), 1e-6));
        let q = qkv.narrow(2, 0, 8).unflatten(2, (2, 4)).transpose(1, 2);
        let k = qkv.narrow(2, 8, 8).unflatten(2, (2, 4)).transpose(1, 2);
        let v = qkv.narrow(2, 16, 8).unflatten(2, (2, 4)).transpose(1, 2);
        let mixed = q.scaled_dot_product_attention(&k, &v, &AttentionOptions::new().mask(mask));
        x + self.out.forward(&mixed.transpose(1, 2).flatten(2, 3))
    }
}

#[derive(Module)]
pub struct Decoder {
    embed: Embedding,
    #[module(buffer)]
    waves: Tensor,
    blocks: Vec<Block>,
    head: Linear,
}

impl Decoder {
    /// Its weights are still to be loaded.
    pub fn new(ctx: &Context) -> Self {
        let mut model = Self {
            embed: Embedding::new(ctx, 11, 32),
            waves: ctx.zeros((16, 32)),
            blocks: (0..3).map(|_| Block::new(ctx)).collect(),
            head: Linear::new(ctx, 32, 11).bias(false),
        };
        model.head.weight = model.embed.weight.clone();
        model
    }

    /// - `ids`: I64 `[a, b]`, with `b` up to 16.
    /// - `keep`: Bool `[a, b]`.
    pub fn forward(&self, ids: &Tensor, keep: &Tensor) -> (Tensor, Tensor) {
        let ctx = ids.context();
        let mask = keep.index(s![.., None, None]);
        let mask = ctx.full((keep.size(1), keep.size(1)), true).tril(0) & &mask;
        let x = self.embed.forward(ids) + self.waves.index(s![..keep.size(1)]);
        let x = self.blocks.iter().fold(x, |x, layer| layer.forward(&x, &mask));
        let argmax = x.index(s![.., (keep.size(1) / 2) as i64 - 1..]).argmax(-1);
        (self.head.forward(&x), argmax)
    }
}
