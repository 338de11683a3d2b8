//! The nodes of the lazy graph.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::origin::Origin;
use super::{Op, Tracking};
use crate::DType;
use crate::backend::{Storage, lock};
use crate::cpu::prefetch::prefetch_bytes;
use crate::layout::{Dims, Layout};

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

/// A view of a node's value. Views are not nodes, so they cost nothing to evaluate.
#[derive(Clone)]
pub(crate) struct Operand {
    pub node: Arc<Node>,
    pub layout: Layout,
}

impl Operand {
    /// All of a node's value.
    pub fn whole(node: Arc<Node>) -> Self {
        Self { layout: Layout::dense(&node.sizes), node }
    }
}

pub(crate) type Inputs = SmallVec<[Operand; 2]>;

/// A dense value that is stored, or is still to be computed from its inputs.
pub(crate) struct Node {
    pub op: Op,
    pub dtype: DType,
    pub sizes: Dims,
    /// Rises with time, so it is above those of the inputs.
    pub serial: u64,
    /// The user's line that made the node.
    pub caller: Origin,
    pub tracking: Tracking,
    state: Mutex<State>,
}

pub(super) struct State {
    pub inputs: Inputs,
    pub value: Option<Storage>,
    /// The position of the backend that the user chose for it.
    pub pinned: Option<usize>,
    /// Whether the user chose that it gets no gradient.
    frozen: bool,
}

impl State {
    fn new(inputs: Inputs, value: Option<Storage>) -> Self {
        Self { inputs, value, pinned: None, frozen: false }
    }
}

impl Node {
    #[track_caller]
    pub fn pending(op: Op, dtype: DType, sizes: &[usize], inputs: Inputs) -> Operand {
        let tracking = Tracking::of_result(dtype, &inputs);
        Self::tracked(op, dtype, sizes, inputs, tracking)
    }

    #[track_caller]
    pub fn tracked(
        op: Op,
        dtype: DType,
        sizes: &[usize],
        inputs: Inputs,
        tracking: Tracking,
    ) -> Operand {
        Self::operand(op, dtype, sizes, State::new(inputs, None), tracking)
    }

    #[track_caller]
    pub fn stored(dtype: DType, sizes: &[usize], storage: Storage) -> Operand {
        Self::stored_as(dtype, sizes, storage, Tracking::Off)
    }

    #[track_caller]
    pub fn stored_as(dtype: DType, sizes: &[usize], value: Storage, tracking: Tracking) -> Operand {
        let state = State::new(Inputs::new(), Some(value));
        Self::operand(Op::Stored, dtype, sizes, state, tracking)
    }

    #[track_caller]
    fn operand(op: Op, dtype: DType, sizes: &[usize], state: State, tracking: Tracking) -> Operand {
        let node = Self {
            op,
            dtype,
            sizes: Dims::from_slice(sizes),
            serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed),
            caller: Origin::caller(),
            tracking,
            state: Mutex::new(state),
        };
        Operand::whole(Arc::new(node))
    }

    /// Above the serial of every node so far.
    pub fn next_serial() -> u64 {
        NEXT_SERIAL.load(Ordering::Relaxed)
    }

    pub fn numel(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The value, once it has been computed.
    pub fn value(&self) -> Option<Storage> {
        self.state().value.clone()
    }

    pub fn is_pending(&self) -> bool {
        self.state().value.is_none()
    }

    pub fn requires_grad(&self) -> bool {
        !matches!(self.tracking, Tracking::Off)
    }

    /// The inputs, which are gone once the node has its value, unless gradients flow to them.
    pub fn inputs(&self) -> Inputs {
        self.state().inputs.clone()
    }

    /// Chooses the backend that computes and keeps the value, unless that exists already.
    pub fn pin(&self, backend: usize) -> bool {
        let mut state = self.state();
        state.pinned = Some(backend);
        state.value.is_none()
    }

    pub fn pinned(&self) -> Option<usize> {
        self.state().pinned
    }

    pub fn freeze(&self) {
        self.state().frozen = true;
    }

    pub fn is_frozen(&self) -> bool {
        self.state().frozen
    }

    /// Swaps the value for an equal one elsewhere. No evaluation may be under way.
    pub fn relocate(&self, value: Storage) {
        let _earlier = self.state().value.replace(value);
    }

    /// Asks for its memory, and for its counts of references, which lie just before it.
    pub(super) fn prefetch(&self) {
        prefetch_bytes(std::ptr::from_ref(self).wrapping_byte_sub(16), size_of::<Self>() + 64);
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn resolve(&self, value: Storage) {
        let mut state = self.state();
        state.value = Some(value);
        let inputs = (!self.tracking.needs_inputs()).then(|| std::mem::take(&mut state.inputs));
        drop(state);
        drop(inputs);
    }

    fn release_inputs(&mut self, to: &mut SmallVec<[Arc<Self>; 8]>) {
        let inputs = &mut self.state.get_mut().unwrap_or_else(PoisonError::into_inner).inputs;
        while let Some(Operand { node, .. }) = inputs.pop() {
            to.push(node);
        }
    }
}

impl Drop for Node {
    /// Loops, since a long chain would overflow the stack if each node dropped the next.
    fn drop(&mut self) {
        let mut inputs = SmallVec::new();
        self.release_inputs(&mut inputs);
        while let Some(mut input) = inputs.pop() {
            if Arc::strong_count(&input) > 1 {
                continue;
            }
            if let Some(orphan) = Arc::get_mut(&mut input) {
                orphan.release_inputs(&mut inputs);
            } else if let Some(mut watched) = Arc::into_inner(input) {
                watched.release_inputs(&mut inputs);
            }
        }
    }
}
