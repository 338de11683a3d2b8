//! Ten thousand requests from eight clients, some of them bad and some abandoned.
#![cfg(target_os = "linux")]

use std::io::Read;

use serde_json::{Value, json};

use crate::MODEL;
use crate::client::{CHAT, COMPLETIONS, Client, Served, joined, wait_until, with};

const CLIENTS: usize = 8;
const ROUNDS: usize = 5;
const REQUESTS: usize = 10_000;
const KINDS: usize = 101;

/// A request's path and body, and where its answer's text is, whole and streamed.
fn request(kind: usize) -> (&'static str, Value, [&'static str; 2]) {
    let text = format!("{}{kind}", "the more ".repeat(kind % 13));
    let mut options = json!({"max_tokens": 1 + kind % 9, "seed": kind, "temperature": kind % 2});
    if kind.is_multiple_of(7) {
        options["response_format"] = json!({"type": "json_object"});
    }
    if kind.is_multiple_of(3) {
        let messages = json!({"messages": [{"role": "user", "content": text}]});
        return (CHAT, with(&options, messages), ["/message/content", "/delta/content"]);
    }
    (COMPLETIONS, with(&options, json!({"prompt": text})), ["/text"; 2])
}

fn answer(client: &Client, kind: usize) -> String {
    let (path, body, [whole, _]) = request(kind);
    joined(&[client.post(path, &body)], whole)
}

fn act(client: &Client, number: usize, expected: &[String]) {
    let kind = number * 31 % KINDS;
    let (path, body, [_, streamed]) = request(kind);
    let long = with(&body, json!({"max_tokens": 100, "stream": number % 20 < 10})).to_string();
    match number % 10 {
        0 if number % 20 < 10 => {
            client.begin(path, long.len(), &long).read_exact(&mut [0; 300]).unwrap();
        }
        0 => drop(client.begin(path, long.len(), &long)),
        1 => drop(client.begin(path, long.len(), &long[..kind % long.len()])),
        2 => {
            let bad = [json!({"n": 0}), json!({"top_p": "a"}), json!({"grammar": "("})];
            assert_eq!(client.try_post(path, &with(&body, bad[kind % 3].clone())).0, 400);
        }
        3..6 => assert_eq!(joined(&client.stream(path, &body), streamed), expected[kind], "{body}"),
        _ => assert_eq!(answer(client, kind), expected[kind], "{body}"),
    }
}

fn resident_kib(server: &Served) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

#[test]
fn memory_stays_flat_and_every_answer_is_that_of_its_single_run() {
    let template = "--chat-template-file text/chat/chat_template.jinja";
    let start = |flags| Served::start(&format!("-m {MODEL} {template} --cache-type f32 {flags}"));
    let alone = start("-np 1 --cache-ram 0");
    let expected = Vec::from_iter((0..KINDS).map(|kind| answer(&alone.client, kind)));

    let server = start("-np 4 --cache-ram 1");
    let (client, expected, mut memory) = (&server.client, &expected, Vec::new());
    for round in 0..ROUNDS {
        let numbers = round * REQUESTS / ROUNDS..(round + 1) * REQUESTS / ROUNDS;
        std::thread::scope(|scope| {
            for first in 0..CLIENTS {
                let own = numbers.clone().skip(first).step_by(CLIENTS);
                scope.spawn(move || own.for_each(|number| act(client, number, expected)));
            }
        });
        wait_until(|| client.metric("open_requests") + client.metric("kv_cache_tokens") == 0.0);
        memory.push(resident_kib(&server));
    }
    println!("KiB after each {} requests: {memory:?}", REQUESTS / ROUNDS);
    // That is a leak of 350 bytes a request.
    assert!(memory[ROUNDS - 1] < memory[1] + 2048, "{memory:?}");
}
