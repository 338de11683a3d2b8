//! `logits`.

use anyhow::Result;

use crate::args::{ModelArg, TokenIds};
use crate::output;
use crate::runtime::RuntimeArgs;

/// Print the logits of a sequence as a JSON array, with one row for each position
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The token ids, such as 1,2,3
    #[arg(long, value_name = "IDS")]
    tokens: TokenIds,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let model = args.runtime.load(&args.runtime.open(&args.model.path()?)?)?;
    let logits: Vec<f32> = args.runtime.session(&model, None)?.feed(&args.tokens.0)?.to_vec()?;
    for (index, row) in logits.chunks(model.module().vocab_size()).enumerate() {
        output::text(if index == 0 { "[" } else { ",\n" })?;
        output::text(&serde_json::to_string(row)?)?;
    }
    Ok(output::line("]")?)
}
