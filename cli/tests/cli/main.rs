//! Runs the binary as a user does.

mod chat;
mod checkpoints;
mod generate;
mod hub;
mod lora;
mod mock_hub;
mod text;
mod workers;

use std::process::{Command, Output};

use serde_json::Value;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data");
const MODEL: &str = "generation/model.gguf";

/// The binary with `words` as its first arguments, in the folder of test data and off the network.
fn command(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ggml-torch"));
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
