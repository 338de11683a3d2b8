//! Runs the binary as a user does.

mod chat;
mod checkpoints;
mod client;
mod export;
mod generate;
mod hub;
mod llama_flags;
mod lora;
mod mock_hub;
mod own_model;
mod serve;
mod soak;
mod text;
mod workers;

use std::ffi::OsString;
use std::process::{Command, Output};

use serde_json::Value;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data");
const MODEL: &str = "generation/model.gguf";

/// The binary, after the emulator that runs it, if there is one.
fn program() -> Vec<OsString> {
    let emulator = std::env::var_os("GGML_TORCH_TEST_EMULATOR");
    emulator.into_iter().chain([env!("CARGO_BIN_EXE_ggml-torch").into()]).collect()
}

/// The binary with `words` as its first arguments, in the folder of test data and off the network.
fn command(words: &str) -> Command {
    let program = program();
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]);
    command.current_dir(DATA).env("HF_HUB_OFFLINE", "1").args(words.split_whitespace());
    command
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output
}

fn json(command: &mut Command) -> Value {
    serde_json::from_slice(&succeed(command).stdout).unwrap()
}

#[cfg(unix)]
fn signal(name: &str, process: &std::process::Child) {
    succeed(Command::new("sh").args(["-c", &format!("kill -{name} {}", process.id())]));
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && message.contains(cause),
        "{}: {message}",
        output.status
    );
    assert!(output.stdout.is_empty());
}
