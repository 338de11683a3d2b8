//! `run` and `port`.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use ggml_torch::checkpoint::{Checkpoint, save_safetensors};
use ggml_torch::export::{self, Program};
use ggml_torch::nn::{Module, StateDict};
use ggml_torch::{Backend, BackendScheduler, Context, DType};

use crate::args::Threads;
use crate::output;

#[derive(clap::Args)]
struct ProgramArg {
    /// A .pt2 file that torch.export.save wrote
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
}

/// Run a program from torch.export on the tensors in a file
#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    program: ProgramArg,

    /// A safetensors file with each input under the name of its argument
    #[arg(short, long, value_name = "FILE")]
    input: PathBuf,

    /// The safetensors file to write, with the outputs as "0", "1" and so on
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// A file of PyTorch's outputs, to print how far each of ours is from them
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,

    /// Convert the weights first, for instance to f16 or q8_0
    #[arg(long = "type", value_name = "TYPE")]
    dtype: Option<DType>,

    /// Threads to compute with [default: one for each core]
    #[arg(short, long, allow_negative_numbers = true)]
    threads: Option<Threads>,
}

pub fn run(args: RunArgs) -> Result<()> {
    // A damaged program makes an op panic, and that comes back as an error.
    std::panic::set_hook(Box::new(|panic| log::debug!("{panic}")));
    let cpu = args.threads.and_then(|threads| threads.0).map(Backend::cpu).transpose()?;
    let context = Context::new(BackendScheduler::new(cpu)?);
    let inputs = Checkpoint::open(&args.input)?.state_dict(&context)?;
    let mut program = Program::open(&context, &args.program.model)?;
    if let Some(dtype) = args.dtype {
        program.to(dtype)?;
    }
    let outputs = program.forward(&inputs)?;
    context.eval(&outputs)?;
    // Two outputs that are one tensor would be saved as a tie, which other readers do not know.
    let numbered = outputs.iter().enumerate().map(|(at, x)| (at.to_string(), x.deep_clone()));
    let outputs = StateDict::from_iter(numbered);
    save_safetensors(&args.output, &outputs)?;
    match args.compare {
        Some(path) => compare(&outputs, &Checkpoint::open(path)?.state_dict(&context)?),
        None => Ok(()),
    }
}

fn compare(outputs: &StateDict, expected: &StateDict) -> Result<()> {
    for (key, output) in outputs.iter() {
        let sizes = output.sizes();
        let expected = expected.get(key).filter(|expected| expected.sizes() == sizes);
        let expected =
            expected.with_context(|| format!("PyTorch has no output {key} of {sizes:?}"))?;
        let [ours, theirs] =
            [output, expected].map(|x| x.to(DType::F32).reshape(-1).pad((0, 1), 0));
        let difference = (&ours - &theirs).masked_fill(&ours.eq(&theirs), 0);
        let [error, size] = [difference, theirs].map(|x| x.abs().amax(..).item::<f32>());
        let (error, size) = (error?, size?);
        output::line(format_args!(
            "{key} {sizes:?}: off by up to {error:.1e}, of values up to {size:.1e}"
        ))?;
    }
    Ok(())
}

/// Write a program from torch.export as a Cargo project, with a struct for each PyTorch class
#[derive(clap::Args)]
pub struct PortArgs {
    #[command(flatten)]
    program: ProgramArg,

    /// The folder to write. It must not hold a project yet
    #[arg(short, long, value_name = "FOLDER")]
    output: PathBuf,
}

pub fn port(args: PortArgs) -> Result<()> {
    export::port(&args.program.model, &args.output)?;
    output::note(format_args!("wrote {}", args.output.join("src/model.rs").display()));
    Ok(())
}
