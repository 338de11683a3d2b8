//! Comparisons, and choosing by them.

use super::args::Value;
use super::promote::{common_sizes, working_dtype};
use super::{Int, Tensor, TensorOrScalar};
use crate::DType;
use crate::graph::{Comparison, Op};

macro_rules! comparisons {
    ($($(#[$doc:meta])* $name:ident $op:ident $swapped:literal,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl TensorOrScalar) -> Self {
            self.compare(stringify!($name), Comparison::$op, $swapped, other.value())
        }
    )*};
}

impl Tensor {
    comparisons! {
        /// Where `self == other`, as Bool. The `==` operator compares whole tensors.
        eq Eq false,
        /// Where `self != other`, as Bool.
        ne Ne false,
        /// Where `self < other`, as Bool.
        lt Lt false,
        /// Where `self <= other`, as Bool.
        le Le false,
        /// Where `self > other`, as Bool.
        gt Lt true,
        /// Where `self >= other`, as Bool.
        ge Le true,
    }

    #[track_caller]
    fn compare(&self, name: &str, op: Comparison, swapped: bool, other: Value) -> Self {
        let (own, sizes) =
            (Value::Tensor(self.clone()), common_sizes(name, self.sizes(), other.sizes()));
        let dtype = working_dtype(own.result_dtype(&other));
        let (a, b) = (own.conform(dtype, &sizes, self), other.conform(dtype, &sizes, self));
        Self::apply(
            Op::Compare(op),
            DType::Bool,
            &sizes,
            &if swapped { [&b, &a] } else { [&a, &b] },
        )
    }

    /// `torch.where(self, yes, no)`: `yes` where this Bool tensor is true, and `no` elsewhere.
    #[track_caller]
    #[doc(alias = "where")]
    pub fn if_else(&self, yes: impl TensorOrScalar, no: impl TensorOrScalar) -> Self {
        let (yes, no) = (yes.value(), no.value());
        self.choose("if_else", yes.result_dtype(&no), &yes, &no)
    }

    /// Puts `value`, a scalar or a tensor of rank 0, where the Bool `mask` is true.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: impl TensorOrScalar) -> Self {
        let (value, own) = (value.value(), self.unquantized());
        assert!(
            value.sizes().is_empty(),
            "masked_fill: the value has shape {:?}, not rank 0",
            value.sizes()
        );
        mask.choose("masked_fill", own.dtype(), &value, &Value::Tensor(own))
    }

    #[track_caller]
    pub(super) fn choose(&self, name: &str, dtype: DType, yes: &Value, no: &Value) -> Self {
        assert!(self.dtype() == DType::Bool, "{name}: the condition is {}, not bool", self.dtype());
        let sizes = common_sizes(name, self.sizes(), &common_sizes(name, yes.sizes(), no.sizes()));
        let (yes, no) = (yes.conform(dtype, &sizes, self), no.conform(dtype, &sizes, self));
        Self::apply(Op::Where, dtype, &sizes, &[&self.broadcast(&sizes), &yes, &no])
    }

    /// The causal mask on scores: in each matrix, row `i` gets -inf after column `past + i`.
    #[track_caller]
    pub fn diag_mask_inf(&self, past: impl Int) -> Self {
        self.float()
            .masked_fill(&self.above_diagonal("diag_mask_inf", past.int()), f32::NEG_INFINITY)
    }

    /// Like [`diag_mask_inf`](Self::diag_mask_inf), with zeros.
    #[track_caller]
    pub fn diag_mask_zero(&self, past: impl Int) -> Self {
        self.masked_fill(&self.above_diagonal("diag_mask_zero", past.int()), 0)
    }

    /// For the matrices of `self`, where `column - row > diagonal`.
    #[track_caller]
    pub(super) fn above_diagonal(&self, op: &str, diagonal: i64) -> Self {
        let &[.., rows, columns] = self.sizes() else {
            panic!("{op}: expected at least 2 dimensions, but the shape is {:?}", self.sizes());
        };
        let first = diagonal.clamp(-(rows as i64), columns as i64);
        self.context
            .arange(columns)
            .gt(self.context.arange(first..first + rows as i64).unsqueeze(1))
    }
}
