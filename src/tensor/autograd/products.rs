//! The gradients of matrix products.

use std::collections::HashSet;

use crate::graph::Op;
use crate::{Result, Tensor};

/// The most elements of a quantized matrix that are decoded at once.
const DECODED: usize = 1 << 21;

/// For `x @ w.T`.
pub(super) fn matmul(x: &Tensor, w: &Tensor, g: &Tensor) -> Vec<Option<Tensor>> {
    vec![
        x.requires_grad().then(|| through_weight(g, w)),
        w.requires_grad().then(|| g.transpose(-1, -2).matmul(x)),
    ]
}

/// `g @ w`. The sum runs across the blocks of a quantized `w`, so that is decoded, in slabs whose
/// memory is reused.
fn through_weight(g: &Tensor, w: &Tensor) -> Tensor {
    if !w.dtype().is_quantized() {
        return g.matmul(w);
    }
    let rows = (DECODED / w.size(-1)).max(1);
    let slabs = g.split(rows, -1).into_iter().zip(w.split(rows, -2));
    let products = slabs.map(|(g, w)| g.matmul(&w.float()));
    products.reduce(|sum, product| sum + product).expect("a weight has rows")
}

/// Reads `ids`, so that each expert meets only its own rows.
pub(super) fn expert_matmul(
    [x, experts, ids]: [&Tensor; 3],
    g: &Tensor,
) -> Result<Vec<Option<Tensor>>> {
    let (context, [count, outputs, width]) = (&g.context, experts.dims());
    if ids.is_pending() {
        context.eval(&routes_behind([x, ids], ids))?;
    }
    let mut rows_of = vec![Vec::new(); count];
    for (row, id) in ids.to_vec::<i64>()?.into_iter().enumerate() {
        let rows = usize::try_from(id).ok().and_then(|id| rows_of.get_mut(id));
        rows.ok_or(crate::Error::IndexOutOfRange { index: id, size: count })?.push(row as i64);
    }

    let (flat_x, flat_g) = (x.flatten(0, 1), g.flatten(0, 1));
    let (mut of_rows, mut of_experts) = (Vec::new(), Vec::new());
    let (mut places, mut placed) = (vec![0; ids.numel()], 0..);
    for (expert, rows) in rows_of.iter().enumerate() {
        if rows.is_empty() {
            of_experts.push(context.repeated_zero(&[outputs, width]));
            continue;
        }
        rows.iter()
            .zip(&mut placed)
            .for_each(|(&row, place): (_, i64)| places[row as usize] = place);
        let rows = context.tensor(rows, rows.len())?;
        let g = flat_g.index_select(0, &rows);
        of_rows.push(through_weight(&g, &experts.select(0, expert)));
        of_experts.push(g.t().matmul(&flat_x.index_select(0, &rows)));
    }
    let of_x = Tensor::cat(&of_rows, 0).index_select(0, &context.tensor(&places, places.len())?);
    Ok(vec![Some(of_x.view_as(x)), Some(Tensor::stack(&of_experts, 0))])
}

/// `ids`, and those of every earlier expert product, so that one run finds them all.
fn routes_behind(roots: [&Tensor; 2], ids: &Tensor) -> Vec<Tensor> {
    let (mut routes, mut seen) = (vec![ids.clone()], HashSet::new());
    let mut stack = Vec::from(roots.map(|root| root.view.node.clone()));
    while let Some(node) = stack.pop() {
        let inputs = node.inputs();
        if let (Op::ExpertMatMul, Some(ids)) = (&node.op, inputs.get(2)) {
            routes.push(roots[0].context.wrap(ids));
        }
        let nodes = inputs.into_iter().map(|input| input.node);
        stack.extend(nodes.filter(|node| seen.insert(node.serial)));
    }
    routes
}
