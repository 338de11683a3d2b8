//! The encoder of `openai/whisper-tiny`, and `facebook/dinov2-small`, with random weights.

use ggml_torch::nn::{Conv1d, Conv2d, Forward, LayerNorm, Linear, Module, MultiheadAttention};
use ggml_torch::{AttentionOptions, Context, Tensor};

const WIDTH: usize = 384;
const HEADS: usize = 6;

#[derive(Module)]
struct Layer {
    norm1: LayerNorm,
    attention: MultiheadAttention,
    norm2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    /// DINOv2 scales what it adds to the residual stream.
    scale1: Option<Tensor>,
    scale2: Option<Tensor>,
}

impl Layer {
    fn new(ctx: &Context, is_scaled: bool) -> Self {
        Self {
            norm1: LayerNorm::new(ctx, WIDTH),
            attention: MultiheadAttention::new(ctx, WIDTH, HEADS),
            norm2: LayerNorm::new(ctx, WIDTH),
            fc1: Linear::new(ctx, WIDTH, 4 * WIDTH),
            fc2: Linear::new(ctx, 4 * WIDTH, WIDTH),
            scale1: is_scaled.then(|| ctx.ones(WIDTH)),
            scale2: is_scaled.then(|| ctx.ones(WIDTH)),
        }
    }
}

impl Forward for Layer {
    fn forward(&self, x: &Tensor) -> Tensor {
        let scaled = |y: Tensor, scale: &Option<Tensor>| match scale {
            Some(scale) => y * scale,
            None => y,
        };
        let h = self.norm1.forward(x);
        let mixed = self.attention.forward(&h, &h, &h, &AttentionOptions::new());
        let x = scaled(mixed, &self.scale1) + x;
        let h = self.fc1.forward(&self.norm2.forward(&x)).gelu();
        scaled(self.fc2.forward(&h), &self.scale2) + x
    }
}

#[derive(Module)]
pub struct WhisperEncoder {
    conv1: Conv1d,
    conv2: Conv1d,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: LayerNorm,
}

impl WhisperEncoder {
    pub fn new(ctx: &Context) -> Self {
        Self {
            conv1: Conv1d::new(ctx, 80, WIDTH, 3).padding(1),
            conv2: Conv1d::new(ctx, WIDTH, WIDTH, 3).stride(2).padding(1),
            positions: ctx.randn((1500, WIDTH)),
            layers: (0..4).map(|_| Layer::new(ctx, false)).collect(),
            norm: LayerNorm::new(ctx, WIDTH),
        }
    }
}

impl Forward for WhisperEncoder {
    /// From 30 seconds as `[batch, 80, 3000]`.
    fn forward(&self, mel: &Tensor) -> Tensor {
        let x = self.conv2.forward(&self.conv1.forward(mel).gelu()).gelu();
        let x = x.transpose(1, 2) + &self.positions;
        self.norm.forward(&self.layers.iter().fold(x, |x, layer| layer.forward(&x)))
    }
}

#[derive(Module)]
pub struct Dinov2 {
    projection: Conv2d,
    cls_token: Tensor,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: LayerNorm,
}

impl Dinov2 {
    pub fn new(ctx: &Context) -> Self {
        Self {
            projection: Conv2d::new(ctx, 3, WIDTH, 14).stride(14),
            cls_token: ctx.randn((1, 1, WIDTH)),
            positions: ctx.randn((1, 257, WIDTH)),
            layers: (0..12).map(|_| Layer::new(ctx, true)).collect(),
            norm: LayerNorm::new(ctx, WIDTH),
        }
    }
}

impl Forward for Dinov2 {
    /// From `[batch, 3, 224, 224]`.
    fn forward(&self, pixels: &Tensor) -> Tensor {
        let patches = self.projection.forward(pixels).flatten(2, 3).transpose(1, 2);
        let cls_tokens = self.cls_token.expand((pixels.size(0), -1, -1));
        let x = Tensor::cat(&[cls_tokens, patches], 1) + &self.positions;
        self.norm.forward(&self.layers.iter().fold(x, |x, layer| layer.forward(&x)))
    }
}
