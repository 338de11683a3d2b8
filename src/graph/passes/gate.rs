//! Finds `silu(a) * b` among the steps that run as ggml's own ops, which have one for it.

use super::fusion::Role;
use crate::graph::program::{Edge, Step};
use crate::graph::{Binary, Op, Unary};

/// Gives [`Role::Gate`] to each such product on a device that `is_native`.
pub(in crate::graph) fn find<'a>(
    steps: &'a [Step],
    is_native: impl Fn(usize) -> bool,
    roles: &mut [Role<'a>],
) {
    for (at, step) in steps.iter().enumerate() {
        // ggml's kernels count in `int`.
        if step.op != Op::Binary(Binary::Mul)
            || !is_native(step.device)
            || step.numel() > i32::MAX as usize
        {
            continue;
        }
        let is_private_silu = |edge: &Edge| {
            let silu = &steps[edge.step];
            (&silu.op, silu.uses, silu.kept_on, silu.device)
                == (&Op::Unary(Unary::Silu), 1, None, step.device)
                && edge.is_elementwise(steps)
        };
        if let Some(side) = step.inputs.iter().position(is_private_silu) {
            let silu = step.inputs[side].step;
            roles[silu] = Role::Swallowed;
            roles[at] = Role::Gate([&steps[silu].inputs[0], &step.inputs[1 - side]]);
        }
    }
}
