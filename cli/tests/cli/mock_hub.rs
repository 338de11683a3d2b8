//! A hub on the loopback interface, with the one repository `some/model`, which needs a token.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

use crate::{DATA, MODEL, command};

/// What goes wrong with one download.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Busy,
    Cut,
    CutWithoutLength,
    CutInChunk,
    SignInPage,
    FlippedBit,
}

pub struct State {
    pub commit: &'static str,
    pub files: BTreeMap<&'static str, Vec<u8>>,
    /// A mirror gives sizes and hashes in headers alone.
    pub is_mirror: bool,
    /// For the next downloads.
    pub faults: VecDeque<Fault>,
    downloads: Vec<(String, usize)>,
}

pub struct Hub {
    address: String,
    pub home: tempfile::TempDir,
    state: Arc<Mutex<State>>,
}

pub fn data(name: &str) -> Vec<u8> {
    fs::read(format!("{DATA}/{name}")).unwrap()
}

impl Hub {
    /// The hub, and an empty cache for it.
    pub fn start() -> Self {
        let files = BTreeMap::from([
            ("README.md", b"A model".into()),
            ("config.json", b"{}\n".into()),
            ("tokenizer.json", data("text/chat/tokenizer.json")),
            ("tiny-Q8_0.gguf", data(MODEL)),
        ]);
        let (faults, downloads) = Default::default();
        let state = State { commit: "0123abcd", files, is_mirror: false, faults, downloads };
        let (state, listener) =
            (Arc::new(Mutex::new(state)), TcpListener::bind("127.0.0.1:0").unwrap());
        let (address, shared) =
            (format!("http://{}/", listener.local_addr().unwrap()), state.clone());
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|peer| shared.lock().unwrap().serve(peer))
        });
        Self { address, home: tempfile::tempdir().unwrap(), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = command(words);
        command.env_clear().env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.address);
        command.env("HF_TOKEN", "open-sesame");
        command.envs(std::env::vars().filter(|(name, _)| name.starts_with("QEMU_")));
        command
    }

    pub fn tokenize(&self, model: &str) -> Command {
        self.command(&format!("tokenize -p Hello -m {model}"))
    }

    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--some--model").join(path)
    }

    /// The files asked for since the last call, and from which byte.
    pub fn downloads(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.state().downloads)
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

fn hash(name: &str, bytes: &[u8]) -> String {
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    let sum = if is_large(name) {
        digest(&SHA256, bytes)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob)
    };
    sum.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl State {
    fn listing(&self) -> Value {
        let entry = |(name, bytes): (&&str, &Vec<u8>)| match (hash(name, bytes), bytes.len()) {
            _ if self.is_mirror => json!({"rfilename": name}),
            (hash, size) if is_large(name) => json!({
                "rfilename": name, "size": size, "blobId": "0".repeat(40), "lfs": {"sha256": hash, "size": size},
            }),
            (hash, size) => json!({"rfilename": name, "size": size, "blobId": hash}),
        };
        json!({"sha": self.commit, "siblings": Vec::from_iter(self.files.iter().map(entry))})
    }

    fn serve(&mut self, mut peer: TcpStream) {
        let lines = BufReader::new(&peer).lines().map(Result::unwrap);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head[0].split(' ').nth(1).unwrap().replace("%20", " ");
        let name = path.strip_prefix(&format!("/some/model/resolve/{}/", self.commit));

        let (status, headers, body) = if !head.contains(&"Authorization: Bearer open-sesame".into())
        {
            (401, String::new(), Vec::new())
        } else if path == "/api/models/some/model/revision/main?blobs=true" {
            (200, String::new(), self.listing().to_string().into())
        } else if let Some(name) = name {
            self.file(name, &head)
        } else {
            (404, String::new(), Vec::new())
        };
        let head = format!("HTTP/1.1 {status} -\r\n{headers}Connection: close\r\n\r\n");
        // The client hangs up on a body that it does not want.
        peer.write_all(&[head.into_bytes(), body].concat()).ok();
    }

    fn file(&mut self, name: &str, head: &[String]) -> (u16, String, Vec<u8>) {
        let range =
            head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-'));
        let (whole, start) = (&self.files[name], range.map_or(0, |n| n.parse().unwrap()));
        let (status, mut body) = (if start > 0 { 206 } else { 200 }, whole[start..].to_vec());
        let (length, half) =
            (format!("Content-Length: {}\r\n", body.len()), body[..body.len() / 2].to_vec());
        if head[0].starts_with("HEAD") {
            return (200, format!("{length}ETag: \"{}\"\r\n", hash(name, whole)), Vec::new());
        }
        self.downloads.push((name.to_owned(), start));
        match self.faults.pop_front() {
            None => (status, length, body),
            Some(Fault::Busy) => (429, "Retry-After: 0\r\n".into(), Vec::new()),
            Some(Fault::Cut) => (status, length, half),
            Some(Fault::CutWithoutLength) => (status, String::new(), half),
            Some(Fault::CutInChunk) => {
                let chunk = [format!("{:x}\r\n", body.len()).into_bytes(), half].concat();
                (status, "Transfer-Encoding: chunked\r\n".into(), chunk)
            }
            Some(Fault::SignInPage) => (200, "Content-Length: 7\r\n".into(), b"Sign in".into()),
            Some(Fault::FlippedBit) => {
                body[half.len()] ^= 1;
                (status, length, body)
            }
        }
    }
}
