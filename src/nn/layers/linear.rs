//! The linear layer.

use crate::nn::inspect::trace;
use crate::nn::{Forward, LowRank, Module};
use crate::{Context, Shape, Tensor};

/// `x @ weight.T + bias`, on the last dimension. The weight may be of any float or quantized type.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct Linear {
    /// `[out_features, in_features]`.
    pub weight: Tensor,
    /// `[out_features]`.
    pub bias: Option<Tensor>,
    /// One factor for the product, as files of NVFP4 weights hold.
    pub(crate) scale: Option<Tensor>,
    #[module(flatten)]
    pub(crate) lora: Option<LowRank>,
}

impl Linear {
    /// A layer with a bias, initialised as in PyTorch.
    #[track_caller]
    pub fn new(ctx: &Context, in_features: usize, out_features: usize) -> Self {
        Self {
            weight: initial(ctx, (out_features, in_features), in_features),
            bias: None,
            scale: None,
            lora: None,
        }
        .bias(true)
    }

    /// Whether there is a bias.
    #[track_caller]
    pub fn bias(mut self, bias: bool) -> Self {
        let [outputs, inputs] = self.weight.dims();
        self.bias = bias.then(|| {
            self.bias.take().unwrap_or_else(|| initial(self.weight.context(), outputs, inputs))
        });
        self
    }
}

impl Forward for Linear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let mut y = match &self.scale {
            Some(scale) => (x * scale).linear(&self.weight, self.bias.as_ref()),
            None => x.linear(&self.weight, self.bias.as_ref()),
        };
        if let Some(lora) = &self.lora {
            y += lora.change(x);
        }
        trace::layer(self, x, y)
    }
}

/// PyTorch's default for weights and biases: uniform within `1 / sqrt(fan_in)` of zero.
#[track_caller]
pub(super) fn initial(ctx: &Context, shape: impl Shape, fan_in: usize) -> Tensor {
    let bound = if fan_in == 0 { 0.0 } else { (fan_in as f32).sqrt().recip() };
    ctx.rand(shape) * (2.0 * bound) - bound
}
