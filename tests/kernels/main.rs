//! Our kernels and fusions through the public API, the profile, and the threads' manners.

#[path = "../common/mod.rs"]
mod common;
mod conv;
mod fusion;
mod products;
mod profile;

use ggml_torch::{Backend, BackendScheduler, Context, CpuOptions, Kernels};

fn context(kernels: Kernels, threads: usize) -> Context {
    let backend = Backend::cpu(CpuOptions::new().kernels(kernels).threads(threads)).unwrap();
    let ctx = Context::new(BackendScheduler::new([backend]).unwrap());
    ctx.manual_seed(1);
    ctx
}
