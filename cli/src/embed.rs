//! `embed`, and the flags that say how embeddings are pooled.

use anyhow::{Context, Result};
use ggml_torch::model::{Embedder, Pooling};

use crate::args::{ModelArg, TextArg, TokenizerArg};
use crate::escape::EscapeArg;
use crate::output;
use crate::runtime::RuntimeArgs;

/// Texts that are embedded together, and then printed.
const GROUP: usize = 256;

/// Print a text's embedding as a JSON array
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    text: TextArg,

    /// Embed each line by itself, and print a line for each
    #[arg(long)]
    lines: bool,

    #[command(flatten)]
    escape: EscapeArg,
    #[command(flatten)]
    tokenizer: TokenizerArg,
    #[command(flatten)]
    pooling: PoolingArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Embeddings")]
pub struct PoolingArgs {
    /// mean, cls, last, max, weightedmean or mean_sqrt_len_tokens [default: the model's]
    #[arg(long, value_name = "MODE")]
    pooling: Option<Pooling>,

    /// 2 scales each embedding to length 1, and -1 does not [default: the model's]
    #[arg(long, value_name = "N", value_parser = ["2", "-1"], allow_negative_numbers = true)]
    embd_normalize: Option<String>,
}

impl PoolingArgs {
    pub fn apply(&self, mut embedder: Embedder) -> Embedder {
        if let Some(pooling) = self.pooling {
            embedder = embedder.with_pooling(pooling);
        }
        if let Some(norm) = &self.embd_normalize {
            embedder = embedder.with_normalization(norm == "2");
        }
        embedder
    }
}

pub fn run(args: Args) -> Result<()> {
    let text = args.escape.apply(&args.text.read()?);
    let checkpoint = args.runtime.open(&args.model.path()?)?;
    let embedder = args.runtime.embedder(&checkpoint, &args.tokenizer.of(&checkpoint)?)?;
    let embedder = args.pooling.apply(embedder);

    let texts = if args.lines { text.lines().collect() } else { vec![&*text] };
    let (limit, mut cut) = (embedder.max_tokens(), 0);
    for (group, start) in texts.chunks(GROUP).zip((1..).step_by(GROUP)) {
        let mut sequences = Vec::new();
        for (text, line) in group.iter().zip(start..) {
            let mut ids = embedder.tokenize(text, false)?;
            ids.first().with_context(|| format!("line {line} has no tokens to embed"))?;
            if ids.len() > limit {
                (ids, cut) = (embedder.tokenize(text, true)?, cut + 1);
            }
            sequences.push(ids);
        }
        for vector in embedder.embed_tokens(&sequences)? {
            output::line(serde_json::to_string(&vector)?)?;
        }
    }
    if cut > 0 {
        let total = texts.len();
        output::note(format_args!("warning: {cut} of {total} texts were cut to {limit} tokens"));
    }
    Ok(())
}
