//! The memory that only pending work keeps alive.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Node;

/// About what a node takes, with its counts and its allocation but without its value.
pub(crate) const NODE_BYTES: usize = size_of::<Node>() + 48;

/// A pending value that is held from outside.
pub(crate) struct Unread {
    pub node: Arc<Node>,
    /// About the bytes that evaluating it would free.
    pinned: usize,
}

impl Unread {
    /// What evaluating it frees beyond what its own value takes. A write to a cache gains nothing.
    pub fn gain(&self) -> usize {
        self.pinned.saturating_sub(self.node.dtype.bytes(self.node.numel()))
    }
}

struct Reached {
    node: Arc<Node>,
    /// The references to it from nodes that evaluation would free.
    edges: usize,
    /// The oldest unread value that needs it.
    owner: Option<usize>,
}

/// The unread values among `pending` and beneath them, and the number of nodes that were visited.
///
/// One that gradients flow through keeps its inputs when it is evaluated, and so is left out.
pub(crate) fn unread_values(pending: Vec<Arc<Node>>) -> (Vec<Unread>, usize) {
    let reached = |node| Reached { node, edges: 0, owner: None };
    let mut waiting = BTreeMap::from_iter(pending.into_iter().map(|x| (x.serial, reached(x))));
    let (mut unread, mut visited) = (Vec::<Unread>::new(), 0);
    // The newest node has heard from all of its users, since they are newer still.
    while let Some((_, Reached { node, edges, mut owner })) = waiting.pop_last() {
        visited += 1;
        let state = node.state();
        if Arc::strong_count(&node) > 1 + edges {
            if state.value.is_some() || state.inputs.is_empty() || node.tracking.needs_inputs() {
                continue;
            }
            owner = Some(unread.len());
            unread.push(Unread { node: node.clone(), pinned: 0 });
        }
        if let Some(owner) = owner {
            let value = state.value.as_ref().filter(|value| value.is_exclusive());
            unread[owner].pinned += NODE_BYTES + value.map_or(0, |value| value.len());
        }
        for input in &state.inputs {
            let known = waiting.entry(input.node.serial);
            let known = known.or_insert_with(|| reached(input.node.clone()));
            (known.edges, known.owner) = (known.edges + 1, known.owner.max(owner));
        }
    }
    (unread, visited)
}
