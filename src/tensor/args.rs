//! The sealed traits that let arguments be written as they are in Python.

use std::ops::{Range, RangeFull};

use smallvec::SmallVec;

use super::Tensor;
use crate::layout::Dims;
use crate::{DType, Error, Result};

pub(super) type Ints = SmallVec<[i64; 6]>;

pub(crate) mod sealed {
    use super::{Ints, Tensor};

    /// A scalar with Python's three kinds.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum Number {
        Bool(bool),
        Int(i64),
        Float(f64),
    }

    #[derive(Clone)]
    pub enum Value {
        Tensor(Tensor),
        Scalar(Number),
    }

    pub trait Int: Copy {
        fn int(self) -> i64;
    }

    pub trait Shape {
        fn ints(&self) -> Ints;
    }

    pub trait Axes {
        /// The dimensions, of which none means all, and whether to keep them.
        fn axes(self) -> (Ints, bool);

        /// For the few ops that, in PyTorch, take an empty list as no dimension at all.
        fn is_empty_list(&self) -> bool;
    }

    pub trait Scalar: Copy {
        fn number(self) -> Number;
    }

    pub trait TensorOrScalar {
        fn value(self) -> Value;
    }

    pub trait Steps {
        fn steps(self) -> [Number; 3];
    }
}

pub(super) use sealed::{Number, Value};

/// A dimension, an index or a size: any of `i32`, `i64`, `isize`, `u32` and `usize`.
pub trait Int: sealed::Int {}

/// A list of sizes or dimensions: one [`Int`], a tuple of mixed ones, an array, a slice or a `Vec`.
///
/// A tuple can mix `usize` variables with a literal `-1`. `()` is the shape of rank 0.
pub trait Shape: sealed::Shape {}

/// The dimensions to reduce: a [`Shape`], `..` for all of them, or either inside [`keepdim`].
pub trait Axes: sealed::Axes {}

/// A `bool`, an `f32`, an `f64` or an [`Int`]. Like a Python number, it has a kind and no width.
pub trait Scalar: sealed::Scalar {}

/// A [`Tensor`], a reference to one, or a [`Scalar`].
pub trait TensorOrScalar: sealed::TensorOrScalar {}

/// The arguments of [`arange`](crate::Context::arange): `end`, `start..end` or `(start, end, step)`.
pub trait Steps: sealed::Steps {}

/// Dimensions to reduce that stay in the result with size 1. See [`keepdim`].
#[derive(Clone, Copy, Debug)]
pub struct KeepDim<A>(A);

/// PyTorch's `keepdim=True`: `x.mean(keepdim(-1))`.
pub fn keepdim<A: Axes>(dims: A) -> KeepDim<A> {
    KeepDim(dims)
}

