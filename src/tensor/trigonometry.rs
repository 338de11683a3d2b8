//! The trigonometric and hyperbolic functions that are composed from others. All give F32.

use std::f32::consts::LN_2;

use super::{Tensor, TensorOrScalar};
use crate::graph::Binary;

/// From here on `sqrt(x * x + 1)` rounds to `x`, and the square would soon overflow.
const LARGE: f32 = 1e9;

impl Tensor {
    /// The tangent, of radians.
    #[track_caller]
    pub fn tan(&self) -> Self {
        let x = self.float();
        (x.sin() / x.cos()).derived_by([&x], |g, y, _| [g * (y * y + 1.0)])
    }

    /// The inverse sine, in radians.
    #[track_caller]
    pub fn asin(&self) -> Self {
        let x = self.float();
        x.atan2(x.other_leg()).derived_by([&x], |g, _, [x]| [g / x.other_leg()])
    }

    /// The inverse cosine, in radians.
    #[track_caller]
    pub fn acos(&self) -> Self {
        let x = self.float();
        x.other_leg().atan2(&x).derived_by([&x], |g, _, [x]| [-g / x.other_leg()])
    }

    /// `sqrt(1 - x * x)`, accurate near 1.
    #[track_caller]
    fn other_leg(&self) -> Self {
        ((1.0 - self) * (self + 1.0)).sqrt()
    }

    /// The inverse tangent, in radians.
    #[track_caller]
    pub fn atan(&self) -> Self {
        self.atan2(1.0)
    }

    /// The angle of the point `(other, self)`, from -π to π.
    #[track_caller]
    pub fn atan2(&self, other: impl TensorOrScalar) -> Self {
        self.binary("atan2", Binary::Atan2, other.value())
    }

    /// The hyperbolic sine.
    #[track_caller]
    pub fn sinh(&self) -> Self {
        let x = self.float();
        ((x.expm1() - (-&x).expm1()) * 0.5).derived_by([&x], |g, _, [x]| [g * x.cosh()])
    }

    /// The hyperbolic cosine.
    #[track_caller]
    pub fn cosh(&self) -> Self {
        let x = self.float();
        ((x.exp() + (-&x).exp()) * 0.5).derived_by([&x], |g, _, [x]| [g * x.sinh()])
    }

    /// The inverse hyperbolic sine.
    #[track_caller]
    pub fn asinh(&self) -> Self {
        let x = self.float();
        let (size, square) = (x.abs(), x.square());
        let moderate = (&size + &square / ((&square + 1.0).sqrt() + 1.0)).log1p();
        let result = size.gt(LARGE).if_else(size.log() + LN_2, moderate);
        let result = x.lt(0.0).if_else(-&result, &result);
        result.derived_by([&x], |g, _, [x]| [g * (x * x + 1.0).rsqrt()])
    }

    /// The inverse hyperbolic cosine.
    #[track_caller]
    pub fn acosh(&self) -> Self {
        let x = self.float();
        let above = &x - 1.0;
        let moderate = (&above + above.sqrt() * (&x + 1.0).sqrt()).log1p();
        let result = x.gt(LARGE).if_else(x.log() + LN_2, moderate);
        result.derived_by([&x], |g, _, [x]| [g * (x * x - 1.0).rsqrt()])
    }

    /// The inverse hyperbolic tangent.
    #[track_caller]
    pub fn atanh(&self) -> Self {
        let x = self.float();
        ((x.log1p() - (-&x).log1p()) * 0.5).derived_by([&x], |g, _, [x]| [g / (1.0 - x * x)])
    }
}
