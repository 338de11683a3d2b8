//! ResNet-50, with random weights.

use ggml_torch::nn::{BatchNorm2d, Conv2d, Forward, Linear, MaxPool2d, Module, Sequential};
use ggml_torch::{Context, Tensor};

fn conv_norm(
    ctx: &Context,
    [inputs, outputs]: [usize; 2],
    kernel: usize,
    stride: usize,
) -> Sequential {
    let conv = Conv2d::new(ctx, inputs, outputs, kernel).stride(stride).padding(kernel / 2);
    Sequential::new().append(conv.bias(false)).append(BatchNorm2d::new(ctx, outputs))
}

#[derive(Module)]
struct Bottleneck {
    shortcut: Option<Sequential>,
    reduce: Sequential,
    mix: Sequential,
    expand: Sequential,
}

impl Bottleneck {
    fn new(ctx: &Context, inputs: usize, outputs: usize, stride: usize) -> Self {
        let width = outputs / 4;
        Self {
            shortcut: (inputs != outputs).then(|| conv_norm(ctx, [inputs, outputs], 1, stride)),
            reduce: conv_norm(ctx, [inputs, width], 1, 1),
            mix: conv_norm(ctx, [width, width], 3, stride),
            expand: conv_norm(ctx, [width, outputs], 1, 1),
        }
    }
}

impl Forward for Bottleneck {
    fn forward(&self, x: &Tensor) -> Tensor {
        let h = self.mix.forward(&self.reduce.forward(x).relu()).relu();
        let shortcut = self.shortcut.as_ref().map_or_else(|| x.clone(), |layer| layer.forward(x));
        (self.expand.forward(&h) + shortcut).relu()
    }
}

#[derive(Module)]
pub struct ResNet50 {
    stem: Sequential,
    pool: MaxPool2d,
    blocks: Vec<Bottleneck>,
    classifier: Linear,
}

impl ResNet50 {
    pub fn new(ctx: &Context) -> Self {
        let (mut blocks, mut inputs) = (Vec::new(), 64);
        for (outputs, depth, stride) in [(256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2)] {
            blocks.push(Bottleneck::new(ctx, inputs, outputs, stride));
            blocks.extend((1..depth).map(|_| Bottleneck::new(ctx, outputs, outputs, 1)));
            inputs = outputs;
        }
        Self {
            stem: conv_norm(ctx, [3, 64], 7, 2),
            pool: MaxPool2d::new(3).stride(2).padding(1),
            blocks,
            classifier: Linear::new(ctx, inputs, 1000),
        }
    }
}

impl Forward for ResNet50 {
    fn forward(&self, pixels: &Tensor) -> Tensor {
        let x = self.pool.forward(&self.stem.forward(pixels).relu());
        let x = self.blocks.iter().fold(x, |x, block| block.forward(&x));
        self.classifier.forward(&x.adaptive_avg_pool2d(1).flatten(1, 3))
    }
}
