//! The error type of every fallible call.

use std::io::Write;
use std::path::{Path, PathBuf};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message is complete: it repeats the cause where there is one.
///
/// Mistakes in model code, such as a wrong shape, panic at the call instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes, dimensions or dtypes do not fit the operation or the supplied data.
    #[error("{0}")]
    Shape(String),

    /// An argument or a setting has a value that cannot be used.
    #[error("{0}")]
    InvalidArgument(String),

    /// An index lies outside the dimension that it selects from.
    #[error("index {index} is out of range for a dimension of size {size}")]
    #[non_exhaustive]
    IndexOutOfRange {
        /// The offending index.
        index: i64,
        /// The size of the dimension.
        size: usize,
    },

    /// An op gave NaN or infinity while anomaly detection was on.
    #[error("{0}")]
    Anomaly(String),

    /// Memory could not be allocated.
    #[error("out of memory on {device}: {what}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The name of the device.
        device: String,
        /// What was being allocated.
        what: String,
    },

    /// A device is missing or has failed.
    #[error("{0}")]
    Backend(String),

    /// The work was cancelled by the caller.
    #[error("cancelled")]
    Cancelled,

    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system reported.
        cause: std::io::Error,
    },

    /// A file is damaged, past a limit, or not of the expected format.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Format {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// The keys or shapes of a state dict do not fit the module, which was left unchanged.
    #[error("the weights do not fit the model: {0}")]
    StateDict(crate::LoadReport),

    /// A model's configuration is incomplete or contradicts itself.
    #[error("invalid model configuration: {0}")]
    Config(String),

    /// A sequence is longer than the session takes.
    #[error("{tokens} tokens do not fit in a context of {capacity}")]
    #[non_exhaustive]
    ContextFull {
        /// The length of the sequence.
        tokens: usize,
        /// The session's capacity.
        capacity: usize,
    },

    /// Too many requests wait for an [`Engine`](crate::model::Engine).
    #[error("the queue is full: {limit} requests are waiting")]
    #[non_exhaustive]
    QueueFull {
        /// How many may wait.
        limit: usize,
    },

    /// A [`CustomOp`](crate::CustomOp) panicked, or else the model, a processor or a constraint on an
    /// [`Engine`](crate::model::Engine)'s thread.
    #[error("panicked: {0}")]
    Panicked(String),

    /// A token id lies outside the model's vocabulary.
    #[error("the token id {token} is out of range for a vocabulary of {vocab_size}")]
    #[non_exhaustive]
    UnknownToken {
        /// The offending id.
        token: u32,
        /// How many tokens the model knows.
        vocab_size: usize,
    },

    /// No token can be chosen from a row of logits.
    #[error("the logits hold NaN or +inf, or rule out every token")]
    NonFiniteLogits,

    /// The checkpoint holds no tokenizer.
    #[error("the checkpoint has no tokenizer")]
    NoTokenizer,

    /// The chat template is missing or broken, or it refused the conversation.
    #[error("chat template: {0}")]
    ChatTemplate(String),

    /// The input is valid but uses something that is not implemented.
    #[error("{0}")]
    Unsupported(String),

    /// An error of your own, from code that the library called. See [`Error::other`].
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps an error of your own, or a message, to return from code that the library calls.
    ///
    /// ```
    /// use std::num::ParseIntError;
    ///
    /// let error = "x".parse::<u32>().map_err(ggml_torch::Error::other).unwrap_err();
    /// assert!(error.downcast_ref::<ParseIntError>().is_some());
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    /// The error that [`other`](Self::other) wrapped, if it is an `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        match self {
            Self::Other(error) => error.downcast_ref(),
            _ => None,
        }
    }

    /// For `map_err`: attaches the path to an I/O error.
    pub(crate) fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn format(path: &Path, reason: impl Into<String>) -> Self {
        Self::Format { path: path.to_owned(), reason: reason.into() }
    }

    /// The error behind a panic's message. Recording an op has no other way to report one.
    fn from_panic(message: String) -> Self {
        match message.strip_prefix("out of memory on ").and_then(|rest| rest.split_once(": ")) {
            Some((device, what)) => Self::OutOfMemory { device: device.into(), what: what.into() },
            None => Self::Panicked(message),
        }
    }

    pub(crate) fn out_of_host_memory(bytes: usize) -> Self {
        Self::OutOfMemory { device: "CPU".into(), what: format!("{bytes} bytes") }
    }
}

/// Logs a warning, or prints it where there is no logger, as in most first programs.
pub(crate) fn warn_visibly(target: &str, message: &str) {
    if log::max_level() == log::LevelFilter::Off {
        let _ = writeln!(std::io::stderr(), "warning: {message}");
    } else {
        log::warn!(target: target, "{message}");
    }
}

/// Turns a panic into an error. The caller must not trust what `work` was changing.
pub(crate) fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
        let text = text.or_else(|| payload.downcast_ref::<String>().cloned());
        Err(Error::from_panic(text.unwrap_or_else(|| "a panic without a message".into())))
    })
}
