//! Gemma 3's text model: Gemma 2 with norms on the heads in place of the cap on the scores, and
//! mostly sliding attention.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::{Pairing, Result};
use serde_json::json;

use super::gemma2;

const LAYERS_OF_27B: usize = 62;
/// Records what the queries' norm was multiplied by, for adapters that replace it.
const QUERY_NORM_SCALE: &str = "attention.query_norm_scale";

pub struct Gemma3;

impl Architecture for Gemma3 {
    fn names(&self) -> &[&str] {
        &["gemma3"]
    }

    fn model_types(&self) -> &[&str] {
        &["gemma3_text", "gemma3"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.refuse("attn_logit_softcapping")?;
        hf.assume(json!({
            "max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        }));
        gemma2::describe(hf, out, hf.get("sliding_window_pattern")?.unwrap_or(6))?;
        // GGUF cannot state the scale of the scores, but the queries' norm can carry it.
        let correction = gemma2::query_correction(hf, out, LAYERS_OF_27B)?;
        if correction != 1.0 {
            out.set(QUERY_NORM_SCALE, correction);
        }
        hf.describe_layer_ropes(out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        // Ollama's files leave out the scaling that all the models with this context have.
        let is_from_ollama = config.positive("rope.freq_base")?.is_none()
            || config.optional_count("mm.tokens_per_image")?.is_some();
        if is_from_ollama && config.count("context_length")? >= 131_072 {
            config.assume("rope.scaling.type", "linear");
            config.assume("rope.scaling.factor", 8.0_f32);
        }
        config.rename("rope.global.freq_base", "rope.freq_base");
        config.rename("rope.local.freq_base", "rope.freq_base_swa");
        config.assume("rope.freq_base", 1e6_f32);
        config.assume("rope.freq_base_swa", 1e4_f32);
        gemma2::defaults(config, 6);
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        gemma2::Gemma2.tensors(config, map)?;
        gemma2::add_one(map, &["attn_q_norm", "attn_k_norm"]);
        if let Some(scale) = config.positive(QUERY_NORM_SCALE)? {
            map.rule("attn_q_norm").map(move |weight| weight * scale);
        }
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let full = Rope::new(config)?.paired(Pairing::Halves);
        let sliding = Rope::sliding(config, config.head_dim()?)?.paired(Pairing::Halves);
        gemma2::decoder(config, LAYERS_OF_27B, |layer| {
            let rope = if config.window(layer)?.is_some() { &sliding } else { &full };
            Attention::new(config, layer, Some(rope))?.normalized(config)
        })
    }
}
