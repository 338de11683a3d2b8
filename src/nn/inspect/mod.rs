//! Looking into a module: its tree, its summary, and comparing it with another implementation.

mod compare;
pub(super) mod summary;
mod table;
pub(super) mod trace;
pub(super) mod tree;

pub use compare::{Comparison, compare};
