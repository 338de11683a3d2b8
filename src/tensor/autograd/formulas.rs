//! PyTorch's derivatives of composed ops, where those of their parts would differ.
//!
//! Each takes the composed result as `self`, and returns it with the formula attached.

use crate::Tensor;
use crate::tensor::args::Value;

impl Tensor {
    /// At a limit, `x` has all of the gradient.
    #[track_caller]
    pub(in crate::tensor) fn as_clamp(self, x: &Self, limits: [&Value; 2]) -> Self {
        if !self.requires_grad() {
            return self;
        }
        let [min, max] = limits.map(|limit| limit.conform(self.dtype(), limit.sizes(), x));
        self.derived_by([x, &min, &max], |g, _, [x, min, max]| {
            [x.ge(min) * x.le(max), x.lt(min) * min.lt(max), x.gt(max) + max.lt(min)]
                .map(|is_chosen| is_chosen.if_else(g, 0.0))
        })
    }
}
