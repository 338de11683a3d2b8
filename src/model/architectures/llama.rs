//! Llama, and with it Mistral (a sliding window) and Mixtral (experts).

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::{Pairing, Result};
use serde_json::json;

pub struct Llama;

impl Architecture for Llama {
    fn names(&self) -> &[&str] {
        &["llama"]
    }

    fn model_types(&self) -> &[&str] {
        &["llama", "mistral", "mixtral", "mistral3"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        if hf.model_type() == "llama" {
            return hf.describe_transformer(out);
        }
        hf.assume(json!({ "num_key_value_heads": 8, "max_position_embeddings": 131_072 }));
        if hf.model_type() == "mixtral" {
            hf.assume(json!({
                "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2,
            }));
            hf.describe_experts(out)?;
        } else {
            hf.assume(json!({ "sliding_window": 4096 }));
        }
        hf.describe_windows(out, hf.layers_of_type("sliding_attention", |_| true)?)?;
        hf.describe_transformer(out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.llama_cpp_follows(&["rope_freqs.weight"]);
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.interleave_heads(config.head_dim()?);
        map.layers(&[
            ("block_sparse_moe.gate", "ffn_gate_inp"),
            ("block_sparse_moe.experts.w1", "ffn_gate_exps"),
            ("block_sparse_moe.experts.w2", "ffn_down_exps"),
            ("block_sparse_moe.experts.w3", "ffn_up_exps"),
        ]);
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Interleaved);
        Ok(Box::new(Decoder::new(config, |layer| {
            let attention = Attention::new(config, layer, Some(&rope))?;
            Block::new(config, Box::new(attention), config.feed_forward(layer)?)
        })?))
    }
}
