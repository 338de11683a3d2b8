//! Gemma 2: norms on both sides of each sublayer, and soft caps on the scores and the logits.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{Forward, LayerCache, Module, RMSNorm};
use ggml_torch::{Pairing, Result, Tensor};
use serde_json::json;

/// No key states what the scores are scaled by. llama.cpp knows the one model where it is not the
/// head size by its number of layers.
const LAYERS_OF_27B: usize = 46;

pub struct Gemma2;

impl Architecture for Gemma2 {
    fn names(&self) -> &[&str] {
        &["gemma2"]
    }

    fn model_types(&self) -> &[&str] {
        &["gemma2"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "max_position_embeddings": 8192, "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        }));
        describe(hf, out, 2)?;
        hf.describe_rope(out, hf.head_dim()?)?;
        out.set("attn_logit_softcapping", hf.get("attn_logit_softcapping")?.unwrap_or(0.0_f32));
        out.assume("final_logit_softcapping", 0.0_f32);
        // RoPE multiplies queries and keys alike, so it can carry any other scale of the scores.
        let correction = query_correction(hf, out, LAYERS_OF_27B)?;
        if correction != 1.0 {
            let magnitude = out.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
            out.set("rope.scaling.attn_factor", magnitude * correction.sqrt());
        }
        Ok(())
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.assume("attention.sliding_window", 4096_u32);
        for (key, cap) in [("attn_logit_softcapping", 50_f32), ("final_logit_softcapping", 30.0)] {
            config.assume(key, cap);
            if config.positive(key)?.is_none() {
                config.caveat(format!("llama.cpp cannot run Gemma 2 without {key}"));
            }
        }
        defaults(config, 2);
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&NORMS);
        add_one(map, &["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]);
        add_one(map, &["output_norm"]);
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Halves);
        decoder(config, LAYERS_OF_27B, |layer| {
            let mut attention = Attention::new(config, layer, Some(&rope))?;
            if let Some(cap) = config.positive("attn_logit_softcapping")? {
                attention.options = attention.options.soft_cap(cap);
            }
            Ok(attention)
        })
    }
}

pub(super) const NORMS: [(&str, &str); 3] = [
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

/// For norms that multiply by one plus their weight.
pub(super) fn add_one(map: &mut TensorMap, norms: &[&str]) {
    norms.iter().for_each(|norm| _ = map.rule(norm).map(|weight| weight + 1.0));
}

/// All but RoPE, where the last layer of every `period` sees everything.
pub(super) fn describe(hf: &mut HfConfig, out: &mut GgufConfig, period: usize) -> Result<()> {
    hf.assume(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": true,
    }));
    hf.describe_sizes(out)?;
    hf.describe_attention(out)?;
    if let Some(cap) = hf.get::<f32>("final_logit_softcapping")? {
        out.set("final_logit_softcapping", cap);
    }
    let slides = |layer: usize| !(layer + 1).is_multiple_of(period);
    hf.describe_windows(out, hf.layers_of_type("sliding_attention", slides)?)
}

pub(super) fn defaults(config: &mut GgufConfig, period: u32) {
    config.assume("attention.layer_norm_rms_epsilon", 1e-6_f32);
    config.assume("attention.sliding_window_pattern", period);
    config.extension("hidden_activation", "gelu_pytorch_tanh");
    config.llama_cpp_follows(&["attention.sliding_window"]);
}

/// What llama.cpp divides the scores by the root of.
fn query_size(config: &GgufConfig, layers_of_27b: usize) -> Result<f32> {
    let share = (config.width()? / config.heads(0)?.0).max(1);
    Ok(if config.layers()? == layers_of_27b { share } else { config.head_dim()? } as f32)
}

/// What the scores must be multiplied by besides, to follow `query_pre_attn_scalar`.
pub(super) fn query_correction(
    hf: &HfConfig,
    out: &GgufConfig,
    layers_of_27b: usize,
) -> Result<f32> {
    let stated: f32 = hf.require("query_pre_attn_scalar")?;
    if !(stated > 0.0 && stated.is_finite()) {
        return Err(hf.invalid("query_pre_attn_scalar is not a positive number"));
    }
    Ok((query_size(out, layers_of_27b)? / stated).sqrt())
}

pub(super) fn decoder(
    config: &GgufConfig,
    layers_of_27b: usize,
    attention: impl Fn(usize) -> Result<Attention>,
) -> Result<Box<dyn CausalLm>> {
    let usual_scale = query_size(config, layers_of_27b)?.sqrt().recip();
    let (scale, width) =
        (config.positive("attention.scale")?.unwrap_or(usual_scale), config.width()?);
    let decoder = Decoder::new(config, |layer| {
        let mut attention = attention(layer)?;
        attention.options = attention.options.scale(scale);
        Ok(SandwichBlock {
            attn_norm: config.rms_norm(width)?,
            attention,
            post_attention_norm: config.rms_norm(width)?,
            ffn_norm: config.rms_norm(width)?,
            mlp: Mlp::new(config, layer)?,
            post_ffw_norm: config.rms_norm(width)?,
        })
    })?;
    let cap = config.positive("final_logit_softcapping")?;
    Ok(Box::new(decoder.embedding_scale(Some((width as f32).sqrt())).logit_cap(cap)))
}

#[derive(Module)]
struct SandwichBlock {
    attn_norm: RMSNorm,
    #[module(flatten)]
    attention: Attention,
    post_attention_norm: RMSNorm,
    ffn_norm: RMSNorm,
    #[module(flatten)]
    mlp: Mlp,
    post_ffw_norm: RMSNorm,
}

impl Layer for SandwichBlock {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let mixed = self.attention.forward(&self.attn_norm.forward(x), positions, cache);
        let x = x + self.post_attention_norm.forward(&mixed);
        &x + self.post_ffw_norm.forward(&self.mlp.forward(&self.ffn_norm.forward(&x)))
    }
}
