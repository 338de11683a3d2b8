#[cfg(unix)]
use std::io::Read;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use crate::{MODEL, command, json};

const TEMPLATE: &str =
    "--chat-template-file text/chat/chat_template.jinja --system-prompt Be -c 99999";

fn start(flags: &str) -> Child {
    let mut chat = command(&format!("chat -m {MODEL} {TEMPLATE} --ignore-eos {flags}"));
    chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn a_turn_is_what_generate_gives_and_the_next_reuses_its_cache() {
    let chat = start("-n 5");
    chat.stdin.as_ref().unwrap().write_all(b"Hello\r\n\nMore\n/exit\nUnread\n").unwrap();
    let output = chat.wait_with_output().unwrap();

    let words = format!("generate -m {MODEL} {TEMPLATE} --chat -p Hello -n 5 --ignore-eos --json");
    let first = json(&mut command(&words));
    assert!(output.stdout.starts_with(first["text"].as_str().unwrap().as_bytes()));
    let notes = String::from_utf8(output.stderr).unwrap();
    let cached = |line: &str| line.split(' ').nth(1).unwrap().parse().unwrap();
    let cached: Vec<usize> = notes.lines().map(cached).collect();
    assert!(
        matches!(cached[..], [0, n] if n + 1 >= first["prompt_tokens"].as_array().unwrap().len())
    );
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_the_reply_and_not_the_program() {
    let mut chat = start("--temp 1 --seed 1");
    chat.stdin.take().unwrap().write_all(b"Hello\n/exit\n").unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    crate::signal("INT", &chat);
    let output = chat.wait_with_output().unwrap();
    assert!(output.status.success());
    assert!(output.stderr.is_empty(), "a reply that runs to its end prints statistics");
}

/// What a chat with these lines of input writes to stdout and to stderr.
fn talk(chat: &mut Command, input: &str) -> [String; 2] {
    let chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let chat = chat.spawn().unwrap();
    chat.stdin.as_ref().unwrap().write_all(input.as_bytes()).unwrap();
    let output = chat.wait_with_output().unwrap();
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

#[test]
fn a_full_context_drops_many_turns_at_once() {
    let words = format!("chat -m {MODEL} {} --regex ok", TEMPLATE.replace("99999", "1000"));
    let [replies, notes] = talk(&mut command(&words), &"Hello\n".repeat(40));
    assert_eq!(replies, "ok\n".repeat(40));
    let counts =
        notes.lines().filter_map(|line| line.strip_prefix("[the context is full: dropped "));
    let counts =
        Vec::from_iter(counts.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()));
    assert!(counts.len() > 1 && counts.iter().all(|count: &usize| *count >= 4), "{notes}");
    // The system prompt stays, and so does its cache.
    assert_eq!(notes.matches(" 0 tokens cached").count(), 1);
}

#[test]
fn a_saved_conversation_goes_on_as_if_it_had_not_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let [session, copy, other] = ["a", "b c", "d"].map(|name| folder.path().join(name));
    let chat = || command(&format!("chat -m {MODEL} {TEMPLATE} -n 5 --cache-type f32"));
    let [whole, _] = talk(&mut chat(), "One\nTwo\n");
    let save = format!("/help\nOne\n/save {}\n", copy.display());
    let [first, help] = talk(chat().arg("--session").arg(&session), &save);
    assert!(help.contains("/save FILE"));

    let load = format!("/load {}\nTwo\n", copy.display());
    let resumed = [talk(chat().arg("--session").arg(&session), "Two\n"), talk(&mut chat(), &load)];
    for [second, notes] in resumed {
        assert_eq!(format!("{first}{second}"), whole);
        assert!(notes.contains("tokens cached") && !notes.contains(" 0 tokens cached"), "{notes}");
    }
    std::fs::write(&other, "notes").unwrap();
    let [_, error] = talk(&mut chat(), &format!("/save {}\n", other.display()));
    assert!(error.contains("not a saved chat") && std::fs::read(other).unwrap() == b"notes");
}

#[test]
fn reasoning_between_control_tokens_does_not_run_into_the_answer() {
    let folder = tempfile::tempdir().unwrap();
    let original = format!("{}/embedding/decoder", crate::DATA);
    let read = |name| std::fs::read(format!("{original}/{name}")).unwrap();
    // Its two control tokens become those around Mistral's reasoning.
    let tokenizer = String::from_utf8(read("tokenizer.json")).unwrap();
    let tokenizer = tokenizer.replace("<|im_start|>", "[THINK]").replace("<|im_end|>", "[/THINK]");
    let mut config: serde_json::Value = serde_json::from_slice(&read("config.json")).unwrap();
    config["tie_word_embeddings"] = true.into();
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}[THINK]";
    for (name, bytes) in [
        ("tokenizer.json", tokenizer.into()),
        ("config.json", config.to_string().into()),
        ("chat_template.jinja", template.into()),
        ("model.safetensors", read("model.safetensors")),
    ] {
        std::fs::write::<_, Vec<u8>>(folder.path().join(name), bytes).unwrap();
    }
    let script = "%llguidance {}\nstart: \"Hm.\" <[ID]> \"Yes.\"";
    let id = json(command("tokenize -p [/THINK] --no-bos -m").arg(folder.path()))[0].to_string();
    let mut chat = command("chat -p Hello -st -m");
    let [answer, notes] =
        talk(chat.arg(folder.path()).arg("--grammar").arg(script.replace("ID", &id)), "");
    assert_eq!(answer, "Yes.\n", "{notes}");
    assert!(notes.starts_with("[thinking: Hm.]\n"), "{notes}");
}
