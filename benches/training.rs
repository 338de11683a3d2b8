//! Times a training step of each model, beside the same in PyTorch.
//!
//! `PYTHON=python3 THREADS=2 cargo bench --bench training [-- [MODEL..] [--profile]]`
//!
//! The two take turns, and the fastest step of each counts.

#[path = "models/lstm.rs"]
mod lstm;
#[path = "../examples/train/network.rs"]
mod network;
#[path = "models/unet.rs"]
mod unet;

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use ggml_torch::nn::{Forward, Module};
use ggml_torch::optim::{AdamW, Optimizer};
use ggml_torch::{Backend, BackendScheduler, Context, DType, Tensor};
use lstm::ByteLstm;
use network::{CONTEXT, HEADS, HIDDEN, LAYERS, Transformer, VOCAB, WIDTH};
use unet::UNet;

const MODELS: [&str; 3] = ["transformer", "lstm", "unet"];
const STEPS: usize = 12;
const ROUNDS: usize = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let threads: usize = std::env::var("THREADS").map_or(Ok(2), |threads| threads.parse())?;
    let ctx = &Context::new(BackendScheduler::new([Backend::cpu(threads)?])?);
    let windows = |batch, len: usize| (ctx.rand((batch, len + 1)) * 256.0).to(DType::I64);
    let mut names = Vec::from_iter(std::env::args().skip(1).filter(|arg| !arg.starts_with('-')));
    if names.is_empty() {
        names.extend(MODELS.map(String::from));
    }
    for name in &names {
        let bench = Bench { ctx, threads, name };
        match name.as_str() {
            "transformer" => {
                let sizes @ [batch, ..] = [16, CONTEXT, VOCAB, WIDTH, HIDDEN, HEADS, LAYERS];
                bench.run(
                    Transformer::new(ctx),
                    |net| net.loss(&windows(batch, CONTEXT)),
                    &sizes,
                )?;
            }
            "lstm" => {
                let sizes @ [batch, len, width, layers] = [32, 64, 256, 2];
                let network = ByteLstm::new(ctx, width, layers);
                bench.run(network, |net| net.loss(&windows(batch, len)), &sizes)?;
            }
            "unet" => {
                let sizes @ [batch, side, width] = [8, 64, 32];
                let loss = |net: &UNet| {
                    let images = ctx.rand((batch, 3, side, side));
                    (net.forward(&images) - images).square().mean(..)
                };
                bench.run(UNet::new(ctx, width), loss, &sizes)?;
            }
            _ => return Err(format!("{name:?} is not one of {MODELS:?}").into()),
        }
    }
    Ok(())
}

struct Bench<'a> {
    ctx: &'a Context,
    threads: usize,
    name: &'a str,
}

impl Bench<'_> {
    /// `loss` draws its own batch. `sizes` are the arguments of the model in `training.py`.
    fn run<M: Module>(
        &self,
        mut network: M,
        loss: impl Fn(&M) -> Tensor,
        sizes: &[usize],
    ) -> Result<(), Box<dyn Error>> {
        let mut optimizer = AdamW::default();
        network.requires_grad_(true);
        let mut step = || -> ggml_torch::Result<f64> {
            let start = Instant::now();
            let loss = loss(&network);
            let mut grads = loss.backward()?;
            grads.clip_grad_norm_(1.0);
            optimizer.step(&mut network, &grads)?;
            loss.item::<f32>()?;
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        if std::env::args().any(|arg| arg == "--profile") {
            (0..3).try_for_each(|_| step().map(drop))?;
            let (time, profile) = self.ctx.profile(step);
            println!("{profile}\n{}: {:.1} ms in all", self.name, time?);
            return Ok(());
        }

        let (mut ours, mut theirs) = (f64::INFINITY, f64::INFINITY);
        for _ in 0..ROUNDS {
            for _ in 0..STEPS {
                ours = ours.min(step()?);
            }
            theirs = theirs.min(self.pytorch(sizes)?);
        }
        let (name, ratio) = (self.name, ours / theirs);
        println!("{name}: ggml-torch {ours:.1} ms, PyTorch {theirs:.1} ms, ratio {ratio:.2}");
        Ok(())
    }

    fn pytorch(&self, sizes: &[usize]) -> Result<f64, Box<dyn Error>> {
        let output = Command::new(std::env::var("PYTHON").unwrap_or_else(|_| "python3".into()))
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/benches/training.py"), self.name])
            .args([self.threads, STEPS].iter().chain(sizes).map(usize::to_string))
            .output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    }
}
