//! Prints the five best labels of an image, each with its probability.
//!
//! `cargo run --release --example vit -- google/vit-base-patch16-224 photo.jpg`

mod model;
mod pixels;

use std::io::{Write, stdout};
use std::path::Path;

use anyhow::{Context as _, Result, bail};
use ggml_torch::Context;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::Forward;
use model::{Config, Vit};

fn main() -> Result<()> {
    let [_, model, image] = &Vec::from_iter(std::env::args_os())[..] else {
        bail!("usage: vit MODEL IMAGE");
    };
    let (ctx, folder) = (Context::cpu()?, ggml_torch_hub::resolve(model)?);
    let checkpoint = Checkpoint::open(&folder)?;
    let Config { image_size, id2label, .. } = checkpoint.config()?;
    let pixels = pixels::read(&ctx, Path::new(image), &folder, image_size)?;

    let logits = Vit::from_pretrained(&ctx, &checkpoint)?.forward(&pixels);
    let (shares, ids) = logits.softmax(-1).topk(id2label.len().min(5), -1);
    for (share, id) in shares.to_vec::<f32>()?.into_iter().zip(ids.to_vec::<u32>()?) {
        let label = id2label.get(&(id as usize)).context("config.json skips a label")?;
        writeln!(stdout(), "{share:.4}  {}", label.replace(char::is_control, " "))?;
    }
    Ok(())
}
