//! Ops on the bits of integers, in two's complement. On Bool they are the logical ones.

use super::args::Value;
use super::{Tensor, TensorOrScalar};
use crate::DType;
use crate::graph::Binary;

impl Tensor {
    /// The bits that are set in both.
    #[track_caller]
    pub fn bitwise_and(&self, other: impl TensorOrScalar) -> Self {
        let (a, b) = self.bits("bitwise_and", other.value());
        a.binary("bitwise_and", Binary::BitAnd, Value::Tensor(b))
    }

    /// The bits that are set in either.
    #[track_caller]
    pub fn bitwise_or(&self, other: impl TensorOrScalar) -> Self {
        let (a, b) = self.bits("bitwise_or", other.value());
        if a.dtype() == DType::Bool { a | b } else { &a + &b - a.bitwise_and(b) }
    }

    /// The bits that are set in just one.
    #[track_caller]
    pub fn bitwise_xor(&self, other: impl TensorOrScalar) -> Self {
        let (a, b) = self.bits("bitwise_xor", other.value());
        if a.dtype() == DType::Bool { a.ne(b) } else { &a + &b - a.bitwise_and(b) * 2 }
    }

    /// The bits that are not set.
    #[track_caller]
    pub fn bitwise_not(&self) -> Self {
        let (x, _) = self.bits("bitwise_not", Value::Tensor(self.clone()));
        if x.dtype() == DType::Bool { !x } else { -1 - x }
    }

    /// `self << other`. A negative shift, or one past the width, gives 0.
    #[track_caller]
    pub fn bitwise_left_shift(&self, other: impl TensorOrScalar) -> Self {
        let (x, shift) = self.bits("bitwise_left_shift", other.value());
        (&x * self.context.full((), 2).pow(shift.to(DType::I64))).to(x.dtype())
    }

    /// `self >> other`, which keeps the sign. A negative shift counts as one past the width.
    #[track_caller]
    pub fn bitwise_right_shift(&self, other: impl TensorOrScalar) -> Self {
        let (x, shift) = self.bits("bitwise_right_shift", other.value());
        let (wide, shift) = (x.to(DType::I64), shift.to(DType::I64));
        let shifted = wide.floor_divide(self.context.full((), 2).pow(shift.clamp(0, 62)));
        (shift.lt(0) | shift.gt(62)).if_else(wide.clamp(-1, 0), shifted).to(x.dtype())
    }

    /// Both operands in the dtype and the shape of the result.
    #[track_caller]
    fn bits(&self, op: &str, other: Value) -> (Self, Self) {
        let own = Value::Tensor(self.clone());
        let dtype = own.result_dtype(&other);
        assert!(!dtype.is_floating_point(), "{op}: not defined for floats");
        let sizes = super::promote::common_sizes(op, self.sizes(), other.sizes());
        (own.conform(dtype, &sizes, self), other.conform(dtype, &sizes, self))
    }
}
