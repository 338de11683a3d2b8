//! Which backend each step runs on.

use rustc_hash::FxHashSet;

use super::Op;
use super::program::{Edge, Step};

/// Work goes to the weights and caches that it reads, and otherwise follows the newest input that
/// came from such work. Masks, positions and constants attract nothing.
pub(super) struct Placement {
    cpu: usize,
    /// Whether each step so far is, or follows, one that had a reason for its place.
    anchored: Vec<bool>,
    pinned: FxHashSet<usize>,
}

impl Placement {
    pub fn new(backends: usize) -> Self {
        Self { cpu: backends - 1, anchored: Vec::new(), pinned: FxHashSet::default() }
    }

    /// Sets the device of the last step. Any others that are new since the last call are stored.
    pub fn place_last(&mut self, steps: &mut [Step], pinned: Option<usize>) {
        let Some((step, earlier)) = steps.split_last_mut().filter(|_| self.cpu > 0) else { return };
        let stored = &earlier[self.anchored.len()..];
        self.anchored.extend(stored.iter().map(|value| value.device != self.cpu));

        let is_stored = |edge: &&Edge| earlier[edge.step].op == Op::Stored;
        let anchors = || step.inputs.iter().filter(|edge| self.anchored[edge.step]);
        let is_product = matches!(step.op, Op::MatMul | Op::ExpertMatMul);
        let weight = step.inputs.get(1).filter(|_| is_product).filter(is_stored);
        let table = step.inputs.first().filter(|_| matches!(step.op, Op::Gather { .. }));
        // A table stays where it is, but its few rows can go anywhere.
        let stays = table.filter(is_stored).is_some_and(|edge| !self.anchored[edge.step]);
        let anchor = (weight.or(anchors().rfind(is_stored)))
            .or(anchors().max_by_key(|edge| edge.step))
            .filter(|_| !stays);
        let device = pinned.or(anchor.map(|edge| earlier[edge.step].device));
        let follows_a_weight = anchor.filter(is_stored).is_some();
        step.device = device.unwrap_or(self.cpu);
        self.anchored.push(device.is_some());
        self.pinned.extend(pinned.map(|_| earlier.len()));

        // A norm joins its weight, so that one tensor and not two crosses to a new device.
        if matches!(step.op, Op::Binary(_))
            && follows_a_weight
            && !self.pinned.contains(&step.inputs[0].step)
        {
            let input = &mut earlier[step.inputs[0].step];
            if matches!(input.op, Op::Normalize { .. }) && input.uses == 1 {
                input.device = step.device;
            }
        }
    }
}
