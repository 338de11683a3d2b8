//! What is decided about a program before it is lowered: which rows to leave out, and what to fuse.

pub(super) mod chain;
pub(super) mod conv;
pub(super) mod early;
pub(super) mod fusion;
pub(super) mod gate;
pub(super) mod trim;
