//! The lazy graph: a small op set, its nodes, and their way to a ggml graph.

mod custom;
mod describe;
mod executor;
mod lower;
mod node;
mod op;
mod origin;
mod passes;
mod pinned;
mod placement;
mod program;
mod recycle;
mod tracking;

pub(crate) use custom::{Custom, Function};
pub(crate) use executor::{Executor, Request};
pub(crate) use node::{Node, Operand};
pub(crate) use op::{Attention, Op, Rotation, Terms};
pub(crate) use pinned::{NODE_BYTES, Unread, unread_values};
pub(crate) use program::pending_nodes;
pub use tracking::no_grad;
pub(crate) use tracking::{Formula, Tracking};

pub(crate) use crate::kernels::{
    Binary, Cell, Comparison, Convolution, Pooling, Recurrence, Recurrent, Reduction, Slide,
    Sliding, Unary, Windows, alibi_slopes, arange,
};
pub(crate) use crate::kernels::{Cpu, View, functions};

/// The most inputs of one node.
pub(crate) const MAX_INPUTS: usize = crate::backend::Graph::MAX_SOURCES;
