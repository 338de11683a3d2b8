//! Modules, state dicts, loading, and the tools for looking into a model.

mod compare;
mod derive;
mod export;
mod inspect;
mod load;
mod remap;

use std::panic::{AssertUnwindSafe, catch_unwind};

use ggml_torch::nn::StateDict;
use ggml_torch::{Backend, BackendScheduler, Context, Tensor};

fn context() -> Context {
    let ctx = Context::new(BackendScheduler::new([Backend::cpu(1).unwrap()]).unwrap());
    ctx.manual_seed(0);
    ctx
}

fn keys(state: &StateDict) -> Vec<&str> {
    state.keys().collect()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

fn panic_message<T>(work: impl FnOnce() -> T) -> String {
    *catch_unwind(AssertUnwindSafe(work)).err().expect("it panics").downcast().unwrap()
}
