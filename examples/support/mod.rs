//! Finds the models of the ported examples.

use std::path::{Path, PathBuf};

use anyhow::Result;

/// The folder of `model`, which is a path or the name of a model on the hub.
pub fn folder(model: impl AsRef<Path>) -> Result<PathBuf> {
    Ok(ggml_torch_hub::resolve(model)?)
}
