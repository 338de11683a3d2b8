//! SmolLM3: Llama, with no RoPE in every fourth layer.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::{Pairing, Result};
use serde_json::json;

/// For each layer, whether it has RoPE.
const ROPE_LAYERS: &str = "attention.rope_layers";

pub struct SmolLm3;

impl Architecture for SmolLm3 {
    fn names(&self) -> &[&str] {
        &["smollm3"]
    }

    fn model_types(&self) -> &[&str] {
        &["smollm3"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6,
            "tie_word_embeddings": true,
        }));
        let (layers, interval) = (hf.layers()?, hf.get("no_rope_layer_interval")?.unwrap_or(4));
        let mut turns = match hf.get::<Vec<u8>>("no_rope_layers")? {
            Some(flags) if flags.len() < layers => {
                return Err(hf.invalid("no_rope_layers is short"));
            }
            Some(flags) => flags.iter().map(|&flag| flag != 0).collect(),
            None => all_but_every(interval, layers),
        };
        turns.truncate(layers);
        if hf.get("use_sliding_window")? == Some(true) {
            hf.describe_windows(out, hf.layers_of_type("sliding_attention", |at| !turns[at])?)?;
        }
        out.set(ROPE_LAYERS, turns);
        hf.describe_transformer(out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.extension(ROPE_LAYERS, all_but_every(4, config.layers()?));
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.interleave_heads(config.head_dim()?);
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Interleaved);
        Ok(Box::new(Decoder::new(config, |layer| {
            let turns = config.layer_entry(ROPE_LAYERS, layer)?.unwrap_or(true);
            let attention = Attention::new(config, layer, turns.then_some(&rope))?;
            Block::new(config, Box::new(attention), config.feed_forward(layer)?)
        })?))
    }
}

fn all_but_every(interval: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|nth| !nth.is_multiple_of(interval)).collect()
}
