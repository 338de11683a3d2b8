//! Qwen3 and Qwen3-MoE: Qwen2 with a norm on each head of the queries and the keys.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::{Pairing, Result};
use serde_json::json;

use super::qwen2::Qwen2;

pub struct Qwen3;

impl Architecture for Qwen3 {
    fn names(&self) -> &[&str] {
        &["qwen3", "qwen3moe"]
    }

    fn model_types(&self) -> &[&str] {
        &["qwen3", "qwen3_moe"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        if hf.model_type() == "qwen3" {
            hf.assume(json!({ "head_dim": 128 }));
            return Qwen2.describe(hf, out);
        }
        out.set_name("qwen3moe");
        hf.assume(json!({
            "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "norm_topk_prob": false,
        }));
        // Its window, if it has one, is for every layer.
        hf.set("layer_types", vec!["sliding_attention"; hf.layers()?]);
        hf.describe_experts(out)?;
        Qwen2.describe(hf, out)
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Halves);
        Ok(Box::new(Decoder::new(config, |layer| {
            let attention = Attention::new(config, layer, Some(&rope))?.normalized(config)?;
            Block::new(config, Box::new(attention), config.feed_forward(layer)?)
        })?))
    }
}
