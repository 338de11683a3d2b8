//! Control tokens, replies and logits that are not numbers.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use ggml_torch::Context;
use ggml_torch::checkpoint::{Gguf, Metadata, save_gguf};
use ggml_torch::nn::StateDict;
use tempfile::NamedTempFile;

use crate::{DATA, MODEL, assert_refused, command, json};

/// The test model, changed by `change`.
fn changed(change: impl FnOnce(&mut Metadata, &mut StateDict)) -> NamedTempFile {
    let (source, file) =
        (Gguf::open(Path::new(DATA).join(MODEL)).unwrap(), NamedTempFile::new().unwrap());
    let (mut metadata, mut state) =
        (source.metadata().clone(), source.state_dict(&Context::cpu().unwrap()).unwrap());
    change(&mut metadata, &mut state);
    save_gguf(file.path(), &metadata, &state).unwrap();
    file
}

/// A SentencePiece model whose logits are all equal, so that it repeats token 0, `first`.
fn repeating(first: &str, kind: i32) -> NamedTempFile {
    changed(|metadata, state| {
        let size = metadata.require::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().len();
        let known = [first, "<s>", "</s>", "\u{2581}", "a"].map(String::from);
        let tokens = known.into_iter().chain((0..).map(|n| format!("[{n}]"))).take(size);
        metadata.insert("tokenizer.ggml.model", "llama");
        metadata.insert("tokenizer.ggml.tokens", Vec::from_iter(tokens));
        metadata.insert("tokenizer.ggml.token_type", [vec![kind], vec![1; size - 1]].concat());
        metadata.insert("tokenizer.ggml.bos_token_id", 1_u32);
        metadata.insert("tokenizer.ggml.eos_token_id", 2_u32);
        metadata.insert(
            "tokenizer.chat_template",
            "{% for m in messages %}{{ m.content }}{% endfor %}",
        );
        let zeros = &state["output_norm.weight"] * 0.0;
        state.insert("output_norm.weight", zeros);
    })
}

#[test]
fn control_tokens_can_be_shown_and_stopped_at() {
    let model = repeating("[CALL]", 3);
    let generate = |flags: &str| {
        json(command(&format!("generate -p a -n 2 --json {flags} -m")).arg(model.path()))
    };
    assert_eq!([&generate("")["text"], &generate("-sp")["text"]], ["", "[CALL][CALL]"]);
    let stopped = generate("--stop [CALL]");
    assert_eq!([&stopped["text"], &stopped["stop"]], ["", "stop"]);
}

#[test]
fn a_reply_has_no_leading_space_and_a_continuation_keeps_it() {
    let model = repeating("\u{2581}a", 1);
    let text = |flags: &str| {
        json(command(&format!("generate -p a -n 2 --json {flags} -m")).arg(model.path()))["text"]
            .clone()
    };
    assert_eq!([text(""), text("--chat")], [" a a", "a a"]);

    let mut chat = command("chat -n 2 -m");
    let chat = chat
        .arg(model.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    chat.stdin.as_ref().unwrap().write_all(b"a\n").unwrap();
    assert_eq!(chat.wait_with_output().unwrap().stdout, b"a a\n");
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    let model = changed(|_, state| {
        let damaged = &state["output_norm.weight"] * f64::NAN;
        state.insert("output_norm.weight", damaged);
    });
    assert_refused(command("logits --tokens 1,2 -m").arg(model.path()), "is NaN");
}
