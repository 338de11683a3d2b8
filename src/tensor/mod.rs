//! [`Tensor`] and [`Context`], with one file for each family of ops.

mod activation;
mod anomaly;
mod args;
mod arithmetic;
#[cfg(feature = "ndarray")]
mod array;
mod attention;
mod autograd;
mod backlog;
mod bitwise;
mod compare;
mod context;
mod conv;
mod conv_transpose;
mod convert;
mod create;
mod custom;
mod data_dependent;
mod display;
mod distance;
mod einsum;
mod element;
mod elementwise_loss;
mod equality;
mod fourier;
mod grid_sample;
mod grids;
mod index;
mod interpolate;
mod join;
mod linalg;
mod logic;
mod loss;
mod normalize;
mod operators;
mod parameter;
mod pending_graph;
mod pixel_shuffle;
mod placement;
mod pointwise;
mod pool;
mod profile;
mod promote;
mod random;
mod rearrange;
mod recurrent;
mod reduce;
mod rnn;
mod rope;
mod running;
mod scatter;
mod scheduler;
mod search;
mod sort;
mod statistics;
mod stft;
mod subscript;
pub(crate) mod trace;
mod triangular;
mod trigonometry;
mod unfold;
mod views;
mod windows;

use std::hash::Hash;

pub use args::{Axes, Int, KeepDim, Scalar, Shape, Steps, TensorOrScalar, keepdim};
pub use attention::AttentionOptions;
pub use autograd::Gradients;
pub use context::Context;
pub use conv::{ConvOptions, PaddingMode};
pub use custom::{CustomOp, OpInput};
pub use element::Element;
pub use elementwise_loss::BceOptions;
pub use grid_sample::{GridPadding, GridSampleOptions};
pub use interpolate::{InterpolateOptions, InterpolationMode};
pub use loss::{CrossEntropyOptions, Reduction};
pub use pending_graph::PendingGraph;
pub use pool::PoolOptions;
pub use profile::{OpTime, Profile};
pub use rnn::RnnOptions;
pub use rope::{Pairing, RopeConfig, Yarn};
pub use scatter::ScatterReduction;
pub use scheduler::{BackendScheduler, Evaluation};
pub use stft::StftOptions;
pub use subscript::Indexer;
pub use triangular::TriangularOptions;

#[cfg(feature = "export")]
pub(crate) use args::sealed::{Number, Value as TensorOrNumber};
pub(crate) use conv::each_dim;

use crate::backend::Storage;
use crate::graph::{Node, Op, Operand};
use crate::layout::{Layout, checked_numel, inverse_order};
use crate::{DType, Error, Result};

/// An immutable n-dimensional array, computed when its value is first read.
///
/// Shapes, broadcasting, dtypes and names are PyTorch's. Cloning copies a handle and not the data.
/// Ops only record work: [`to_vec`](Self::to_vec), [`item`](Self::item), [`eval`](Self::eval) and
/// printing run it. So does a later op, once unread work keeps over 16 MiB alive.
///
/// # Panics
/// An op panics at the call if shapes, dimensions or dtypes do not fit it, or if its operands
/// belong to different contexts. Faults that depend on values, such as an index out of range, are
/// errors of the call that evaluates.
///
/// ```
/// use ggml_torch::Context;
///
/// let ctx = Context::cpu()?;
/// let x = ctx.tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], (2, 3))?;
/// let y = (x.matmul(&x.t()) + 1.0).sum(-1);
/// assert_eq!(y.to_vec::<f32>()?, [48.0, 111.0]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[must_use]
pub struct Tensor {
    view: Operand,
    context: Context,
}

impl Clone for Tensor {
    // It has too many callers to be compiled into each.
    #[inline(never)]
    fn clone(&self) -> Self {
        self.with_layout(self.layout().clone())
    }
}

impl Tensor {
    /// The size of each dimension, outermost first.
    pub fn sizes(&self) -> &[usize] {
        &self.view.layout.sizes
    }

    /// The size of one dimension, which counts from the end if it is negative.
    #[track_caller]
    pub fn size(&self, dim: impl Int) -> usize {
        self.sizes()[self.existing_axis("size", dim.int())]
    }

