//! The gradients of a convolution, which are its transpose and a sum over its places.

use std::array::from_fn;

use crate::graph::{Convolution, Op};
use crate::tensor::unfold::Geometry;
use crate::{DType, Tensor};

/// `inputs` are the input, the filters and perhaps a bias.
pub(super) fn gradients(
    convolution: &Convolution,
    inputs: &[Tensor],
    g: &Tensor,
) -> Vec<Option<Tensor>> {
    let ([x, filters], g) = ([&inputs[0], &inputs[1]], &g.contiguous_rows());
    let forward = || Convolution { transposed: false, ..convolution.clone() };
    let of_input = || match (convolution.transposed, convolution.slides.len()) {
        (true, _) => g.slid("backward", filters, None, forward(), x.sizes()),
        (_, 1) => spread::<1>(convolution, [x, filters], g),
        (_, 2) => spread::<2>(convolution, [x, filters], g),
        _ => spread::<3>(convolution, [x, filters], g),
    };
    let of_filters = || {
        let operands = if convolution.transposed { [g, x] } else { [x, g] };
        let op = Op::FilterGradient(Box::new(forward()));
        Tensor::apply(op, DType::F32, filters.sizes(), &operands)
    };
    vec![
        x.requires_grad().then(of_input),
        filters.requires_grad().then(of_filters),
        inputs.get(2).map(|bias| g.summed_to(bias.sizes())),
    ]
}

fn spread<const N: usize>(
    convolution: &Convolution,
    [x, filters]: [&Tensor; 2],
    g: &Tensor,
) -> Tensor {
    let slides: [_; N] = from_fn(|dim| convolution.slides[dim]);
    let [sizes, kernel, counts] = [x, filters, g].map(|each| from_fn(|dim| each.size(2 + dim)));
    let mut geometry = Geometry {
        kernel,
        stride: slides.map(|slide| slide.stride),
        dilation: slides.map(|slide| slide.dilation),
        padding: [[0; 2]; N],
    };
    geometry.padding = from_fn(|dim| {
        let (end, before) =
            ((counts[dim] - 1) * slides[dim].stride + geometry.span(dim), slides[dim].padding);
        [before, end.saturating_sub(before + sizes[dim])]
    });
    g.spread("backward", filters, None, convolution.groups, &geometry, sizes)
}
