//! Logic on Bool tensors, and tests for NaN and infinity. Any value but zero counts as true.

use std::ops;

use super::args::{Number, Value};
use super::{Axes, Scalar, Tensor, TensorOrScalar};
use crate::DType::Bool;
use crate::graph::{Binary, Reduction};

impl Tensor {
    /// Where both are true. For Bool tensors, `a & b` is the same.
    #[track_caller]
    pub fn logical_and(&self, other: impl TensorOrScalar) -> Self {
        self.to(Bool).binary("logical_and", Binary::Minimum, truth(other.value()))
    }

    /// Where either is true. For Bool tensors, `a | b` is the same.
    #[track_caller]
    pub fn logical_or(&self, other: impl TensorOrScalar) -> Self {
        self.to(Bool).binary("logical_or", Binary::Maximum, truth(other.value()))
    }

    /// Where just one of the two is true.
    #[track_caller]
    pub fn logical_xor(&self, other: impl TensorOrScalar) -> Self {
        let other = truth(other.value());
        let sizes = super::promote::common_sizes("logical_xor", self.sizes(), other.sizes());
        self.to(Bool).ne(other.conform(Bool, &sizes, self))
    }

    /// Where it is false. For a Bool tensor, `!a` is the same.
    #[track_caller]
    pub fn logical_not(&self) -> Self {
        self.to(Bool).if_else(false, true)
    }

    /// Whether all elements over `dims` are true, as Bool.
    #[track_caller]
    pub fn all(&self, dims: impl Axes) -> Self {
        self.quantify("all", Reduction::Min, dims)
    }

    /// Whether any element over `dims` is true, as Bool.
    #[track_caller]
    pub fn any(&self, dims: impl Axes) -> Self {
        self.quantify("any", Reduction::Max, dims)
    }

    #[track_caller]
    fn quantify(&self, name: &str, op: Reduction, dims: impl Axes) -> Self {
        if dims.is_empty_list() {
            self.to(Bool)
        } else if self.numel() == 0 {
            self.context.full(&self.group(name, dims.axes()).sizes[..], op == Reduction::Min)
        } else {
            self.to(Bool).reduce(name, op, dims.axes())
        }
    }

    /// Where the value is NaN, as Bool.
    #[track_caller]
    pub fn isnan(&self) -> Self {
        let x = self.float();
        x.ne(&x)
    }

    /// Where the value is infinite, as Bool.
    #[track_caller]
    pub fn isinf(&self) -> Self {
        self.float().abs().eq(f32::INFINITY)
    }

    /// Where the value is neither NaN nor infinite, as Bool.
    #[track_caller]
    pub fn isfinite(&self) -> Self {
        self.float().abs().lt(f32::INFINITY)
    }

    /// Replaces NaN with zero, and the infinities with the largest and smallest `f32`.
    #[track_caller]
    pub fn nan_to_num(&self) -> Self {
        self.nan_to_num_with(0, f32::MAX, f32::MIN)
    }

    /// Replaces NaN and the two infinities with the given values.
    #[track_caller]
    pub fn nan_to_num_with(
        &self,
        nan: impl Scalar,
        posinf: impl Scalar,
        neginf: impl Scalar,
    ) -> Self {
        if !self.dtype().is_floating_point() {
            return self.clone();
        }
        let x = self.float();
        x.masked_fill(&x.isnan(), nan)
            .masked_fill(&x.eq(f32::INFINITY), posinf)
            .masked_fill(&x.eq(f32::NEG_INFINITY), neginf)
    }

    /// Python's `&`, `|` and `~` work on the bits of integers, so ours refuse them.
    #[track_caller]
    fn bools_only(&self, operator: &str) -> &Self {
        assert!(
            self.dtype() == Bool,
            "`{operator}` expects bool, but a tensor is {}",
            self.dtype()
        );
        self
    }
}

#[track_caller]
fn truth(value: Value) -> Value {
    match value {
        Value::Tensor(tensor) => Value::Tensor(tensor.to(Bool)),
        Value::Scalar(number) => Value::Scalar(Number::Bool(number.to_f64() != 0.0)),
    }
}

macro_rules! operators {
    ($($tensor:ty),*) => {$(
        operators!(@binary $tensor, BitAnd bitand logical_and "&");
        operators!(@binary $tensor, BitOr bitor logical_or "|");

        impl ops::Not for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn not(self) -> Tensor {
                self.bools_only("!").logical_not()
            }
        }
    )*};
    (@binary $tensor:ty, $trait:ident $method:ident $op:ident $symbol:literal) => {
        impl<T: std::borrow::Borrow<Tensor>> ops::$trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                self.bools_only($symbol).$op(other.borrow().bools_only($symbol))
            }
        }
    };
}

operators!(Tensor, &Tensor);
