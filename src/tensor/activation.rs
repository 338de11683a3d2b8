//! Activation functions beyond the basic ones in `pointwise`.

use super::args::Number;
use super::{Int, Scalar, Tensor};
use crate::DType;
use crate::graph::Unary;

impl Tensor {
    /// `x` where it is positive, and `negative_slope * x` elsewhere. PyTorch's default is 0.01.
    #[track_caller]
    pub fn leaky_relu(&self, negative_slope: impl Scalar) -> Self {
        let slope = negative_slope.number().to_f64() as f32;
        self.floats_only("leaky_relu").unary(Unary::LeakyRelu { slope })
    }

    /// [`leaky_relu`](Self::leaky_relu) of `[batch, channels, ..]`, with the slopes in `weight`: one
    /// for each channel, or one for all.
    #[track_caller]
    pub fn prelu(&self, weight: &Self) -> Self {
        let (x, weight) = (self.floats_only("prelu"), weight.floats_only("prelu"));
        let slopes = match weight.sizes() {
            [] | [1] => weight.reshaped(&[]),
            _ if x.dim() > 1 => weight.per_channel("prelu", x.sizes()),
            sizes => panic!("prelu: a parameter of shape {sizes:?} for 1 channel"),
        };
        x.gt(0).if_else(1.0, slopes) * x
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

    /// `x * sigmoid(1.702 * x)`: the approximation of GELU in CLIP.
    #[track_caller]
    pub fn quick_gelu(&self) -> Self {
        let x = self.floats_only("quick_gelu");
        (&x * 1.702).sigmoid() * x
    }

    /// [`clamp`](Self::clamp), with no gradient at the limits. PyTorch's defaults are -1 and 1.
    #[track_caller]
    pub fn hardtanh(&self, min: impl Scalar, max: impl Scalar) -> Self {
        let [low, high] = [min.number(), max.number()].map(Number::to_f64);
        assert!(low <= high, "hardtanh: the limits {low} and {high} are not in order");
        if !self.dtype().is_floating_point() {
            assert!(self.dtype() != DType::Bool, "hardtanh: not defined for bool tensors");
            return self.clamp(min.number().to_i64(), max.number().to_i64());
        }
        let x = self.float();
        x.clamp(low, high)
            .derived_by([&x], move |g, _, [x]| [(x.le(low) | x.ge(high)).if_else(0.0, g)])
    }

    /// [`relu`](Self::relu), limited to 6.
    #[track_caller]
    pub fn relu6(&self) -> Self {
        self.hardtanh(0, 6)
    }

    /// `log(sigmoid(x))`, computed without overflow.
    #[track_caller]
    pub fn logsigmoid(&self) -> Self {
        let x = self.floats_only("logsigmoid");
        (x.clamp_max(0.0) - (-x.abs()).exp().log1p())
            .derived_by([&x], |g, _, [x]| [g * (-x).sigmoid()])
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
