//! Layers that normalize `[batch, channels, ..]`, with a weight and a bias for each channel.

use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};
use crate::{Context, DType, Tensor};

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

/// [`Tensor::batch_norm`] of images. It always uses the stored statistics, as after `eval()`.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct BatchNorm2d {
    /// `[channels]`, starting as ones.
    pub weight: Tensor,
    /// `[channels]`, starting as zeros.
    pub bias: Tensor,
    /// A buffer of `[channels]`, starting as zeros.
    #[module(buffer)]
    pub running_mean: Tensor,
    /// A buffer of `[channels]`, starting as ones.
    #[module(buffer)]
    pub running_var: Tensor,
    /// Unused, but part of PyTorch's state dict.
    #[module(buffer)]
    num_batches_tracked: Tensor,
    eps: f32,
}

impl BatchNorm2d {
    /// A layer that changes nothing until it is loaded.
    #[track_caller]
    pub fn new(ctx: &Context, channels: usize) -> Self {
        Self {
            weight: ctx.ones(channels),
            bias: ctx.zeros(channels),
            running_mean: ctx.zeros(channels),
            running_var: ctx.ones(channels),
            num_batches_tracked: ctx.new_tensor(DType::I64, ()),
            eps: 1e-5,
        }
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }
}

impl Forward for BatchNorm2d {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        assert!(x.dim() == 4, "BatchNorm2d: shape {:?} is not a batch of images", x.sizes());
        let (weight, bias) = (Some(&self.weight), Some(&self.bias));
        let output = x.batch_norm(&self.running_mean, &self.running_var, weight, bias, self.eps);
        trace::layer(self, x, output)
    }
}
