//! Leaves out the rows that nothing reads.
//!
//! After a prompt only the last token's logits are wanted. The other tokens then need none of the
//! last layer's steps that work row by row, which in a small model is a twentieth of all the work.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::smallvec;

use crate::DType;
use crate::graph::Op;
use crate::graph::program::Step;

/// The same steps, of which those that are read in part are cut down to `[rows, width]`.
pub(in crate::graph) fn trim(steps: &[Step]) -> Cow<'_, [Step]> {
    let mut steps = Cow::Borrowed(steps);
    // The elements that are read of each step, and how many are cut off its start.
    let mut read: Vec<Option<Range<usize>>> = vec![None; steps.len()];
    let mut skipped = vec![0; steps.len()];
    for at in (0..steps.len()).rev() {
        if let Some((step, start)) = read[at].take().and_then(|read| cut(&steps[at], read)) {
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

/// The step for only the rows that have the elements `read`, and the number of its first element.
fn cut(step: &Step, read: Range<usize>) -> Option<(Step, usize)> {
    let inputs_by_row = match step.op {
        _ if step.kept_on.is_some() || step.dtype != DType::F32 => return None,
        Op::MatMul if step.sizes.len() == 2 => 1,
        Op::Unary(_) | Op::Binary(_) | Op::Normalize { .. } | Op::Softmax { .. } => {
            step.inputs.len()
        }
        _ => return None,
    };
    let width = *step.sizes.last()?;
    let (all, rows) = (step.numel() / width, read.start / width..read.end.div_ceil(width));
    if rows.len() == all {
        return None;
    }
    let mut step = Step { sizes: smallvec![rows.len(), width], ..step.clone() };
    for edge in &mut step.inputs[..inputs_by_row] {
        let matrix = edge.layout.reshape(&[all, edge.layout.numel() / all])?;
        edge.layout = matrix.slice(0, rows.start, rows.len(), 1);
    }
    Some((step, rows.start * width))
}
