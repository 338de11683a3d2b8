//! Finds the CPU's arithmetic on given values that a device waits for, such as a scale that each
//! layer makes of the positions. Done first, it does not split the device's work.

use rustc_hash::FxHashSet;

use crate::graph::Op;
use crate::graph::program::Step;

/// ggml orders what a node needs by recursion.
const MAX_DEPTH: usize = 16;
/// What is computed early also lives longer.
const MAX_ELEMENTS: usize = 1 << 14;

pub(in crate::graph) fn find(steps: &[Step], cpu: usize) -> FxHashSet<usize> {
    let (mut depths, mut found) = (Vec::<usize>::new(), FxHashSet::default());
    // With the CPU alone there is nothing to split.
    for step in steps.iter().take_while(|_| cpu > 0) {
        let inputs = step.inputs.iter().map(|edge| edge.step);
        if step.device != cpu {
            found.extend(inputs.clone().filter(|&input| (1..MAX_DEPTH).contains(&depths[input])));
        }
        depths.push(match step.op {
            _ if step.device != cpu || step.in_place || step.numel() > MAX_ELEMENTS => MAX_DEPTH,
            Op::Stored => 0,
            Op::Copy | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Where | Op::Arange => {
                inputs.map(|input| depths[input] + 1).max().unwrap_or(1)
            }
            _ => MAX_DEPTH,
        });
    }
    found
}
