//! Language models, and generating with them.

pub(crate) mod architecture;
mod batch;
mod causal_lm;
mod completion;
mod draft;
mod gemma3;
mod generation;
mod gpt2;
mod handle;
mod llama;
mod load;
mod logits;
mod memory;
mod options;
mod origin;
mod perplexity;
mod phi3;
mod placement;
mod progress;
mod qwen;
mod sampling;
mod session;

pub use causal_lm::CausalLm;
pub use completion::{Completion, LogProbs, Step, StopReason};
pub use generation::Generation;
pub use handle::Model;
pub use load::LoadOptions;
pub use options::GenerateOptions;
pub(crate) use origin::Origin;
pub use perplexity::Perplexity;
pub use placement::Placement;
pub use sampling::{LogitsProcessor, Sampling};
pub use session::Session;
