//! Group normalization.

use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};
use crate::{Context, Tensor};

/// [`Tensor::group_norm`] with a learned weight and bias.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct GroupNorm {
    /// `[channels]`, starting as ones.
    pub weight: Tensor,
    /// `[channels]`, starting as zeros.
    pub bias: Tensor,
    groups: usize,
    eps: f32,
}

impl GroupNorm {
    /// Normalizes `channels` in `groups`, which must divide them.
    #[track_caller]
    pub fn new(ctx: &Context, groups: usize, channels: usize) -> Self {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        assert!(divides, "GroupNorm: {groups} groups do not divide {channels} channels");
        Self { weight: ctx.ones(channels), bias: ctx.zeros(channels), groups, eps: 1e-5 }
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }
}

impl Forward for GroupNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        trace::layer(
            self,
            x,
            x.group_norm(self.groups, Some(&self.weight), Some(&self.bias), self.eps),
        )
    }
}
