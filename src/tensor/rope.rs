//! Rotary position embedding.

use std::f32::consts::TAU;

use super::Tensor;
use crate::DType;
use crate::graph::{Op, Rotation};

/// Which two elements of a head are turned together. Weights work with only one of the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// Neighbours, as in Meta's Llama code, GPT-J, and GGUF files of the `llama` architecture.
    Interleaved,
    /// Element `i` of each half, as in transformers' `rotate_half`.
    Halves,
}

/// The frequencies of [`Tensor::rope`], and how they are stretched for longer contexts.
///
/// Each scaling method changes the frequencies as they stand, so they can be combined.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct RopeConfig {
    rotation: Rotation,
    base: f32,
}

/// The settings of [`RopeConfig::yarn`], with transformers' defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Yarn {
    factor: f32,
    original_context: usize,
    beta_fast: f32,
    beta_slow: f32,
    truncate: bool,
}

impl Yarn {
    /// Stretches a context of `original_context` tokens by `factor`.
    pub fn new(factor: f32, original_context: usize) -> Self {
        Self { factor, original_context, beta_fast: 32.0, beta_slow: 1.0, truncate: true }
    }

    /// Pairs that turn more than `fast` times in the original context are left alone, and those
    /// that turn fewer than `slow` times are stretched fully. The defaults are 32 and 1.
    pub fn betas(self, fast: f32, slow: f32) -> Self {
        Self { beta_fast: fast, beta_slow: slow, ..self }
    }

    /// Whether those two limits are rounded outwards to whole pairs. The default is true.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }
}

impl RopeConfig {
    /// Turns the first `dims` elements of each head, pair `i` by `position / base^(2i / dims)`.
    ///
    /// `dims` is even. With fewer than the head has, the rest pass through unchanged.
    #[track_caller]
    pub fn new(pairing: Pairing, dims: usize, base: f32) -> Self {
        assert!(
            dims.is_multiple_of(2),
            "RopeConfig: cannot pair an odd number of elements, {dims}"
        );
        assert!(base > 0.0, "RopeConfig: the base is {base}, but must be positive");
        super::must(crate::fallible::probe(dims.saturating_mul(size_of::<f32>())));
        let frequencies =
            (0..dims).step_by(2).map(|i| base.powf(i as f32 / dims as f32).recip()).collect();
        Self {
            rotation: Rotation { frequencies, magnitude: 1.0, halves: pairing == Pairing::Halves },
            base,
        }
    }

    /// Divides every position by `factor`.
    pub fn linear(self, factor: f32) -> Self {
        self.map(|_, frequency| frequency / factor)
    }

    /// Divides each pair's frequency by its factor, as GGUF's `rope_freqs.weight` and LongRoPE do.
    #[track_caller]
    pub fn frequency_factors(self, factors: &[f32]) -> Self {
        let pairs = self.rotation.frequencies.len();
        assert!(
            factors.len() == pairs,
            "RopeConfig: {} factors were given for {pairs} pairs",
            factors.len()
        );
        self.map(|pair, frequency| frequency / factors[pair])
    }

    /// Turns only the first `share` of the pairs, at the frequencies that they have among all of
    /// them: transformers' `proportional` type.
    pub fn proportional(self, share: f32) -> Self {
        let turned = (share * self.rotation.frequencies.len() as f32) as usize;
        self.map(|pair, frequency| if pair < turned { frequency } else { 0.0 })
    }

    /// Llama 3's scaling: pairs that turn fewer than `low` times in the original context are
    /// slowed by `factor`, those that turn more than `high` times are not, and the rest in part.
    pub fn llama3(self, factor: f32, low: f32, high: f32, original_context: usize) -> Self {
        self.map(|_, frequency| {
            let turns = original_context as f32 * frequency / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            frequency * kept + frequency / factor * (1.0 - kept)
        })
    }

    /// YaRN scaling. It also sets the [`magnitude`](Self::magnitude) to `1 + ln(factor) / 10`.
    pub fn yarn(self, yarn: Yarn) -> Self {
        let dims = 2.0 * self.rotation.frequencies.len() as f32;
        let pair_with = |turns: f32| {
            dims * (yarn.original_context as f32 / (turns * TAU)).ln() / (2.0 * self.base.ln())
        };
        let (mut low, mut high) = (pair_with(yarn.beta_fast), pair_with(yarn.beta_slow));
        if yarn.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dims - 1.0));
        let span = if high == low { 0.001 } else { high - low };
        let stretched = self.map(|pair, frequency| {
            let share = ((pair as f32 - low) / span).clamp(0.0, 1.0);
            frequency / yarn.factor * share + frequency * (1.0 - share)
        });
        stretched.magnitude(1.0 + 0.1 * yarn.factor.max(1.0).ln())
    }

    /// Multiplies the turned elements by `magnitude`: transformers' `attention_factor`.
    pub fn magnitude(mut self, magnitude: f32) -> Self {
        self.rotation.magnitude = magnitude;
        self
    }

    /// The angle that each pair turns by from one position to the next: transformers' `inv_freq`.
    pub fn frequencies(&self) -> &[f32] {
        &self.rotation.frequencies
    }

    fn map(mut self, change: impl Fn(usize, f32) -> f32) -> Self {
        let frequencies = self.rotation.frequencies.iter().enumerate();
        self.rotation.frequencies =
            frequencies.map(|(pair, &frequency)| change(pair, frequency)).collect();
        self
    }
}

impl Tensor {
    /// Rotary position embedding of `[batch, heads, tokens, head_dim]`.
    ///
    /// `positions` holds integers and is `[tokens]` or `[batch, tokens]`. The batch, and then the
    /// heads, may be left out of `self`.
    ///
    /// ```
    /// use ggml_torch::{Context, Pairing, RopeConfig};
    ///
    /// let ctx = Context::cpu()?;
    /// let rope = RopeConfig::new(Pairing::Halves, 2, 10_000.0);
    /// let turned = ctx.tensor(&[1.0, 0.0], (1, 2))?.rope(&ctx.arange(1..2), &rope);
    /// assert_eq!(turned.to_vec::<f32>()?, [1f32.cos(), 1f32.sin()]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn rope(&self, positions: &Self, config: &RopeConfig) -> Self {
        let (own, rotated) = (self.sizes(), 2 * config.frequencies().len());
        assert!(
            matches!(own.len(), 2..=4),
            "rope: expected 2 to 4 dimensions, but the shape is {own:?}"
        );
        assert!(rotated <= self.size(-1), "rope: cannot turn {rotated} elements of shape {own:?}");
        let dtype = positions.dtype();
        assert!(
            matches!(dtype, DType::I32 | DType::I64),
            "rope: positions are {dtype}, not integers"
        );
        let x = self.floats_only("rope").broadcast(&[&[1; 2][own.len() - 2..], own].concat());
        let [batch, _, tokens, _] = x.dims();
        let fitted = positions
            .layout()
            .broadcast(&[batch, tokens])
            .filter(|_| positions.sizes().last() == Some(&tokens));
        let Some(layout) = fitted else {
            panic!("rope: positions of shape {:?} do not fit shape {own:?}", positions.sizes());
        };
        if rotated == 0 {
            return x.reshaped(own);
        }
        // Projections lie token by token in memory, and so does the result.
        let x = x.transpose(1, 2).contiguous_rows();
        let op = Op::Rope(config.rotation.clone());
        Self::apply(op, DType::F32, x.sizes(), &[&x, &positions.with_layout(layout)])
            .transpose(1, 2)
            .reshaped(own)
    }
}
