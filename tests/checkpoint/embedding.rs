//! Embeddings against sentence-transformers', which `tests/data/embedding/make.py` recorded.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ggml_torch::checkpoint::{Checkpoint, save_safetensors};
use ggml_torch::model::{Embedder, FileType, Model, Pooling};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::llama_cpp::their_embedding;
use crate::support::{CTX, assert_refused, converted, scratch, warnings};

static EXPECTED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_slice(&fs::read(data("expected.json")).unwrap()).unwrap());

fn data(name: &str) -> PathBuf {
    Path::new("tests/data/embedding").join(name)
}

fn texts() -> Vec<String> {
    serde_json::from_value(EXPECTED["texts"].clone()).unwrap()
}

fn open(path: impl AsRef<Path>) -> Embedder {
    Embedder::open(&CTX, path).unwrap()
}

#[track_caller]
fn assert_close(actual: &[Vec<f32>], expected: &Value, tolerance: f32) {
    let expected: Vec<Vec<f32>> = serde_json::from_value(expected.clone()).unwrap();
    let lengths = |vectors: &[Vec<f32>]| Vec::from_iter(vectors.iter().map(Vec::len));
    assert_eq!(lengths(actual), lengths(&expected));
    for (a, b) in actual.concat().into_iter().zip(expected.concat()) {
        assert!((a - b).abs() <= tolerance * b.abs().max(1.0), "{a} is not {b}");
    }
}

/// A copy of BERT's folder with these files in place of its own.
fn bert_with(files: &[(&str, Value)]) -> TempDir {
    let folder = scratch();
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    let settings =
        ["config.json", "modules.json", "1_Pooling/config.json", "tokenizer_config.json"];
    for name in settings.into_iter().chain(["tokenizer.json", "model.safetensors"]) {
        fs::copy(data("bert").join(name), folder.path().join(name)).unwrap();
    }
    for (name, value) in files {
        fs::write(folder.path().join(name), value.to_string()).unwrap();
    }
    folder
}

#[test]
fn a_folder_and_its_conversion_follow_their_settings() {
    for name in ["bert", "decoder"] {
        let folder = scratch();
        for path in [data(name), converted(data(name), FileType::F32, &folder)] {
            let embedder = open(path);
            assert_close(&embedder.embed(&texts()).unwrap(), &EXPECTED[name]["own"], 1e-4);
            let alone = texts().into_iter().flat_map(|text| embedder.embed(&[text]).unwrap());
            assert_close(&Vec::from_iter(alone), &EXPECTED[name]["own"], 1e-4);
        }
    }
}

#[test]
fn every_pooling_is_that_of_sentence_transformers() {
    for name in ["bert", "decoder"] {
        for (mode, expected) in EXPECTED[name]["pooled"].as_object().unwrap() {
            let embedder = open(data(name)).with_pooling(mode.parse().unwrap());
            assert_close(
                &embedder.with_normalization(false).embed(&texts()).unwrap(),
                expected,
                1e-4,
            );
        }
    }
}

#[test]
fn a_file_in_the_layout_of_llama_cpp_gives_the_same_ids_and_its_own_pooling() {
    let embedder = open(data("bert/model.gguf"));
    let ids = texts().into_iter().take(4).map(|text| embedder.tokenize(&text, false).unwrap());
    assert_eq!(Value::from_iter(ids), EXPECTED["bert"]["ids"]);
    let embedder = embedder.with_normalization(false).with_max_tokens(48);
    assert_close(&embedder.embed(&texts()).unwrap(), &EXPECTED["bert"]["pooled"]["cls"], 1e-4);
}

#[test]
fn llama_cpp_embeds_with_a_converted_file() {
    let folder = scratch();
    for (file_type, tolerance) in [(FileType::F32, 5e-3), (FileType::Q8_0, 0.15)] {
        let path = converted(data("bert"), file_type, &folder);
        let theirs = Vec::from_iter(texts()[..4].iter().map(|text| their_embedding(&path, text)));
        let expected = &EXPECTED["bert"]["pooled"]["mean"].as_array().unwrap()[..4];
        assert_close(&theirs, &expected.into(), tolerance);
    }
}

#[test]
fn older_spellings_of_settings_and_weights_mean_the_same() {
    let folder = bert_with(&[
        (
            "1_Pooling/config.json",
            json!({"pooling_mode_cls_token": true, "pooling_mode_max_tokens": false}),
        ),
        (
            "modules.json",
            json!([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]),
        ),
        ("sentence_bert_config.json", json!({"max_seq_length": 48})),
        ("tokenizer_config.json", json!({"model_max_length": 1e30})),
    ]);
    let state = Checkpoint::open(data("bert")).unwrap().state_dict(&CTX).unwrap();
    let older = state.iter().map(|(key, tensor)| {
        let key = key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
        (format!("bert.{key}"), tensor.clone())
    });
    save_safetensors(folder.path().join("model.safetensors"), &older.collect()).unwrap();
    let vectors = open(&folder).embed(&texts()).unwrap();
    assert_close(&vectors, &EXPECTED["bert"]["pooled"]["cls"], 1e-4);
}

#[test]
fn a_model_without_settings_gives_its_last_token_at_length_one() {
    let path = "tests/data/generation/model.gguf";
    let embedder = open(path);
    let raw = embedder.clone().with_pooling(Pooling::Last).with_normalization(false);
    let [raw] = &raw.embed(&["Hello"]).unwrap()[..] else { panic!() };
    let length = raw.iter().map(|x| x * x).sum::<f32>().sqrt();
    let scaled = json!([Vec::from_iter(raw.iter().map(|x| x / length))]);
    assert_close(&embedder.embed(&["Hello"]).unwrap(), &scaled, 1e-6);
}

#[test]
fn what_cannot_be_embedded_is_refused_by_its_cause() {
    let embedder = open(data("bert"));
    assert_refused(embedder.embed_tokens(&[[0; 0]]), "without tokens");
    assert_refused(embedder.embed_tokens(&[[1, 999]]), "999 is out of range");
    assert_refused(embedder.embed_tokens(&[[1; 49]]), "49 tokens do not fit in a context of 48");
    assert_refused(Model::open(&CTX, data("bert")), "it gives embeddings");
    assert_refused(Model::open(&CTX, data("decoder")), "lm_head.weight");

    let dense =
        bert_with(&[("modules.json", json!([{"path": "2_Dense", "type": "models.Dense"}]))]);
    assert_refused(Embedder::open(&CTX, &dense), "\"models.Dense\" is not supported");
    assert!(warnings(|| drop(converted(&dense, FileType::F32, &dense))).contains("Dense"));
    let outside = bert_with(&[("modules.json", json!([{"path": "../x", "type": "Pooling"}]))]);
    assert_refused(Embedder::open(&CTX, &outside), "outside the folder");
    let unknown = bert_with(&[("1_Pooling/config.json", json!({"pooling_mode": "median"}))]);
    assert_refused(Embedder::open(&CTX, &unknown), "\"median\" is not one of");
}
