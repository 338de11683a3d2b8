//! Language models, and generating and embedding with them.

mod architectures;
mod blocks;
mod causal_lm;
mod embedding;
mod fingerprint;
mod generation;
mod handle;
mod loading;
mod soft_tokens;

/// Adding a family of models: the [`Architecture`](architecture::Architecture) trait, and the
/// settings, names and modules that families share. The built-in families use nothing else.
pub mod architecture {
    pub use super::blocks::{Attention, Block, Decoder, Layer, Mlp, Rope};
    pub use super::loading::{Architecture, GgufConfig, HfConfig, TensorMap, TensorRule};
}

pub use causal_lm::CausalLm;
pub use embedding::{Embedder, Pooling, TextEncoder};
#[cfg(feature = "grammar")]
pub use generation::Grammar;
pub use generation::{
    BeamSearch, Completion, Constraint, EarlyStopping, Engine, EngineOptions, EngineStats,
    GenerateOptions, Generation, LogProbs, LogitsProcessor, OwnedGeneration, Perplexity, Request,
    Sampler, Sampling, Session, Step, StopReason,
};
pub use handle::Model;
pub use loading::{ConvertOptions, FileType, LoadOptions, Placement, convert};
pub(crate) use loading::{Origin, Translated};
pub use soft_tokens::SoftTokens;
