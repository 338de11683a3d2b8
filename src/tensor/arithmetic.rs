//! Elementwise arithmetic on two operands, which broadcast and promote as in PyTorch.

use super::args::{Number, Value};
use super::promote::{common_sizes, working_dtype};
use super::{Scalar, Tensor, TensorOrScalar};
use crate::DType;
use crate::graph::{Binary, Op, Unary};

impl Tensor {
    /// `self + other`.
    #[track_caller]
    pub fn add(&self, other: impl TensorOrScalar) -> Self {
        self.binary("add", Binary::Add, other.value())
    }

    /// `self - other`.
    #[track_caller]
    pub fn sub(&self, other: impl TensorOrScalar) -> Self {
        self.binary("sub", Binary::Sub, other.value())
    }

    /// `self * other`, element by element.
    #[track_caller]
    pub fn mul(&self, other: impl TensorOrScalar) -> Self {
        self.binary("mul", Binary::Mul, other.value())
    }

    /// `self / other`. Integers give F32.
    #[track_caller]
    pub fn div(&self, other: impl TensorOrScalar) -> Self {
        self.binary("div", Binary::Div, other.value())
    }

    /// `self * factor`.
    #[track_caller]
    pub fn scale(&self, factor: impl Scalar) -> Self {
        self.mul(factor)
    }

    /// Python's `self // other`. An integer division by zero fails the evaluation.
    #[track_caller]
    pub fn floor_divide(&self, other: impl TensorOrScalar) -> Self {
        self.binary("floor_divide", Binary::FloorDiv, other.value())
    }

    /// Python's `self % other`, which takes the sign of `other`.
    #[track_caller]
    pub fn remainder(&self, other: impl TensorOrScalar) -> Self {
        self.binary("remainder", Binary::Remainder, other.value())
    }

    /// `div(rounding_mode="trunc")`: the quotient rounded towards zero, as Rust's integers do.
    #[track_caller]
    pub fn trunc_divide(&self, other: impl TensorOrScalar) -> Self {
        let other = other.value();
        if Value::Tensor(self.clone()).result_dtype(&other) == DType::F32 {
            let (a, b) = (self.float(), other.conform(DType::F32, other.sizes(), self));
            let quotient = a.binary("trunc_divide", Binary::Div, Value::Tensor(b.clone())).trunc();
            return quotient.derived_by([&a, &b], |g, _, _| [g.zeros_like(), g.zeros_like()]);
        }
        let multiple = self - self.binary("trunc_divide", Binary::Fmod, other.clone());
        multiple.binary("trunc_divide", Binary::FloorDiv, other)
    }

    /// Rust's `self % other`, which takes the sign of `self`.
    #[track_caller]
    pub fn fmod(&self, other: impl TensorOrScalar) -> Self {
        self.binary("fmod", Binary::Fmod, other.value())
    }

    /// `log(exp(self) + exp(other))`, computed without overflow.
    #[track_caller]
    pub fn logaddexp(&self, other: &Self) -> Self {
        common_sizes("logaddexp", self.sizes(), other.sizes());
        let (a, b) = (self.floats_only("logaddexp"), other.float());
        // Equal infinities have no difference.
        let gap = a.eq(&b).if_else(0.0, -(&a - &b).abs());
        (a.maximum(&b) + gap.exp().log1p())
            .derived_by([&a, &b], |g, _, [a, b]| [g * (a - b).sigmoid(), g * (b - a).sigmoid()])
    }

    /// `self` to the power of `exponent`.
    #[track_caller]
    pub fn pow(&self, exponent: impl TensorOrScalar) -> Self {
        self.power(exponent.value())
    }

    #[track_caller]
    fn power(&self, exponent: Value) -> Self {
        let Value::Scalar(number) = exponent else {
            return self.binary("pow", Binary::Pow, exponent);
        };
        if !self.dtype().is_floating_point() && number.dtype() != DType::F32 {
            assert!(number.to_i64() >= 0, "pow: integers cannot have a negative exponent");
            return self.binary("pow", Binary::Pow, exponent);
        }
        // PyTorch takes the same short cuts, which shows at the infinities.
        let x = self.float();
        match number.to_f64() {
            1.0 => x,
            2.0 => x.square(),
            3.0 => x.square() * x,
            0.5 => x.sqrt(),
            -0.5 => x.rsqrt(),
            -1.0 => x.reciprocal(),
            _ => x.binary("pow", Binary::Pow, exponent),
        }
    }