macro_rules! ints {
    ($($type:ty),*) => {$(
        impl Int for $type {}
        impl sealed::Int for $type {
            fn int(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }
        impl Shape for $type {}
        impl sealed::Shape for $type {
            fn ints(&self) -> Ints {
                Ints::from_slice(&[sealed::Int::int(*self)])
            }
        }
        scalars!($type => |x| Number::Int(sealed::Int::int(x)));
    )*};
}

macro_rules! scalars {
    ($type:ty => $number:expr) => {
        impl Scalar for $type {}
        impl sealed::Scalar for $type {
            fn number(self) -> Number {
                ($number)(self)
            }
        }
    };
}

ints!(i32, i64, isize, u32, usize);
scalars!(bool => Number::Bool);
scalars!(f32 => |x| Number::Float(f64::from(x)));
scalars!(f64 => Number::Float);

// For arguments whose type is known only at run time.
#[doc(hidden)]
impl Scalar for Number {}
impl sealed::Scalar for Number {
    fn number(self) -> Number {
        self
    }
}

#[doc(hidden)]
impl TensorOrScalar for Value {}
impl sealed::TensorOrScalar for Value {
    fn value(self) -> Value {
        self
    }
}

macro_rules! tuples {
    ($(($($name:ident $field:tt),*))*) => {$(
        impl<$($name: Int),*> Shape for ($($name,)*) {}
        impl<$($name: Int),*> sealed::Shape for ($($name,)*) {
            fn ints(&self) -> Ints {
                Ints::from_slice(&[$(self.$field.int()),*])
            }
        }
    )*};
}

tuples! {
    () (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5) (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

macro_rules! lists {
    ($([$($extra:tt)*] $type:ty),*) => {$(
        impl<I: Int, $($extra)*> Shape for $type {}
        impl<I: Int, $($extra)*> sealed::Shape for $type {
            fn ints(&self) -> Ints {
                self.iter().map(|value| value.int()).collect()
            }
        }
    )*};
}

lists!([] [I], [] Vec<I>, [const N: usize] [I; N]);

impl<S: Shape + ?Sized> Shape for &S {}
impl<S: Shape + ?Sized> sealed::Shape for &S {
    fn ints(&self) -> Ints {
        (**self).ints()
    }
}

impl<S: Shape> Axes for S {}
impl<S: Shape> sealed::Axes for S {
    fn axes(self) -> (Ints, bool) {
        (self.ints(), false)
    }

    fn is_empty_list(&self) -> bool {
        self.ints().is_empty()
    }
}

impl Axes for RangeFull {}
impl sealed::Axes for RangeFull {
    fn axes(self) -> (Ints, bool) {
        (Ints::new(), false)
    }

    fn is_empty_list(&self) -> bool {
        false
    }
}

impl<A: Axes> Axes for KeepDim<A> {}
impl<A: Axes> sealed::Axes for KeepDim<A> {
    fn axes(self) -> (Ints, bool) {
        (self.0.axes().0, true)
    }

    fn is_empty_list(&self) -> bool {
        self.0.is_empty_list()
    }
}

impl<S: Scalar> TensorOrScalar for S {}
impl<S: Scalar> sealed::TensorOrScalar for S {
    fn value(self) -> Value {
        Value::Scalar(self.number())
    }
}

impl TensorOrScalar for Tensor {}
impl sealed::TensorOrScalar for Tensor {
    fn value(self) -> Value {
        Value::Tensor(self)
    }
}

impl TensorOrScalar for &Tensor {}
impl sealed::TensorOrScalar for &Tensor {
    fn value(self) -> Value {
        Value::Tensor(self.clone())
    }
}

impl<S: Scalar> Steps for S {}
impl<S: Scalar> sealed::Steps for S {
    fn steps(self) -> [Number; 3] {
        [Number::Int(0), self.number(), Number::Int(1)]
    }
}

impl<S: Scalar> Steps for Range<S> {}
impl<S: Scalar> sealed::Steps for Range<S> {
    fn steps(self) -> [Number; 3] {
        [self.start.number(), self.end.number(), Number::Int(1)]
    }
}

impl<A: Scalar, B: Scalar, C: Scalar> Steps for (A, B, C) {}
impl<A: Scalar, B: Scalar, C: Scalar> sealed::Steps for (A, B, C) {
    fn steps(self) -> [Number; 3] {
        [self.0.number(), self.1.number(), self.2.number()]
    }
}

impl Number {
    /// The dtype that PyTorch gives a tensor of this number.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            _ => self.to_i64() as f64,
        }
    }

    pub(crate) fn to_i64(self) -> i64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }
}

/// `shape` as the sizes of a new tensor.
pub(crate) fn checked_sizes(op: &str, shape: &[i64]) -> Result<Dims> {
    let sizes: Dims =
        (shape.iter().map(|&size| usize::try_from(size)).collect::<Result<_, _>>())
            .map_err(|_| Error::Shape(format!("{op}: shape {shape:?} has a negative size")))?;
    super::numel_within_limit(&sizes).map(|_| sizes)
}
