//! Programs from `torch.export`, against what `tests/data/export/make_programs.py` recorded.
#![cfg(feature = "export")]

mod damage;
mod ports;
mod programs;

use std::path::PathBuf;

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::export::Program;
use ggml_torch::nn::StateDict;
use ggml_torch::{Context, DType, Tensor};

const PROGRAMS: [&str; 3] = ["classifier", "decoder", "habits"];

fn file(name: &str, extension: &str) -> PathBuf {
    format!("tests/data/export/{name}.{extension}").into()
}

fn open(ctx: &Context, name: &str) -> Program {
    Program::open(ctx, file(name, "pt2")).unwrap()
}

/// What PyTorch recorded under `prefix`.
fn recorded(ctx: &Context, name: &str, prefix: &str) -> StateDict {
    let all = Checkpoint::open(file(name, "safetensors")).unwrap().state_dict(ctx).unwrap();
    all.iter().filter_map(|(key, x)| Some((key.strip_prefix(prefix)?, x.clone()))).collect()
}

/// The largest difference, over the largest expected value.
fn error(actual: &Tensor, expected: &Tensor) -> f32 {
    assert_eq!((actual.sizes(), actual.dtype()), (expected.sizes(), expected.dtype()));
    let largest = |x: Tensor| x.to(DType::F32).abs().amax(..);
    (largest(actual - expected) / largest(expected.clone())).item().unwrap()
}

#[track_caller]
fn assert_outputs(name: &str, outputs: &[Tensor]) {
    let expected = recorded(outputs[0].context(), name, "out.");
    assert_eq!(outputs.len(), expected.len());
    for (at, output) in outputs.iter().enumerate() {
        assert!(error(output, &expected[&at.to_string()]) < 1e-5, "output {at} of {name}");
    }
}
