//! `serve`, against what the other commands print.

use std::io::Read;

use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, Client, EMBEDDINGS, Served, joined, with};
use crate::{MODEL, assert_refused, command, json};

const TEMPLATE: &str = "--chat-template-file text/chat/chat_template.jinja";

fn start(flags: &str) -> Served {
    Served::start(&format!("-m {MODEL} {TEMPLATE} --cache-type f32 {flags}"))
}

fn generate(flags: &str) -> Value {
    json(&mut command(&format!("generate -m {MODEL} --cache-type f32 --json {flags}")))
}

fn ask(more: Value) -> Value {
    let messages = [json!({"role": "user", "content": "Hello"})];
    with(&json!({"model": "any", "messages": messages, "temperature": 0, "max_tokens": 12}), more)
}

#[track_caller]
fn assert_near(actual: &Value, expected: &Value) {
    let [actual, expected]: [Vec<f64>; 2] =
        [actual, expected].map(|list| serde_json::from_value(list.clone()).unwrap());
    assert!(!actual.is_empty() && actual.len() == expected.len(), "{actual:?} {expected:?}");
    assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4), "{actual:?}");
}

#[test]
fn a_chat_is_what_generate_gives_whole_and_streamed() {
    let (server, expected) =
        (start(""), generate(&format!("{TEMPLATE} --chat -p Hello -n 12 --n-probs 2")));
    let request = ask(
        json!({"logprobs": true, "top_logprobs": 2, "stream_options": {"include_usage": true}}),
    );
    let answer = server.client.post(CHAT, &request);
    let choice = &answer["choices"][0];
    assert_eq!(choice["message"]["content"], expected["text"]);
    assert_eq!([&answer["object"], &choice["finish_reason"]], ["chat.completion", "length"]);
    let entries = choice["logprobs"]["content"].as_array().unwrap();
    assert_near(
        &entries.iter().map(|entry| entry["logprob"].clone()).collect(),
        &expected["logprobs"],
    );
    assert!(entries.iter().all(|entry| entry["top_logprobs"].as_array().unwrap().len() == 2));

    let chunks = server.client.stream(CHAT, &request);
    assert_eq!(joined(&chunks, "/delta/content"), expected["text"]);
    assert_eq!(
        [joined(&chunks, "/delta/role"), joined(&chunks, "/finish_reason")],
        ["assistant", "length"]
    );
    let prompt = expected["prompt_tokens"].as_array().unwrap().len();
    let usage = json!({
        "prompt_tokens": prompt, "completion_tokens": 12, "total_tokens": prompt + 12,
        "prompt_tokens_details": {"cached_tokens": prompt - 1},
    });
    assert_eq!(chunks.last().unwrap()["usage"], usage);
    assert_eq!(server.client.metric("generated_tokens_total"), 24.0);
    assert_eq!(server.client.metric("time_to_first_token_seconds_bucket{le=\"+Inf\"}"), 2.0);
}

#[test]
fn each_prompt_gets_its_choices_in_order() {
    let server = start("--top-k 40 --top-p 0.95 --min-p 0.05");
    let request =
        json!({"prompt": ["Once", [5, 6]], "n": 2, "seed": 7, "max_tokens": 9, "logprobs": 1});
    let answer = server.client.post(COMPLETIONS, &request);
    let runs = ["-p Once -s 7", "-p Once -s 8", "--tokens 5,6 -s 7", "--tokens 5,6 -s 8"];
    for (index, flags) in runs.into_iter().enumerate() {
        let expected = generate(&format!("{flags} --temp 1 -n 9 --n-probs 1"));
        let choice = &answer["choices"][index];
        assert_eq!((&choice["index"], &choice["text"]), (&index.into(), &expected["text"]));
        assert_near(&choice["logprobs"]["token_logprobs"], &expected["logprobs"]);
    }

    // Token 33 is "A".
    let request = json!({"prompt": "Once", "echo": true, "logit_bias": {"33": 100}});
    let text = joined(&server.client.stream(COMPLETIONS, &request), "/text");
    assert_eq!(text, format!("Once{}", "A".repeat(16)));
    let stopped = server.client.post(COMPLETIONS, &with(&request, json!({"stop": "AAA"})));
    assert_eq!(
        [&stopped["choices"][0]["text"], &stopped["choices"][0]["finish_reason"]],
        ["Once", "stop"]
    );
    let nothing = server.client.post(COMPLETIONS, &with(&request, json!({"max_tokens": 0})));
    assert_eq!(nothing["choices"][0]["text"], "Once");
}

