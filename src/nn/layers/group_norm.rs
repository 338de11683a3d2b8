//! Group normalization.

use super::affine::affine_module;
use crate::nn::Forward;
use crate::nn::inspect::trace;
use crate::{Context, Tensor};

/// [`Tensor::group_norm`] with a learned weight and bias.
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct GroupNorm {
    /// `[channels]`, starting as ones.
    pub weight: Tensor,
    /// `[channels]`, starting as zeros.
    pub bias: Tensor,
    groups: usize,
    eps: f32,
    affine: bool,
}

affine_module!(GroupNorm, [weight, bias], [groups, eps]);

impl GroupNorm {
    /// Normalizes `channels` in `groups`, which must divide them.
    #[track_caller]
    pub fn new(ctx: &Context, groups: usize, channels: usize) -> Self {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        assert!(divides, "GroupNorm: {groups} groups do not divide {channels} channels");
        Self {
            weight: ctx.ones(channels),
            bias: ctx.zeros(channels),
            groups,
            eps: 1e-5,
            affine: true,
        }
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Whether it has parameters. Without them it has no keys, and ignores its `weight` and `bias`.
    pub fn affine(self, affine: bool) -> Self {
        Self { affine, ..self }
    }
}

impl Forward for GroupNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let [weight, bias] = [&self.weight, &self.bias].map(|own| self.affine.then_some(own));
        trace::layer(self, x, x.group_norm(self.groups, weight, bias, self.eps))
    }
}
