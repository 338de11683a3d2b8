//! Ministral 3: Mistral, whose queries grow with the position past the original context.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{LayerCache, Module};
use ggml_torch::{Pairing, Result, Tensor};
use serde::Deserialize;
use serde_json::json;

const TEMPERATURE: &str = "attention.temperature_scale";
const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";

pub struct Ministral3;

#[derive(Deserialize)]
struct Temperature {
    llama_4_scaling_beta: Option<f32>,
    original_max_position_embeddings: Option<usize>,
}

impl Architecture for Ministral3 {
    fn names(&self) -> &[&str] {
        &["mistral3"]
    }

    fn model_types(&self) -> &[&str] {
        &["ministral3", "mistral3"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
                "mscale_all_dim": 1.0, "original_max_position_embeddings": 16_384,
                "llama_4_scaling_beta": 0.1,
            },
        }));
        hf.describe_transformer(out)?;
        hf.describe_windows(out, vec![true; hf.layers()?])?;
        let temperature: Temperature = hf.require("rope_parameters")?;
        out.set(TEMPERATURE, temperature.llama_4_scaling_beta.unwrap_or(0.0));
        if let Some(length) = temperature.original_max_position_embeddings {
            out.set_count(ORIGINAL_CONTEXT, length);
        }
        Ok(())
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        // Ollama's spellings.
        config.rename("rope.scaling_beta", TEMPERATURE);
        config.rename("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast");
        config.rename("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow");
        config.rename("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier");
        if config.positive("rope.scaling.mscale")?.is_some_and(|mscale| mscale != 1.0) {
            return Err(config.invalid("rope.scaling.mscale", "is not 1"));
        }
        config.llama_cpp_follows(&["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"]);
        config.llama_cpp_follows(&["rope_freqs.weight"]);
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.interleave_heads(config.head_dim()?);
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?;
        let weight = config.positive("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
        let rope =
            rope.paired(Pairing::Interleaved).magnitude(rope.magnitude() / rope.mscale(weight));
        let beta = config.positive(TEMPERATURE)?.unwrap_or(0.0);
        let length =
            config.optional_count(ORIGINAL_CONTEXT)?.unwrap_or(config.count("context_length")?);
        Ok(Box::new(Decoder::new(config, |layer| {
            let attention = Attention::new(config, layer, Some(&rope))?;
            let attention = TemperedAttention { attention, beta, length };
            Block::new(config, Box::new(attention), config.feed_forward(layer)?)
        })?))
    }
}

#[derive(Module)]
struct TemperedAttention {
    #[module(flatten)]
    attention: Attention,
    beta: f32,
    length: usize,
}

impl Layer for TemperedAttention {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [q, k, v] = self.attention.project(x, positions);
        let temperature = positions.floor_divide(self.length).log1p() * self.beta + 1.0;
        let q = q * temperature.unsqueeze(-2).unsqueeze(-1);
        self.attention.mix(&cache.attend_with(&q, &k, &v, &self.attention.options))
    }
}