#[test]
fn a_schema_and_a_tool_choice_hold_a_random_model() {
    let server = start("-c 2000");
    let schema = json!({"type": "object", "required": ["n"], "additionalProperties": false,
        "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 9}}});
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema}});
    let is_valid = |text: &Value| {
        let value: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
        (1..=9).any(|n| value == json!({"n": n}))
    };
    for seed in 0..5 {
        let request = ask(json!({"temperature": 1, "seed": seed, "max_tokens": 200}));
        let choice = |more| server.client.post(CHAT, &with(&request, more))["choices"][0].clone();
        let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}});
        let answer = choice(json!({"response_format": format}));
        assert!(is_valid(&answer["message"]["content"]) && answer["finish_reason"] == "stop");

        // An end is kept for the last tokens, but a reply that needed it was cut short.
        let endless = json!({"type": "array", "items": {"type": "string"}, "minItems": 4});
        let format = json!({"type": "json_schema", "json_schema": {"schema": endless}});
        for (max_tokens, count) in [(20, Some(4)), (3, None)] {
            let answer = choice(json!({"response_format": format, "max_tokens": max_tokens}));
            let items = serde_json::from_str(answer["message"]["content"].as_str().unwrap());
            assert_eq!(items.ok().map(|items: Vec<String>| items.len()), count, "{answer}");
            assert_eq!(answer["finish_reason"], "length");
        }

        let named = json!({"type": "function", "function": {"name": "two"}});
        for (forced, names) in [(json!("required"), &["one", "two"][..]), (named, &["two"])] {
            let tools = [tool("one"), tool("two")];
            let answer = choice(
                json!({"tools": tools, "tool_choice": forced, "parallel_tool_calls": false}),
            );
            let [call] = &answer["message"]["tool_calls"].as_array().unwrap()[..] else { panic!() };
            assert!(names.iter().any(|name| call["function"]["name"] == *name), "{answer}");
            assert!(is_valid(&call["function"]["arguments"]));
            assert!(
                answer["finish_reason"] == "tool_calls" && answer["message"]["content"].is_null()
            );
        }
    }
}

#[test]
fn a_bad_request_is_refused_by_its_field() {
    let server = start("");
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]);
    let wide = json!({"enum": Vec::from_iter(0..300_000)});
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let cases = [
        (json!({"messages": "Hello"}), "messages"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": [{"role": "robot", "content": ""}]}), "messages[0].role"),
        (json!({"messages": image}), "messages[0].content"),
        (json!({"messages": [{"role": "user", "content": "word ".repeat(300)}]}), "messages"),
        (json!({"messages": [{"role": "user", "content": "word ".repeat(1 << 20)}]}), "messages"),
        (json!({"temperature": 3}), "temperature"),
        (json!({"max_tokens": -2}), "max_tokens"),
        (json!({"n": 129}), "n"),
        (json!({"stop": vec!["a"; 33]}), "stop"),
        (json!({"top_logprobs": 21, "logprobs": true}), "top_logprobs"),
        (json!({"logit_bias": {"288": 1}}), "logit_bias"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"tools": [{"type": "custom"}]}), "tools"),
        (json!({"functions": []}), "functions"),
        (json!({"grammar": "root ::= ("}), "grammar"),
        (schema(json!({"type": "nothing"})), "response_format"),
        (schema(json!({"type": "array", "uniqueItems": true})), "response_format"),
        (schema(wide), "response_format"),
    ];
    for (fields, param) in cases {
        let (status, answer) = server.client.try_post(CHAT, &ask(fields));
        let error = &answer["error"];
        assert_eq!((status, &error["param"]), (400, &param.into()), "{answer}");
        assert!(error["type"] == "invalid_request_error" && error["message"] != "");
    }
    for (method, path, status) in [("POST", CHAT, 400), ("GET", CHAT, 405), ("GET", "/v2", 404)] {
        let (actual, body) = server.client.send(method, path, b"{\xff");
        assert!(actual == status && body.starts_with("{\"error\":"), "{body}");
    }
    // The refusal does not wait for the body.
    let mut refusal = [0; 12];
    server.client.begin(CHAT, 9 << 20, "").read_exact(&mut refusal).unwrap();
    assert_eq!(&refusal, b"HTTP/1.1 413");
    server.client.post(CHAT, &ask(json!({})));
}

