use std::fs;

use ggml_torch::Context;
use ggml_torch::model::Model;
use ggml_torch::text::Tokenizer;
use serde_json::{Value, json};

use crate::llama_cpp::{Vocabulary, metadata_of};
use crate::support::{LLAMA3, Spec, converted, warnings};

fn sorted(ids: &[u32]) -> Vec<u32> {
    let mut ids = ids.to_vec();
    ids.sort_unstable();
    ids
}

#[test]
fn markers_end_a_generation_as_in_llama_cpp() {
    let vocabularies: [&[&str]; 6] = [
        &["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|endoftext|>"],
        &["<|end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "</s>"],
        &["<eos>", "<turn|>", "<|turn>", "<|tool_response>", "<end_of_turn>"],
        &["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"],
        &["<fim_pad>", "<reponame>", "<EOT>", "[EOT]", "[EOS]", "[e~[", "<end_of_utterance>"],
        &["<\u{FF5C}end\u{2581}of\u{2581}sentence\u{FF5C}>", "<|calls|>", "<|flush|>", "<|end|>"],
    ];
    for markers in vocabularies {
        let spec = Spec::byte_level(LLAMA3).added(&["<s>"], true).added(markers, true);
        let folder = spec.folder(&json!({"eos_token": "<s>"}));
        let file = converted(&folder);
        let wanted = Vocabulary::open(&file).end_tokens();
        assert_eq!(sorted(Tokenizer::open(&folder).unwrap().end_tokens()), wanted, "{markers:?}");
        assert_eq!(sorted(Tokenizer::open(&file).unwrap().end_tokens()), wanted, "{markers:?}");
        assert_eq!(
            sorted(Model::open(&Context::cpu().unwrap(), &file).unwrap().end_tokens()),
            wanted
        );
    }
}

#[test]
fn a_file_declares_ends_under_the_keys_of_llama_cpp() {
    let spec = Spec::byte_level(LLAMA3).added(&["<s>", "<|return|>", "<|call|>", "<|end|>"], true);
    let mut metadata = metadata_of(&spec);
    metadata.insert("tokenizer.ggml.eot_token_id", spec.id("<|end|>"));
    for (key, id) in
        [("eom", 40_u32), ("fim_pad", 41), ("fim_rep", 42), ("fim_sep", 43), ("fim_pre", 44)]
    {
        metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id);
    }
    let (theirs, ours) = Vocabulary::and_ours(&metadata);
    assert_eq!(sorted(ours.end_tokens()), theirs.end_tokens());
}

#[test]
fn the_html_tag_is_no_end() {
    let folder = Spec::byte_level(LLAMA3).added(&["</s>"], false).folder(&json!({}));
    for path in [converted(&folder), folder.path().into()] {
        assert!(Tokenizer::open(path).unwrap().end_tokens().is_empty());
    }
}

#[test]
fn convert_keeps_any_number_of_declared_ends() {
    let spec = Spec::byte_level(LLAMA3).added(&["<|im_end|>"], true);
    let ids = [40, spec.id("<|im_end|>"), 41, 42, 43];
    let folder = spec.folder(&json!({}));
    fs::write(
        folder.path().join("generation_config.json"),
        json!({"eos_token_id": ids}).to_string(),
    )
    .unwrap();
    let mut file = Default::default();
    assert!(warnings(|| file = converted(&folder)).contains("end tokens [43]"));
    assert_eq!(Tokenizer::open(&file).unwrap().end_tokens(), ids);
    assert_eq!(Vocabulary::open(&file).end_tokens(), sorted(&ids[..4]));
}

#[test]
fn a_config_declares_ends_by_id_and_a_misspelled_one_is_an_error() {
    let spec = Spec::byte_level(LLAMA3).added(&["<stop>"], true);
    let ends = |config: Value, tokenizer_config: Value| {
        let folder = spec.folder(&tokenizer_config);
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Tokenizer::open(folder).map(|tokenizer| tokenizer.end_tokens().to_vec())
    };
    assert_eq!(ends(json!({"text_config": {"eos_token_id": [7, 8]}}), json!({})).unwrap(), [7, 8]);
    assert!(ends(json!({"eos_token_id": -1}), json!({})).unwrap().is_empty());
    for id in [json!("7"), json!([7, "<stop>"]), json!(7.5), json!([[7]]), json!(-2)] {
        let error = ends(json!({"eos_token_id": id}), json!({})).unwrap_err();
        assert!(error.to_string().contains("eos_token_id"), "{error}");
    }
    let error = ends(json!({}), json!({"eos_token": "<stpo>"})).unwrap_err();
    assert!(error.to_string().contains("<stpo>"), "{error}");
}
