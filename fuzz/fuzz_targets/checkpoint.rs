//! Opens arbitrary bytes as a checkpoint. Errors are fine; panics and large allocations are not.

#![no_main]

use std::sync::LazyLock;

use ggml_torch::checkpoint::Checkpoint;
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = FOLDER.path().join("m-00001-of-00002.gguf");
    std::fs::write(&path, bytes).unwrap();
    let Ok(checkpoint) = Checkpoint::open(&path) else { return };
    let _ = checkpoint.config::<serde_json::Value>();
});
