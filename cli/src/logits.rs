//! `logits`.

use anyhow::{Result, bail};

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
    let width = model.module().vocab_size();
    if let Some(at) = logits.iter().position(|logit| !logit.is_finite()) {
        bail!(
            "the logit of token {} at position {} is {}, which JSON cannot hold: the weights are \
             damaged, or a value overflowed",
            at % width,
            at / width,
            logits[at]
        );
    }
    for (index, row) in logits.chunks(width).enumerate() {
        output::text(if index == 0 { "[" } else { ",\n" })?;
        output::text(&serde_json::to_string(row)?)?;
    }
    Ok(output::line("]")?)
}
