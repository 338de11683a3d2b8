//! Pending nodes in order, as plain data that can be compared with the last plan's.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{Node, Op};
use crate::backend::{Backend, Storage};
use crate::layout::{Dims, Layout};
use crate::{DType, Result};

/// A node, without anything that would keep a tensor alive.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Step {
    pub op: Op,
    pub dtype: DType,
    pub sizes: Dims,
    pub inputs: SmallVec<[Edge; 2]>,
    /// The number of edges that read it.
    pub uses: usize,
    /// The position of its backend in the scheduler's list.
    pub device: usize,
    /// For a result that must outlive the run, the device to leave it on.
    pub kept_on: Option<usize>,
    /// Whether it may overwrite its first input, which nothing else can see.
    pub in_place: bool,
    /// Where a value on a device is. Devices cache graphs by address, so the plan is tied to it.
    pub address: Option<[usize; 2]>,
}

/// A view of the value of an earlier step.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Edge {
    pub step: usize,
    pub layout: Layout,
}

/// Steps in the order to run them, with the node behind each.
#[derive(Default)]
pub(super) struct Program {
    pub steps: Vec<Step>,
    pub nodes: Vec<Arc<Node>>,
}

/// The nodes that `roots` need and that have no value yet, oldest first.
///
/// That is the order in which an eager library would have run them.
pub(super) fn pending_nodes(roots: &[&Arc<Node>]) -> Vec<Arc<Node>> {
    let mut seen = FxHashSet::default();
    let mut stack: Vec<_> =
        roots.iter().filter(|root| seen.insert(root.serial)).map(|&root| root.clone()).collect();
    let mut pending = Vec::new();
    while let Some(node) = stack.pop() {
        let state = node.state();
        if state.value.is_none() {
            let unseen = state.inputs.iter().filter(|input| seen.insert(input.node.serial));
            stack.extend(unseen.map(|input| input.node.clone()));
            drop(state);
            pending.push(node);
        }
    }
    pending.sort_by_cached_key(|node| node.serial);
    pending
}

impl Program {
    /// `nodes` come from [`pending_nodes`], and all that came before them have been run.
    pub fn new(
        nodes: impl ExactSizeIterator<Item = Arc<Node>>,
        backends: &[Backend],
    ) -> Result<Self> {
        let room = 2 * nodes.len();
        let mut program = Self { steps: Vec::with_capacity(room), nodes: Vec::with_capacity(room) };
        let mut positions = FxHashMap::with_capacity_and_hasher(room, Default::default());
        for node in nodes {
            let state = node.state();
            if state.value.is_some() {
                continue;
            }
            if node.op == Op::Zeros {
                drop(state);
                node.resolve(Storage::zeroed(node.dtype.bytes(node.numel()))?);
                continue;
            }
            let mut inputs = SmallVec::new();
            for input in &state.inputs {
                let stored = || program.push_stored(&input.node, backends);
                let step = *positions.entry(input.node.serial).or_insert_with(stored);
                program.steps[step].uses += 1;
                inputs.push(Edge { step, layout: input.layout.clone() });
            }
            drop(state);
            let device = program.place(&node.op, &inputs, backends.len() - 1);
            positions.insert(node.serial, program.steps.len());
            program.steps.push(Step { op: node.op.clone(), inputs, ..Step::stored(&node, device) });
            program.nodes.push(node);
        }
        program.find_what_outlives_the_run();
        Ok(program)
    }

    fn push_stored(&mut self, node: &Arc<Node>, backends: &[Backend]) -> usize {
        let state = node.state();
        let value = state.value.as_ref().expect("what a later node needs is kept");
        let device =
            value.backend().and_then(|home| backends.iter().position(|backend| backend == home));
        let step = Step::stored(node, device.unwrap_or(backends.len() - 1));
        self.steps.push(Step { address: device.map(|_| value.address()), ..step });
        self.nodes.push(node.clone());
        self.steps.len() - 1
    }

    /// Work goes to the weights and caches that it reads, and otherwise follows its newest input.
    fn place(&self, op: &Op, inputs: &[Edge], cpu: usize) -> usize {
        let is_stored = |edge: &&Edge| self.steps[edge.step].op == Op::Stored;
        let elsewhere = || inputs.iter().filter(|edge| self.steps[edge.step].device != cpu);
        let weight = match op {
            Op::MatMul | Op::ExpertMatMul => inputs.get(1),
            Op::Gather { .. } => inputs.first(),
            _ => None,
        };
        let anchor = (elsewhere().rfind(is_stored))
            .or(weight.filter(is_stored))
            .or(elsewhere().max_by_key(|edge| edge.step));
        anchor.map_or(cpu, |edge| self.steps[edge.step].device)
    }

    fn find_what_outlives_the_run(&mut self) {
        for at in 0..self.steps.len() {
            let step = &self.steps[at];
            let kept_on = (step.op != Op::Stored && self.is_held(at)).then_some(step.device);
            // Writing the same values again is harmless, so a failed run can be repeated. Adding
            // them again is not.
            let in_place =
                matches!(step.op, Op::Scatter { add: false, .. }) && self.is_spare(&step.inputs[0]);
            (self.steps[at].kept_on, self.steps[at].in_place) = (kept_on, in_place);
        }
    }

    /// Whether the node has references beyond this program's own and its edges.
    fn is_held(&self, step: usize) -> bool {
        Arc::strong_count(&self.nodes[step]) > 1 + self.steps[step].uses
    }

    /// Whether `edge` is the only way to reach a value, and covers all of it.
    fn is_spare(&self, edge: &Edge) -> bool {
        let node = &self.nodes[edge.step];
        self.steps[edge.step].uses == 1
            && !self.is_held(edge.step)
            && edge.layout.is_contiguous()
            && edge.layout.numel() == node.numel()
            && node.state().value.as_ref().is_none_or(Storage::is_exclusive)
    }
}

impl Step {
    fn stored(node: &Node, device: usize) -> Self {
        Self {
            op: Op::Stored,
            dtype: node.dtype,
            sizes: Dims::from_slice(&node.sizes),
            inputs: SmallVec::new(),
            uses: 0,
            device,
            kept_on: None,
            in_place: false,
            address: None,
        }
    }

    pub fn numel(&self) -> usize {
        self.sizes.iter().product()
    }
}
