//! Rust's operators on owned and borrowed tensors.

use std::ops;

use super::args::sealed::TensorOrScalar as _;
use super::{Tensor, TensorOrScalar};
use crate::graph::Binary;

macro_rules! operators {
    ($($trait:ident $method:ident $assign_trait:ident $assign:ident $op:ident,)*) => {$(
        operators!(@one $trait $method $op Tensor);
        operators!(@one $trait $method $op &Tensor);

        /// Rebinds the variable. Other handles keep the old value.
        impl<T: TensorOrScalar> ops::$assign_trait<T> for Tensor {
            #[track_caller]
            fn $assign(&mut self, other: T) {
                *self = self.binary(stringify!($method), Binary::$op, other.value());
            }
        }
    )*};
    (@one $trait:ident $method:ident $op:ident $tensor:ty) => {
        impl<T: TensorOrScalar> ops::$trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                self.binary(stringify!($method), Binary::$op, other.value())
            }
        }
        // One float type and one integer type only, or the type of `(2.0 * x).silu()` is ambiguous.
        operators!(@scalar_first $trait $method $op $tensor, f32);
        operators!(@scalar_first $trait $method $op $tensor, i64);
    };
    (@scalar_first $trait:ident $method:ident $op:ident $tensor:ty, $scalar:ty) => {
        impl ops::$trait<$tensor> for $scalar {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, tensor: $tensor) -> Tensor {
                let tensor: &Tensor = &tensor;
                tensor.combine(stringify!($method), Binary::$op, &self.value(), &tensor.value())
            }
        }
    };
}

operators! {
    Add add AddAssign add_assign Add,
    Sub sub SubAssign sub_assign Sub,
    Mul mul MulAssign mul_assign Mul,
    Div div DivAssign div_assign Div,
    Rem rem RemAssign rem_assign Remainder,
}

impl ops::Neg for Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        Tensor::neg(&self)
    }
}

impl ops::Neg for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        Tensor::neg(self)
    }
}
