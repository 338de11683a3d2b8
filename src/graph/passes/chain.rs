//! Finds elementwise steps that feed only each other, for one kernel to compute.

use std::collections::BTreeMap;

use super::fusion::Role;
use crate::DType::{Bool, F32};
use crate::graph::program::{Edge, Step};
use crate::graph::{MAX_INPUTS, Op};
use crate::kernels::chain::{Chain, Operation};

/// Longer chains gain little more, and finding them takes the square of their length.
const MOST_STEPS: usize = 24;

/// Gives [`Role::Chain`] to the last of each chain of steps that are still alone on `cpu`.
pub(super) fn find(steps: &[Step], cpu: usize, roles: &mut [Role<'_>]) {
    for last in (0..steps.len()).rev() {
        let can_join = |at: usize| {
            matches!(roles[at], Role::Alone)
                && steps[at].device == cpu
                && operation(steps, &steps[at]).is_some()
        };
        if !can_join(last) {
            continue;
        }
        // Taken from the newest, a step has by then been counted by all members that read it.
        let (mut members, mut reads) = (vec![last], BTreeMap::new());
        count_reads(steps, last, &mut reads);
        while let Some((at, count)) = reads.pop_last().filter(|_| members.len() < MOST_STEPS) {
            if count == steps[at].uses && steps[at].kept_on.is_none() && can_join(at) {
                members.push(at);
                let (sources, views) = outside(steps, &members);
                if sources.len() <= MAX_INPUTS && views.len() <= Chain::MOST_VIEWS {
                    count_reads(steps, at, &mut reads);
                } else {
                    members.pop();
                }
            }
        }
        if members.len() > 1 {
            members.iter().for_each(|&member| roles[member] = Role::Swallowed);
            members.reverse();
            roles[last] = Role::Chain(members);
        }
    }
}

/// Counts the edges of step `at` that read another step element for element.
fn count_reads(steps: &[Step], at: usize, reads: &mut BTreeMap<usize, usize>) {
    for edge in &steps[at].inputs {
        if steps[edge.step].op != Op::Stored && edge.is_elementwise(steps) {
            *reads.entry(edge.step).or_default() += 1;
        }
    }
}

pub(in crate::graph) fn operation(steps: &[Step], step: &Step) -> Option<Operation> {
    let is_held_as_f32 = |step: &Step| matches!(step.dtype, F32 | Bool);
    if !is_held_as_f32(step) || !step.inputs.iter().all(|edge| is_held_as_f32(&steps[edge.step])) {
        return None;
    }
    Some(match step.op {
        Op::Unary(op) => Operation::Unary(op),
        Op::Binary(op) => Operation::Binary(op),
        Op::Compare(op) => Operation::Compare(op),
        Op::Where => Operation::Where,
        // A copy of a view has a kernel of its own, which transposes faster.
        Op::Copy
            if step.dtype == F32
                && step.inputs.len() == 1
                && step.inputs[0].layout.is_contiguous() =>
        {
            Operation::Copy
        }
        _ => return None,
    })
}

/// The distinct steps that `members` read from outside, and the distinct views of them.
pub(in crate::graph) fn outside<'a>(
    steps: &'a [Step],
    members: &[usize],
) -> (Vec<usize>, Vec<&'a Edge>) {
    let (mut sources, mut views) = (Vec::new(), Vec::new());
    for edge in members.iter().flat_map(|&member| &steps[member].inputs) {
        if !members.contains(&edge.step) {
            position_in(&mut sources, edge.step);
            position_in(&mut views, edge);
        }
    }
    (sources, views)
}

/// Adds `item` to `list` unless it is there.
pub(in crate::graph) fn position_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|other| *other == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
