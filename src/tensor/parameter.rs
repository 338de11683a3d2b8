//! What modules need to know of a tensor beyond its values: its ties, and why it is not trained.

use super::Tensor;
use crate::Result;
use crate::graph::{Node, Op};

impl Tensor {
    /// The same view of the same memory, tied to no other tensor. No gradient flows through it.
    #[track_caller]
    pub(crate) fn untied(&self) -> Result<Self> {
        let node = &self.view.node;
        if node.is_pending() {
            self.whole().eval()?;
        }
        let value = node.value().expect("it was evaluated");
        let view = Node::stored(node.dtype, &node.sizes, value);
        let whole = Self { view, context: self.context.clone() };
        let was_made = matches!(node.op, Op::Stored | Op::Zeros);
        Ok(self.same_view_of(&if was_made { self.context.remember(whole) } else { whole }))
    }

    /// This view of `other`, whose [`whole`](Self::whole) has the same shape as this one's.
    pub(crate) fn same_view_of(&self, other: &Self) -> Self {
        other.with_layout(self.layout().clone())
    }

    /// Whether someone chose that it gets no gradient, as opposed to never asking for one.
    pub(crate) fn is_frozen(&self) -> bool {
        self.view.node.is_frozen()
    }

    /// Makes [`is_frozen`](Self::is_frozen) true, for its clones too, if `on_purpose`.
    pub(crate) fn frozen_if(self, on_purpose: bool) -> Self {
        if on_purpose {
            self.view.node.freeze();
        }
        self
    }
}
