//! Programs from PyTorch's `torch.export`: running them, and writing them as Rust source.
//!
//! `torch.export.save` writes a `.pt2` archive. [`Program`] opens one as a module, and [`port`]
//! turns one into a Cargo project. Both need the feature `export`.

#[macro_use]
mod expr;

mod aliases;
mod archive;
mod arithmetic;
mod aten;
mod graph;
mod inputs;
mod port;
mod program;
mod python;
mod schema;
mod scopes;
mod translate;
mod value;

pub use port::port;
pub use program::Program;
