//! Prints the greedy answer to a text.
//!
//! `cargo run --release --example t5 -- google/flan-t5-small "Translate to German: A small house."`

mod model;
#[path = "../support/mod.rs"]
mod support;

use std::io::{Write, stdout};

use anyhow::{Context as _, Result, bail, ensure};
use ggml_torch::Context;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::text::Tokenizer;
use model::T5;

/// The position bias grows with the square of the prompt. T5 was trained on 512 tokens.
const LONGEST_PROMPT: usize = 4096;
const LONGEST_ANSWER: usize = 256;

fn main() -> Result<()> {
    let [_, model, text] = &Vec::from_iter(std::env::args_os())[..] else {
        bail!("usage: t5 MODEL TEXT");
    };
    let text = text.to_str().context("the text is not UTF-8")?;
    let folder = support::folder(model)?;
    let t5 = T5::from_pretrained(&Context::cpu()?, &Checkpoint::open(&folder)?)?;
    let tokenizer = Tokenizer::open(&folder)?;

    let prompt = model::tokenize(&tokenizer, text)?;
    let length = prompt.len();
    ensure!(length <= LONGEST_PROMPT, "the text has {length} tokens, over {LONGEST_PROMPT}");
    let answer = t5.generate(&prompt, LONGEST_ANSWER)?;
    if answer.len() == LONGEST_ANSWER {
        eprintln!("the answer is cut at {LONGEST_ANSWER} tokens");
    }
    Ok(writeln!(stdout(), "{}", tokenizer.decode(&answer)?)?)
}
