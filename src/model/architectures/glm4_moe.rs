//! GLM-4.5 to 4.7: attention with partial RoPE, and DeepSeek V3's experts.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::{Pairing, Result};
use serde_json::json;

use super::deepseek;

pub struct Glm4Moe;

impl Architecture for Glm4Moe {
    fn names(&self) -> &[&str] {
        &["glm4moe"]
    }

    fn model_types(&self) -> &[&str] {
        &["glm4_moe"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5, "num_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 1408, "n_shared_experts": 1, "first_k_dense_replace": 1,
            "n_group": 1, "topk_group": 1,
        }));
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        hf.describe_rope(out, hf.rotary_dims()?)?;
        deepseek::describe_experts(hf, out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.assume("expert_gating_func", deepseek::SIGMOID);
        config.assume("expert_weights_norm", false);
        config.llama_cpp_follows(&["expert_weights_norm"]);
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layer("post_attention_layernorm", "post_attention_norm");
        map.parameter("mlp.gate.e_score_correction_bias", "exp_probs_b.bias");
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Halves);
        Ok(Box::new(Decoder::new(config, |layer| {
            let mut attention = Attention::new(config, layer, Some(&rope))?;
            if config.has("attn_q_norm.weight") {
                attention = attention.normalized(config)?;
            }
            let block = Block::new(config, Box::new(attention), config.feed_forward(layer)?)?;
            Ok(block.ffn_norm_key("post_attention_norm"))
        })?))
    }
}
