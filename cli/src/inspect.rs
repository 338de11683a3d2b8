//! `inspect`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use ggml_torch::checkpoint::{Checkpoint, StoredTensor};
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Map, Value};

use crate::args::ModelArg;
use crate::output;

/// Print a checkpoint's settings and tensors, whatever its architecture
#[derive(clap::Args)]
pub struct Args {
    /// The same as -m
    #[arg(value_name = "MODEL", group = "source")]
    path: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArg,
}

pub fn run(args: Args) -> Result<()> {
    let checkpoint = Checkpoint::open(match args.path {
        Some(path) => ggml_torch_hub::resolve(path)?,
        None => args.model.path()?,
    })?;
    let format = if checkpoint.gguf().is_some() { "GGUF" } else { "safetensors" };
    output::line(format_args!("format: {format}"))?;
    if let Ok(name) = checkpoint.architecture() {
        output::line(format_args!("architecture: {}", name.escape_debug()))?;
    }
    output::line(format_args!("weights: {}", totals(&Vec::from_iter(checkpoint.tensors()))))?;
    let mut by_type = BTreeMap::<_, Vec<_>>::new();
    for tensor in checkpoint.tensors() {
        by_type.entry(tensor.dtype().to_string()).or_default().push(tensor);
    }
    for (dtype, tensors) in by_type {
        output::line(format_args!("  {dtype}: {}", totals(&tensors)))?;
    }

    output::line("\nsettings:")?;
    match checkpoint.gguf() {
        Some(file) => file.metadata().iter().try_for_each(|(key, value)| setting(key, value))?,
        // A lone safetensors file has no settings.
        None => (checkpoint.config::<Map<String, Value>>().unwrap_or_default().iter())
            .try_for_each(|(key, value)| setting(key, value))?,
    }

    output::line("\ntensors:")?;
    for tensor in checkpoint.tensors() {
        let name = tensor.name().escape_debug().to_string();
        output::line(format_args!("  {name:<48} {:<7} {:?}", tensor.dtype(), tensor.sizes()))?;
    }
    Ok(())
}

fn totals(tensors: &[&StoredTensor]) -> String {
    let elements = tensors.iter().map(|tensor| tensor.sizes().iter().product::<usize>() as u64);
    let bytes = tensors.iter().map(|tensor| tensor.nbytes() as u64);
    let (elements, bytes) = (HumanCount(elements.sum()), HumanBytes(bytes.sum()));
    format!("{} tensors, {elements} parameters, {bytes}", tensors.len())
}

fn setting(key: &str, value: impl std::fmt::Display) -> std::io::Result<()> {
    /// Chat templates are shorter. A whole `tokenizer.json` is not.
    const MAX_BYTES: usize = 1 << 16;
    let mut value = value.to_string();
    if value.len() > MAX_BYTES {
        value = format!("({})", HumanBytes(value.len() as u64));
    }
    output::line(format_args!("  {} = {value}", key.escape_debug()))
}
