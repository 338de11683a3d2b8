//! `rope_parameters`, or the older `rope_theta` and `rope_scaling`, as GGUF keys and tensors.

use serde::Deserialize;

use super::gguf_config::limit_of;
use super::hf_config::unsupported;
use super::{GgufConfig, HfConfig, LONG_ROPE_FACTORS, ROPE_FACTORS, SHORT_ROPE_FACTORS};
use crate::model::blocks::yarn_mscale;
use crate::{Pairing, Result, RopeConfig};

/// What GGUF divides a frequency by to stop it.
const NEVER_TURNS: f32 = 1e30;

#[derive(Default, Deserialize)]
struct Parameters {
    full_attention: Option<Box<Parameters>>,
    sliding_attention: Option<Box<Parameters>>,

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

impl Parameters {
    fn kind(&self) -> &str {
        match self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default") {
            // Its first spellings.
            "su" | "yarn" if self.long_factor.is_some() => "longrope",
            // Text has the same position on each of the axes.
            "mrope" => "default",
            kind => kind,
        }
    }
}

impl HfConfig {
    /// The part of a head that `partial_rotary_factor` turns.
    pub fn rotary_dims(&self) -> Result<usize> {
        Ok((self.head_dim()? as f64 * self.rotary_share(&self.rope_parameters()?)?) as usize)
    }

    /// RoPE on the first `dims` elements of each head, with linear, YaRN, Llama 3, LongRoPE or
    /// proportional scaling. A `partial_rotary_factor` that gives other `dims` is refused.
    pub fn describe_rope(&self, out: &mut GgufConfig, dims: usize) -> Result<()> {
        let rope = self.rope_parameters()?;
        if rope.full_attention.is_some() || rope.sliding_attention.is_some() {
            return Err(unsupported("rope_parameters for each kind of layer"));
        }
        self.describe_one_rope(out, &rope, dims)
    }

    /// RoPE on whole heads, which is scaled in the full layers alone. The sliding ones have a base
    /// of their own: that in their `rope_parameters`, or `rope_local_base_freq`, or `rope_theta`.
    pub fn describe_layer_ropes(&self, out: &mut GgufConfig) -> Result<()> {
        let (all, plain) = (self.rope_parameters()?, Parameters::default());
        let sliding = all.sliding_attention.as_deref().unwrap_or(&plain);
        if sliding.kind() != "default" || sliding.partial_rotary_factor.is_some_and(|x| x != 1.0) {
            return Err(unsupported("scaled or partial RoPE in sliding layers"));
        }
        let base = sliding.rope_theta.or(self.get("rope_local_base_freq")?).or(all.rope_theta);
        out.set("rope.freq_base_swa", self.rope_theta(base)?);
        self.describe_one_rope(out, all.full_attention.as_deref().unwrap_or(&all), self.head_dim()?)
    }

    fn rope_parameters(&self) -> Result<Parameters> {
        Ok(self.get("rope_parameters")?.unwrap_or_default())
    }

    fn rotary_share(&self, rope: &Parameters) -> Result<f64> {
        Ok(rope.partial_rotary_factor.or(self.get("partial_rotary_factor")?).unwrap_or(1.0))
    }

    fn rope_theta(&self, stated: Option<f32>) -> Result<f32> {
        let base = stated.or(self.get("rope_theta")?).unwrap_or(1e4);
        if base > 0.0 && base.is_finite() {
            return Ok(base);
        }
        Err(self.invalid(format!("rope_theta is {base}")))
    }

    fn describe_one_rope(
        &self,
        out: &mut GgufConfig,
        rope: &Parameters,
        dims: usize,
    ) -> Result<()> {
        let turned = (self.head_dim()? as f64 * self.rotary_share(rope)?) as usize;
        if turned != dims && rope.kind() != "proportional" {
            return Err(unsupported("partial_rotary_factor, in this architecture,"));
        }
        if !(2..=limit_of("attention.key_length")).contains(&dims) || !dims.is_multiple_of(2) {
            return Err(self.invalid(format!("RoPE cannot turn heads of {dims}")));
        }
        let base = self.rope_theta(rope.rope_theta)?;
        out.set("rope.freq_base", base);
        out.set_count("rope.dimension_count", dims);

        let context = self.context_length()?;
        let original = self.get("original_max_position_embeddings")?;
        let original = original.or(rope.original_max_position_embeddings).unwrap_or(context);
        let growth = rope.factor.unwrap_or(context as f32 / original as f32);
        let missing = |key: &str| self.invalid(format!("the RoPE scaling has no {key:?}"));
        match rope.kind() {
            "default" => {}
            "linear" => {
                out.set("rope.scaling.type", "linear");
                out.set("rope.scaling.factor", rope.factor.ok_or_else(|| missing("factor"))?);
            }
            "llama3" => {
                let low = rope.low_freq_factor.ok_or_else(|| missing("low_freq_factor"))?;
                let high = rope.high_freq_factor.ok_or_else(|| missing("high_freq_factor"))?;
                let factor = rope.factor.ok_or_else(|| missing("factor"))?;
                let plain = RopeConfig::new(Pairing::Halves, dims, base);
                let slow = plain.clone().llama3(factor, low, high, original);
                let pairs = plain.frequencies().iter().zip(slow.frequencies());
                out.weights.add_values(ROPE_FACTORS, pairs.map(|(a, b)| a / b).collect());
            }
            "proportional" => {
                let factor = rope.factor.unwrap_or(1.0);
                let divisor = |pair| if pair < turned / 2 { factor } else { NEVER_TURNS };
                out.weights.add_values(ROPE_FACTORS, (0..dims / 2).map(divisor).collect());
            }
            "yarn" => describe_yarn(rope, growth, original, out),
            "longrope" => {
                let long = rope.long_factor.clone().ok_or_else(|| missing("long_factor"))?;
                let short = rope.short_factor.clone().ok_or_else(|| missing("short_factor"))?;
                out.weights.add_values(LONG_ROPE_FACTORS, long);
                out.weights.add_values(SHORT_ROPE_FACTORS, short);
                let usual = (1.0 + growth.max(1.0).ln() / (original as f32).ln()).sqrt();
                out.set_count("rope.scaling.original_context_length", original);
                out.set("rope.scaling.attn_factor", rope.attention_factor.unwrap_or(usual));
            }
            other => return Err(unsupported(&format!("RoPE scaling of the type {other:?}"))),
        }
        Ok(())
    }
}

fn describe_yarn(rope: &Parameters, factor: f32, original: usize, out: &mut GgufConfig) {
    out.set("rope.scaling.type", "yarn");
    out.set("rope.scaling.factor", factor);
    out.set_count("rope.scaling.original_context_length", original);
    let weights = rope.mscale.zip(rope.mscale_all_dim).filter(|&(a, b)| a != 0.0 && b != 0.0);
    let ratio = weights.map(|(a, b)| yarn_mscale(factor, a) / yarn_mscale(factor, b));
    if let Some(magnitude) = rope.attention_factor.or(ratio) {
        // The key multiplies the usual magnitude, where transformers replaces it.
        out.set("rope.scaling.attn_factor", magnitude / yarn_mscale(factor, 1.0));
    }
    out.set("rope.scaling.yarn_beta_fast", rope.beta_fast.unwrap_or(32.0));
    out.set("rope.scaling.yarn_beta_slow", rope.beta_slow.unwrap_or(1.0));
    out.set("rope.scaling.yarn_truncate", rope.truncate.unwrap_or(true));
}
