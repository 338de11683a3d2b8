//! Sessions, sampling and speculation. Nothing here knows an architecture or a file format.

mod batch;
mod completion;
mod draft;
mod logits;
mod options;
mod pass;
mod perplexity;
mod prefix_cache;
mod progress;
mod sampling;
mod session;
mod snapshots;
mod stream;

pub use completion::{Completion, LogProbs, Step, StopReason};
pub use options::GenerateOptions;
pub use perplexity::Perplexity;
pub use sampling::{LogitsProcessor, Sampling};
pub use session::Session;
pub use stream::Generation;
