//! Trains a small transformer from scratch on a text, saves it as GGUF and generates from the file.
//!
//! `cargo run --release --example train -- TEXT OUT.gguf [STEPS]`

mod metadata;
mod network;

use anyhow::{Context as _, Result, bail, ensure};
use ggml_torch::checkpoint::save_gguf;
use ggml_torch::model::{GenerateOptions, Model, Sampling, Session};
use ggml_torch::nn::Module;
use ggml_torch::optim::{AdamW, Optimizer, Schedule};
use ggml_torch::text::Tokenizer;
use ggml_torch::{Context, DType, Tensor, s};
use indicatif::{ProgressBar, ProgressStyle};

use crate::metadata::metadata;
use crate::network::{CONTEXT, Transformer};

const BATCH: usize = 16;
const PROMPT: usize = 16;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (source, target, steps) = match &args[..] {
        [source, target] => (source, target, 500),
        [source, target, steps] => (source, target, steps.parse().context("STEPS is no count")?),
        _ => bail!("usage: train TEXT OUT.gguf [STEPS]"),
    };
    let text = std::fs::read_to_string(source).with_context(|| format!("cannot read {source}"))?;
    let tokenizer = Tokenizer::from_metadata(&metadata())?;
    let tokens = tokenizer.encode(text.trim_start_matches('\u{feff}').trim_start(), false)?;
    ensure!(tokens.len() > CONTEXT, "{source} must hold more than {CONTEXT} bytes");
    // A path that cannot be written should fail now, and not after the training.
    let folder = std::path::absolute(target)?.with_file_name("");
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write {target}"))?;

    let ctx = Context::cpu()?;
    ctx.manual_seed(0);
    let mut network = Transformer::new(&ctx);
    train(&mut network, &ctx.tensor(&tokens, tokens.len())?, steps)?;
    save_gguf(target, &metadata(), &network.state_dict())?;

    let (model, prompt) = (Model::open(&ctx, target)?, &tokens[..PROMPT]);
    let options = GenerateOptions::new().sampling(Sampling::random()).max_tokens(CONTEXT - PROMPT);
    let generated = Session::new(&model).generate(prompt, &options)?.finish()?.tokens;
    let sample = Tokenizer::open(target)?.decode(&[prompt, &generated].concat())?;
    println!("{target} writes: {sample:?}");
    Ok(())
}

fn train(network: &mut Transformer, tokens: &Tensor, steps: usize) -> Result<()> {
    let ctx = tokens.context();
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {msg}, {eta} left")?;
    let progress = ProgressBar::new(steps as u64).with_style(style);

    network.requires_grad_(true);
    let schedule = Schedule::cosine(3e-3, steps).warmup(steps / 20).min_lr(3e-4);
    let mut optimizer = AdamW::default().weight_decay(0.1).decay_only(|_, weight| weight.dim() > 1);
    for step in 0..steps {
        let places = tokens.numel() - CONTEXT;
        let starts = (ctx.rand((BATCH, 1)) * places).to(DType::I64).clamp_max(places - 1);
        let loss = network.loss(&tokens.index(s![&(starts + ctx.arange(CONTEXT + 1))]));

        let mut grads = loss.backward()?;
        grads.clip_grad_norm_(1.0);
        optimizer.set_lr(schedule.lr(step));
        optimizer.step(network, &grads)?;

        let loss = format!("loss {:.3}", loss.item::<f32>()?);
        if step % 100 == 0 || step + 1 == steps {
            progress.suspend(|| println!("step {}: {loss}", step + 1));
        }
        progress.set_message(loss);
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(())
}
