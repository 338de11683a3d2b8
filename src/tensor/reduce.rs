//! Reductions over any set of dimensions, and running sums.

use super::args::{Ints, Number};
use super::promote::working_dtype;
use super::{Axes, Int, Tensor};
use crate::DType;
use crate::graph::{Op, Reduction};
use crate::layout::{Dims, inverse_order};

/// A tensor arranged for reducing.
pub(super) struct Grouped {
    /// `[outer, len, inner]`, of which the middle is to be reduced.
    pub tensor: Tensor,
    /// The shape of the result.
    pub sizes: Dims,
}

impl Tensor {
    /// The sum over `dims`. Bool and integers give I64.
    ///
    /// ```
    /// use ggml_torch::{Context, keepdim};
    ///
    /// let x = Context::cpu()?.ones((2, 3, 4));
    /// assert_eq!(x.sum(-1).sizes(), [2, 3]);
    /// assert_eq!(x.sum(keepdim((0, 2))).sizes(), [1, 3, 1]);
    /// assert_eq!(x.sum(..).item::<f32>()?, 24.0);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn sum(&self, dims: impl Axes) -> Self {
        self.to(working_dtype(self.dtype())).reduce("sum", Reduction::Sum, dims.axes())
    }

    /// The product over `dims`. Bool and integers give I64.
    #[track_caller]
    pub fn prod(&self, dims: impl Axes) -> Self {
        self.to(working_dtype(self.dtype())).reduce("prod", Reduction::Prod, dims.axes())
    }

    /// The mean of floats over `dims`.
    #[track_caller]
    pub fn mean(&self, dims: impl Axes) -> Self {
        let sum = self.floats_only("mean").reduce("mean", Reduction::Sum, dims.axes());
        let count = self.numel() / sum.numel().max(1);
        sum / count
    }

    /// The largest value over `dims`, or NaN if there is one.
    #[track_caller]
    pub fn amax(&self, dims: impl Axes) -> Self {
        self.extreme("amax", Reduction::Max, dims.axes())
    }

    /// The smallest value over `dims`, or NaN if there is one.
    #[track_caller]
    pub fn amin(&self, dims: impl Axes) -> Self {
        self.extreme("amin", Reduction::Min, dims.axes())
    }

    #[track_caller]
    fn extreme(&self, name: &str, op: Reduction, axes: (Ints, bool)) -> Self {
        match self.dtype() {
            DType::I32 => self.to(DType::I64).reduce(name, op, axes).to(DType::I32),
            DType::I64 | DType::Bool => self.reduce(name, op, axes),
            _ => self.float().reduce(name, op, axes),
        }
    }

    /// The running sum along `dim`. Bool and integers give I64.
    #[track_caller]
    pub fn cumsum(&self, dim: impl Int) -> Self {
        let x = self.to(working_dtype(self.dtype()));
        let x = x.group("cumsum", (Ints::from_slice(&[dim.int()]), false)).tensor.contiguous();
        Self::apply(Op::CumSum, x.dtype(), x.sizes(), &[&x]).reshaped(self.sizes())
    }

    #[track_caller]
    pub(super) fn reduce(&self, name: &str, op: Reduction, axes: (Ints, bool)) -> Self {
        if self.is_transposed() && self.numel() > 0 {
            return self.reduce_in_memory_order(name, op, axes);
        }
        if op == Reduction::Sum
            && let Some(sums) = self.row_sums(name, &axes.0)
        {
            return sums.reduce(name, op, axes);
        }
        let Grouped { tensor, sizes } = self.group(name, axes);
        let identity = match (tensor.sizes()[1], op) {
            (0, Reduction::Sum) => 0,
            (0, Reduction::Prod) => 1,
            (0, _) => {
                panic!("{name}: cannot reduce an empty dimension of shape {:?}", self.sizes())
            }
            (1, _) if op == Reduction::Sum || !self.requires_grad() => {
                return tensor.reshaped(&sizes);
            }
            _ => return Self::apply(Op::Reduce(op), self.dtype(), &sizes, &[&tensor.contiguous()]),
        };
        self.context.scalar(Number::Int(identity), self.dtype()).broadcast(&sizes)
    }

    /// The sums over the last of `dims`, where those lie together and others do not. Gathering
    /// these sums, as for each channel of a batch of images, costs less than gathering `self`.
    #[track_caller]
    fn row_sums(&self, name: &str, dims: &Ints) -> Option<Self> {
        const LEAST_WIDTH: usize = 32;
        let flags = self.axis_flags(name, dims);
        let first = flags[..self.dim()].iter().rposition(|is_reduced| !is_reduced)? + 1;
        let width: usize = self.sizes()[first..].iter().product();
        (flags[..first].contains(&true) && width >= LEAST_WIDTH).then(|| {
            self.reduce(name, Reduction::Sum, ((first as i64..self.dim() as i64).collect(), true))
        })
    }

    /// Transposes the small result in place of the large input.
    #[track_caller]
    fn reduce_in_memory_order(&self, name: &str, op: Reduction, axes: (Ints, bool)) -> Self {
        let (flags, order) = (self.axis_flags(name, &axes.0), self.layout().memory_order());
        let dims = (0..).zip(&order).filter(|(_, dim)| flags[**dim]).map(|(at, _)| at).collect();
        let result = self.with_layout(self.layout().permute(&order)).reduce(name, op, (dims, true));
        let result = result.with_layout(result.layout().permute(&inverse_order(&order)));
        let reduced = Vec::from_iter((0..self.dim()).filter(|&dim| flags[dim]));
        if axes.1 { result } else { result.squeeze(reduced) }
    }

    #[track_caller]
    pub(super) fn group(&self, name: &str, (dims, keep): (Ints, bool)) -> Grouped {
        let (flags, own) = (self.axis_flags(name, &dims), self.sizes());
        let (reduced, others): (Vec<usize>, Vec<usize>) =
            (0..own.len()).partition(|&dim| flags[dim]);
        let size = |dim: usize| if flags[dim] { keep.then_some(1) } else { Some(own[dim]) };
        // Neighbouring dimensions are reduced where they lie. Scattered ones move to the end.
        let (outer, inner) = match reduced[..] {
            [first, .., last] if last - first >= reduced.len() => (&others[..], &[][..]),
            _ => others.split_at(reduced.first().copied().unwrap_or(0)),
        };
        let parts = [outer, &reduced, inner];
        let merged = parts.map(|dims| dims.iter().map(|&dim| own[dim]).product());
        let tensor = self.with_layout(self.layout().permute(&parts.concat())).reshaped(&merged);
        Grouped { tensor, sizes: (0..own.len()).filter_map(size).collect() }
    }

    /// The values as F32, for ops that PyTorch refuses on integers.
    #[track_caller]
    pub(super) fn floats_only(&self, op: &str) -> Self {
        assert!(
            self.dtype().is_floating_point(),
            "{op}: expected floats, but the tensor is {}",
            self.dtype()
        );
        self.float()
    }
}
