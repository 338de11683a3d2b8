//! An HTTP client for servers on loopback, and the binary as such a server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::command;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const EMBEDDINGS: &str = "/v1/embeddings";

pub struct Client {
    address: String,
    agent: ureq::Agent,
    pub key: String,
}

impl Client {
    pub fn new(address: impl ToString) -> Self {
        Self { address: address.to_string(), agent: ureq::agent(), key: "none".into() }
    }

    /// The status and the body of the answer.
    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> (u16, String) {
        let request = self.agent.request(method, &format!("http://{}{path}", self.address));
        match request.set("Authorization", &format!("Bearer {}", self.key)).send_bytes(body) {
            Ok(answer) | Err(ureq::Error::Status(_, answer)) => {
                (answer.status(), answer.into_string().unwrap())
            }
            Err(error) => panic!("{error}"),
        }
    }

    pub fn try_post(&self, path: &str, request: &Value) -> (u16, Value) {
        let (status, body) = self.send("POST", path, request.to_string().as_bytes());
        (status, serde_json::from_str(&body).unwrap())
    }

    #[track_caller]
    pub fn post(&self, path: &str, request: &Value) -> Value {
        let (status, answer) = self.try_post(path, request);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The chunks of a stream, which must end as OpenAI's do.
    #[track_caller]
    pub fn stream(&self, path: &str, request: &Value) -> Vec<Value> {
        let request = with(request, serde_json::json!({"stream": true}));
        let (_, body) = self.send("POST", path, request.to_string().as_bytes());
        let events = body.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{body}"));
        let chunk = |event: &str| serde_json::from_str(event.strip_prefix("data: ").unwrap());
        events.split_terminator("\n\n").map(|event| chunk(event).unwrap()).collect()
    }

    /// Sends `body` as if it had `length` bytes, and leaves the answer to be read.
    pub fn begin(&self, path: &str, length: usize, body: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n");
        socket
            .write_all(format!("{head}Content-Length: {length}\r\n\r\n{body}").as_bytes())
            .unwrap();
        socket
    }

    pub fn is_listening(&self) -> bool {
        TcpStream::connect(&self.address).is_ok()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (text, name) = (self.send("GET", "/metrics", b"").1, format!("ggml_torch_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }
}

#[track_caller]
pub fn wait_until(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(300), "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// `base` with the fields of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    let mut all = base.as_object().unwrap().clone();
    all.extend(more.as_object().unwrap().clone());
    all.into()
}

/// What the first choice of each chunk has at `pointer`, joined.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0].pointer(pointer)?.as_str()).collect()
}

/// `ggml-torch serve` on a free port.
pub struct Served {
    pub process: Child,
    pub client: Client,
    _notes: BufReader<ChildStderr>,
}

impl Served {
    pub fn start(flags: &str) -> Self {
        let mut serve = command(&format!("serve --port 0 -t 1 {flags}"));
        let mut process = serve.stderr(Stdio::piped()).spawn().unwrap();
        let (mut notes, mut text) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        while !text.contains("listening on") {
            assert!(notes.read_line(&mut text).unwrap() > 0, "{text}");
        }
        let address = text.split_once("listening on http://").unwrap().1.trim();
        assert!(address.starts_with("127.0.0.1:"));
        Self { process, client: Client::new(address), _notes: notes }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.process.kill();
        self.process.wait().unwrap();
    }
}
