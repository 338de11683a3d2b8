//! Running products, and differences between neighbours.

use super::custom::builtin;
use super::{Int, Tensor};
use crate::DType;

impl Tensor {
    /// The running product along `dim`. Bool and integers give I64.
    #[track_caller]
    pub fn cumprod(&self, dim: impl Int) -> Self {
        let axis = self.axis("cumprod", dim.int());
        let x = self.at_least_1d().transpose(axis, -1);
        let rows = x.reshaped(&[x.numel() / x.size(-1).max(1), x.size(-1)]);
        let products = match self.dtype().is_floating_point() {
            true => builtin!(cumprod -> F32).apply(&[&rows], rows.sizes()),
            false => builtin!(integer_cumprod -> I64).apply(&[&rows], rows.sizes()),
        };
        let products = products.derived_by([&rows], |g, y, [x]| {
            [builtin!(cumprod_gradient -> F32).apply(&[x, y, g], x.sizes())]
        });
        products.reshaped(x.sizes()).transpose(axis, -1).reshaped(self.sizes())
    }

    /// Each element along `dim` less the one before it, `n` times over. Bool gives where they differ.
    ///
    /// For PyTorch's `prepend` and `append`, [`cat`](Self::cat) first.
    #[track_caller]
    pub fn diff(&self, n: impl Int, dim: impl Int) -> Self {
        let (order, axis) = (n.int(), self.existing_axis("diff", dim.int()));
        assert!(order >= 0, "diff: the order is {order}, but must be 0 or more");
        let mut x = self.clone();
        for len in (0..self.sizes()[axis]).rev().take(order as usize) {
            let (later, earlier) = (x.sliced(axis, 1, len), x.sliced(axis, 0, len));
            x = if x.dtype() == DType::Bool { later.ne(earlier) } else { later - earlier };
        }
        x
    }
}
