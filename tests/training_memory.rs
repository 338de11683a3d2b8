//! Alone in its binary, so that no other test's memory is counted.
#![cfg(target_os = "linux")]

#[path = "training/language.rs"]
mod language;

use ggml_torch::Context;
use ggml_torch::optim::{AdamW, Optimizer};

/// The pages of code that happen to be loaded are left out.
fn resident_kilobytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_thousand_steps_do_not_grow_memory() {
    let (mut model, mut optimizer) = (language::llama(&Context::cpu().unwrap()), AdamW::default());
    model.module_mut().requires_grad_(true);
    let mut peak_of = |steps: usize| {
        let mut peak = 0f64;
        for step in 0..steps {
            let loss = language::loss(&model, step);
            let mut grads = loss.backward().unwrap();
            grads.clip_grad_norm_(1.0);
            optimizer.step(model.module_mut(), &grads).unwrap();
            assert!(loss.item::<f32>().unwrap().is_finite());
            peak = peak.max(resident_kilobytes());
        }
        peak
    };
    let (warm, last) = (peak_of(100), peak_of(1000));
    println!("{warm} kB after warming up, and {last} kB in the next 1,000 steps");
    assert!(last <= warm * 1.05, "{warm} kB grew to {last} kB");
}
