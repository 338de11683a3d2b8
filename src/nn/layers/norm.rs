//! Layers that normalize the last dimensions.

use super::affine::affine_module;
use crate::nn::Forward;
use crate::nn::inspect::trace;
use crate::{Context, Shape, Tensor};

/// [`Tensor::layer_norm`] with a learned weight and bias.
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct LayerNorm {
    /// Has the normalized shape, and starts as ones.
    pub weight: Tensor,
    /// Has the normalized shape, and starts as zeros.
    pub bias: Option<Tensor>,
    eps: f32,
    affine: bool,
}

affine_module!(LayerNorm, [weight, bias], [eps]);

impl LayerNorm {
    /// Normalizes the last dimensions, whose sizes are `shape`.
    #[track_caller]
    pub fn new(ctx: &Context, shape: impl Shape) -> Self {
        Self { weight: ctx.ones(shape), bias: None, eps: 1e-5, affine: true }.bias(true)
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Whether there is a bias.
    pub fn bias(mut self, bias: bool) -> Self {
        self.bias = bias.then(|| {
            self.bias.take().unwrap_or_else(|| self.weight.context().zeros(self.weight.sizes()))
        });
        self
    }

    /// Whether it has parameters. Without them it has no keys, and ignores its `weight` and `bias`.
    #[doc(alias = "elementwise_affine")]
    pub fn affine(self, affine: bool) -> Self {
        Self { affine, ..self }
    }
}

impl Forward for LayerNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let [weight, bias] =
            [Some(&self.weight), self.bias.as_ref()].map(|own| own.filter(|_| self.affine));
        trace::layer(self, x, x.layer_norm(self.weight.sizes(), weight, bias, self.eps))
    }
}

/// [`Tensor::rms_norm`] with a learned weight.
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct RMSNorm {
    /// Has the normalized shape, and starts as ones.
    pub weight: Tensor,
    eps: f32,
    affine: bool,
}

affine_module!(RMSNorm, [weight], [eps]);

impl RMSNorm {
    /// Normalizes the last dimensions, whose sizes are `shape`.
    #[track_caller]
    pub fn new(ctx: &Context, shape: impl Shape) -> Self {
        Self { weight: ctx.ones(shape), eps: f32::EPSILON, affine: true }
    }

    /// What is added to the mean square. The default is `f32::EPSILON`, as in PyTorch.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Whether it has parameters. Without them it has no keys, and ignores its `weight`.
    #[doc(alias = "elementwise_affine")]
    pub fn affine(self, affine: bool) -> Self {
        Self { affine, ..self }
    }
}

impl Forward for RMSNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let weight = self.affine.then_some(&self.weight);
        trace::layer(self, x, x.rms_norm(self.weight.sizes(), weight, self.eps))
    }
}
