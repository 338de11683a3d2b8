//! Runs PyTorch's own operator samples through the public API, and compares the answers.
//!
//! ```sh
//! python scripts/export_torch_cases.py cases.jsonl
//! cargo run --release --example pytorch_conformance -- cases.jsonl
//! ```
//!
//! With `--grads` it compares gradients instead, for the cases that have them.

mod call;
mod case;
mod compare;
mod exact_norms;
mod grads;
mod ops;

use std::error::Error;
use std::process::ExitCode;

use ggml_torch::{Backend, BackendScheduler, Context};

use crate::case::{Case, Verdict};

fn main() -> ExitCode {
    match run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The device that `--device` names, or the first of the worker at that address.
fn take_device(arguments: &mut Vec<String>) -> ggml_torch::Result<Option<Backend>> {
    let Some(at) = arguments.windows(2).position(|pair| pair[0] == "--device") else {
        return Ok(None);
    };
    let name: String = arguments.drain(at..at + 2).skip(1).collect();
    match name.contains(':') {
        true => Ok(Backend::connect(&name)?.into_iter().next()),
        false => Backend::by_name(&name).map(Some),
    }
}

/// Whether no case failed.
fn run() -> Result<bool, Box<dyn Error>> {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    let grads = arguments.extract_if(.., |argument| argument == "--grads").count() > 0;
    let device = take_device(&mut arguments)?;
    let [path] = &arguments[..] else {
        return Err(
            "usage: pytorch_conformance [--grads] [--device NAME|HOST:PORT] CASES.jsonl".into()
        );
    };
    let text = std::fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;
    let ctx = Context::new(BackendScheduler::new(device)?);
    // Refusals are panics, and many cases expect one.
    std::panic::set_hook(Box::new(|_| {}));

    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let case = Case::parse(&ctx, line).map_err(|error| format!("{path}:{number}: {error}"))?;
        if grads && !case.has_grads() {
            continue;
        }
        match if grads { case.check_grads() } else { case.check() } {
            Verdict::Passed => passed += 1,
            Verdict::Failed(reason) => {
                failed += 1;
                println!("FAIL line {number}: {}: {reason}", case.call);
            }
            Verdict::Skipped(reason) => {
                skipped += 1;
                println!("SKIP line {number}: {}: {reason}", case.call);
            }
        }
    }
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    Ok(failed == 0)
}
