//! `perplexity`.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use indicatif::ProgressIterator;
use serde_json::json;

use crate::args::{ModelArg, TextArg, TokenizerArg};
use crate::output;
use crate::runtime::RuntimeArgs;

/// The default of `llama-perplexity`.
const WINDOW: usize = 512;

/// Measure perplexity as llama.cpp does, in windows of -c tokens (512 by default)
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    text: TextArg,

    /// Stop after N windows
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,

    /// Print one JSON object: perplexity, error and tokens
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    tokenizer: TokenizerArg,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let text = args.text.read()?;
    let checkpoint = args.runtime.open(&args.model.path()?)?;
    let (model, tokenizer) = (args.runtime.load(&checkpoint)?, args.tokenizer.of(&checkpoint)?);
    let mut session =
        args.runtime.session(&model, Some(WINDOW.min(model.module().context_length())))?;

    let estimates = session.perplexity(&tokenizer, &text, session.capacity())?;
    let mut estimates = estimates.take(args.chunks.map_or(usize::MAX, usize::from)).progress();
    let last = estimates.try_fold(None, |_, estimate| estimate.map(Some))?.context("no window")?;
    let (value, error, tokens) = (last.value, last.error, last.tokens);
    Ok(output::line(match args.json {
        true => json!({ "perplexity": value, "error": error, "tokens": tokens }).to_string(),
        false => format!("PPL = {value:.4} +/- {error:.5} over {tokens} tokens"),
    })?)
}
