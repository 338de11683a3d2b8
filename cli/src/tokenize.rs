//! `tokenize`.

use anyhow::Result;

use crate::args::{ModelArg, TextArg, TokenizerArg};
use crate::escape::EscapeArg;
use crate::output;

/// Print the token ids of a text as a JSON array
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    text: TextArg,
    #[command(flatten)]
    escape: EscapeArg,
    #[command(flatten)]
    tokenizer: TokenizerArg,

    /// Add no BOS token, even if the model expects one
    #[arg(long)]
    no_bos: bool,
}

pub fn run(args: Args) -> Result<()> {
    let text = args.escape.apply(&args.text.read()?);
    let tokenizer = args.tokenizer.open(&args.model.tokenizer_path()?)?;
    Ok(output::line(serde_json::to_string(&tokenizer.encode(&text, !args.no_bos)?)?)?)
}
