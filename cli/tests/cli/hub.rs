use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::{fs, thread};

use serde_json::json;

use crate::{DATA, MODEL, assert_refused, command, json};

const COMMIT: &str = "0123abcd";
const FILES: [(&str, &str); 4] = [
    ("README.md", "text/make.py"),
    ("config.json", "checkpoints/gpt2/config.json"),
    ("tokenizer.json", "text/chat/tokenizer.json"),
    ("tiny-Q8_0.gguf", MODEL),
];

/// A hub with the one repository `some/model`, which needs a token, and an empty cache for it.
struct Hub {
    address: String,
    home: tempfile::TempDir,
    downloads: Receiver<(String, usize)>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}/", listener.local_addr().unwrap());
        let (log, downloads) = mpsc::channel();
        thread::spawn(move || listener.incoming().flatten().for_each(|peer| serve(peer, &log)));
        Self { address, home: tempfile::tempdir().unwrap(), downloads }
    }

    fn tokenize(&self, model: &str) -> Command {
        let mut command = command(&format!("tokenize -p Hello -m {model}"));
        command.env_clear().env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.address);
        command.env("HF_TOKEN", "open-sesame");
        command
    }

    /// The files asked for since the last call, and from which byte.
    fn downloads(&self) -> Vec<(String, usize)> {
        self.downloads.try_iter().collect()
    }
}

fn serve(mut peer: TcpStream, log: &mpsc::Sender<(String, usize)>) {
    let lines = BufReader::new(&peer).lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let range = head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-'));
    let (path, start) =
        (head[0].split(' ').nth(1).unwrap(), range.map_or(0, |n| n.parse().unwrap()));

    let (status, body) = if !head.contains(&"Authorization: Bearer open-sesame".to_owned()) {
        (401, Vec::new())
    } else if path == "/api/models/some/model/revision/main" {
        let siblings = FILES.map(|(name, _)| json!({ "rfilename": name }));
        (200, json!({ "sha": COMMIT, "siblings": siblings }).to_string().into())
    } else if let Some(name) = path.strip_prefix(&format!("/some/model/resolve/{COMMIT}/")) {
        log.send((name.to_owned(), start)).unwrap();
        let (_, source) = FILES.iter().find(|file| file.0 == name).unwrap();
        let bytes = fs::read(format!("{DATA}/{source}")).unwrap();
        (if start > 0 { 206 } else { 200 }, bytes[start..].to_vec())
    } else {
        (404, Vec::new())
    };
    let length = body.len();
    write!(peer, "HTTP/1.1 {status} -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n")
        .unwrap();
    peer.write_all(&body).unwrap();
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let hub = Hub::start();
    let ids = json(&mut hub.tokenize("some/model"));
    assert_eq!(ids, json(&mut hub.tokenize("text/chat")));
    assert_eq!(hub.downloads(), [("config.json".into(), 0), ("tokenizer.json".into(), 0)]);
    assert_eq!(json(hub.tokenize("some/model").env_remove("HF_TOKEN")), ids);
    assert!(hub.downloads().is_empty());
}

#[test]
fn a_broken_download_of_a_gguf_file_goes_on_where_it_stopped() {
    let hub = Hub::start();
    let snapshot = hub.home.path().join("hub/models--some--model/snapshots").join(COMMIT);
    let whole = fs::read(format!("{DATA}/{MODEL}")).unwrap();
    fs::create_dir_all(&snapshot).unwrap();
    fs::write(snapshot.join("tiny-Q8_0.gguf.incomplete"), &whole[..1000]).unwrap();

    assert_eq!(json(&mut hub.tokenize("some/model:q8_0")), json(&mut hub.tokenize(MODEL)));
    assert_eq!(hub.downloads(), [("tiny-Q8_0.gguf".into(), 999)]);
    assert_eq!(fs::read(snapshot.join("tiny-Q8_0.gguf")).unwrap(), whole);
}

#[test]
fn what_cannot_be_found_is_explained() {
    let hub = Hub::start();
    assert_refused(hub.tokenize("some/model").env_remove("HF_TOKEN"), "HF_TOKEN");
    assert_refused(hub.tokenize("some/model").env("HF_HUB_OFFLINE", "1"), "not in the cache");
    assert_refused(&mut hub.tokenize("some/other"), "does not exist");
    assert_refused(&mut hub.tokenize("some/model:Q2_K"), "tiny-Q8_0.gguf");
    for mistyped in ["text/chta", "models/tiny.gguf"] {
        assert_refused(&mut hub.tokenize(mistyped), "No such file");
    }
}
