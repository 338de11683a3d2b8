//! Tokenizers, chat templates and streaming. `tests/data/text/make.py` made the expected values.

mod chat;
mod convert;
mod end_tokens;
mod grammar;
mod llama_cpp;
mod long_texts;
mod reply;
mod stream;
mod support;
mod tokenizer;

use std::path::PathBuf;

use ggml_torch::text::Tokenizer;
use serde::de::DeserializeOwned;

fn data(name: &str) -> PathBuf {
    PathBuf::from("tests/data/text").join(name)
}

fn expected<T: DeserializeOwned>(key: &str) -> T {
    let all: serde_json::Value =
        serde_json::from_slice(&std::fs::read(data("expected.json")).unwrap()).unwrap();
    serde_json::from_value(all[key].clone()).unwrap()
}

/// The tokenizer of a folder, and the same from a GGUF file.
fn both_formats(name: &str) -> [Tokenizer; 2] {
    [data(name), data(name).join("vocab.gguf")].map(|path| Tokenizer::open(path).unwrap())
}

fn all_tokenizers() -> impl Iterator<Item = Tokenizer> {
    ["chat", "sentencepiece"].into_iter().flat_map(both_formats)
}
