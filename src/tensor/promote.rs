//! PyTorch's type promotion and broadcasting, for ops with several operands.

use super::Tensor;
use super::args::Value;
use crate::DType;
use crate::layout::{Dims, broadcast_sizes};

/// Bool, then integers, then floats.
fn kind(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_floating_point())
}

/// The dtype that holds both. Any floats give F32.
pub(super) fn promote(a: DType, b: DType) -> DType {
    match (a, b) {
        _ if a.is_floating_point() || b.is_floating_point() => DType::F32,
        (DType::I64, _) | (_, DType::I64) => DType::I64,
        (DType::I32, _) | (_, DType::I32) => DType::I32,
        _ => DType::Bool,
    }
}

/// The dtype that kernels compute `dtype` in.
pub(super) fn working_dtype(dtype: DType) -> DType {
    if dtype.is_floating_point() { DType::F32 } else { DType::I64 }
}

impl Value {
    fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Scalar(number) => number.dtype(),
        }
    }

    pub(super) fn sizes(&self) -> &[usize] {
        match self {
            Self::Tensor(tensor) => tensor.sizes(),
            Self::Scalar(_) => &[],
        }
    }

    /// A scalar yields to a tensor of rank 0, and that to any other, unless its kind is higher.
    fn standing(&self) -> (u8, u8) {
        let weight = match self {
            Self::Tensor(tensor) => 1 + u8::from(tensor.dim() > 0),
            Self::Scalar(_) => 0,
        };
        (kind(self.dtype()), weight)
    }

    /// The dtype of arithmetic on both.
    pub(super) fn result_dtype(&self, other: &Self) -> DType {
        match self.standing().cmp(&other.standing()) {
            std::cmp::Ordering::Less => promote(other.dtype(), DType::Bool),
            std::cmp::Ordering::Equal => promote(self.dtype(), other.dtype()),
            std::cmp::Ordering::Greater => promote(self.dtype(), DType::Bool),
        }
    }

    /// A tensor of `dtype` and `sizes`. A scalar joins the context of `beside`.
    #[track_caller]
    pub(super) fn conform(&self, dtype: DType, sizes: &[usize], beside: &Tensor) -> Tensor {
        match self {
            Self::Tensor(tensor) if tensor.dtype() == dtype => tensor.broadcast(sizes),
            Self::Tensor(tensor) => tensor.to(dtype).broadcast(sizes),
            Self::Scalar(number) => beside.context.scalar(*number, dtype).broadcast(sizes),
        }
    }
}

/// The sizes that `a` and `b` broadcast to.
#[track_caller]
pub(super) fn common_sizes(op: &str, a: &[usize], b: &[usize]) -> Dims {
    match broadcast_sizes(a, b) {
        Some(sizes) => sizes,
        None => panic!("{op}: shapes {a:?} and {b:?} do not broadcast"),
    }
}
