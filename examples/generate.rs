//! Streams a model's answer to one question.
//!
//! `cargo run --release --example generate -- MODEL.gguf "Why is the sky blue?"`

use std::io::Write;

use ggml_torch::Context;
use ggml_torch::model::{GenerateOptions, Model, Sampling, Session};
use ggml_torch::text::{Chat, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [path, question] = &args[..] else { return Err("usage: generate MODEL QUESTION".into()) };

    let model = Model::open(&Context::cpu()?, path)?;
    let tokenizer = Tokenizer::open(path)?;

    let prompt = tokenizer.encode_chat(Chat::new().push("user", question))?;
    let sampling = Sampling::random().temperature(0.3);
    let options =
        GenerateOptions::new().tokenizer(&tokenizer).reply(true).sampling(sampling).max_tokens(256);

    let mut stdout = std::io::stdout();
    for step in Session::new(&model).generate(&prompt, &options)? {
        write!(stdout, "{}", step?.text)?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
