//! Sessions, the engine, sampling, constraints and speculation. Nothing here knows an architecture.

mod beam_search;
mod completion;
mod constraint;
mod draft;
mod draft_model;
mod encoding;
mod engine;
#[cfg(feature = "grammar")]
mod grammar;
mod logits;
mod options;
mod pass;
mod perplexity;
mod prefix_cache;
mod progress;
mod sampling;
mod session;
mod session_file;
mod snapshots;
mod stream;

pub use beam_search::{BeamSearch, EarlyStopping};
pub use completion::{Completion, LogProbs, Step, StopReason};
pub use constraint::Constraint;
pub use engine::{Engine, EngineOptions, EngineStats, Request};
#[cfg(feature = "grammar")]
pub use grammar::Grammar;
pub use options::GenerateOptions;
pub use perplexity::Perplexity;
pub use sampling::{LogitsProcessor, Sampler, Sampling};
pub use session::Session;
pub use stream::{Generation, OwnedGeneration};
