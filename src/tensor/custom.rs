//! Ops from Rust functions on slices.

use std::fmt;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};

use super::args::{Number, checked_sizes};
use super::promote::working_dtype;
use super::{Shape, Tensor, must};
use crate::graph::{Cpu, Custom, Function, MAX_INPUTS, Op, View};
use crate::layout::Layout;
use crate::{DType, Result};

/// An op of your own, from a Rust function on slices.
///
/// It is lazy like any other, and runs on the CPU wherever its inputs are. An error that the function
/// returns is the error of the call that evaluates, and a panic is an
/// [`Error::Panicked`](crate::Error::Panicked) there. For a gradient, see [`Tensor::with_gradient`].
///
/// The function may run more than once for one result, or not at all, and cannot evaluate tensors.
/// Make the op once and keep it: plans are reused only for the same op or its clones.
///
/// ```
/// use ggml_torch::{Context, CustomOp};
///
/// let running_max = CustomOp::new("running_max", |inputs, out| {
///     let mut most = f32::NEG_INFINITY;
///     for (out, x) in out.iter_mut().zip(inputs[0].floats()) {
///         most = most.max(*x);
///         *out = most;
///     }
///     Ok(())
/// });
/// let x = Context::cpu()?.tensor(&[1.0, 3.0, 2.0], 3)?;
/// assert_eq!(running_max.apply(&[&x], x.sizes()).to_vec::<f32>()?, [1.0, 3.0, 3.0]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct CustomOp {
    function: Arc<Function>,
    dtype: DType,
}

/// An input of a [`CustomOp`], with its values in row-major order.
#[derive(Clone, Copy)]
pub struct OpInput<'a>(View<'a>);

impl CustomOp {
    /// An op whose F32 result `function` writes over zeros. `name` is for errors and profiles.
    pub fn new(
        name: &str,
        function: impl Fn(&[OpInput<'_>], &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::on_slices(name, DType::F32, function)
    }

    /// Like [`new`](Self::new), for an I64 result.
    pub fn new_i64(
        name: &str,
        function: impl Fn(&[OpInput<'_>], &mut [i64]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::on_slices(name, DType::I64, function)
    }

    fn on_slices<T: Pod>(
        name: &str,
        dtype: DType,
        function: impl Fn(&[OpInput<'_>], &mut [T]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::of_kernel(name, dtype, move |_, views, out| {
            out.fill(0);
            function(&Vec::from_iter(views.iter().copied().map(OpInput)), cast_slice_mut(out))
        })
    }

    /// The library's own functions also get the threads, and must write all of the result.
    pub(super) fn of_kernel(
        name: &str,
        dtype: DType,
        kernel: impl Fn(Cpu<'_>, &[View<'_>], &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { function: Arc::new(Function { name: name.into(), body: Box::new(kernel) }), dtype }
    }

    /// Records the op on 1 to 8 `inputs` of any dtype and layout. Its result has the given `shape`.
    #[track_caller]
    pub fn apply(&self, inputs: &[&Tensor], shape: impl Shape) -> Tensor {
        self.record(inputs, &must(checked_sizes(&self.function.name, &shape.ints())))
    }

    #[track_caller]
    fn record(&self, inputs: &[&Tensor], sizes: &[usize]) -> Tensor {
        let (name, count) = (&self.function.name, inputs.len());
        assert!(
            (1..=MAX_INPUTS).contains(&count),
            "{name}: an op takes 1 to {MAX_INPUTS} inputs, but {count} were given"
        );
        let (mut dense, mut empty) = (Vec::new(), Vec::new());
        for (at, input) in inputs.iter().enumerate() {
            let dtype = working_dtype(input.dtype());
            if input.numel() == 0 {
                empty.push((at, Layout::dense(input.sizes())));
                dense.push(input.context.scalar(Number::Int(0), dtype));
            } else {
                dense.push(input.to(dtype).contiguous());
            }
        }
        let op = Op::Custom(Box::new(Custom::new(&self.function, empty)));
        Tensor::apply(op, self.dtype, sizes, &Vec::from_iter(&dense))
    }
}

impl<'a> OpInput<'a> {
    /// The size of each dimension, outermost first.
    pub fn sizes(&self) -> &'a [usize] {
        &self.0.layout.sizes
    }

    /// The values of a tensor of any float or quantized type. It panics on another.
    #[track_caller]
    pub fn floats(&self) -> &'a [f32] {
        assert!(self.0.dtype == DType::F32, "the input holds integers: read it with ints()");
        self.0.dense()
    }

    /// The values of a tensor of integers, or of Bool as 0 and 1. It panics on floats.
    #[track_caller]
    pub fn ints(&self) -> &'a [i64] {
        assert!(self.0.dtype == DType::I64, "the input holds floats: read it with floats()");
        self.0.dense()
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomOp({:?})", self.function.name)
    }
}

impl fmt::Debug for OpInput<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.0.dtype, self.sizes())
    }
}

/// The one [`CustomOp`] of a function in `kernels::functions`, so that plans are reused.
macro_rules! builtin {
    ($name:ident $(::<$type:ty>)? -> $dtype:ident) => {{
        use $crate::tensor::CustomOp;
        static OP: std::sync::LazyLock<CustomOp> = std::sync::LazyLock::new(|| {
            let kernel = $crate::graph::functions::$name$(::<$type>)?;
            CustomOp::of_kernel(stringify!($name), $crate::DType::$dtype, kernel)
        });
        &*OP
    }};
}
pub(super) use builtin;
