//! OLMo 2 and 3: norms after each sublayer, and across all heads. OLMo 3 adds sliding layers.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{Forward, LayerCache, Module, RMSNorm};
use ggml_torch::{Pairing, Result, Tensor};
use serde_json::json;

pub struct Olmo;

impl Architecture for Olmo {
    fn names(&self) -> &[&str] {
        &["olmo2"]
    }

    fn model_types(&self) -> &[&str] {
        &["olmo2", "olmo3"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({ "rms_norm_eps": 1e-5 }));
        if hf.model_type() == "olmo2" {
            return hf.describe_transformer(out);
        }
        hf.assume(json!({ "rope_theta": 5e5, "sliding_window": 4096 }));
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        hf.describe_layer_ropes(out)?;
        hf.describe_windows(out, hf.layers_of_type("sliding_attention", |layer| layer % 4 != 3)?)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.assume("attention.sliding_window_pattern", 4_u32);
        config.llama_cpp_follows(&["attention.sliding_window"]);
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layer("post_attention_layernorm", "post_attention_norm");
        map.layer("post_feedforward_layernorm", "post_ffw_norm");
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let (width, full) = (config.width()?, Rope::new(config)?.paired(Pairing::Halves));
        let sliding = Rope::sliding(config, config.head_dim()?)?.paired(Pairing::Halves);
        Ok(Box::new(Decoder::new(config, |layer| {
            let rope = if config.window(layer)?.is_some() { &sliding } else { &full };
            let mut attention = Attention::new(config, layer, Some(rope))?;
            attention.attn_q_norm = Some(config.rms_norm(attention.attn_q.weight.size(0))?);
            attention.attn_k_norm = Some(config.rms_norm(attention.attn_k.weight.size(0))?);
            Ok(PostNormBlock {
                attention,
                post_attention_norm: config.rms_norm(width)?,
                mlp: Mlp::new(config, layer)?,
                post_ffw_norm: config.rms_norm(width)?,
            })
        })?))
    }
}

#[derive(Module)]
struct PostNormBlock {
    #[module(flatten)]
    attention: Attention,
    post_attention_norm: RMSNorm,
    #[module(flatten)]
    mlp: Mlp,
    post_ffw_norm: RMSNorm,
}

impl Layer for PostNormBlock {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let x = x + self.post_attention_norm.forward(&self.attention.forward(x, positions, cache));
        &x + self.post_ffw_norm.forward(&self.mlp.forward(&x))
    }
}
