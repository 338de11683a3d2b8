//! The best times in milliseconds, as JSON, of a model that is ported by hand and of its exported
//! program, in turn. `ports.py` exports that, and adds PyTorch's time.
//!
//! `cargo bench --features export --bench ports -- THREADS MODEL FOLDER [--profile]`

#[path = "../examples/bert/model.rs"]
#[allow(dead_code)]
mod bert;
#[path = "models/encoders.rs"]
mod encoders;
#[path = "models/resnet.rs"]
mod resnet;
#[path = "../examples/vit/model.rs"]
mod vit;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail};
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::export::Program;
use ggml_torch::nn::{Forward, StateDict};
use ggml_torch::{Backend, BackendScheduler, Context, Tensor};

const RUNS: usize = 6;

type Port = Box<dyn Fn(&StateDict) -> Tensor>;

fn port(ctx: &Context, name: &str) -> Result<Port> {
    let open = |name| anyhow::Ok(Checkpoint::open(ggml_torch_hub::resolve(name)?)?);
    let (model, input): (Box<dyn Forward>, _) = match name {
        "bert" => {
            let checkpoint = open("sentence-transformers/all-MiniLM-L6-v2")?;
            let model = bert::Bert::from_pretrained(ctx, &checkpoint)?;
            return Ok(Box::new(move |x| model.forward(&x["input_ids"], &x["attention_mask"])));
        }
        "vit" => {
            let checkpoint = open("google/vit-base-patch16-224")?;
            (Box::new(vit::Vit::from_pretrained(ctx, &checkpoint)?), "pixel_values")
        }
        "whisper" => (Box::new(encoders::WhisperEncoder::new(ctx)), "input_features"),
        "dinov2" => (Box::new(encoders::Dinov2::new(ctx)), "pixel_values"),
        "resnet" => (Box::new(resnet::ResNet50::new(ctx)), "pixel_values"),
        _ => bail!("there is no model named {name:?}"),
    };
    Ok(Box::new(move |inputs| model.forward(&inputs[input])))
}

fn main() -> Result<()> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [threads, name, folder, flags @ ..] = &args[..] else {
        bail!("run benches/ports.py, which gives this its arguments");
    };
    let ctx = Context::new(BackendScheduler::new([Backend::cpu(threads.parse::<usize>()?)?])?);
    let inputs = Checkpoint::open(Path::new(folder).join("in.safetensors"))?.state_dict(&ctx)?;
    let (port, program) =
        (port(&ctx, name)?, Program::open(&ctx, Path::new(folder).join("model.pt2"))?);
    let passes: [&dyn Fn() -> ggml_torch::Result<()>; 2] =
        [&|| port(&inputs).eval(), &|| ctx.eval(&program.forward(&inputs)?)];

    let mut best = [f64::INFINITY; 2];
    for at in (0..RUNS).flat_map(|_| 0..2) {
        let start = Instant::now();
        passes[at]()?;
        best[at] = best[at].min(1e3 * start.elapsed().as_secs_f64());
    }
    for pass in passes.iter().filter(|_| flags.iter().any(|flag| flag == "--profile")) {
        let (outcome, profile) = ctx.profile(pass);
        outcome?;
        eprintln!("{profile}");
    }
    println!("{}", serde_json::json!(best));
    Ok(())
}
