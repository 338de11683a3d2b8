//! [`Error`].

use std::io;
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why a model was not found. The message holds every cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name is not that of a repository, and there is no such file or folder.
    #[error("{}: {reason}; a model on the hub is named hf://OWNER/NAME", path.display())]
    #[non_exhaustive]
    NoSuchPath {
        /// The name that was given.
        path: PathBuf,
        /// What the system says of it.
        reason: io::Error,
    },
    /// The repository, or a file that is needed from it, could not be had.
    #[error("{id} is not a local path, and cannot be fetched from the hub: {reason}")]
    #[non_exhaustive]
    Fetch {
        /// The repository, as `OWNER/NAME`.
        id: String,
        /// What went wrong.
        reason: String,
    },
}

/// The reason in an [`Error::Fetch`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Failure(pub String);

impl Failure {
    pub fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self(format!("{}: {error}", path.display()))
    }
}
