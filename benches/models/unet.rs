//! A small U-Net, which halves its images twice.

use ggml_torch::nn::{Conv2d, ConvTranspose2d, Forward, GroupNorm, MaxPool2d, Module};
use ggml_torch::{Context, Tensor};

#[derive(Module)]
struct Block {
    conv1: Conv2d,
    norm1: GroupNorm,
    conv2: Conv2d,
    norm2: GroupNorm,
}

impl Block {
    fn new(ctx: &Context, inputs: usize, outputs: usize) -> Self {
        let [conv1, conv2] =
            [inputs, outputs].map(|from| Conv2d::new(ctx, from, outputs, 3).padding(1));
        let [norm1, norm2] = [(); 2].map(|()| GroupNorm::new(ctx, 8, outputs));
        Self { conv1, norm1, conv2, norm2 }
    }
}

impl Forward for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.norm1.forward(&self.conv1.forward(x)).silu();
        self.norm2.forward(&self.conv2.forward(&x)).silu()
    }
}

#[derive(Module)]
pub struct UNet {
    down: Vec<Block>,
    pool: MaxPool2d,
    middle: Block,
    grow: Vec<ConvTranspose2d>,
    up: Vec<Block>,
    head: Conv2d,
}

impl UNet {
    /// The outermost level has `width` channels.
    pub fn new(ctx: &Context, width: usize) -> Self {
        let widths = [2 * width, width];
        Self {
            down: vec![Block::new(ctx, 3, width), Block::new(ctx, width, 2 * width)],
            pool: MaxPool2d::new(2),
            middle: Block::new(ctx, 2 * width, 4 * width),
            grow: widths
                .map(|width| ConvTranspose2d::new(ctx, 2 * width, width, 2).stride(2))
                .into(),
            up: widths.map(|width| Block::new(ctx, 2 * width, width)).into(),
            head: Conv2d::new(ctx, width, 3, 1),
        }
    }
}

impl Forward for UNet {
    fn forward(&self, images: &Tensor) -> Tensor {
        let (mut x, mut skips) = (images.clone(), Vec::new());
        for block in &self.down {
            let skip = block.forward(&x);
            x = self.pool.forward(&skip);
            skips.push(skip);
        }
        x = self.middle.forward(&x);
        for ((grow, block), skip) in self.grow.iter().zip(&self.up).zip(skips.into_iter().rev()) {
            x = block.forward(&Tensor::cat(&[grow.forward(&x), skip], 1));
        }
        self.head.forward(&x)
    }
}
