//! Language models, and generating with them.

mod logits;
mod sampling;

pub use sampling::{LogitsProcessor, Sampling};
