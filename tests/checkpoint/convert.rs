//! What `convert` writes, as this library reads it.

use std::fs;
use std::sync::{Arc, Mutex};

use ggml_torch::checkpoint::{Checkpoint, Gguf};
use ggml_torch::model::{ConvertOptions, FileType, Model, convert};
use ggml_torch::text::{Chat, Tokenizer};

use crate::support::*;

#[test]
fn every_model_keeps_its_logits_from_a_folder_and_from_a_file() {
    for name in models() {
        let folder = scratch();
        let exact = converted(fixture(&name), FileType::F32, &folder);
        assert_eq!(warnings(|| assert_matches(&exact, &name, 1e-4)), "");
        assert_matches(converted(&exact, FileType::F16, &folder), &name, 2e-2);
    }
}

#[test]
fn the_tokenizer_and_the_template_come_along() {
    for vocabulary in ["chat", "sentencepiece"] {
        let folder = edited_folder("qwen3", |_, state| {
            state.insert("model.embed_tokens.weight", CTX.randn((1000, 32)));
        });
        for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
            let source = fixture("../text").join(vocabulary).join(name);
            fs::copy(source, folder.path().join(name)).unwrap();
        }
        let (original, out) = (Tokenizer::open(&folder).unwrap(), scratch());
        let first = converted(&folder, FileType::F16, &out);
        let stored = Tokenizer::open(converted(first, FileType::Q8_0, &out)).unwrap();
        let (text, mut chat) = ("3333+777   日本語 🦀", Chat::new());
        chat.push("user", text);
        assert_eq!(stored.encode(text, true).unwrap(), original.encode(text, true).unwrap());
        assert_eq!(stored.render_chat(&chat).unwrap(), original.render_chat(&chat).unwrap());
        assert_eq!(stored.end_tokens(), original.end_tokens());
    }
}

#[test]
fn changed_weights_can_take_the_place_of_the_checkpoints() {
    let (source, folder) = (Checkpoint::open(fixture("llama3-tied")).unwrap(), scratch());
    let mut model = Model::open(&CTX, source.path()).unwrap();
    let mut state = model.module().state_dict();
    state.insert("blk.0.attn_q.weight", &state["blk.0.attn_q.weight"] * 2.0);
    model.module_mut().load_state_dict(&state).unwrap();

    let path = folder.path().join("tuned.gguf");
    convert(&CTX, &source, &path, &ConvertOptions::new(FileType::F32).weights(&state)).unwrap();
    assert!(Gguf::open(&path).unwrap().tensor("output.weight").is_none());
    assert_eq!(logits(&Model::open(&CTX, &path).unwrap(), &[1, 2, 3]), logits(&model, &[1, 2, 3]));
}

#[test]
fn nothing_is_visible_until_the_file_is_whole() {
    let (source, folder) = (Checkpoint::open(fixture("gpt2")).unwrap(), scratch());
    let (path, seen) = (folder.path().join("out.gguf"), Arc::new(Mutex::new(Vec::new())));
    let (watched, record) = (path.clone(), seen.clone());
    let options = ConvertOptions::new(FileType::Q8_0).progress(move |written, total| {
        record.lock().unwrap().push((total - written, watched.exists()));
    });
    convert(&CTX, &source, &path, &options).unwrap();
    let seen = seen.lock().unwrap();
    assert!(seen.is_sorted_by(|a, b| a.0 > b.0) && seen.iter().all(|(_, exists)| !exists));
    assert_eq!((seen[seen.len() - 1].0, path.exists()), (0, true));
}

#[test]
fn values_that_a_type_cannot_hold_are_refused_and_the_old_file_stays() {
    for (factor, file_type) in [(1e9, FileType::F16), (f32::NAN, FileType::Q4_0)] {
        let source = edited_gguf("qwen2", |_, state| {
            state.insert("blk.1.ffn_up.weight", &state["blk.1.ffn_up.weight"] * factor);
        });
        let (checkpoint, path) = (Checkpoint::open(&source).unwrap(), source.path().join("old"));
        fs::write(&path, "old").unwrap();
        let result = convert(&CTX, &checkpoint, &path, &ConvertOptions::new(file_type));
        assert_refused(result, "blk.1.ffn_up.weight cannot be stored");
        assert!(fs::read(&path).unwrap() == b"old" && fs::read_dir(&source).unwrap().count() == 2);
    }
}

#[test]
fn the_original_is_never_replaced() {
    let (folder, file) = (copy_of("qwen2"), edited_gguf("qwen2", |_, _| ()));
    let onto = |source: &tempfile::TempDir, name| {
        let (checkpoint, options) = (Checkpoint::open(source).unwrap(), FileType::Q4_0);
        convert(&CTX, &checkpoint, source.path().join(name), &ConvertOptions::new(options))
    };
    assert_refused(onto(&file, "./model.gguf"), "being converted");
    assert_refused(onto(&folder, "model.safetensors"), "being converted");
    assert_refused(onto(&folder, "config.json"), "being converted");
    for _ in 0..2 {
        onto(&folder, "model.gguf").unwrap();
    }
}
