//! The rule of each op.
//!
//! A rule records the gradients of all float inputs. Those that nobody needs are never computed.

use super::{attention, conv, pointwise, products, recurrent};
use crate::graph::{Op, Pooling, Reduction, Rotation};
use crate::layout::Layout;
use crate::{DType, Error, Result, Tensor, keepdim};

/// The gradients of the leading inputs `x` of the node `y`, whose own gradient is `g`.
pub(super) fn gradients(y: &Tensor, x: &[Tensor], g: &Tensor) -> Result<Vec<Option<Tensor>>> {
    let node = &y.view.node;
    let refuse = |what: String| {
        Err(Error::Unsupported(format!("backward: {what} has no gradient, at {}", node.caller)))
    };
    let first = |gradient: Tensor| vec![Some(gradient)];
    Ok(match node.op {
        Op::Copy if y.dtype().is_quantized() => return refuse(format!("to({})", y.dtype())),
        Op::Copy => first(g.clone()),
        Op::Unview(ref layout) => first(g.deep_clone().with_layout(Layout::clone(layout))),
        Op::Unary(op) => first(pointwise::unary(op, &x[0], y, g)),
        Op::Binary(op) => pointwise::binary(op, [&x[0], &x[1]], y, g).map(Some).into(),
        Op::Where => vec![None, Some(x[0].if_else(g, 0.0)), Some(x[0].if_else(0.0, g))],
        Op::Reduce(op) => first(reduce(op, &x[0], y, g)),
        Op::CumSum => {
            let backwards = g.context.arange((g.size(1) - 1, -1, -1));
            first(g.index_select(1, &backwards).cumsum(1).index_select(1, &backwards))
        }
        Op::Resample { adjoint } => {
            let (op, inputs) =
                (Op::Resample { adjoint: !adjoint }, [&g.contiguous(), &x[1], &x[2]]);
            first(Tensor::apply(op, DType::F32, x[0].sizes(), &inputs))
        }
        Op::Softmax { log: false } => first(softmax(y, g)),
        Op::Softmax { log: true } => first(g - y.exp() * g.sum(keepdim(-1))),
        Op::Normalize { centered, eps } => first(normalize(centered, eps, &x[0], y, g)),
        Op::Gather { dim } => {
            first(g.context.repeated_zero(x[0].sizes()).put("backward", dim, &x[1], g, true))
        }
        Op::Scatter { dim, add } => {
            // Read first, so that the write can take over the memory of `g`.
            let source = g.gather(dim, &x[1]);
            let base = if add { g.clone() } else { g.scatter(dim, &x[1], 0.0) };
            vec![Some(base), None, Some(source)]
        }
        Op::Concat { dim } => {
            let sizes = Vec::from_iter(x.iter().map(|part| part.size(dim)));
            g.split_with_sizes(sizes, dim).into_iter().map(Some).collect()
        }
        Op::MatMul => products::matmul(&x[0], &x[1], g),
        Op::ExpertMatMul => products::expert_matmul([&x[0], &x[1], &x[2]], g)?,
        Op::Convolve(ref convolution) => conv::gradients(convolution, x, g),
        Op::Rope(ref rotation) => {
            let frequencies = rotation.frequencies.iter().map(|frequency| -frequency).collect();
            let back = Op::Rope(Rotation { frequencies, ..rotation.clone() });
            first(Tensor::apply(back, DType::F32, g.sizes(), &[&g.contiguous_rows(), &x[1]]))
        }
        Op::Attention(options) => attention::gradients(options, x, g)?,
        Op::CausalConv { biased } => recurrent::causal_conv(biased, x, g),
        Op::ScanState(recurrence) => recurrent::scan(recurrence, true, x, g),
        Op::Scan(recurrence) => recurrent::scan(recurrence, false, x, g),
        Op::Pool(Pooling::Sum, ref windows) => first(g.pooled(Pooling::Spread, 1, **windows)),
        Op::Custom(ref custom) => return refuse(custom.name()),
        ref op => return refuse(format!("{op:?}")),
    })
}

/// `x` is `[outer, len, inner]`.
fn reduce(op: Reduction, x: &Tensor, y: &Tensor, g: &Tensor) -> Tensor {
    let [outer, _, inner] = x.dims();
    let [y, g] = [y, g].map(|reduced| reduced.reshaped(&[outer, 1, inner]));
    match op {
        Reduction::Sum => g.broadcast(x.sizes()),
        // Ties share the gradient.
        Reduction::Max | Reduction::Min => {
            let is_extreme = x.eq(&y);
            g / is_extreme.sum(keepdim(1)) * is_extreme
        }
        // The product of the others. Like PyTorch, it divides unless there is a zero anywhere.
        Reduction::Prod => {
            let zeros = x.eq(0.0).sum(..);
            let others = products_before(x) * products_before(&x.flip(1)).flip(1);
            let gradient = g * zeros.eq(0).if_else(y / x, others);
            if outer * inner == 1 { zeros.gt(1).if_else(0.0, gradient) } else { gradient }
        }
    }
}

/// For each element of `[outer, len, inner]`, the product of those before it along the middle.
fn products_before(x: &Tensor) -> Tensor {
    let [outer, len, inner] = x.dims();
    let shifted = |x: &Tensor, by: usize| {
        Tensor::cat(&[x.context.ones((outer, by, inner)), x.sliced(1, 0, len - by)], 1)
    };
    let reaches = (0..).map(|round| 1 << round).take_while(|&reach| reach < len);
    reaches.fold(shifted(x, 1), |products, reach| shifted(&products, reach) * products)
}

fn softmax(y: &Tensor, g: &Tensor) -> Tensor {
    y * (g - (g * y).sum(keepdim(-1)))
}

fn normalize(centered: bool, eps: f32, x: &Tensor, y: &Tensor, g: &Tensor) -> Tensor {
    let center = |x: &Tensor| if centered { x - x.mean(keepdim(-1)) } else { x.clone() };
    let x = center(x);
    let scale = ((&x * &x).mean(keepdim(-1)) + eps).rsqrt();
    (center(g) - y * (g * y).mean(keepdim(-1))) * scale
}
