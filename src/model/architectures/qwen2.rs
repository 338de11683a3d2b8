//! Qwen2 and Qwen2.5. Their biases need no code: a linear layer has one if the checkpoint does.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::{Pairing, Result};
use serde_json::json;

pub struct Qwen2;

impl Architecture for Qwen2 {
    fn names(&self) -> &[&str] {
        &["qwen2"]
    }

    fn model_types(&self) -> &[&str] {
        &["qwen2"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28,
        }));
        if hf.get("use_sliding_window")? == Some(true) {
            let first: usize = hf.require("max_window_layers")?;
            hf.describe_windows(out, hf.layers_of_type("sliding_attention", |at| at >= first)?)?;
        }
        hf.describe_transformer(out)
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Halves);
        Ok(Box::new(Decoder::new(config, |layer| {
            let attention = Attention::new(config, layer, Some(&rope))?;
            Block::new(config, Box::new(attention), config.feed_forward(layer)?)
        })?))
    }
}