    /// The sizes as an array, for `let [batch, tokens, width] = x.dims();`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        match self.sizes().try_into() {
            Ok(sizes) => sizes,
            Err(_) => panic!("dims: expected {N} dimensions, but the shape is {:?}", self.sizes()),
        }
    }

    /// The number of dimensions.
    pub fn dim(&self) -> usize {
        self.sizes().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.view.layout.numel()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view.node.dtype
    }

    /// The context that made this tensor, and that evaluates it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Equal for the same view of the same value, as tied weights are.
    pub(crate) fn identity(&self) -> impl Eq + Hash + use<> {
        (self.view.node.serial, self.layout().clone())
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.view.node.is_pending()
    }

    /// Whether it has a value, and that is not in host memory.
    pub(crate) fn is_on_a_device(&self) -> bool {
        self.view.node.value().is_some_and(|value| value.backend().is_some())
    }

    fn layout(&self) -> &Layout {
        &self.view.layout
    }

    /// Another view of the same value.
    fn with_layout(&self, layout: Layout) -> Self {
        let view = Operand { node: self.view.node.clone(), layout };
        Self { view, context: self.context.clone() }
    }

    /// Records `op` on `inputs`, which the caller has made fit it. An empty result needs no op.
    #[track_caller]
    fn apply(op: Op, dtype: DType, sizes: &[usize], inputs: &[&Self]) -> Self {
        let context = &inputs[0].context;
        for input in inputs {
            must(input.check_context(context));
        }
        if must(numel_within_limit(sizes)) == 0 {
            return context.stored(dtype, sizes, must(Storage::zeroed(0)));
        }
        debug_assert!(
            inputs.iter().all(|input| input.numel() > 0),
            "{op:?} was given an empty input"
        );
        let operands = inputs.iter().map(|input| input.view.clone()).collect();
        context.recorded(Node::pending(op, dtype, sizes, operands))
    }

    /// [`apply`](Self::apply) for inputs with the result's sizes. If all of them are transposed,
    /// so is the result, and the kernel reads memory in order.
    #[track_caller]
    fn apply_elementwise<const N: usize>(op: Op, dtype: DType, inputs: [&Self; N]) -> Self {
        let has_rows = inputs.iter().any(|input| input.layout().strides.last() == Some(&1));
        let Some(model) = inputs.into_iter().find(|input| !has_rows && input.is_transposed())
        else {
            return Self::apply(op, dtype, inputs[0].sizes(), &inputs);
        };
        let order = model.layout().memory_order();
        let inputs = inputs.map(|input| input.with_layout(input.layout().permute(&order)));
        let result = Self::apply(op, dtype, inputs[0].sizes(), &inputs.each_ref());
        result.with_layout(result.layout().permute(&inverse_order(&order)))
    }

    /// Whether the elements are dense in memory, but with another dimension innermost.
    fn is_transposed(&self) -> bool {
        let layout = self.layout();
        !layout.has_contiguous_rows() && layout.permute(&layout.memory_order()).is_contiguous()
    }

    pub(crate) fn check_context(&self, context: &Context) -> Result<()> {
        if self.context == *context { Ok(()) } else { Err(self.in_another_context()) }
    }

    fn in_another_context(&self) -> Error {
        let sizes = self.sizes();
        Error::InvalidArgument(format!("a tensor of shape {sizes:?} belongs to another context"))
    }

    /// The position of `dim`. As in PyTorch, a tensor of rank 0 answers to 0 and -1.
    fn try_axis(&self, op: &str, dim: i64) -> Result<usize> {
        wrap(dim, self.dim().max(1)).ok_or_else(|| self.no_such_axis(op, dim))
    }

    #[track_caller]
    fn axis(&self, op: &str, dim: i64) -> usize {
        must(self.try_axis(op, dim))
    }

    /// The position of `dim`, for ops that refuse a tensor of rank 0.
    #[track_caller]
    fn existing_axis(&self, op: &str, dim: i64) -> usize {
        must(wrap(dim, self.dim()).ok_or_else(|| self.no_such_axis(op, dim)))
    }

    fn no_such_axis(&self, op: &str, dim: i64) -> Error {
        Error::Shape(format!("{op}: dimension {dim} is out of range for shape {:?}", self.sizes()))
    }
}

/// `index` counted from the end if it is negative, unless it is outside `0..len` then.
fn wrap(index: i64, len: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + len as i64 } else { index }).ok().filter(|&at| at < len)
}

fn numel_within_limit(sizes: &[usize]) -> Result<usize> {
    checked_numel(sizes)
        .ok_or_else(|| Error::Shape(format!("shape {sizes:?} has over 2^44 elements")))
}

/// Turns a mistake in model code into a panic at the user's line.
#[track_caller]
pub(crate) fn must<T>(result: Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => fail(error),
    }
}

#[cold]
#[track_caller]
fn fail(error: Error) -> ! {
    panic!("{error}")
}
