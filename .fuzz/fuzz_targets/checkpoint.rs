//! Opens arbitrary bytes as a checkpoint, a tokenizer and a model. Errors are fine; panics and
//! large allocations are not.

#![no_main]

use std::sync::LazyLock;

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{LoadOptions, Model};
use ggml_torch::text::Tokenizer;
use ggml_torch::{Backend, BackendScheduler, Context};
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
static CTX: LazyLock<Context> =
    LazyLock::new(|| Context::new(BackendScheduler::new([Backend::cpu(1).unwrap()]).unwrap()));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = FOLDER.path().join("m-00001-of-00002.gguf");
    std::fs::write(&path, bytes).unwrap();
    let Ok(checkpoint) = Checkpoint::open(&path) else { return };
    let _ = checkpoint.config::<serde_json::Value>();
    let _ = checkpoint.state_dict(&CTX);
    let _ = checkpoint.gguf().map(|file| Tokenizer::from_metadata(file.metadata()));
    let _ = Model::from_checkpoint(&CTX, &checkpoint, &LoadOptions::new());
});
