//! The activation with learned slopes.

use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};
use crate::{Context, Tensor};

/// [`Tensor::prelu`] with learned slopes.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct PReLU {
    /// `[num_parameters]`.
    pub weight: Tensor,
}

impl PReLU {
    /// `num_parameters` is 1, or the number of channels.
    #[track_caller]
    pub fn new(ctx: &Context, num_parameters: usize) -> Self {
        Self { weight: ctx.full(num_parameters, 0.25) }
    }

    /// What the slopes start as. The default is 0.25.
    #[track_caller]
    pub fn init(self, slope: f32) -> Self {
        Self { weight: self.weight.full_like(slope) }
    }
}

impl Forward for PReLU {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        trace::layer(self, x, x.prelu(&self.weight))
    }
}
