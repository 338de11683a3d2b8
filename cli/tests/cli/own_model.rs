//! The server as a library, with a model that says and does what a test needs.

use std::sync::{Arc, RwLock};

use ggml_torch::model::{CausalLm, EngineOptions, Model};
use ggml_torch::nn::{KvCache, Module};
use ggml_torch::text::Tokenizer;
use ggml_torch::{Backend, BackendScheduler, Context, Tensor};
use ggml_torch_serve::{RunningServer, Server};
use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, Client, joined, wait_until, with};
use crate::{DATA, MODEL};

const VOCAB: usize = 288;
const LENGTH: usize = 256;
/// The token that makes the model panic.
const POISON: i32 = 3;
/// The token that makes it record an op for which there is no memory.
const GLUTTON: i32 = 4;
/// It renders one token, and has Qwen's markers.
const TEMPLATE: &str = "{# <tool_call> tool_calls #}{{ tools | length if tools else 0 }}";

/// Whatever the prompt, position by position it spells a script.
#[derive(Module)]
struct Scripted {
    logits: Tensor,
    /// A pass waits while a test holds this.
    #[module(skip)]
    gate: Arc<RwLock<()>>,
}

impl CausalLm for Scripted {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, _: &mut KvCache) -> Tensor {
        drop(self.gate.read());
        let ids = tokens.to_vec::<i32>().unwrap();
        assert!(!ids.contains(&POISON), "poisoned");
        if ids.contains(&GLUTTON) {
            drop(tokens.context().zeros(1_usize << 42).unbind(0));
        }
        positions.embedding(&self.logits)
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        hidden.clone()
    }

    fn vocab_size(&self) -> usize {
        VOCAB
    }

    fn context_length(&self) -> usize {
        LENGTH
    }
}

fn start(script: &str) -> (RunningServer, Client, Arc<RwLock<()>>) {
    let tokenizer =
        Tokenizer::open(format!("{DATA}/{MODEL}")).unwrap().with_chat_template(TEMPLATE);
    let (script, mut logits) =
        (tokenizer.encode(script, false).unwrap(), vec![0_f32; LENGTH * VOCAB]);
    for (position, row) in logits.chunks_mut(VOCAB).enumerate() {
        row[*script.get(position).unwrap_or(&tokenizer.end_tokens()[0]) as usize] = 100.0;
    }
    let ctx = Context::new(BackendScheduler::new([Backend::cpu(1).unwrap()]).unwrap());
    let (logits, gate) = (ctx.tensor(&logits, (LENGTH, VOCAB)).unwrap(), Arc::default());
    let model = Model::new(&ctx, Scripted { logits, gate: Arc::clone(&gate) });
    let server = Server::new(model, &tokenizer).engine(EngineOptions::new().parallel(2));
    let server = server.max_requests(3).start("127.0.0.1:0").unwrap();
    let client = Client::new(server.address());
    (server, client, gate)
}

fn text(client: &Client) -> Value {
    client.post(COMPLETIONS, &json!({"prompt": "a"}))["choices"][0]["text"].clone()
}

#[test]
fn reasoning_content_and_calls_come_apart_whole_and_streamed() {
    let call =
        |n| format!("\n<tool_call>{{\"name\": \"f\", \"arguments\": {{\"n\": {n}}}}}</tool_call>");
    let (_server, client, _) = start(&format!("<think>Hm.</think>\nWait é.{}{}", call(1), call(2)));
    let past = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let request = json!({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
        {"role": "developer", "content": [{"type": "text", "text": "Be."}]},
        {"role": "assistant", "content": null, "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "1", "content": "3"},
    ]});
    let choice = client.post(CHAT, &request)["choices"][0].clone();
    let message = &choice["message"];
    let parts = [&message["reasoning_content"], &message["content"], &choice["finish_reason"]];
    assert_eq!(parts, ["Hm.", "Wait é.", "tool_calls"]);
    assert_eq!(
        message["tool_calls"][1]["function"],
        json!({"name": "f", "arguments": "{\"n\":2}"})
    );
    assert_ne!(message["tool_calls"][0]["id"], message["tool_calls"][1]["id"]);

    let chunks = client.stream(CHAT, &request);
    let pointers = ["/delta/reasoning_content", "/delta/content", "/finish_reason"];
    assert_eq!(parts, pointers.map(|pointer| Value::from(joined(&chunks, pointer))).each_ref());
    let indices =
        chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0/index"));
    assert_eq!(Vec::from_iter(indices), [0, 1]);

    let message = |more| client.post(CHAT, &with(&request, more))["choices"][0]["message"].clone();
    let single = message(json!({"parallel_tool_calls": false}));
    assert_eq!(single["tool_calls"].as_array().unwrap().len(), 1);
    assert!(message(json!({"tool_choice": "none"}))["tool_calls"].is_null());
}

#[test]
fn a_panic_spoils_no_other_request() {
    let (_server, client, gate) = start("Fine.");
    let closed = gate.write().unwrap();
    std::thread::scope(|scope| {
        let others = [(); 2].map(|()| scope.spawn(|| text(&client)));
        let poisoned = scope.spawn(|| client.try_post(COMPLETIONS, &json!({"prompt": [POISON]})));
        wait_until(|| client.metric("open_requests") == 3.0);
        drop(closed);
        let (status, answer) = poisoned.join().unwrap();
        assert_eq!((status, &answer["error"]["type"]), (500, &"server_error".into()));
        assert_eq!(others.map(|other| other.join().unwrap()), ["Fine."; 2]);
    });
    let request = json!({"prompt": [POISON], "stream": true}).to_string();
    assert!(
        client.send("POST", COMPLETIONS, request.as_bytes()).1.starts_with("data: {\"error\":")
    );
    assert_eq!(client.try_post("/v1/embeddings", &json!({"input": [POISON]})).0, 500);
    assert_eq!(client.try_post(COMPLETIONS, &json!({"prompt": [GLUTTON]})).0, 503);
    assert_eq!(client.try_post("/v1/embeddings", &json!({"input": [GLUTTON]})).0, 503);
    assert_eq!(text(&client), "Fine.");
}

#[test]
fn a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place() {
    let (_server, client, gate) = start("Fine.");
    let closed = gate.write().unwrap();
    let requests = [r#"{"prompt": "a"}"#, r#"{"prompt": "a", "stream": true}"#, "{"];
    let lengths = [requests[0].len(), requests[1].len(), 100];
    let held = [0, 1, 2].map(|at| client.begin(COMPLETIONS, lengths[at], requests[at]));
    wait_until(|| client.metric("open_requests") == 3.0);
    let (status, answer) = client.try_post(COMPLETIONS, &json!({"prompt": "a"}));
    assert_eq!((status, &answer["error"]["code"]), (429, &"queue_full".into()));
    drop(held);
    wait_until(|| client.metric("open_requests") == 0.0);
    drop(closed);
    wait_until(|| client.metric("running_sequences") + client.metric("waiting_sequences") == 0.0);
    assert!(client.metric("generated_tokens_total") <= 2.0);
    assert_eq!(text(&client), "Fine.");
}

#[test]
fn dropping_the_server_refuses_new_clients_and_finishes_the_others() {
    let (server, client, gate) = start("Fine.");
    let closed = gate.write().unwrap();
    std::thread::scope(|scope| {
        let running = scope.spawn(|| text(&client));
        wait_until(|| {
            client.metric("running_sequences") + client.metric("waiting_sequences") == 1.0
        });
        scope.spawn(|| drop(server));
        wait_until(|| !client.is_listening());
        drop(closed);
        assert_eq!(running.join().unwrap(), "Fine.");
    });
}
