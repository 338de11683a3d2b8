use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::{DATA, MODEL, assert_refused, command, json, succeed};

fn expected() -> Value {
    serde_json::from_slice(&fs::read(format!("{DATA}/generation/expected.json")).unwrap()).unwrap()
}

fn generate(flags: &str) -> Value {
    json(&mut command(&format!("generate -m {MODEL} --cache-type f32 --ignore-eos --json {flags}")))
}

#[test]
fn generate_and_logits_give_the_answers_of_transformers() {
    let expected = expected();
    let got = generate(&format!("--tokens {} -n 16", expected["tokens"]));
    assert_eq!([&got["prompt_tokens"], &got["tokens"]], [&expected["tokens"], &expected["greedy"]]);
    assert_eq!(got["stop"], "length");

    let words = format!("logits -m {MODEL} --cache-type f32 --tokens {}", expected["tokens"]);
    let rows = |value: Value| serde_json::from_value::<Vec<Vec<f32>>>(value).unwrap();
    let got = rows(json(&mut command(&words)));
    assert_eq!(got.len(), expected["tokens"].as_array().unwrap().len());
    let pairs =
        got[got.len() - 4..].concat().into_iter().zip(rows(expected["logits"].clone()).concat());
    assert!(pairs.into_iter().all(|(got, wanted)| (got - wanted).abs() < 1e-4));
}

#[test]
fn the_stream_is_the_text_and_a_stop_string_cuts_it() {
    let text = generate("-p Hello -n 30")["text"].as_str().unwrap().to_owned();
    let words = format!("generate -m {MODEL} --cache-type f32 --ignore-eos -p Hello -n 30");
    assert_eq!(succeed(&mut command(&words)).stdout, text.as_bytes());

    let stop = text.matches(char::is_alphanumeric).next_back().unwrap();
    let cut = generate(&format!("-p Hello -n 30 --stop {stop}"));
    assert_eq!([&cut["text"], &cut["stop"]], [text.split(stop).next().unwrap(), "stop"]);
}

#[test]
fn sampling_flags_turn_sampling_on_and_a_seed_repeats_it() {
    let tokens = |flags: &str| generate(&format!("-p Hello -n 20 {flags}"))["tokens"].clone();
    let greedy = tokens("");
    for flags in
        ["--temp 2", "--top-k 100", "--mirostat 2", "--presence-penalty -9 --repeat-last-n -1"]
    {
        assert_eq!(tokens(&format!("{flags} -s 1")), tokens(&format!("{flags} --seed 1")));
        assert_ne!(tokens(&format!("{flags} -s 1")), greedy, "{flags}");
    }
    assert_eq!(tokens("--temp 2 --top-k 1"), greedy);
    let probabilities = generate("-p Hello -n 2 --n-probs 3");
    assert_eq!(
        probabilities["top_logprobs"][1][0],
        json!([greedy[1], probabilities["logprobs"][1]])
    );
}

#[test]
fn a_model_without_a_tokenizer_takes_and_prints_ids() {
    let model = "generate -m checkpoints/gpt2/model.gguf -n 3";
    let ids = succeed(&mut command(&format!("{model} --tokens 1,2"))).stdout;
    assert_eq!(ids.split(|&byte| byte == b',').count(), 3);
    assert_refused(&mut command(&format!("{model} -p Hello")), "no tokenizer");
}

#[test]
fn a_file_gives_its_text_whatever_its_byte_order_mark() {
    let (text, folder) = ("- é 歪\r\n\n", tempfile::tempdir().unwrap());
    let tokenize = || command("tokenize -m text/chat/vocab.gguf");
    let (wanted, path) = (json(tokenize().args(["-p", text])), folder.path().join("prompt"));
    let marked = format!("\u{FEFF}{text}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into(), marked.into_bytes(), utf16] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(json(tokenize().arg("-f").arg(&path)), wanted);
    }
    fs::write(&path, b"caf\xE9").unwrap();
    assert_refused(tokenize().arg("-f").arg(&path), "not valid UTF-8");
}

#[test]
fn mistakes_are_one_message_and_exit_1() {
    let cases = [
        ("--tokens 1,99999", "99999"),
        ("--tokens 1,x", "\"x\""),
        ("--tokens 1,2,3 -c 2", "context"),
        ("-p a --top-p 95", "top-p"),
        ("-p a --chat", "chat template"),
        ("-p a --system-prompt b", "--chat"),
        ("-p a -t 0", "--threads"),
        ("-f absent.txt", "absent.txt"),
        ("", "--prompt"),
    ];
    for (flags, cause) in cases {
        assert_refused(&mut command(&format!("generate -m {MODEL} {flags}")), cause);
    }
}

#[test]
fn a_closed_pipe_ends_quietly() {
    for words in ["generate --ignore-eos -p Hello", "logits --tokens 1,2", "tokenize -p Hello"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = succeed(command(&format!("{words} -m {MODEL}")).stdout(Stdio::from(writer)));
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    }
}

#[test]
fn bench_and_perplexity_report_figures() {
    for flags in ["", "-d 5 --parallel 3"] {
        let rates =
            json(&mut command(&format!("bench -m checkpoints/gemma3 -p 8 -n 4 --json {flags}")));
        for phase in ["prefill_tokens_per_s", "decode_tokens_per_s"] {
            assert!(rates[phase].as_f64().unwrap() > 0.0);
        }
    }
    let words = format!("perplexity -m {MODEL} -f text/make.py -c 32 --chunks 3 --json");
    assert_eq!(json(&mut command(&words))["tokens"], 45);
}
