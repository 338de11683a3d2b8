//! The RoPE settings of a GGUF file, which lie in both keys and tensors.

use super::Weights;
use super::config::MAX_CONTEXT;
use super::keys::Keys;
use crate::{Context, Error, Pairing, Result, RopeConfig, Yarn};

/// The tensors that hold a divisor for each frequency.
pub(super) const FACTORS: &str = "rope_freqs.weight";
pub(super) const SHORT_FACTORS: &str = "rope_factors_short.weight";
pub(super) const LONG_FACTORS: &str = "rope_factors_long.weight";

const USUAL_BASE: f32 = 10_000.0;

#[derive(Clone, Default)]
pub(in crate::model) struct Rope {
    dims: usize,
    base: f32,
    local_base: f32,
    linear: Option<f32>,
    yarn: Option<Yarn>,
    magnitude: Option<f32>,
    factors: Option<Vec<f32>>,
    /// The length past which other factors apply, and those.
    long: Option<(usize, Vec<f32>)>,
}

impl Rope {
    pub(super) fn new(
        ctx: &Context,
        keys: &Keys,
        weights: &Weights,
        architecture: &str,
        head_dim: usize,
        context_length: usize,
    ) -> Result<Self> {
        let dims = keys.count("rope.dimension_count", Some(head_dim), head_dim)?;
        if !dims.is_multiple_of(2) {
            return Err(keys.invalid("rope.dimension_count", format!("is {dims}, which is odd")));
        }
        let factors = |name| weights.get(name).map(|_| read_factors(ctx, weights, name, dims / 2));
        let original = "rope.scaling.original_context_length";
        let original = match keys.get(original)? {
            None | Some(0_usize) => context_length,
            Some(_) => keys.count(original, None, MAX_CONTEXT)?,
        };
        let mut rope = Self {
            dims,
            base: keys.positive("rope.freq_base")?.unwrap_or(USUAL_BASE),
            local_base: keys.positive("rope.freq_base_swa")?.unwrap_or(USUAL_BASE),
            magnitude: keys.positive("rope.scaling.attn_factor")?,
            factors: factors(FACTORS).transpose()?,
            ..Self::default()
        };
        if let Some(long) = factors(LONG_FACTORS).transpose()? {
            if architecture != "phi3" {
                let why = format!("LongRoPE is supported for phi3, but not for {architecture}");
                return Err(Error::Unsupported(why));
            }
            rope.factors = Some(read_factors(ctx, weights, SHORT_FACTORS, dims / 2)?);
            rope.long = Some((original, long));
        }

        let factor = keys.positive("rope.scaling.factor")?.or(keys.positive("rope.scale_linear")?);
        match keys.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => {}
            "longrope" if rope.long.is_some() => {}
            "linear" => rope.linear = factor,
            "yarn" => rope.stretch(keys, factor.unwrap_or(1.0), original)?,
            other => return Err(unsupported_scaling(other)),
        }
        Ok(rope)
    }

    fn stretch(&mut self, keys: &Keys, factor: f32, original: usize) -> Result<()> {
        let fast = keys.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0);
        let slow = keys.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0);
        let truncate = keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true);
        self.yarn = Some(Yarn::new(factor, original).betas(fast, slow).truncate(truncate));
        let own = keys.positive("rope.scaling.yarn_attn_factor")?;
        let own = own.unwrap_or(yarn_magnitude(factor, 1.0));
        self.magnitude = Some(own * self.magnitude.unwrap_or(1.0));
        Ok(())
    }

    pub fn paired(&self, pairing: Pairing) -> RopeConfig {
        let rope = RopeConfig::new(pairing, self.dims, self.base);
        let rope = self.factors.as_deref().into_iter().fold(rope, RopeConfig::frequency_factors);
        let rope = self.linear.into_iter().fold(rope, RopeConfig::linear);
        let rope = self.yarn.into_iter().fold(rope, RopeConfig::yarn);
        self.magnitude.into_iter().fold(rope, RopeConfig::magnitude)
    }

    /// The settings of Gemma 3's sliding layers, which are never scaled.
    pub fn local(&self) -> Self {
        Self { dims: self.dims, base: self.local_base, ..Self::default() }
    }

    /// The settings for a sequence that is longer than [`short_length`](Self::short_length).
    pub fn long(&self) -> Self {
        let factors = self.long.as_ref().map(|(_, factors)| factors).or(self.factors.as_ref());
        Self { factors: factors.cloned(), ..self.clone() }
    }

    pub fn short_length(&self) -> Option<usize> {
        self.long.as_ref().map(|(length, _)| *length)
    }

    /// Whether the tensor `key` went into these settings.
    pub fn reads(&self, key: &str) -> bool {
        match self.long {
            Some(_) => key == SHORT_FACTORS || key == LONG_FACTORS,
            None => key == FACTORS && self.factors.is_some(),
        }
    }
}

/// What YaRN multiplies queries and keys by, unless a configuration says otherwise.
pub(super) fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

pub(super) fn unsupported_scaling(name: &str) -> Error {
    Error::Unsupported(format!("RoPE scaling of the type {name:?} is not supported"))
}

fn read_factors(ctx: &Context, weights: &Weights, name: &str, pairs: usize) -> Result<Vec<f32>> {
    let invalid = || Error::Config(format!("{name} must hold {pairs} positive numbers"));
    let weight =
        weights.get(name).filter(|weight| weight.sizes() == [pairs]).ok_or_else(invalid)?;
    let factors: Vec<f32> = weight.load(ctx)?.to_vec()?;
    let is_usable = factors.iter().all(|&factor| factor > 0.0 && factor.is_finite());
    if is_usable { Ok(factors) } else { Err(invalid()) }
}
