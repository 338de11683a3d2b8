//! What one client may ask for. docs/serving.md states each.

use std::time::Duration;

pub const BODY_BYTES: usize = 8 << 20;
/// A text up to this size is tokenized, however small the context.
pub const QUICK_TEXT_BYTES: usize = 64 << 10;
pub const REQUESTS: usize = 256;
/// `n` times the number of prompts.
pub const CHOICES: usize = 128;
pub const STOP_STRINGS: usize = 32;
pub const STOP_STRING_BYTES: usize = 256;
pub const TOP_LOGPROBS: usize = 20;
pub const TOOLS: usize = 128;
pub const EMBEDDING_INPUTS: usize = 2048;
pub const EMBEDDING_TOKENS: usize = 300_000;

/// For a request's headers, and again for its body. An idle connection is closed after it too.
pub const READ_TIME: Duration = Duration::from_secs(30);
/// How long a stopping server waits for clients once it has nothing left to compute.
pub const LINGER_TIME: Duration = Duration::from_secs(5);
