//! Tensor ops and layers against PyTorch's recorded answers and against naive references.

#[allow(dead_code)]
#[path = "../../examples/pytorch_conformance/call.rs"]
mod call;
#[allow(dead_code)]
#[path = "../../examples/pytorch_conformance/case.rs"]
mod case;
#[path = "../../examples/pytorch_conformance/compare.rs"]
mod compare;
#[path = "../../examples/pytorch_conformance/exact_norms.rs"]
mod exact_norms;
#[path = "../../examples/pytorch_conformance/grads.rs"]
mod grads;
#[path = "../../examples/pytorch_conformance/ops/mod.rs"]
mod ops;

mod basics;
#[path = "../common/mod.rs"]
mod common;
mod large;
mod layers;
mod numerical;
mod recorded;
mod rnn;
mod spatial;
mod user_cases;

use ggml_torch::{Context, Tensor};

fn context() -> Context {
    let ctx = Context::cpu().unwrap();
    ctx.manual_seed(4);
    ctx
}

fn floats(x: &Tensor) -> Vec<f32> {
    x.to_vec().unwrap()
}

fn ints(x: &Tensor) -> Vec<i64> {
    x.to_vec().unwrap()
}

/// The message with which `body` panics.
#[track_caller]
fn refusal<T>(body: impl FnOnce() -> T) -> String {
    match case::guarded(|| Ok(body())) {
        Err(call::Stop::Refused(message)) => message,
        _ => panic!("it was not refused"),
    }
}
