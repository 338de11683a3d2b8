//! Ordering. Equal values keep their order, and NaN is the largest value.

use super::args::Ints;
use super::promote::working_dtype;
use super::reduce::Grouped;
use super::{Axes, Int, Tensor, keepdim};
use crate::DType;
use crate::graph::Op;

impl Tensor {
    /// The I64 index of the first largest value, or of the first NaN.
    ///
    /// Over several dimensions, or `..`, it counts through them in row-major order.
    #[track_caller]
    pub fn argmax(&self, dims: impl Axes) -> Self {
        self.first_largest("argmax", dims.axes())
    }

    /// The I64 index of the first smallest value, or of the first NaN.
    #[track_caller]
    pub fn argmin(&self, dims: impl Axes) -> Self {
        // `-1 - x` reverses integers without overflowing.
        let reversed = if self.dtype().is_floating_point() { -self } else { -1 - self };
        reversed.first_largest("argmin", dims.axes())
    }

    #[track_caller]
    fn first_largest(&self, name: &str, axes: (Ints, bool)) -> Self {
        let Grouped { tensor, sizes } = self.nonempty_groups(name, axes);
        tensor.order(1, true, 1).reshaped(&sizes)
    }

    #[track_caller]
    fn nonempty_groups(&self, name: &str, axes: (Ints, bool)) -> Grouped {
        let grouped = self.group(name, axes);
        assert!(
            grouped.tensor.sizes()[1] > 0,
            "{name}: cannot reduce an empty dimension of shape {:?}",
            self.sizes()
        );
        grouped
    }

    /// The largest value along `dim`, and its [`argmax`](Self::argmax).
    ///
    /// For the value alone, [`amax`](Self::amax) is faster.
    #[track_caller]
    pub fn max(&self, dim: impl Axes) -> (Self, Self) {
        let Grouped { tensor, sizes } = self.nonempty_groups("max", dim.axes());
        tensor.picked(tensor.argmax(keepdim(1)), &sizes)
    }

    /// The smallest value along `dim`, and its [`argmin`](Self::argmin).
    #[track_caller]
    pub fn min(&self, dim: impl Axes) -> (Self, Self) {
        let Grouped { tensor, sizes } = self.nonempty_groups("min", dim.axes());
        tensor.picked(tensor.argmin(keepdim(1)), &sizes)
    }

    #[track_caller]
    fn picked(&self, indices: Self, sizes: &[usize]) -> (Self, Self) {
        (self.gather(1, &indices).reshaped(sizes), indices.reshaped(sizes))
    }

    /// The I64 indices that sort `dim`.
    #[track_caller]
    pub fn argsort(&self, dim: impl Int, descending: bool) -> Self {
        let (axis, x) = (self.axis("argsort", dim.int()), self.at_least_1d());
        x.order(axis, descending, x.sizes()[axis]).reshaped(self.sizes())
    }

    /// The values sorted along `dim`, and their I64 indices.
    #[track_caller]
    pub fn sort(&self, dim: impl Int, descending: bool) -> (Self, Self) {
        let indices = self.argsort(dim, descending);
        (self.gather(dim, &indices), indices)
    }

    /// The `k` largest values along `dim`, largest first, and their I64 indices.
    #[track_caller]
    pub fn topk(&self, k: impl Int, dim: impl Int) -> (Self, Self) {
        self.topk_with(k, dim, true)
    }

    /// [`topk`](Self::topk), or without `largest` the `k` smallest values, smallest first.
    #[track_caller]
    pub fn topk_with(&self, k: impl Int, dim: impl Int, largest: bool) -> (Self, Self) {
        let (k, axis, x) = (k.int(), self.axis("topk", dim.int()), self.at_least_1d());
        let fits = (0..=x.sizes()[axis] as i64).contains(&k);
        assert!(fits, "topk: cannot take {k} elements from dimension {axis} of {:?}", self.sizes());
        let indices = if self.dim() == 0 {
            self.argsort(0, true)
        } else {
            x.order(axis, largest, k as usize)
        };
        (self.gather(dim, &indices), indices)
    }

    /// The first `count` indices in the order of `dim`.
    #[track_caller]
    fn order(&self, dim: usize, descending: bool, count: usize) -> Self {
        let rows = self.transpose(dim, -1).to(working_dtype(self.dtype())).contiguous();
        assert!(
            rows.size(-1) <= u32::MAX as usize,
            "sort: shape {:?} has rows of 2^32 or more",
            self.sizes()
        );
        let sizes = [&rows.sizes()[..self.dim() - 1], &[count]].concat();
        Self::apply(Op::ArgSort { descending }, DType::I64, &sizes, &[&rows]).transpose(dim, -1)
    }
}
