//! PyTorch's derivatives of composed ops, where those of their parts would differ.
//!
//! Each takes the composed result as `self`, and returns it with the formula attached.

use crate::tensor::args::Value;
use crate::{Tensor, keepdim};

impl Tensor {
    /// At a limit, `x` has all of the gradient.
    #[track_caller]
    pub(in crate::tensor) fn derived_as_clamp(self, x: &Self, limits: [&Value; 2]) -> Self {
        if !self.requires_grad() {
            return self;
        }
        let [min, max] = limits.map(|limit| limit.conform(self.dtype(), limit.sizes(), x));
        self.derived_by([x, &min, &max], |g, _, [x, min, max]| {
            [x.ge(min) * x.le(max), x.lt(min) * min.lt(max), x.gt(max) + max.lt(min)]
                .map(|is_chosen| is_chosen.if_else(g, 0.0))
        })
    }

    /// Like [`derived_as_clamp`](Self::derived_as_clamp), for a lower limit alone or an upper one.
    #[track_caller]
    pub(in crate::tensor) fn derived_as_limited(
        self,
        x: &Self,
        limit: &Value,
        is_lower: bool,
    ) -> Self {
        if !self.requires_grad() {
            return self;
        }
        let limit = limit.conform(self.dtype(), limit.sizes(), x);
        self.derived_by([x, &limit], move |g, _, [x, limit]| {
            let (low, high) = if is_lower { (limit, x) } else { (x, limit) };
            [low.le(high), low.gt(high)].map(|is_chosen| is_chosen.if_else(g, 0.0))
        })
    }

    /// Steps have a gradient of zero, and not none.
    #[track_caller]
    pub(in crate::tensor) fn derived_as_sign(self, x: &Self) -> Self {
        self.derived_by([x], |g, _, _| [g.context.repeated_zero(g.sizes())])
    }

    #[track_caller]
    pub(in crate::tensor) fn derived_as_elu(self, x: &Self, alpha: f64) -> Self {
        self.derived_by([x], move |g, _, [x]| [x.le(0.0).if_else(g * alpha * x.exp(), g)])
    }

    #[track_caller]
    pub(in crate::tensor) fn derived_as_softplus(
        self,
        x: &Self,
        beta: f64,
        threshold: f64,
    ) -> Self {
        self.derived_by([x], move |g, _, [x]| {
            let (scaled, grown) = (x * beta, (x * beta).exp());
            [scaled.gt(threshold).if_else(g, g * &grown / (&grown + 1.0))]
        })
    }

    #[track_caller]
    pub(in crate::tensor) fn derived_as_mish(self, x: &Self) -> Self {
        self.derived_by([x], |g, _, [x]| {
            let tanh = x.exp().log1p().tanh();
            [g * (&tanh + x * x.sigmoid() * (1.0 - &tanh * &tanh))]
        })
    }

    #[track_caller]
    pub(in crate::tensor) fn derived_as_std(self, variance: &Self) -> Self {
        self.derived_by([variance], |g, y, _| [y.eq(0.0).if_else(0.0, g / (y * 2.0))])
    }

    /// Here and below, `x` is `[outer, len, inner]` and `self` has reduced its middle.
    #[track_caller]
    pub(in crate::tensor) fn derived_as_logsumexp(self, x: &Self) -> Self {
        self.derived_by([x], |g, y, [x]| [g.beside(x) * (x - y.beside(x)).exp()])
    }

    #[track_caller]
    pub(in crate::tensor) fn derived_as_variance(self, x: &Self, freedom: f64) -> Self {
        self.derived_by([x], move |g, _, [x]| {
            let mean = x.mean(keepdim(1));
            [match freedom {
                0.0 => g.beside(x) * x.eq(mean).if_else(f32::NAN, f32::INFINITY),
                _ => g.beside(x) * (2.0 / freedom) * (x - mean),
            }]
        })
    }

    /// For a finite `p` other than 0 and 1. Zeros get no gradient.
    #[track_caller]
    pub(in crate::tensor) fn derived_as_norm(self, x: &Self, p: f64) -> Self {
        self.derived_by([x], move |g, y, [x]| {
            let (g, y) = (g.beside(x), y.beside(x));
            let steepness = || x.sign() * x.abs().pow(p - 1.0);
            [match p {
                2.0 => g * y.eq(0.0).if_else(0.0, x / y),
                ..1.0 => x.eq(0.0).if_else(0.0, steepness()) * g * y.pow(1.0 - p),
                _ => steepness() * y.eq(0.0).if_else(0.0, g / y.pow(p - 1.0)),
            }]
        })
    }

    fn beside(&self, x: &Self) -> Self {
        self.reshaped(&[x.size(0), 1, x.size(2)])
    }
}
