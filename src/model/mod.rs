//! Language models, and generating with them.

mod architectures;
mod causal_lm;
mod generation;
mod handle;
mod loading;

pub use causal_lm::CausalLm;
pub use generation::{
    Completion, GenerateOptions, Generation, LogProbs, LogitsProcessor, Perplexity, Sampling,
    Session, Step, StopReason,
};
pub use handle::Model;
pub(crate) use loading::Origin;
pub use loading::{ConvertOptions, FileType, LoadOptions, Placement, convert};
