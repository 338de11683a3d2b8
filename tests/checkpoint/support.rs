//! Fixtures, and assertions that several topics need.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// A file or folder that `tests/data/checkpoints/make.py` made.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/checkpoints").join(name)
}

pub fn scratch() -> TempDir {
    TempDir::new().unwrap()
}

/// A scratch copy of a fixture's `config.json` and `model.safetensors`.
pub fn copy_of(name: &str) -> TempDir {
    let folder = scratch();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture(name).join(file), folder.path().join(file)).unwrap();
    }
    folder
}

#[track_caller]
pub fn assert_refused<T>(result: ggml_torch::Result<T>, cause: &str) {
    let Err(error) = result else { panic!("accepted, instead of refused for {cause:?}") };
    assert!(error.to_string().contains(cause), "{cause:?} is not in: {error}");
}
