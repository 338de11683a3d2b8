//! `bench`.

use std::io::Write;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use ggml_torch::device::DeviceKind;
use ggml_torch::model::{GenerateOptions, Model, Session};
use ggml_torch::{Backend, Kernels};
use serde_json::json;

use crate::args::ModelArg;
use crate::output;
use crate::runtime::RuntimeArgs;

/// Measure tokens per second, through the same calls as generate
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// Tokens in the prompt; 0 skips that phase
    #[arg(short = 'p', long, value_name = "N", default_value = "512")]
    n_prompt: u32,

    /// Tokens to generate; 0 skips that phase
    #[arg(short = 'n', long, value_name = "N", default_value = "64")]
    n_gen: u32,

    /// Tokens in the cache when each phase starts
    #[arg(short = 'd', long, alias = "depth", value_name = "N", default_value = "0")]
    n_depth: u32,

    /// Runs of each phase, of which the best counts
    #[arg(short, long, value_name = "N", default_value = "3")]
    repetitions: NonZeroU32,

    /// Sequences to generate in one batch; the rate is their total
    #[arg(long, value_name = "N", default_value = "1")]
    parallel: NonZeroU32,

    /// Run each phase once more, and print the time of each op to stderr
    #[arg(long)]
    profile: bool,

    /// Print one JSON object: prefill_tokens_per_s, decode_tokens_per_s and kernels
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

/// Runs once, and gives the time that counts.
type Phase<'a> = dyn Fn(&mut Session<&Model>) -> Result<Duration> + 'a;

/// The first `count` of `items`, or an error if they do not fit in memory.
fn first<T>(count: usize, items: impl Iterator<Item = T>, noun: &str) -> Result<Vec<T>> {
    let mut all = Vec::new();
    anyhow::ensure!(all.try_reserve_exact(count).is_ok(), "out of memory for {count} {noun}");
    all.extend(items.take(count));
    Ok(all)
}

pub fn run(args: Args) -> Result<()> {
    let model = args.runtime.load(&args.runtime.open(&args.model.path()?)?)?;
    let [prompt, generated, depth, parallel] =
        [args.n_prompt, args.n_gen, args.n_depth, args.parallel.get()].map(|count| count as usize);
    // Generating needs a token to start from.
    let start = depth.max(1);
    let length = (depth + prompt).max(start + generated);
    let mut session = args.runtime.session(&model, None)?;
    let capacity = session.capacity();
    anyhow::ensure!(
        length <= capacity,
        "{length} tokens do not fit the context of {capacity}: raise -c"
    );
    let vocabulary = (0..).take(model.module().vocab_size());
    let tokens: Vec<u32> = first(length, vocabulary.cycle().step_by(5), "tokens")?;
    let options = |count| GenerateOptions::new().ignore_eos(true).max_tokens(count);

    // The best rate of `phase`, which finds the first `cached` tokens in the cache.
    let mut measure = |name: &str, count: usize, cached: usize, phase: &Phase<'_>| -> Result<f64> {
        let mut best = 0.0_f64;
        for _ in (0..args.repetitions.get()).filter(|_| count > 0) {
            session.prefill(&tokens[..cached])?;
            best = best.max(count as f64 / phase(&mut session)?.as_secs_f64());
        }
        if args.profile && count > 0 {
            session.prefill(&tokens[..cached])?;
            let (time, profile) = model.context().profile(|| phase(&mut session));
            time?;
            writeln!(std::io::stderr(), "{name}\n{profile}\n")?;
        }
        Ok(best)
    };
    let prefill = measure("prefill", prompt, depth, &|session| {
        Ok(session.generate(&tokens[..depth + prompt], &options(1))?.finish()?.prefill_time)
    })?;
    let decode = measure("decode", generated * parallel, start, &|session| {
        // The first token comes with the prompt, and is not timed.
        let (prompt, options) = (&tokens[..start], options(generated + 1));
        let done = match parallel {
            1 => session.generate(prompt, &options)?.finish()?,
            _ => {
                let prompts = first(parallel, std::iter::repeat(prompt), "sequences")?;
                session.generate_batch(&prompts, &options)?.remove(0)
            }
        };
        Ok(done.decode_time)
    })?;

    let cpu = model.context().backends().iter().find(|each| each.info().kind == DeviceKind::Cpu);
    let kernels = cpu.map_or(Kernels::Ggml, Backend::kernels).to_string();
    if args.json {
        let figures = json!({
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "kernels": kernels,
        });
        return Ok(output::line(figures)?);
    }
    writeln!(std::io::stderr(), "CPU kernels: {kernels}")?;
    Ok(output::line(format_args!("prefill {prefill:.1} tokens/s\ndecode  {decode:.1} tokens/s"))?)
}
