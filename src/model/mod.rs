//! Language models, and generating with them.

mod architectures;
mod blocks;
mod causal_lm;
mod generation;
mod handle;
mod loading;

/// Adding a family of models: the [`Architecture`](architecture::Architecture) trait, and the
/// settings, names and modules that families share. The built-in families use nothing else.
pub mod architecture {
    pub use super::blocks::{Attention, Block, Decoder, Layer, Mlp, Rope};
    pub use super::loading::{Architecture, GgufConfig, HfConfig, TensorMap, TensorRule};
}

pub use causal_lm::CausalLm;
pub use generation::{
    Completion, GenerateOptions, Generation, LogProbs, LogitsProcessor, Perplexity, Sampling,
    Session, Step, StopReason,
};
pub use handle::Model;
pub use loading::{ConvertOptions, FileType, LoadOptions, Placement, convert};
pub(crate) use loading::{Origin, Translated};
