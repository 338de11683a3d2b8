//! The RoPE settings of a GGUF file, which lie in both keys and tensors.

use crate::model::loading::{GgufConfig, LONG_ROPE_FACTORS, ROPE_FACTORS, SHORT_ROPE_FACTORS};
use crate::{Error, Pairing, Result, RopeConfig, Yarn};

const USUAL_BASE: f32 = 10_000.0;

/// A checkpoint's RoPE settings: the keys below `rope`, and the tensors of frequency factors.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rope {
    dims: usize,
    base: f32,
    linear: Option<f32>,
    /// With its factor.
    yarn: Option<(Yarn, f32)>,
    magnitude: f32,
    factors: Option<Vec<f32>>,
}

impl Rope {
    /// The settings for heads of [`GgufConfig::head_dim`].
    pub fn new(config: &GgufConfig) -> Result<Self> {
        Self::for_heads_of(config, config.head_dim()?)
    }

    /// The settings for heads of `head_dim`.
    pub fn for_heads_of(config: &GgufConfig, head_dim: usize) -> Result<Self> {
        if config.has(LONG_ROPE_FACTORS) {
            let why = format!("LongRoPE is not supported for {}", config.name());
            return Err(Error::Unsupported(why));
        }
        Self::read(config, head_dim, ROPE_FACTORS)
    }

    /// For LongRoPE: the settings for a short sequence, its greatest length, and those for a longer
    /// one. `None` if the checkpoint has no long factors.
    pub fn short_and_long(config: &GgufConfig) -> Result<Option<(Self, usize, Self)>> {
        if !config.has(LONG_ROPE_FACTORS) {
            return Ok(None);
        }
        let read = |factors| Self::read(config, config.head_dim()?, factors);
        Ok(Some((read(SHORT_ROPE_FACTORS)?, original_context(config)?, read(LONG_ROPE_FACTORS)?)))
    }

    /// For sliding layers with heads of `head_dim`, which are never scaled: `rope.freq_base_swa`,
    /// or else the base of the other layers.
    pub fn sliding(config: &GgufConfig, head_dim: usize) -> Result<Self> {
        const OWN_DIMS: &str = "rope.dimension_count_swa";
        let has_own = config.optional_count(OWN_DIMS)?.is_some();
        let dims = dims(config, if has_own { OWN_DIMS } else { "rope.dimension_count" }, head_dim)?;
        let base = config.positive("rope.freq_base_swa")?.or(config.positive("rope.freq_base")?);
        Ok(Self::plain(dims, base))
    }

    fn plain(dims: usize, base: Option<f32>) -> Self {
        let base = base.unwrap_or(USUAL_BASE);
        Self { dims, base, linear: None, yarn: None, magnitude: 1.0, factors: None }
    }

    fn read(config: &GgufConfig, head_dim: usize, factors: &str) -> Result<Self> {
        let dims = dims(config, "rope.dimension_count", head_dim)?;
        let mut rope = Self::plain(dims, config.positive("rope.freq_base")?);
        rope.magnitude = config.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        if config.has(factors) || factors != ROPE_FACTORS {
            rope.factors = Some(read_factors(config, factors, dims / 2)?);
        }
        let factor = config.positive("rope.scaling.factor")?;
        let factor = factor.or(config.positive("rope.scale_linear")?);
        let original = original_context(config)?;
        let fast = config.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0);
        let slow = config.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0);
        let truncate = config.get("rope.scaling.yarn_truncate")?.unwrap_or(true);
        match config.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" | "default" | "" => {}
            "longrope" if factors != ROPE_FACTORS => {}
            "linear" => rope.linear = factor,
            "yarn" => {
                let factor = factor.unwrap_or(1.0);
                let yarn = Yarn::new(factor, original).betas(fast, slow).truncate(truncate);
                rope.yarn = Some((yarn, factor));
                rope.magnitude *= yarn_mscale(factor, 1.0);
            }
            other => {
                let why = format!("RoPE scaling of the type {other:?} is not supported");
                return Err(Error::Unsupported(why));
            }
        }
        Ok(rope)
    }

    /// The settings for weights that are laid out for `pairing`.
    pub fn paired(&self, pairing: Pairing) -> RopeConfig {
        let mut rope = RopeConfig::new(pairing, self.dims, self.base);
        if let Some(factors) = &self.factors {
            rope = rope.frequency_factors(factors);
        }
        if let Some(factor) = self.linear {
            rope = rope.linear(factor);
        }
        if let Some((yarn, _)) = self.yarn {
            rope = rope.yarn(yarn);
        }
        rope.magnitude(self.magnitude)
    }

    /// What the turned elements are multiplied by.
    pub fn magnitude(&self) -> f32 {
        self.magnitude
    }

    /// YaRN's `1 + weight * ln(factor) / 10`, or 1 without YaRN.
    pub fn mscale(&self, weight: f32) -> f32 {
        self.yarn.map_or(1.0, |(_, factor)| yarn_mscale(factor, weight))
    }
}

pub(in crate::model) fn yarn_mscale(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

fn dims(config: &GgufConfig, key: &str, head_dim: usize) -> Result<usize> {
    match config.get(key)?.unwrap_or(head_dim) {
        dims if (2..=head_dim).contains(&dims) && dims.is_multiple_of(2) => Ok(dims),
        dims => Err(config.invalid(key, format!("is {dims}, not even and from 2 to {head_dim}"))),
    }
}

fn original_context(config: &GgufConfig) -> Result<usize> {
    let original = config.optional_count("rope.scaling.original_context_length")?;
    original.map_or_else(|| config.count("context_length"), Ok)
}

fn read_factors(config: &GgufConfig, key: &str, pairs: usize) -> Result<Vec<f32>> {
    let invalid = || Error::Config(format!("{key} must hold {pairs} positive numbers"));
    let weight = config.weights.get(key).filter(|weight| weight.sizes() == Some(vec![pairs]));
    let factors: Vec<f32> = weight.ok_or_else(invalid)?.load(config.context(), key)?.to_vec()?;
    config.ignore(&[key]);
    let is_usable = factors.iter().all(|&factor| factor > 0.0 && factor.is_finite());
    if is_usable { Ok(factors) } else { Err(invalid()) }
}
