//! The `ggml-torch` command.

mod args;
mod bench;
mod chat;
mod constraint;
mod convert;
mod devices;
mod draft;
mod embed;
mod escape;
mod export;
mod generate;
mod inspect;
mod logits;
mod lora;
mod output;
mod perplexity;
mod placement;
mod reply;
mod runtime;
mod sampling;
mod serve;
mod spelling;
mod template;
mod tokenize;
mod worker;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Generate text with, serve, inspect and convert GGUF and Hugging Face checkpoints.
#[derive(Parser)]
#[command(name = "ggml-torch", version = ggml_torch::VERSION)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Generate(generate::Args),
    Chat(chat::Args),
    Serve(serve::Args),
    Embed(embed::Args),
    Logits(logits::Args),
    Perplexity(perplexity::Args),
    Bench(bench::Args),
    Tokenize(tokenize::Args),
    Devices(devices::Args),
    Worker(worker::Args),
    Inspect(inspect::Args),
    Convert(convert::Args),
    Run(export::RunArgs),
    Port(export::PortArgs),
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Generate(args) => generate::run(args),
            Self::Chat(args) => chat::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Embed(args) => embed::run(args),
            Self::Logits(args) => logits::run(args),
            Self::Perplexity(args) => perplexity::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Convert(args) => convert::run(args),
            Self::Run(args) => export::run(args),
            Self::Port(args) => export::port(args),
            Self::Tokenize(args) => tokenize::run(args),
            Self::Devices(args) => devices::run(args),
            Self::Worker(args) => worker::run(args),
        }
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse_from(spelling::long_forms(std::env::args_os(), &Cli::command()))
    {
        Ok(cli) => cli,
        Err(usage) => {
            // There is nowhere left to report a failure to print.
            let _ = usage.print();
            return if usage.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    output::show_warnings();
    match cli.command.run() {
        Err(error) if !is_closed_pipe(&error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
