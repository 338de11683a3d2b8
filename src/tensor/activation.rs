//! Activation functions beyond the basic ones in `pointwise`.

use super::{Int, Scalar, Tensor};
use crate::graph::Unary;

impl Tensor {
    /// `x` where it is positive, and `negative_slope * x` elsewhere. PyTorch's default is 0.01.
    #[track_caller]
    pub fn leaky_relu(&self, negative_slope: impl Scalar) -> Self {
        let slope = negative_slope.number().to_f64() as f32;
        self.floats_only("leaky_relu").unary(Unary::LeakyRelu { slope })
    }

    /// `x` where it is positive, and `alpha * (e^x - 1)` elsewhere. PyTorch's default is 1.
    #[track_caller]
    pub fn elu(&self, alpha: impl Scalar) -> Self {
        let x = self.floats_only("elu");
        x.gt(0).if_else(&x, x.expm1() * alpha).derived_as_elu(&x, alpha.number().to_f64())
    }

    /// `log(1 + e^x)`.
    #[track_caller]
    pub fn softplus(&self) -> Self {
        self.softplus_with(1, 20)
    }

    /// `log(1 + e^(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`.
    #[track_caller]
    pub fn softplus_with(&self, beta: impl Scalar, threshold: impl Scalar) -> Self {
        let x = self.floats_only("softplus");
        let is_plain = beta.number().to_f64() == 1.0;
        if is_plain && threshold.number().to_f64() == 20.0 {
            return x.unary(Unary::Softplus);
        }
        let scaled = if is_plain { x.clone() } else { &x * beta };
        let curve = scaled.exp().log1p();
        let result = scaled.gt(threshold).if_else(&x, if is_plain { curve } else { curve / beta });
        result.derived_as_softplus(&x, beta.number().to_f64(), threshold.number().to_f64())
    }

    /// `x * tanh(softplus(x))`.
    #[track_caller]
    pub fn mish(&self) -> Self {
        let x = self.floats_only("mish");
        (x.softplus().tanh() * &x).derived_as_mish(&x)
    }

    /// `x / 6 + 1 / 2`, limited to `[0, 1]`.
    #[track_caller]
    pub fn hardsigmoid(&self) -> Self {
        self.floats_only("hardsigmoid").unary(Unary::Hardsigmoid)
    }

    /// `x * hardsigmoid(x)`.
    #[track_caller]
    pub fn hardswish(&self) -> Self {
        self.floats_only("hardswish").unary(Unary::Hardswish)
    }

    /// The first half of `dim` times the sigmoid of the second half.
    #[track_caller]
    pub fn glu(&self, dim: impl Int) -> Self {
        let axis = self.existing_axis("glu", dim.int());
        let (x, half) = (self.floats_only("glu"), self.sizes()[axis] / 2);
        assert!(
            2 * half == self.sizes()[axis],
            "glu: dimension {axis} of {:?} cannot be halved",
            self.sizes()
        );
        x.sliced(axis, 0, half) * x.sliced(axis, half, half).sigmoid()
    }
}
