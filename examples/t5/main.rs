//! Streams the answer to a text: the greedy one, or the best that so many beams find.
//!
//! `cargo run --release --example t5 -- google/flan-t5-small "Translate to German: A small house." 4`

mod model;

use std::io::{Write, stdout};

use anyhow::{Context as _, Result, bail, ensure};
use ggml_torch::Context;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{BeamSearch, GenerateOptions, Session, StopReason};
use ggml_torch::text::Tokenizer;
use model::{Config, T5};

/// The position bias grows with the square of the prompt. T5 was trained on 512 tokens.
const LONGEST_PROMPT: usize = 4096;
const LONGEST_ANSWER: usize = 256;

fn main() -> Result<()> {
    let args = Vec::from_iter(std::env::args_os());
    let [_, model, text, beams @ ..] = &args[..] else { bail!("usage: t5 MODEL TEXT [BEAMS]") };
    let text = text.to_str().context("the text is not UTF-8")?;
    let (ctx, path) = (Context::cpu()?, ggml_torch_hub::resolve(model)?);
    let (checkpoint, tokenizer) = (Checkpoint::open(&path)?, Tokenizer::open(&path)?);
    let t5 = T5::from_pretrained(&ctx, &checkpoint)?;

    let mut options =
        GenerateOptions::new().tokenizer(&tokenizer).reply(true).max_tokens(LONGEST_ANSWER);
    if let [beams, ..] = beams {
        let beams = beams.to_string_lossy().parse().context("BEAMS is a count")?;
        options = options.beams(BeamSearch::new(beams));
    }
    let prompt = model::tokenize(&tokenizer, text)?;
    let length = prompt.len();
    ensure!(length <= LONGEST_PROMPT, "the text has {length} tokens, over {LONGEST_PROMPT}");

    let (mut session, mut stdout) = (Session::new(&t5), stdout());
    session.encode(&ctx.tensor(&prompt, (1, length))?)?;
    let start = checkpoint.config::<Config>()?.decoder_start_token_id;
    for step in session.generate(&[start], &options)? {
        let step = step?;
        write!(stdout, "{}", step.text)?;
        stdout.flush()?;
        if step.stop == Some(StopReason::MaxTokens) {
            eprintln!("\nthe answer is cut at {LONGEST_ANSWER} tokens");
        }
    }
    Ok(writeln!(stdout)?)
}
