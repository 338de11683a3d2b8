//! The gradients of the causal convolution and of the scans.

use crate::graph::{Op, Recurrence};
use crate::{DType, Tensor};

/// Of the inputs of [`Op::CausalConv`], without the next state.
pub(super) fn causal_conv(biased: bool, x: &[Tensor], g: &Tensor) -> Vec<Option<Tensor>> {
    let (weight, state) = (&x[1], &x[2]);
    let (tokens, past) = (g.size(1), state.size(1));
    // A token reaches those after it, which is the same convolution with the taps reversed.
    let zeros = g.context.repeated_zero(state.sizes());
    let (of_joined, _) = Tensor::cat(&[g, &zeros], 1).causal_conv1d(&weight.flip(1), None, &zeros);
    let joined = Tensor::cat(&[state, &x[0]], 1);
    let of_taps = (0..=past).map(|tap| (g * joined.sliced(1, tap, tokens)).sum((0, 1)));
    vec![
        Some(of_joined.sliced(1, past, tokens)),
        Some(Tensor::stack(&Vec::from_iter(of_taps), 1)),
        Some(of_joined.sliced(1, 0, past)),
        biased.then(|| g.sum((0, 1))),
    ]
}

/// Of the inputs of [`Op::ScanState`], where `g` is its gradient or else that of [`Op::Scan`].
pub(super) fn scan(
    recurrence: Recurrence,
    of_state: bool,
    x: &[Tensor],
    g: &Tensor,
) -> Vec<Option<Tensor>> {
    let ([batch, tokens, heads, _], [_, _, groups, key_dim]) = (x[2].dims(), x[1].dims());
    let by_head = [batch, tokens, groups, heads / groups, key_dim];
    let shapes = [&by_head, &by_head, x[2].sizes(), &[batch, tokens, heads, 2], x[5].sizes()];
    let lens = shapes.map(|sizes| sizes.iter().product::<usize>());
    let g = g.contiguous_rows();
    let inputs = Vec::from_iter(x[..6].iter().chain([&g]));
    let op = Op::ScanGradients { recurrence, of_state };
    let parts =
        Tensor::apply(op, DType::F32, &[lens.iter().sum()], &inputs).split_with_sizes(lens, 0);
    let [q, k, v, gates, state] = std::array::from_fn(|at| parts[at].reshaped(shapes[at]));

    let (log_decay, rate) = (gates.select(3, 0), gates.select(3, 1));
    let (decay, rate) = match recurrence {
        Recurrence::GatedDelta => (log_decay, rate),
        Recurrence::Selective => {
            let (a, dt) = (&x[3], &x[4]);
            (&log_decay * dt.softplus(), (log_decay * a + rate) * dt.sigmoid())
        }
    };
    [q.sum(3), k.sum(3), v, decay, rate, state].map(Some).into()
}
