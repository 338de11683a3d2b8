use std::io::{Read, Write};
use std::process::{Child, Stdio};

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
    let interrupt = |chat: &Child| {
        let mut kill = std::process::Command::new("sh");
        assert!(kill.args(["-c", &format!("kill -INT {}", chat.id())]).status().unwrap().success());
    };
    chat.stdin.take().unwrap().write_all(b"Hello\n/exit\n").unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    interrupt(&chat);
    let output = chat.wait_with_output().unwrap();
    assert!(output.status.success());
    assert!(output.stderr.is_empty(), "a reply that runs to its end prints statistics");
}
