//! Prints what is said in a WAV file.
//!
//! `cargo run --release --example whisper -- openai/whisper-tiny tests/data/ports/speech.wav`
//!
//! A language, such as `de`, and a number of beams may follow.

mod features;
mod model;
mod transcribe;
mod wav;

use std::io::{Write, stdout};

use anyhow::{Result, bail};
use ggml_torch::Context;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{BeamSearch, GenerateOptions, Model};
use ggml_torch::text::Tokenizer;
use model::Whisper;
use transcribe::Transcriber;

fn main() -> Result<()> {
    let args = Vec::from_iter(std::env::args_os());
    let [_, model, file, rest @ ..] = &args[..] else {
        bail!("usage: whisper MODEL FILE.wav [LANGUAGE] [BEAMS]");
    };
    let (mut language, mut options) = (None, GenerateOptions::new());
    for word in rest.iter().map(|word| word.to_string_lossy()) {
        match word.parse() {
            Ok(beams) => options = options.beams(BeamSearch::new(beams)),
            Err(_) => language = Some(word),
        }
    }
    let samples = wav::read(file.as_ref(), features::SAMPLE_RATE)?;

    let (ctx, path) = (Context::cpu()?, ggml_torch_hub::resolve(model)?);
    let (checkpoint, tokenizer) = (Checkpoint::open(&path)?, Tokenizer::open(&path)?);
    let model = Model::new(&ctx, Whisper::from_pretrained(&ctx, &checkpoint)?);

    let transcriber = Transcriber::new(&model, &tokenizer, &checkpoint)?;
    transcriber.run(&samples, language.as_deref(), &options, |text| {
        Ok(writeln!(stdout(), "{}", text.trim())?)
    })
}
