//! Leaves out the rows that nothing reads.
//!
//! After a prompt only the last token's logits are wanted. The other tokens then need none of the
//! last layer's steps that work row by row, which in a small model is a twentieth of all the work.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::DType;
use crate::graph::Op;
use crate::graph::program::{Edge, Step};

/// The same steps, of which those that are read in part are cut down to their rows.
pub(in crate::graph) fn trim(steps: &[Step]) -> Cow<'_, [Step]> {
    let mut steps = Cow::Borrowed(steps);
    // The elements that are read of each step, and how many are cut off its start.
    let mut read: Vec<Option<Range<usize>>> = vec![None; steps.len()];
    let mut skipped = vec![0; steps.len()];
    for at in (0..steps.len()).rev() {
        if let Some((step, start)) = read[at].take().and_then(|read| cut(&steps, at, read)) {
            (steps.to_mut()[at], skipped[at]) = (step, start);
        }
        for edge in &steps[at].inputs {
            let (start, end) = (edge.layout.offset, edge.layout.end());
            let known = read[edge.step].get_or_insert(start..end);
            *known = start.min(known.start)..end.max(known.end);
        }
    }
    if let Cow::Owned(steps) = &mut steps {
        for edge in steps.iter_mut().flat_map(|step| &mut step.inputs) {
            edge.layout.offset -= skipped[edge.step];
        }
    }
    steps
}

/// Step `at` for only the rows that have the elements `read`, and the number of its first element.
fn cut(steps: &[Step], at: usize, read: Range<usize>) -> Option<(Step, usize)> {
    let Step { op, inputs, sizes, dtype, kept_on, .. } = &steps[at];
    let size_of = |input: usize, dim: usize| inputs[input].layout.sizes[dim];
    let last = sizes.len().checked_sub(1)?;
    let matrix = |cut_inputs| (&sizes[last..], cut_inputs, true);
    // The sizes of a row, the inputs that have rows too, and whether those must become matrices.
    let (row, cut_inputs, flattens): (&[usize], SmallVec<[usize; 2]>, _) = match *op {
        _ if kept_on.is_some() => return None,
        Op::ArgSort { .. } => matrix(smallvec![0]),
        _ if *dtype != DType::F32 => return None,
        Op::MatMul if last == 1 => matrix(smallvec![0]),
        Op::Unary(_) | Op::Binary(_) | Op::Normalize { .. } | Op::Softmax { .. } => {
            matrix((0..inputs.len()).collect())
        }
        Op::Reduce(_) => (&inputs[0].layout.sizes[2..], smallvec![0], false),
        Op::ExpertMatMul if is_below(steps, &inputs[2], size_of(1, 0)) => {
            (&sizes[1..], smallvec![0, 2], false)
        }
        Op::Gather { dim } if last == 1 && is_below(steps, &inputs[1], size_of(0, dim)) => {
            (&sizes[1..], if dim == 0 { smallvec![1] } else { smallvec![0, 1] }, false)
        }
        _ => return None,
    };
    let width: usize = row.iter().product();
    let (all, rows) = (steps[at].numel() / width, read.start / width..read.end.div_ceil(width));
    if rows.len() == all {
        return None;
    }
    let sizes = [rows.len()].iter().chain(row).copied().collect();
    let mut step = Step { sizes, ..steps[at].clone() };
    for input in cut_inputs {
        let layout = &mut step.inputs[input].layout;
        if flattens {
            *layout = layout.reshape(&[all, layout.numel() / all])?;
        }
        *layout = layout.slice(0, rows.start, rows.len(), 1);
    }
    Some((step, rows.start * width))
}

/// Whether `indices` are known to be below `size`, so that leaving some out hides no error.
fn is_below(steps: &[Step], indices: &Edge, size: usize) -> bool {
    let Step { op, inputs, .. } = &steps[indices.step];
    matches!(op, Op::ArgSort { .. }) && inputs[0].layout.sizes.last() <= Some(&size)
}
