//! Models on other devices: workers in processes of their own, on loopback.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use ggml_torch::Context;
use ggml_torch::checkpoint::{Metadata, save_gguf};
use ggml_torch::nn::StateDict;
use serde_json::Value;

use crate::{MODEL, assert_refused, command, json, succeed};

struct Worker {
    process: Child,
    address: String,
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

impl Worker {
    fn start() -> Self {
        let address = free_address();
        let mut worker = command(&format!("worker -t 1 -dev cpu --listen {address}"));
        let process = worker.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut worker = Self { process, address };
        let started = Instant::now();
        // It binds the port twice: once to see that it can.
        let answers = || {
            std::thread::sleep(Duration::from_millis(50));
            TcpStream::connect(&worker.address).is_ok()
        };
        while !(answers() && answers()) {
            assert!(worker.process.try_wait().unwrap().is_none(), "the worker has ended");
            assert!(started.elapsed().as_secs() < 60, "the worker did not start");
        }
        worker
    }

    #[cfg(target_os = "linux")]
    fn peak_bytes(&self) -> usize {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

const WIDTH: usize = 512;
const HIDDEN: usize = 2048;

/// A random Llama of six layers, which are large enough to show in a process's memory.
fn write_model(folder: &Path) -> PathBuf {
    let ctx = Context::cpu().unwrap();
    ctx.manual_seed(0);
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", "llama");
    metadata.insert("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    let counts = [
        ("block_count", 6),
        ("context_length", 256),
        ("embedding_length", WIDTH),
        ("feed_forward_length", HIDDEN),
        ("attention.head_count", 8),
    ];
    for (key, count) in counts {
        metadata.insert(format!("llama.{key}"), count as u32);
    }
    let matrix = |rows: usize, columns: usize| ctx.randn((rows, columns)) / (columns as f32).sqrt();
    let mut state = vec![
        ("token_embd".to_owned(), matrix(64, WIDTH)),
        ("output_norm".to_owned(), ctx.ones(WIDTH)),
    ];
    for layer in 0..6 {
        let mut add = |name: &str, tensor| state.push((format!("blk.{layer}.{name}"), tensor));
        ["attn_norm", "ffn_norm"].iter().for_each(|name| add(name, ctx.ones(WIDTH)));
        for name in ["attn_q", "attn_k", "attn_v", "attn_output"] {
            add(name, matrix(WIDTH, WIDTH));
        }
        ["ffn_gate", "ffn_up"].iter().for_each(|name| add(name, matrix(HIDDEN, WIDTH)));
        add("ffn_down", matrix(WIDTH, HIDDEN));
    }
    let state: StateDict = state.into_iter().map(|(key, x)| (key + ".weight", x)).collect();
    let path = folder.join("model.gguf");
    save_gguf(&path, &metadata, &state).unwrap();
    path
}

fn numbers(rows: Value) -> Vec<f32> {
    serde_json::from_value::<Vec<Vec<f32>>>(rows).unwrap().concat()
}

#[test]
fn two_workers_and_the_cpu_share_a_model_and_give_its_logits() {
    let folder = tempfile::tempdir().unwrap();
    let model = write_model(folder.path());
    let logits = |flags: &str| {
        let words = format!("logits -t 1 --cache-type f32 --tokens 1,2,3,4,5 {flags} -m");
        numbers(json(command(&words).arg(&model)))
    };
    let workers = [Worker::start(), Worker::start()];
    #[cfg(target_os = "linux")]
    let idle = workers.each_ref().map(Worker::peak_bytes);

    // Two layers stay here. The first worker gets three, and the second one and the head.
    let flags = format!(
        "--rpc {},{} -dev rpc0,rpc1 -ngl 5 -ts 3,2",
        workers[0].address, workers[1].address
    );
    let (alone, shared) = (logits("-dev none"), logits(&flags));
    assert_eq!((alone.len(), shared.len()), (5 * 64, 5 * 64));
    assert!(alone.iter().zip(&shared).all(|(a, b)| (a - b).abs() < 1e-4));

    #[cfg(target_os = "linux")]
    for ((worker, idle), layers) in workers.iter().zip(idle).zip([3, 1]) {
        let layer_bytes = (4 * WIDTH + 3 * HIDDEN) * WIDTH * size_of::<f32>();
        assert_eq!((worker.peak_bytes() - idle) / layer_bytes, layers);
    }
}

#[test]
fn a_worker_is_listed_and_generates_as_the_cpu_does() {
    let worker = Worker::start();
    let listing = succeed(&mut command(&format!("devices --rpc {}", worker.address))).stdout;
    let listing = String::from_utf8(listing).unwrap();
    assert!(listing.starts_with(&format!("RPC0: {} (remote", worker.address)), "{listing}");
    assert!(listing.contains("\nCPU: "));
    let generate = |flags: &str| {
        let words = format!("generate -m {MODEL} --tokens 1,2,3 -n 20 --cache-type f32 --json");
        json(&mut command(&format!("{words} --ignore-eos {flags}")))
    };
    assert_eq!(generate(&format!("--rpc {}", worker.address)), generate("-ngl 0"));
}

#[test]
fn an_absent_worker_is_an_ordinary_error() {
    let address = free_address();
    let words = format!("generate -m {MODEL} --tokens 1 --rpc {address}");
    assert_refused(&mut command(&words), &format!("cannot use the worker at {address}"));
}

#[test]
fn a_worker_killed_in_mid_run_gives_a_message_and_exit_1() {
    let worker = Worker::start();
    let words = format!("generate -m {MODEL} -p a -n 1000000 -c 1000001 --ignore-eos --rpc");
    let mut client = command(&words);
    client.arg(&worker.address).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut client = client.spawn().unwrap();
    client.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let expected = format!("error: lost the connection to a worker ({})", worker.address);
    drop(worker);
    let output = client.wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(&expected), "{message}");
}

#[test]
fn devices_that_cannot_be_had_are_refused() {
    // An address of the range kept for examples, which the worker refuses before it binds.
    assert_refused(&mut command("worker --listen 192.0.2.1:50052"), "--allow-network");
    assert_refused(&mut command("worker --listen 50052"), "--listen");
    let logits = |flags| command(&format!("logits -m {MODEL} --tokens 1 {flags}"));
    assert_refused(&mut logits("-dev CUDA99"), "Cargo feature cuda");
    assert_refused(&mut logits("-dev none -ts 1,1"), "more shares than there are devices");
    assert_refused(&mut logits("-ngl some"), "a number, all or auto");
}

#[test]
fn a_prompt_that_spells_a_flag_stays_a_prompt() {
    let ids = |flag: &str| json(&mut command(&format!("tokenize -m {MODEL} {flag}")));
    assert_eq!(ids("-p -ngl"), ids("--prompt=-ngl"));
}