    /// `self + weight * (end - self)`, exact at both ends.
    #[track_caller]
    pub fn lerp(&self, end: &Self, weight: impl TensorOrScalar) -> Self {
        let (start, end, weight) = (self.floats_only("lerp"), end.float(), weight.value());
        let weight = weight.conform(DType::F32, weight.sizes(), self);
        let is_near = weight.abs().lt(0.5);
        is_near.if_else(&start, &end) + is_near.if_else(&weight, &weight - 1) * (end - start)
    }

    /// The larger of each two elements, or NaN if either is.
    #[track_caller]
    pub fn maximum(&self, other: impl TensorOrScalar) -> Self {
        self.binary("maximum", Binary::Maximum, other.value())
    }

    /// The smaller of each two elements, or NaN if either is.
    #[track_caller]
    pub fn minimum(&self, other: impl TensorOrScalar) -> Self {
        self.binary("minimum", Binary::Minimum, other.value())
    }

    /// Limits the values to `min` from below, and then to `max` from above.
    #[track_caller]
    pub fn clamp(&self, min: impl TensorOrScalar, max: impl TensorOrScalar) -> Self {
        let (min, max) = (min.value(), max.value());
        if let Some(clamped) = self.clamped_by_scalars(&min, &max) {
            return clamped;
        }
        let raised = self.binary("clamp", Binary::Maximum, min.clone());
        raised.binary("clamp", Binary::Minimum, max.clone()).derived_as_clamp(self, [&min, &max])
    }

    /// Limits the values to `min` from below.
    #[track_caller]
    pub fn clamp_min(&self, min: impl TensorOrScalar) -> Self {
        let min = min.value();
        if let Some(clamped) =
            self.clamped_by_scalars(&min, &Value::Scalar(Number::Float(f64::INFINITY)))
        {
            return clamped;
        }
        self.binary("clamp", Binary::Maximum, min.clone()).derived_as_limited(self, &min, true)
    }

    /// Limits the values to `max` from above.
    #[track_caller]
    pub fn clamp_max(&self, max: impl TensorOrScalar) -> Self {
        let max = max.value();
        if let Some(clamped) =
            self.clamped_by_scalars(&Value::Scalar(Number::Float(-f64::INFINITY)), &max)
        {
            return clamped;
        }
        self.binary("clamp", Binary::Minimum, max.clone()).derived_as_limited(self, &max, false)
    }

    /// [`clamp`](Self::clamp) as one op, if it limits floats by two numbers.
    #[track_caller]
    fn clamped_by_scalars(&self, min: &Value, max: &Value) -> Option<Self> {
        let (Value::Scalar(min), Value::Scalar(max)) = (min, max) else { return None };
        let [min, max] = [min, max].map(|limit| limit.to_f64() as f32);
        if !self.dtype().is_floating_point() || min.is_nan() || max.is_nan() {
            return None;
        }
        Some(self.unary(Unary::Clamp { min, max }))
    }

    #[track_caller]
    pub(super) fn binary(&self, name: &str, op: Binary, other: Value) -> Self {
        self.combine(name, op, &Value::Tensor(self.clone()), &other)
    }

    /// `a op b` in the context of `self`.
    #[track_caller]
    pub(super) fn combine(&self, name: &str, op: Binary, a: &Value, b: &Value) -> Self {
        let sizes = common_sizes(name, a.sizes(), b.sizes());
        let yields_floats = matches!(op, Binary::Div | Binary::Atan2);
        let dtype = if yields_floats { DType::F32 } else { a.result_dtype(b) };
        let (op, working) = match (dtype, op) {
            (DType::Bool, Binary::Add | Binary::Maximum) => (Binary::Maximum, dtype),
            (DType::Bool, Binary::Mul | Binary::Minimum | Binary::BitAnd) => {
                (Binary::Minimum, dtype)
            }
            (DType::Bool, _) => panic!("{name}: not defined for two bool operands"),
            _ => (op, working_dtype(dtype)),
        };
        let inputs = [&a.conform(working, &sizes, self), &b.conform(working, &sizes, self)];
        let result = Self::apply_elementwise(Op::Binary(op), working, inputs);
        if working == dtype { result } else { result.to(dtype) }
    }
}
