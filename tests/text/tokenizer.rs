use std::collections::BTreeMap;
use std::fs;

use ggml_torch::Error;
use ggml_torch::checkpoint::{Gguf, Metadata};
use ggml_torch::text::{Chat, Tokenizer};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::support::{LLAMA3, Spec, converted, folder_with};
use crate::{all_tokenizers, both_formats, data, expected};

fn metadata() -> Metadata {
    Gguf::open(data("chat/vocab.gguf")).unwrap().metadata().clone()
}

fn tokenizer_json() -> String {
    fs::read_to_string(data("chat/tokenizer.json")).unwrap()
}

#[test]
fn both_formats_give_the_ids_of_transformers() {
    for name in ["chat", "sentencepiece"] {
        for tokenizer in both_formats(name) {
            for (text, ids) in
                expected::<Vec<String>>("texts").iter().zip(expected::<Vec<Vec<u32>>>(name))
            {
                assert_eq!(tokenizer.encode(text, true).unwrap(), ids, "{name}: {text:?}");
                assert_eq!(tokenizer.encode(text, false).unwrap(), ids[1..]);
                assert_eq!(&tokenizer.decode(&ids).unwrap(), text);
            }
        }
    }
}

#[test]
fn each_pre_tokenizer_gives_the_ids_of_llama_cpp() {
    for (name, all_ids) in expected::<BTreeMap<String, Vec<Vec<u32>>>>("families") {
        let mut metadata = metadata();
        metadata.insert("tokenizer.ggml.pre", name.as_str());
        let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
        for (text, ids) in expected::<Vec<String>>("texts").iter().zip(all_ids) {
            // llama.cpp's pattern for these two knows only ASCII's letter cases and no marks.
            if text.is_ascii() || !["tekken", "gpt-4o"].contains(&name.as_str()) {
                assert_eq!(tokenizer.encode(text, false).unwrap(), ids, "{name}: {text:?}");
            }
        }
    }
}

#[test]
fn random_texts_agree_across_formats_and_decode_to_themselves() {
    let mut rng = rand_pcg::Pcg64::seed_from_u64(5);
    let parts = [" ", "  ", "\n", "3", "77", "Hello", "here", "'", "é", "歪", "🦀", "<", "|", "\0"];
    for name in ["chat", "sentencepiece"] {
        let [folder, gguf] = both_formats(name);
        for _ in 0..300 {
            let length = rng.random_range(0..20);
            let text: String = (0..length).map(|_| *parts.choose(&mut rng).unwrap()).collect();
            let ids = gguf.encode(&text, true).unwrap();
            assert_eq!(ids, folder.encode(&text, true).unwrap(), "{text:?}");
            assert_eq!(gguf.decode(&ids).unwrap(), text);
        }
    }
}

#[test]
fn a_text_that_starts_with_bos_gets_no_second_one() {
    for tokenizer in all_tokenizers() {
        assert_eq!(tokenizer.encode("<s>", true).unwrap(), [tokenizer.token_id("<s>").unwrap()]);
    }
}

#[test]
fn the_end_of_a_turn_is_an_end_token_beside_eos() {
    for tokenizer in both_formats("chat") {
        let ids = ["</s>", "<|im_end|>"].map(|token| tokenizer.token_id(token).unwrap());
        assert_eq!(tokenizer.end_tokens(), ids);
    }
}

#[test]
fn unknown_tokenizers_are_refused_by_name() {
    for key in ["tokenizer.ggml.pre", "tokenizer.ggml.model"] {
        let mut metadata = metadata();
        metadata.insert(key, "zebra");
        let error = Tokenizer::from_metadata(&metadata).unwrap_err();
        assert!(matches!(&error, Error::Unsupported(why) if why.contains("zebra")), "{error}");
    }
    assert!(matches!(Tokenizer::from_metadata(&Metadata::new()), Err(Error::NoTokenizer)));
}

#[test]
fn damaged_vocabularies_are_errors() {
    let long = format!("{0} {0}", "<|im_start|>");
    for merge in ["unsplit", "a zebra", &long] {
        let mut metadata = metadata();
        metadata.insert("tokenizer.ggml.merges", vec![merge.to_owned()]);
        assert!(Tokenizer::from_metadata(&metadata).unwrap_err().to_string().contains("damaged"));
    }
    let mut metadata = metadata();
    metadata.insert("tokenizer.ggml.token_type", vec![1_i32; 3]);
    assert!(Tokenizer::from_metadata(&metadata).unwrap_err().to_string().contains("token_type"));

    let pointer =
        folder_with(&[("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n")]);
    assert!(Tokenizer::open(&pointer).unwrap_err().to_string().contains("LFS"));
    let cut = folder_with(&[("tokenizer.json", &tokenizer_json()[..100])]);
    assert!(matches!(Tokenizer::open(&cut), Err(Error::Format { .. })));
}

