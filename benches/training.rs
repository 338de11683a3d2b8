//! Times a training step of the `train` example's transformer, beside the same in PyTorch.
//!
//! `PYTHON=python3 THREADS=2 cargo bench --bench training [-- --profile]`
//!
//! The two take turns, and the fastest step of each counts.

#[path = "../examples/train/network.rs"]
mod network;

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use ggml_torch::nn::Module;
use ggml_torch::optim::{AdamW, Optimizer};
use ggml_torch::{Backend, BackendScheduler, Context, DType};
use network::{CONTEXT, HEADS, HIDDEN, LAYERS, Transformer, VOCAB, WIDTH};

const BATCH: usize = 16;
const STEPS: usize = 12;
const ROUNDS: usize = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let threads: usize = std::env::var("THREADS").map_or(Ok(2), |threads| threads.parse())?;
    let ctx = Context::new(BackendScheduler::new([Backend::cpu(threads)?])?);
    let (mut network, mut optimizer) = (Transformer::new(&ctx), AdamW::default());
    network.requires_grad_(true);
    let mut step = || -> ggml_torch::Result<f64> {
        let start = Instant::now();
        let loss = network.loss(&(ctx.rand((BATCH, CONTEXT + 1)) * 256.0).to(DType::I64));
        let mut grads = loss.backward()?;
        grads.clip_grad_norm_(1.0);
        optimizer.step(&mut network, &grads)?;
        loss.item::<f32>()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    if std::env::args().any(|arg| arg == "--profile") {
        (0..3).try_for_each(|_| step().map(drop))?;
        let (time, profile) = ctx.profile(step);
        println!("{profile}\n{:.1} ms in all", time?);
        return Ok(());
    }

    let (mut ours, mut theirs) = (f64::INFINITY, f64::INFINITY);
    for _ in 0..ROUNDS {
        for _ in 0..STEPS {
            ours = ours.min(step()?);
        }
        theirs = theirs.min(pytorch(threads)?);
    }
    println!("ggml-torch {ours:.1} ms, PyTorch {theirs:.1} ms, ratio {:.2}", ours / theirs);
    Ok(())
}

fn pytorch(threads: usize) -> Result<f64, Box<dyn Error>> {
    let sizes = [threads, STEPS, BATCH, CONTEXT, VOCAB, WIDTH, HIDDEN, HEADS, LAYERS];
    let output = Command::new(std::env::var("PYTHON").unwrap_or_else(|_| "python3".into()))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/training.py"))
        .args(sizes.map(|size| size.to_string()))
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}
