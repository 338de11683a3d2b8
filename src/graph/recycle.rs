//! Gives a run's results the memory of the values that they replace.
//!
//! A recurrent state is replaced for every token. A device's plan is tied to addresses, and would
//! not survive a new one. On the CPU, new memory costs more to clear than the state does to compute.

use std::sync::Arc;

use super::program::Step;
use super::{Node, Op};
use crate::backend::Storage;

/// The stored steps on devices, and the states of scans, but for those that are written in place.
pub(super) fn replaceable(steps: &[Step]) -> Vec<usize> {
    let mut is_wanted = Vec::from_iter(steps.iter().map(|step| step.address.is_some()));
    for step in steps {
        if matches!(step.op, Op::ScanState(_)) {
            let state = step.inputs[5].step;
            is_wanted[state] = steps[state].op == Op::Stored;
        } else if step.in_place {
            is_wanted[step.inputs[0].step] = false;
        }
    }
    (0..steps.len()).filter(|&at| is_wanted[at]).collect()
}

/// Stored values that nothing can reach once a program's results are resolved.
pub(super) struct Dying<'a> {
    steps: &'a [Step],
    nodes: &'a [Arc<Node>],
    /// Their steps, in order.
    left: Vec<usize>,
}

impl<'a> Dying<'a> {
    /// Picks them from the [`replaceable`] steps. No run may hold the values yet.
    pub fn among(replaceable: &[usize], steps: &'a [Step], nodes: &'a [Arc<Node>]) -> Self {
        let is_dying = |&at: &usize| {
            let is_spare = |value: &Storage| value.is_exclusive() && !value.is_assigned();
            Arc::strong_count(&nodes[at]) == 1 + steps[at].uses
                && nodes[at].state().value.as_ref().is_some_and(is_spare)
        };
        let mut left = Vec::from_iter(replaceable.iter().copied().filter(is_dying));
        // A result that gradients flow through keeps all that it came from.
        if !left.is_empty() && nodes.iter().any(|node| node.tracking.needs_inputs()) {
            left.clear();
        }
        Self { steps, nodes, left }
    }

    /// The first that is on `device` and is like the value of step `result`. For layer after layer,
    /// that is the layer's own state.
    pub fn take_like(&mut self, result: usize, device: usize) -> Option<Storage> {
        let Step { dtype, sizes, .. } = &self.steps[result];
        let is_like = |old: &Step| (old.device, old.dtype, &old.sizes) == (device, *dtype, sizes);
        let found = self.left.iter().position(|&at| is_like(&self.steps[at]))?;
        self.nodes[self.left.remove(found)].value()
    }
}
