//! Gradients, optimizers and LoRA, through the public API.

mod batch_norm;
mod custom_optimizer;
mod gradients;
mod language;
mod lora;
mod optim;
mod rules;
mod warnings;

use ggml_torch::{Backend, BackendScheduler, Context, Tensor};

fn context() -> Context {
    let ctx = Context::new(BackendScheduler::new([Backend::cpu(1).unwrap()]).unwrap());
    ctx.manual_seed(7);
    ctx
}

fn values(x: &Tensor) -> Vec<f32> {
    x.to_vec().unwrap()
}

/// Within `tolerance` times the largest expected magnitude.
#[track_caller]
fn assert_close(what: &str, got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len(), "{what}");
    let limit = tolerance * expected.iter().fold(1e-3, |most: f32, x| most.max(x.abs()));
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= limit, "{what}: element {at} is {got}, not {expected}");
    }
}

/// PyTorch's numbers.
fn expected(name: &str) -> Vec<f32> {
    let all: serde_json::Value =
        serde_json::from_str(include_str!("../data/training/expected.json")).unwrap();
    serde_json::from_value(all[name].clone()).unwrap()
}
