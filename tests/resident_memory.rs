//! Alone in its binary, so that no other test's memory is counted.
#![cfg(target_os = "linux")]

use ggml_torch::Context;
use ggml_torch::model::{GenerateOptions, Model, Session};

/// The pages of code that happen to be loaded are left out.
fn resident_kilobytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn rounds_of_generate_and_reset_do_not_grow_memory() {
    let model = Model::open(&Context::cpu().unwrap(), "tests/data/generation/model.gguf").unwrap();
    let (mut session, options) =
        (Session::new(&model), GenerateOptions::new().ignore_eos(true).max_tokens(8));
    let mut after = |rounds: u32| {
        for round in 0..rounds {
            let prompt: Vec<u32> = (0..=round % 20).collect();
            assert_eq!(session.generate(&prompt, &options).unwrap().count(), 8);
            session.reset();
        }
        resident_kilobytes()
    };
    let (warm, last) = (after(60), after(200));
    assert!(last <= warm * 1.05, "{warm} kB grew to {last} kB");
}
