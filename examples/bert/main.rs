//! Prints a text's embedding as a JSON array.
//!
//! `cargo run --release --example bert -- sentence-transformers/all-MiniLM-L6-v2 "Some text"`

mod model;

use std::io::{Write, stdout};

use anyhow::{Context as _, Result, bail};
use ggml_torch::Context;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::text::Tokenizer;
use model::{Bert, Config};

fn main() -> Result<()> {
    let [_, model, text] = &Vec::from_iter(std::env::args_os())[..] else {
        bail!("usage: bert MODEL TEXT");
    };
    let text = text.to_str().context("the text is not UTF-8")?;
    let (ctx, folder) = (Context::cpu()?, ggml_torch_hub::resolve(model)?);
    let checkpoint = Checkpoint::open(&folder)?;
    let bert = Bert::from_pretrained(&ctx, &checkpoint)?;

    let mut ids = Tokenizer::open(&folder)?.encode(text, true)?;
    let limit = checkpoint.config::<Config>()?.max_position_embeddings;
    if ids.len() > limit {
        eprintln!("the text has {} tokens, and is cut to the model's {limit}", ids.len());
        // The closing separator stays.
        ids.drain(limit.saturating_sub(1)..ids.len() - 1);
    }
    let ids = ctx.tensor(&ids, (1, ids.len()))?;
    let embedding = bert.embed(&ids, &ids.ones_like()).to_vec::<f32>()?;
    Ok(writeln!(stdout(), "{}", serde_json::to_string(&embedding)?)?)
}
