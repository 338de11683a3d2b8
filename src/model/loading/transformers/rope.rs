//! `rope_parameters`, or the older `rope_theta` and `rope_scaling`, as GGUF keys and tensors.

use serde::Deserialize;

use super::settings::{Description, Settings};
use crate::model::loading::Weights;
use crate::model::loading::config::MAX_HEAD_DIM;
use crate::model::loading::rope::{
    FACTORS, LONG_FACTORS, SHORT_FACTORS, unsupported_scaling, yarn_magnitude,
};
use crate::{Error, Pairing, Result, RopeConfig};

#[derive(Default, Deserialize)]
pub(super) struct RopeSettings {
    /// Gemma 3 has settings for each kind of layer.
    full_attention: Option<Box<RopeSettings>>,
    sliding_attention: Option<Box<RopeSettings>>,

    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f32>,
    original_max_position_embeddings: Option<usize>,
    attention_factor: Option<f32>,

    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
}

impl RopeSettings {
    fn kind(&self) -> &str {
        match self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default") {
            // What the first Phi-3 checkpoints called it.
            "su" | "yarn" if self.long_factor.is_some() => "longrope",
            kind => kind,
        }
    }
}

pub(super) fn describe(
    model: &Settings,
    out: &mut Description,
    weights: &mut Weights,
) -> Result<()> {
    let plain = RopeSettings::default();
    let all = model.rope_parameters.as_ref().unwrap_or(&plain);
    let rope = all.full_attention.as_deref().unwrap_or(all);
    let base = rope.rope_theta.unwrap_or(model.rope_theta);
    if !(base > 0.0 && base.is_finite()) {
        return Err(Error::Config(format!("config.json: rope_theta is {base}")));
    }
    out.set("rope.freq_base", base);
    if model.architecture == "gemma3" {
        let local = all.sliding_attention.as_deref().unwrap_or(&plain);
        if local.kind() != "default" {
            return Err(unsupported("RoPE scaling in sliding layers"));
        }
        out.set("rope.freq_base_swa", local.rope_theta.unwrap_or(model.rope_local_base_freq));
    } else if all.full_attention.is_some() || all.sliding_attention.is_some() {
        return Err(unsupported("rope_parameters for each kind of layer"));
    }

    let share = rope.partial_rotary_factor.or(model.partial_rotary_factor).unwrap_or(1.0);
    if share != 1.0 && model.architecture != "phi3" {
        return Err(unsupported("partial_rotary_factor, outside Phi-3,"));
    }
    let dims = (model.head_dim() as f64 * share) as usize;
    if !(2..=MAX_HEAD_DIM).contains(&dims) || !dims.is_multiple_of(2) {
        return Err(Error::Config(format!("config.json: RoPE cannot turn heads of {dims}")));
    }
    out.count("rope.dimension_count", dims);

    let original = model.original_max_position_embeddings.or(rope.original_max_position_embeddings);
    let original = original.unwrap_or(model.max_position_embeddings);
    let growth = rope.factor.unwrap_or(model.max_position_embeddings as f32 / original as f32);
    match rope.kind() {
        "default" => {}
        "linear" => {
            out.set("rope.scaling.type", "linear");
            out.set("rope.scaling.factor", required(rope.factor, "factor")?);
        }
        "llama3" => {
            let plain = RopeConfig::new(Pairing::Halves, dims, base);
            let low = required(rope.low_freq_factor, "low_freq_factor")?;
            let high = required(rope.high_freq_factor, "high_freq_factor")?;
            let slow = plain.clone().llama3(required(rope.factor, "factor")?, low, high, original);
            let pairs = plain.frequencies().iter().zip(slow.frequencies());
            weights.add_values(FACTORS, pairs.map(|(plain, slow)| plain / slow).collect());
        }
        "yarn" => describe_yarn(rope, growth, original, out),
        "longrope" => {
            weights.add_values(LONG_FACTORS, required(rope.long_factor.clone(), "long_factor")?);
            weights.add_values(SHORT_FACTORS, required(rope.short_factor.clone(), "short_factor")?);
            let usual = (1.0 + growth.max(1.0).ln() / (original as f32).ln()).sqrt();
            out.count("rope.scaling.original_context_length", original);
            out.set("rope.scaling.attn_factor", rope.attention_factor.unwrap_or(usual));
        }
        other => return Err(unsupported_scaling(other)),
    }
    Ok(())
}

fn describe_yarn(rope: &RopeSettings, factor: f32, original: usize, out: &mut Description) {
    out.set("rope.scaling.type", "yarn");
    out.set("rope.scaling.factor", factor);
    out.count("rope.scaling.original_context_length", original);
    let weights = rope.mscale.zip(rope.mscale_all_dim).filter(|&(a, b)| a != 0.0 && b != 0.0);
    let ratio = weights.map(|(a, b)| yarn_magnitude(factor, a) / yarn_magnitude(factor, b));
    if let Some(magnitude) = rope.attention_factor.or(ratio) {
        // The key multiplies the usual magnitude, where transformers replaces it.
        out.set("rope.scaling.attn_factor", magnitude / yarn_magnitude(factor, 1.0));
    }
    if let Some(fast) = rope.beta_fast.filter(|&fast| fast != 32.0) {
        out.set("rope.scaling.yarn_beta_fast", fast);
    }
    if let Some(slow) = rope.beta_slow.filter(|&slow| slow != 1.0) {
        out.set("rope.scaling.yarn_beta_slow", slow);
    }
    if rope.truncate == Some(false) {
        out.set("rope.scaling.yarn_truncate", false);
    }
}

fn required<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| Error::Config(format!("config.json: the RoPE scaling has no {key:?}")))
}

fn unsupported(what: &str) -> Error {
    Error::Unsupported(format!("config.json: {what} is not supported"))
}
