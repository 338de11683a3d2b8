//! Functions of each element alone.

use super::Tensor;
use crate::DType;
use crate::graph::{Op, Unary};

/// Declares functions that give F32 for every dtype.
macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Self {
            self.unary(Unary::$op)
        }
    )*};
}

/// Declares functions that leave integers as they are.
macro_rules! roundings {
    ($($(#[$doc:meta])* $name:ident $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Self {
            if self.is_integer(stringify!($name)) { self.clone() } else { self.unary(Unary::$op) }
        }
    )*};
}

impl Tensor {
    float_functions! {
        /// The square root.
        sqrt Sqrt,
        /// `1 / sqrt(x)`.
        rsqrt Rsqrt,
        /// `e^x`.
        exp Exp,
        /// `e^x - 1`, accurate near 0.
        expm1 Expm1,
        /// The natural logarithm.
        log Log,
        /// The logarithm to base 2.
        log2 Log2,
        /// The logarithm to base 10.
        log10 Log10,
        /// `log(1 + x)`, accurate near 0.
        log1p Log1p,
        /// The sine, of radians.
        sin Sin,
        /// The cosine, of radians.
        cos Cos,
        /// The hyperbolic tangent.
        tanh Tanh,
        /// The error function.
        erf Erf,
        /// `1 / (1 + e^-x)`.
        sigmoid Sigmoid,
        /// `x * sigmoid(x)`, also called swish.
        silu Silu,
        /// The exact GELU, which is PyTorch's default and transformers' `gelu`.
        gelu Gelu,
        /// GELU with `approximate="tanh"`: transformers' `gelu_new` and `gelu_pytorch_tanh`.
        gelu_tanh GeluTanh,
    }

    roundings! {
        /// Rounds down.
        floor Floor,
        /// Rounds up.
        ceil Ceil,
        /// Rounds to the nearest integer, and halves to the even one.
        round Round,
        /// Rounds towards zero.
        trunc Trunc,
    }

    /// `-x`.
    #[track_caller]
    pub fn neg(&self) -> Self {
        if self.is_integer("neg") { 0 - self } else { self.unary(Unary::Neg) }
    }

    /// The absolute value.
    #[track_caller]
    pub fn abs(&self) -> Self {
        if self.is_integer("abs") { self.maximum(-self) } else { self.unary(Unary::Abs) }
    }

    /// -1, 0 or 1, in the tensor's own kind. NaN gives 0.
    #[track_caller]
    pub fn sign(&self) -> Self {
        match self.dtype() {
            DType::Bool => self.clone(),
            DType::I32 | DType::I64 => self.clamp(-1, 1),
            _ => self.gt(0).if_else(1.0, self.lt(0).if_else(-1.0, 0.0)).derived_as_sign(self),
        }
    }

    /// `x * x`. Bool gives I64.
    #[track_caller]
    pub fn square(&self) -> Self {
        if self.dtype() == DType::Bool { self.to(DType::I64) } else { self * self }
    }

    /// `2^x`, as F32.
    #[track_caller]
    pub fn exp2(&self) -> Self {
        self.context.new_f32(2.0).pow(self)
    }

    /// `1 / x`, as F32.
    #[track_caller]
    pub fn reciprocal(&self) -> Self {
        1.0 / self
    }

    /// `max(x, 0)`, keeping NaN.
    #[track_caller]
    pub fn relu(&self) -> Self {
        if self.is_integer("relu") { self.maximum(0) } else { self.unary(Unary::Relu) }
    }

    #[track_caller]
    pub(super) fn unary(&self, op: Unary) -> Self {
        Self::apply_elementwise(Op::Unary(op), DType::F32, [&self.float()])
    }

    /// Whether the dtype is an integer and not a float, for ops that refuse Bool.
    #[track_caller]
    fn is_integer(&self, op: &str) -> bool {
        assert!(self.dtype() != DType::Bool, "{op}: not defined for bool tensors");
        !self.dtype().is_floating_point()
    }
}
