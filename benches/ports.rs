//! The best time of the ported BERT and ViT in milliseconds, as JSON. `ports.py` adds PyTorch's.
//!
//! `cargo bench --bench ports -- [THREADS] [--profile]`

#[path = "../examples/bert/model.rs"]
#[allow(dead_code)]
mod bert;
#[path = "../examples/support/mod.rs"]
mod support;
#[path = "../examples/vit/model.rs"]
mod vit;

use std::time::Instant;

use anyhow::Result;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::Forward;
use ggml_torch::{Backend, BackendScheduler, Context, Tensor};

const RUNS: usize = 4;

fn best_time(ctx: &Context, forward: impl Fn() -> Tensor) -> Result<f64> {
    let mut best = f64::INFINITY;
    for _ in 0..RUNS {
        let start = Instant::now();
        forward().eval()?;
        best = best.min(1e3 * start.elapsed().as_secs_f64());
    }
    if std::env::args().any(|argument| argument == "--profile") {
        let (result, profile) = ctx.profile(|| forward().eval());
        result?;
        eprintln!("{profile}");
    }
    Ok(best)
}

fn main() -> Result<()> {
    let threads = std::env::args().find_map(|argument| argument.parse::<usize>().ok());
    let ctx = Context::new(BackendScheduler::new(threads.map(Backend::cpu).transpose()?)?);
    let open = |name| anyhow::Ok(Checkpoint::open(support::folder(name)?)?);

    let model =
        bert::Bert::from_pretrained(&ctx, &open("sentence-transformers/all-MiniLM-L6-v2")?)?;
    let ids = ctx.arange(1000..1000 + 16 * 128).reshape((16, 128));
    let mask = ids.ones_like();
    let bert = best_time(&ctx, || model.forward(&ids, &mask))?;

    let model = vit::Vit::from_pretrained(&ctx, &open("google/vit-base-patch16-224")?)?;
    let pixels = ctx.randn((1, 3, 224, 224));
    let vit = best_time(&ctx, || model.forward(&pixels))?;
    println!("{}", serde_json::json!({ "bert": bert, "vit": vit }));
    Ok(())
}
