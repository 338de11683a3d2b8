//! Sessions and generation. `tests/data/generation` holds a random Llama with a tokenizer, and
//! the logits and greedy tokens that transformers gives for it.

mod batch;
mod beams;
#[path = "../common/mod.rs"]
mod common;
mod draft_model;
mod encoder_decoder;
mod engine;
mod saving;
mod session;
mod soft_tokens;
mod state;
mod stopping;
mod toy;

use ggml_torch::model::{Completion, GenerateOptions, Model, Session};
use ggml_torch::{Context, DType};
use rand::{Rng, SeedableRng};
use serde::Deserialize;

const LLAMA: &str = "generation/model.gguf";

/// Plain attention, sliding windows, and positions that are coded anew past 12 tokens.
const KINDS: [&str; 4] =
    [LLAMA, "checkpoints/gemma3", "checkpoints/mistral-window", "checkpoints/phi3-short"];

#[derive(Deserialize)]
struct Expected {
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
    greedy: Vec<u32>,
}

fn expected() -> Expected {
    serde_json::from_str(include_str!("../data/generation/expected.json")).unwrap()
}

fn open(name: &str) -> Model {
    Model::open(&Context::cpu().unwrap(), format!("tests/data/{name}")).unwrap()
}

fn exact(model: &Model) -> Session<&Model> {
    Session::new(model).with_cache_dtype(DType::F32).unwrap()
}

fn exactly(count: usize) -> GenerateOptions {
    GenerateOptions::new().ignore_eos(true).max_tokens(count)
}

fn complete(
    session: &mut Session<&Model>,
    prompt: &[u32],
    options: &GenerateOptions,
) -> Completion {
    session.generate(prompt, options).unwrap().finish().unwrap()
}

/// The tokens that a session of its own generates.
fn alone(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Vec<u32> {
    complete(&mut exact(model).with_capacity(2000), prompt, options).tokens
}

/// Tokens that every test model knows.
fn random_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut rng = rand_pcg::Pcg64::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(1..48)).collect()
}
