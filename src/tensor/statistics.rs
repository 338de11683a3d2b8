//! Reductions that are composed from others: spreads, norms and `logsumexp`.

use super::promote::common_sizes;
use super::reduce::Grouped;
use super::{Axes, Int, Scalar, Tensor, keepdim};

impl Tensor {
    /// The variance over `dims`, divided by one less than the count, as is PyTorch's default.
    #[track_caller]
    pub fn var(&self, dims: impl Axes) -> Self {
        self.var_with(dims, 1)
    }

    /// The variance over `dims`, divided by `count - correction`. 0 is `unbiased=False`.
    #[track_caller]
    pub fn var_with(&self, dims: impl Axes, correction: impl Scalar) -> Self {
        let grouped = self.floats_only("var").group("var", dims.axes());
        grouped.variance(correction.number().to_f64())
    }

    /// The square root of [`var`](Self::var).
    #[track_caller]
    pub fn std(&self, dims: impl Axes) -> Self {
        self.std_with(dims, 1)
    }

    /// The square root of [`var_with`](Self::var_with).
    #[track_caller]
    pub fn std_with(&self, dims: impl Axes, correction: impl Scalar) -> Self {
        let Grouped { tensor: x, sizes } = self.floats_only("std").group("std", dims.axes());
        // PyTorch squares in f64. Here huge values shrink first, by a power of two.
        let shrink = x.abs().gt(1e15).any(keepdim(1)).if_else(2f64.powi(-80), 1.0);
        let shrunk = Grouped { tensor: x * &shrink, sizes: sizes.clone() };
        let variance = shrunk.variance(correction.number().to_f64());
        variance.sqrt().derived_as_std(&variance) / shrink.reshaped(&sizes)
    }

    /// `log(sum(exp(x)))` over `dims`, computed without overflow.
    #[track_caller]
    pub fn logsumexp(&self, dims: impl Axes) -> Self {
        let Grouped { tensor: x, sizes } = self.float().group("logsumexp", dims.axes());
        if x.numel() == 0 {
            return self.context.full(&sizes[..], f32::NEG_INFINITY);
        }
        let largest = x.amax(keepdim(1));
        let shift = largest.masked_fill(&largest.isinf(), 0);
        ((&x - &shift).exp().sum(keepdim(1)).log() + shift)
            .derived_as_logsumexp(&x)
            .reshaped(&sizes)
    }

    /// The vector norm of order `p` over `dims`: 2 is Euclid's, and 0 and the infinities work too.
    #[track_caller]
    pub fn norm(&self, p: impl Scalar, dims: impl Axes) -> Self {
        let Grouped { tensor: x, sizes } = self.floats_only("norm").group("norm", dims.axes());
        let norm = match p.number().to_f64() {
            0.0 => x.ne(0).float().sum(1),
            1.0 => x.abs().sum(1),
            2.0 if x.size(1) != 1 => x.square().sum(1).sqrt().derived_as_norm(&x, 2.0),
            f64::INFINITY => x.abs().amax(1),
            f64::NEG_INFINITY => x.abs().amin(1),
            p if x.size(1) == 1 => x.abs().derived_as_norm(&x, p),
            p => x.abs().pow(p).sum(1).pow(p.recip()).derived_as_norm(&x, p),
        };
        norm.reshaped(&sizes)
    }

    /// `F.normalize`: scales the vectors along `dim` to length 1. Zero vectors stay as they are.
    #[track_caller]
    pub fn normalize(&self, dim: impl Int) -> Self {
        self.normalize_with(2, dim, 1e-12)
    }

    /// Divides by the [`norm`](Self::norm) of order `p` along `dim`, or by `eps` if that is larger.
    #[track_caller]
    pub fn normalize_with(&self, p: impl Scalar, dim: impl Int, eps: f32) -> Self {
        self / self.norm(p, keepdim([dim])).clamp_min(eps)
    }

    /// The cosine of the angles between the vectors along `dim`. The two broadcast.
    #[track_caller]
    pub fn cosine_similarity(&self, other: &Self, dim: impl Int) -> Self {
        self.cosine_similarity_with(other, dim, 1e-8)
    }

    /// [`cosine_similarity`](Self::cosine_similarity), taking each length as at least `eps`.
    #[track_caller]
    pub fn cosine_similarity_with(&self, other: &Self, dim: impl Int, eps: f32) -> Self {
        let sizes = common_sizes("cosine_similarity", self.sizes(), other.sizes());
        let (a, b) = (self.float().broadcast(&sizes), other.float().broadcast(&sizes));
        (a.normalize_with(2, dim, eps) * b.normalize_with(2, dim, eps)).sum([dim])
    }
}

impl Grouped {
    #[track_caller]
    fn variance(self, correction: f64) -> Tensor {
        let Self { tensor: x, sizes } = self;
        let freedom = (x.sizes()[1] as f64 - correction).max(0.0);
        ((&x - x.mean(keepdim(1))).square().sum(1) / freedom)
            .derived_as_variance(&x, freedom)
            .reshaped(&sizes)
    }
}