#[test]
fn a_tokenizer_file_replaces_the_vocabulary() {
    let json = data("sentencepiece/tokenizer.json");
    let tokenizer = Tokenizer::open_with(data("chat/vocab.gguf"), json).unwrap();
    let ids: Vec<Vec<u32>> = expected("sentencepiece");
    assert_eq!(tokenizer.encode("Hello there", true).unwrap(), ids[1]);
}

#[test]
fn older_spellings_of_a_folder_are_read() {
    let mut spec: Value = serde_json::from_str(&tokenizer_json()).unwrap();
    spec["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let marker = json!({"content": "<new>", "special": true, "single_word": false, "lstrip": false,
                        "rstrip": false, "normalized": false});
    let next_id =
        spec["added_tokens"].as_array().unwrap().last().unwrap()["id"].as_u64().unwrap() + 1;
    let config = json!({
        "add_bos_token": false,
        "added_tokens_decoder": {next_id.to_string(): marker},
        "chat_template": [{"name": "tools", "template": "?"}, {"name": "default", "template": "{{ eos_token }}"}],
    });
    let folder = folder_with(&[
        ("tokenizer.json", &format!("\u{FEFF}{spec}")),
        ("tokenizer_config.json", &config.to_string()),
        ("special_tokens_map.json", r#"{"eos_token": {"content": "<new>"}}"#),
        ("generation_config.json", r#"{"eos_token_id": [7, 8]}"#),
    ]);
    let tokenizer = Tokenizer::open(&folder).unwrap();
    let ids: Vec<Vec<u32>> = expected("chat");
    assert_eq!(tokenizer.encode("Hello there", true).unwrap(), ids[1][1..]);
    assert_eq!(tokenizer.end_tokens()[..3], [next_id as u32, 7, 8]);
    assert_eq!(tokenizer.render_chat(&Default::default()).unwrap(), "<new>");
}

#[test]
fn gpt2_is_read_from_its_vocabulary_and_merges() {
    let model = &serde_json::from_str::<Value>(&tokenizer_json()).unwrap()["model"];
    let merges: Vec<[String; 2]> = serde_json::from_value(model["merges"].clone()).unwrap();
    let folder = folder_with(&[
        ("vocab.json", &model["vocab"].to_string()),
        ("merges.txt", &merges.iter().map(|pair| pair.join(" ") + "\r\n").collect::<String>()),
        ("config.json", r#"{"model_type": "gpt2"}"#),
    ]);
    let ids = &expected::<BTreeMap<String, Vec<Vec<u32>>>>("families")["gpt-2"];
    let text = &expected::<Vec<String>>("texts")[0];
    assert_eq!(Tokenizer::open(&folder).unwrap().encode(text, true).unwrap(), ids[0]);
}

#[test]
fn long_runs_encode_up_to_a_limit() {
    for tokenizer in all_tokenizers() {
        let long = " ".repeat(50_000) + &"3".repeat(50_000);
        assert_eq!(tokenizer.decode(&tokenizer.encode(&long, true).unwrap()).unwrap(), long);
        let refused = tokenizer.encode(&" ".repeat(11_000_000), true);
        assert!(matches!(refused, Err(Error::InvalidArgument(_))));
    }
}

#[test]
fn a_prefix_that_is_not_bos_outlives_add_bos_token() {
    let spec = Spec::byte_level(LLAMA3).added(&["<|endoftext|>", "<|start|>", "<|plain|>"], true);
    let spec = spec.frame(&["<|start|>", "<|plain|>"], &["<|endoftext|>"]);
    let config = json!({"add_bos_token": false, "bos_token": "<|endoftext|>"});
    let tokenizer = Tokenizer::open(spec.folder(&config)).unwrap();
    let shown = tokenizer.clone().show_control_tokens(true);
    let text = shown.decode(&tokenizer.encode("a", true).unwrap()).unwrap();
    assert_eq!(text, "<|start|><|plain|>a<|endoftext|>");
}

#[test]
fn added_tokens_that_are_not_special_are_text() {
    let added = ["<|0.00|>", "<|fim_prefix|>", "café", "ü"];
    let spec = Spec::byte_level(LLAMA3).added(&added, false);
    let folder = spec.folder(&json!({"chat_template": "{{ messages[0].content }}"}));
    for path in [converted(&folder), folder.path().into()] {
        let tokenizer = Tokenizer::open(path).unwrap();
        let ids = added.map(|text| tokenizer.token_id(text).unwrap());
        assert_eq!(tokenizer.encode_chat(Chat::new().push("user", &added.concat())).unwrap(), ids);
        assert_eq!(tokenizer.decode(&ids).unwrap(), added.concat());
        assert_eq!(ids.map(|id| tokenizer.stream().push(id)), added);
    }
}
