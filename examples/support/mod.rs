//! Finds the models of the ported examples.

// The command-line tool's downloader.
#[allow(unused)]
#[path = "../../cli/src/hub/mod.rs"]
mod hub;

use std::path::{Path, PathBuf};

use anyhow::Result;

/// The folder of `model`, which is a path or the name of a model on the hub.
pub fn folder(model: impl AsRef<Path>) -> Result<PathBuf> {
    hub::resolve(model.as_ref(), hub::Need::Everything)
}
