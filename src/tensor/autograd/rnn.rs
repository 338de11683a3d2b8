//! The gradients of LSTMs and GRUs.

use crate::graph::{Cell, Op, Recurrent, Tracking};
use crate::{DType, Tensor};

impl Tensor {
    /// Whether gradients would flow through a float result of `inputs`.
    pub(in crate::tensor) fn are_tracked(inputs: &[Self]) -> bool {
        let views = Vec::from_iter(inputs.iter().map(|input| input.view.clone()));
        Tracking::of_result(DType::F32, &views).needs_inputs()
    }

    /// `self` is the states in `all`, which [`Op::Rnn`] gave for `operands`. The rest of `all` is
    /// read on the way back, and has no gradient.
    #[track_caller]
    pub(in crate::tensor) fn derived_as_rnn(
        self,
        recurrent: Recurrent,
        [inputs, weight, h, fourth]: &[Self; 4],
        all: &Self,
    ) -> Self {
        let operands = [inputs, weight, h, fourth, all];
        self.derived_by(operands, move |g, states, [inputs, weight, h, fourth, all]| {
            let (Recurrent { cell, reverse, .. }, [steps, batch, rows]) =
                (recurrent, inputs.dims());
            let sizes = [cell.gradient_planes(steps), batch, h.size(1)];
            let sources = [&g.contiguous(), weight, h, fourth, all];
            let planes = Self::apply(Op::RnnGradients(recurrent), DType::F32, &sizes, &sources);
            let len = steps * cell.gates();
            let gates = |first| planes.sliced(0, first, len).reshaped(&[steps * batch, rows]);
            let (of_h, of_inputs) = (planes.select(0, 0), gates(1));
            let (of_products, of_fourth) = match cell {
                Cell::Lstm => (of_inputs.clone(), planes.select(0, -1)),
                Cell::Gru => (gates(1 + len), gates(1 + len).sum(0)),
            };
            // One product serves all steps, with the state that each of them read.
            let read = match reverse {
                false => [h.unsqueeze(0), states.sliced(0, 0, steps - 1)],
                true => [states.sliced(0, 1, steps - 1), h.unsqueeze(0)],
            };
            let of_weight = of_products.t().matmul(&Self::cat(&read, 0).flatten(0, 1));
            let unused = g.context.repeated_zero(all.sizes());
            [of_inputs.view_as(inputs), of_weight, of_h, of_fourth, unused]
        })
    }
}
