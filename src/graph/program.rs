//! Pending nodes in order, as plain data that can be compared with the last plan's.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::placement::Placement;
use super::{Node, Op, Operand};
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
    /// The backend that the user chose for it.
    pub pinned: Option<usize>,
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

impl Edge {
    /// Whether it reads its step element for element.
    pub fn is_elementwise(&self, steps: &[Step]) -> bool {
        self.layout.sizes == steps[self.step].sizes && self.layout.is_contiguous()
    }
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
pub(crate) fn pending_nodes(roots: &[&Arc<Node>]) -> Vec<Arc<Node>> {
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
    /// `nodes` come from [`pending_nodes`], and all that came before them have been run. The values
    /// of `to_host` are left on the CPU.
    pub fn new(
        nodes: Vec<Arc<Node>>,
        backends: &[Backend],
        to_host: &[&Arc<Node>],
    ) -> Result<Self> {
        let room = 2 * nodes.len();
        let mut program = Self { steps: Vec::with_capacity(room), nodes: Vec::with_capacity(room) };
        let mut positions = FxHashMap::with_capacity_and_hasher(room, Default::default());
        let mut placement = Placement::new(backends.len());
        let mut zeros = Vec::new();
        for node in nodes {
            let state = node.state();
            if state.value.is_some() {
                continue;
            }
            if node.op == Op::Zeros {
                drop(state);
                zeros.push(node);
                continue;
            }
            let mut inputs = SmallVec::new();
            for input in &state.inputs {
                if input.node.op == Op::Zeros {
                    // A cache is made where its rows come from, and not sent there.
                    let rows =
                        state.inputs.get(2).filter(|_| matches!(node.op, Op::Scatter { .. }));
                    let source = rows.and_then(|rows| match positions.get(&rows.node.serial) {
                        Some(&step) => Some(program.device_of(step)),
                        None => home(&rows.node.value()?, backends),
                    });
                    let is_cache = matches!(node.op, Op::Scatter { dim: 2, add: false });
                    fill_with_zeros(&input.node, source, is_cache, backends)?;
                }
                let stored = || program.push_stored(&input.node, backends);
                let step = *positions.entry(input.node.serial).or_insert_with(stored);
                program.steps[step].uses += 1;
                inputs.push(Edge { step, layout: input.layout.clone() });
            }
            let pinned = state.pinned;
            drop(state);
            positions.insert(node.serial, program.steps.len());
            let cpu = backends.len() - 1;
            program.steps.push(Step {
                op: node.op.for_a_plan(),
                inputs,
                pinned,
                ..Step::stored(&node, cpu)
            });
            program.nodes.push(node);
            placement.place_last(&mut program.steps, pinned);
        }
        zeros.into_iter().try_for_each(|node| fill_with_zeros(&node, None, false, backends))?;
        for at in 0..program.steps.len() {
            let plan = program.memory_plan(at, backends, to_host);
            (program.steps[at].kept_on, program.steps[at].in_place) = plan;
        }
        Ok(program)
    }

    /// Takes `pending` as its nodes if its steps compute them, and says so.
    ///
    /// That holds for token after token, and checking costs much less than [`new`](Self::new).
    pub fn refill(
        &mut self,
        pending: &mut Vec<Arc<Node>>,
        backends: &[Backend],
        to_host: &[&Arc<Node>],
    ) -> bool {
        let mut rest = std::mem::take(pending).into_iter();
        let fits = rest.all(|node| {
            let fits = self.expects(&node, backends);
            self.nodes.push(node);
            fits
        });
        let same_memory_plan = |(at, step): (usize, &Step)| {
            self.memory_plan(at, backends, to_host) == (step.kept_on, step.in_place)
        };
        if fits
            && self.nodes.len() == self.steps.len()
            && self.steps.iter().enumerate().all(same_memory_plan)
        {
            return true;
        }
        pending.extend(self.nodes.drain(..).filter(|node| node.is_pending()).chain(rest));
        false
    }

    /// Whether `node` is the next to compute. Adds the stored values that it is the first to read.
    fn expects(&mut self, node: &Node, backends: &[Backend]) -> bool {
        let Self { steps, nodes } = self;
        let Some(at) = (nodes.len()..steps.len()).find(|&at| steps[at].op != Op::Stored) else {
            return false;
        };
        let (step, state) = (&steps[at], node.state());
        let is_like =
            |step: &Step, node: &Node| step.dtype == node.dtype && step.sizes == node.sizes;
        let mut reads = |edge: &Edge, input: &Operand| {
            let source = &steps[edge.step];
            if let Some(known) = nodes.get(edge.step) {
                return Arc::ptr_eq(known, &input.node);
            }
            let place = input.node.state().value.as_ref().map(|value| place(value, backends));
            let fits =
                place == Some((source.device, source.address)) && is_like(source, &input.node);
            nodes.extend(fits.then(|| input.node.clone()));
            fits
        };
        state.value.is_none()
            && (&step.op, step.pinned, step.inputs.len())
                == (&node.op, state.pinned, state.inputs.len())
            && is_like(step, node)
            && (step.inputs.iter().zip(&state.inputs))
                .all(|(edge, input)| edge.layout == input.layout && reads(edge, input))
    }

    fn device_of(&self, step: usize) -> usize {
        self.steps[step].device
    }

    fn push_stored(&mut self, node: &Arc<Node>, backends: &[Backend]) -> usize {
        let state = node.state();
        let value = state.value.as_ref().expect("what a later node needs is kept");
        let (device, address) = place(value, backends);
        self.steps.push(Step { address, ..Step::stored(node, device) });
        self.nodes.push(node.clone());
        self.steps.len() - 1
    }

    /// What [`Step::kept_on`] and [`Step::in_place`] must be.
    fn memory_plan(
        &self,
        at: usize,
        backends: &[Backend],
        to_host: &[&Arc<Node>],
    ) -> (Option<usize>, bool) {
        let step = &self.steps[at];
        let kept_on = (step.op != Op::Stored && self.is_held(at)).then(|| {
            let cpu = backends.len() - 1;
            let is_wanted = |root: &&Arc<Node>| Arc::ptr_eq(root, &self.nodes[at]);
            if step.device != cpu && to_host.iter().any(is_wanted) { cpu } else { step.device }
        });
        // Writing the same values again is harmless, so a failed run can be repeated. Adding them
        // again is not.
        let in_place =
            matches!(step.op, Op::Scatter { add: false, .. }) && self.is_spare(&step.inputs[0]);
        (kept_on, in_place)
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
            && !node.requires_grad()
            && edge.layout.is_contiguous()
            && edge.layout.numel() == node.numel()
            && node.state().value.as_ref().is_none_or(Storage::is_exclusive)
    }
}

/// The position of the device that holds `value`, unless it is in host memory.
fn home(value: &Storage, backends: &[Backend]) -> Option<usize> {
    let home = value.backend()?;
    backends.iter().position(|backend| backend == home)
}

/// The [`Step::device`] and the [`Step::address`] of a stored value.
fn place(value: &Storage, backends: &[Backend]) -> (usize, Option<[usize; 2]>) {
    home(value, backends).map_or((backends.len() - 1, None), |at| (at, Some(value.address())))
}

/// Gives a node of zeros its value, if it has none: where it is pinned, or else on `device`.
fn fill_with_zeros(
    node: &Node,
    device: Option<usize>,
    is_sparse: bool,
    backends: &[Backend],
) -> Result<()> {
    if node.is_pending() {
        let backend = &backends[node.pinned().or(device).unwrap_or(backends.len() - 1)];
        node.resolve(match is_sparse && backend.is_cpu() {
            true => Storage::sparse(node.dtype.bytes(node.numel()))?,
            false => Storage::zeroed_on(backend, node.dtype, &node.sizes)?,
        });
    }
    Ok(())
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
            pinned: None,
            kept_on: None,
            in_place: false,
            address: None,
        }
    }

    pub fn numel(&self) -> usize {
        self.sizes.iter().product()
    }
}
