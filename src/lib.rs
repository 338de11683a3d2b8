//! PyTorch-style tensors and modules on ggml.

mod backend;
pub mod checkpoint;
mod dtype;
mod error;
mod kernels;
mod layout;
pub mod model;
pub mod text;

pub use dtype::DType;
pub use error::{Error, Result};
