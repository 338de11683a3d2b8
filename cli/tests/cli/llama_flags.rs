//! The command line, as llama.cpp's users type it.

use std::fs;

use serde_json::Value;

use crate::{DATA, MODEL, assert_refused, command, json, succeed};

fn generate(flags: &str) -> Value {
    json(&mut command(&format!("generate -m {MODEL} --json {flags}")))
}

#[test]
fn harmless_flags_change_nothing() {
    let plain = generate("-p Once -n 6");
    for flags in ["-fa", "-fa on --jinja", "-ngl 99", "-t -1", "-b 64 -ub 8 -no-cnv", "-e", "-t1"] {
        assert_eq!(generate(&format!("{flags} -p Once -n6")), plain, "{flags}");
    }
    assert_eq!(generate("-n 1 -p -fa"), generate("-n 1 --prompt=-fa"));
}

#[test]
fn no_flag_is_mistaken_for_another() {
    assert_refused(&mut command("chat -hf nobody/nothing"), "HF_HUB_OFFLINE");
    assert_refused(&mut command("chat -hf text/chat -hff a.gguf"), "HF_HUB_OFFLINE");
    assert_refused(&mut command("chat -hf nothing"), "OWNER/NAME");
    for flag in ["-hft", "-mm", "-mu", "-ot", "-ptc", "-sm"] {
        assert_refused(&mut command(&format!("generate -m {MODEL} -p a {flag} x")), flag);
    }
    let chat = "--chat-template-file text/chat/chat_template.jinja -p a -n 1";
    let long = generate(&format!("{chat} --chat --system-prompt -sys"));
    assert_eq!(generate(&format!("{chat} -cnv -st -sys -sys")), long);
}

#[test]
fn escapes_are_read_only_when_asked_for() {
    let ids =
        |flags: &str, text| json(command(&format!("tokenize -m {MODEL} {flags} -p")).arg(text));
    assert_eq!(ids("-e", r#"a\n\t\"\\n\xc3\xa9\q\x4"#), ids("", "a\n\t\"\\né\\q\\x4"));
    assert_ne!(ids("", r"\n"), ids("", "\n"));
    assert_eq!(ids("-e --no-escape", r"\n"), ids("", r"\n"));
}

#[test]
fn the_cache_has_the_more_precise_of_two_types() {
    let logits = |flags| {
        json(&mut command(&format!("logits -m checkpoints/qwen3 --tokens 1,2,3,4 {flags}")))
    };
    assert_eq!(logits("-ctk q8_0 -ctv f32"), logits("--cache-type f32"));
    assert_eq!(logits("-ctk F32"), logits("--cache-type f32"));
    assert_ne!(logits("-ctk f32"), logits(""));
    assert_eq!(logits("-ctk q8_0 -ctv q8_0"), logits("--cache-type q8_0"));
    assert_refused(&mut command("logits -m x --tokens 1 -ctk q4_0"), "q8_0, f16, f32");
}

#[test]
fn inspect_needs_no_flag() {
    let output = |words: String| succeed(&mut command(&words)).stdout;
    assert_eq!(output(format!("inspect {MODEL}")), output(format!("inspect -m {MODEL}")));
    assert_refused(&mut command("inspect"), "required");
}

#[test]
fn a_schema_a_grammar_or_a_pattern_holds_the_text() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let schema = file("schema.json", "\u{FEFF}{\"enum\":\r\n[\"é\"]}");
    let grammar = file("yes.gbnf", "# Yes.\r\nroot ::= \"yes\" end\r\nend ::= [!]\r\n");
    for (flags, text) in [
        (r#"--json-schema {"const":7}"#.into(), "7"),
        (format!("-jf {schema}"), "\"é\""),
        (format!("--grammar-file {grammar}"), "yes!"),
        ("--regex -a{3}".into(), "-aaa"),
    ] {
        let answer = generate(&format!("-p Once {flags}"));
        assert_eq!([&answer["text"], &answer["stop"]], [text, "eos"]);
    }
    assert_refused(&mut command(&format!("generate -m {MODEL} -p a -j {{")), "schema");
    assert_refused(&mut command(&format!("generate -m {MODEL} -p a -j 1 --regex a")), "--regex");
}

#[test]
fn a_checkpoint_s_sampling_applies_on_request_and_survives_conversion() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(format!("{DATA}/checkpoints/qwen3/{name}"), folder.path().join(name)).unwrap();
    }
    let config = r#"{"do_sample": true, "temperature": 1.5, "top_k": 3, "top_p": null}"#;
    fs::write(folder.path().join("generation_config.json"), config).unwrap();
    let (source, file) = (folder.path().display().to_string(), folder.path().join("x.gguf"));
    succeed(command(&format!("convert -m {source} --type f32 -o")).arg(&file));
    for model in [source, file.display().to_string()] {
        let tokens = |flags| {
            let words = format!("generate -m {model} --tokens 1 -n 30 -s 1 --json {flags}");
            json(&mut command(&words))["tokens"].clone()
        };
        assert_eq!(tokens("--model-defaults"), tokens("--temp 1.5 --top-k 3"));
        assert_ne!(tokens("--model-defaults"), tokens(""));
        assert_eq!(tokens("--model-defaults --temp 0"), tokens(""));
    }
}

#[test]
fn a_prompt_cache_is_reused_and_no_other_file_is_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, other) = (folder.path().join("cache"), folder.path().join("other"));
    let words = format!("generate -m {MODEL} --tokens 1,2,3,4,5 -n 4 --prompt-cache");
    let [first, second] = [(); 2].map(|()| succeed(command(&words).arg(&cache)));
    assert_eq!(first.stdout, second.stdout);
    assert!(second.stderr.starts_with(b"[prompt: 4 tokens cached"));
    fs::write(&other, "notes").unwrap();
    assert_refused(command(&words).arg(&other), "cannot resume");
    assert_eq!(fs::read(other).unwrap(), b"notes");
}

#[test]
fn a_draft_model_changes_no_token() {
    let plain = generate("-p Once -n 30 --cache-type f32");
    for flags in ["--draft", "--draft-max 2 -md", "--speculate --model-draft"] {
        assert_eq!(generate(&format!("-p Once -n 30 --cache-type f32 {flags} {MODEL}")), plain);
    }
    let refused = |draft, cause| {
        assert_refused(&mut command(&format!("generate -m {MODEL} -p a --draft {draft}")), cause);
    };
    refused("16", "--draft-max");
    refused("checkpoints/qwen3", "vocabulary");
    refused("embedding/decoder", "cannot draft");
}
