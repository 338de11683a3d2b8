//! `convert`.

use std::path::PathBuf;

use anyhow::Result;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{ConvertOptions, FileType, convert};
use ggml_torch::{Backend, BackendScheduler, Context};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::args::{ModelArg, Threads};
use crate::output;

/// Write a model as one GGUF file, with its tokenizer and chat template
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// f32, f16, bf16, q8_0, q4_0, q5_0, q4_k_m, q5_k_m or q6_k
    #[arg(long = "type", alias = "outtype", value_name = "TYPE", default_value = "f16")]
    file_type: FileType,

    /// The file to write. One that exists is replaced, once the new one is whole
    #[arg(short, long, alias = "outfile", value_name = "FILE")]
    output: PathBuf,

    /// Threads to quantize with [default: one for each core]
    #[arg(short, long, allow_negative_numbers = true)]
    threads: Option<Threads>,
}

pub fn run(args: Args) -> Result<()> {
    let checkpoint = Checkpoint::open(args.model.path()?)?;
    let cpu = args.threads.and_then(|threads| threads.0).map(Backend::cpu).transpose()?;
    let context = Context::new(BackendScheduler::new(cpu)?);

    let style = ProgressStyle::with_template("converting {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let options = ConvertOptions::new(args.file_type).progress(move |written, total| {
        bar.set_length(total);
        bar.set_position(written);
    });
    convert(&context, &checkpoint, &args.output, &options)?;
    // This clears the bar.
    drop(options);
    let size = HumanBytes(args.output.metadata()?.len());
    output::note(format_args!("wrote {} ({}, {size})", args.output.display(), args.file_type));
    Ok(())
}
