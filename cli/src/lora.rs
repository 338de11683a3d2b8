//! The flags that apply LoRA adapters.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use ggml_torch::lora;
use ggml_torch::model::Model;

#[derive(clap::Args)]
pub struct LoraArgs {
    /// A LoRA adapter to apply: a GGUF file or a PEFT folder. May be repeated
    #[arg(long, value_name = "FILE")]
    lora: Vec<PathBuf>,

    /// Like --lora, with the adapter's effect multiplied by SCALE
    #[arg(long, value_name = "FILE:SCALE", value_parser = scaled)]
    lora_scaled: Vec<(PathBuf, f32)>,
}

impl LoraArgs {
    pub fn is_given(&self) -> bool {
        !(self.lora.is_empty() && self.lora_scaled.is_empty())
    }

    pub fn apply(&self, model: &mut Model) -> Result<()> {
        let plain = self.lora.iter().map(|path| (path.clone(), 1.0));
        plain.chain(self.lora_scaled.iter().cloned()).try_for_each(|(path, scale)| {
            lora::load_scaled(model, &path, scale)
                .with_context(|| format!("cannot apply the adapter {}", path.display()))
        })
    }
}

fn scaled(text: &str) -> Result<(PathBuf, f32)> {
    let (path, scale) = text.rsplit_once(':').context("expected FILE:SCALE")?;
    Ok((path.into(), scale.parse().with_context(|| format!("{scale:?} is not a number"))?))
}