#[test]
fn a_key_guards_every_path_but_health() {
    let mut server = start("--api-key one,two -a my/name");
    let statuses = |client: &Client| {
        ["/health", "/metrics", "/v1/models/my/name"].map(|path| client.send("GET", path, b"").0)
    };
    assert_eq!(statuses(&server.client), [200, 401, 401]);
    assert_eq!(server.client.try_post(CHAT, &ask(json!({}))).1["error"]["code"], "invalid_api_key");
    server.client.key = "two".into();
    assert_eq!(statuses(&server.client), [200; 3]);
    assert_refused(command(&format!("serve -m {MODEL} --port 0 --api-key")).arg(""), "API key");
    assert_refused(&mut command(&format!("serve -m {MODEL} --port 0 --top-p 7")), "top-p");
}

#[test]
fn embeddings_are_those_of_sentence_transformers() {
    let expected = std::fs::read(format!("{}/embedding/expected.json", crate::DATA)).unwrap();
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    for name in ["bert", "decoder"] {
        let (server, own) =
            (Served::start(&format!("-m embedding/{name}")), &expected[name]["own"]);
        let request = json!({"input": expected["texts"]});
        let (_, refusal) = server.client.try_post(EMBEDDINGS, &request);
        assert_eq!(refusal["error"]["code"], "context_length_exceeded");
        let answer = server.client.post(EMBEDDINGS, &with(&request, json!({"truncate": true})));
        (0..5).for_each(|at| assert_near(&answer["data"][at]["embedding"], &own[at]));
        let by_ids = server.client.post(EMBEDDINGS, &json!({"input": expected[name]["ids"][1]}));
        assert_near(&by_ids["data"][0]["embedding"], &own[1]);
        assert_eq!(server.client.try_post(CHAT, &ask(json!({}))).0, 400);

        let mut embed = command(&format!("embed -m embedding/{name} -p"));
        assert_near(&json(embed.arg(expected["texts"][4].as_str().unwrap())), &own[4]);
    }
    // One dimension at length 1 is 1 or -1, here as the bytes of an f32.
    let request = json!({"input": "Hello", "dimensions": 1, "encoding_format": "base64"});
    let vector = start("").client.post(EMBEDDINGS, &request)["data"][0]["embedding"].clone();
    assert!(vector == "AACAPw==" || vector == "AACAvw==", "{vector}");
}

#[cfg(unix)]
#[test]
fn sigterm_lets_a_running_request_finish() {
    let mut server = start("-c 4000");
    let request = json!({"prompt": "Once", "max_tokens": 3000, "ignore_eos": true, "stream": true});
    let request = request.to_string();
    let mut answer = server.client.begin(COMPLETIONS, request.len(), &request);
    answer.read_exact(&mut [0]).unwrap();
    crate::signal("TERM", &server.process);
    let mut rest = String::new();
    answer.read_to_string(&mut rest).unwrap();
    assert!(rest.contains("\"finish_reason\":\"length\"") && rest.contains("[DONE]"));
    assert!(server.process.wait().unwrap().success());
}
