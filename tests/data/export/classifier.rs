//! PyTorch's `Classifier`.

use ggml_torch::nn::{
    AvgPool2d, BatchNorm2d, Conv2d, Dropout, Flatten, Forward, Identity, Linear, Module, Sequential,
};
use ggml_torch::{Context, Tensor};

#[derive(Module)]
struct Stage {
    conv: Conv2d,
    norm: BatchNorm2d,
}

impl Stage {
    fn new(ctx: &Context, in_channels: usize, out_channels: usize, stride: usize) -> Self {
        Self {
            conv: Conv2d::new(ctx, in_channels, out_channels, 3)
                .stride(stride)
                .padding(1)
                .bias(false),
            norm: BatchNorm2d::new(ctx, out_channels),
        }
    }
}

impl Forward for Stage {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.norm.forward(&self.conv.forward(x)).relu()
    }
}

#[derive(Module)]
pub struct Classifier {
    stages: Vec<Stage>,
    pool: Sequential,
    head: Linear,
}

impl Classifier {
    /// Its weights are still to be loaded.
    pub fn new(ctx: &Context) -> Self {
        Self {
            stages: vec![Stage::new(ctx, 3, 4, 1), Stage::new(ctx, 4, 8, 2)],
            pool: Sequential::new()
                .append(AvgPool2d::new(2))
                .append(Identity)
                .append(Flatten::new())
                .append(Dropout::new(0.25)),
            head: Linear::new(ctx, 32, 5),
        }
    }
}

impl Forward for Classifier {
    /// - `pixels`: F32 `[a, 3, 8, 8]`.
    fn forward(&self, pixels: &Tensor) -> Tensor {
        let x = self.stages.iter().fold(pixels.clone(), |x, layer| layer.forward(&x));
        self.head.forward(&self.pool.forward(&x))
    }
}
