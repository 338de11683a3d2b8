//! Choosing the next token from a row of logits.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use super::constraint::Forkable;
use super::logits::{self, Scored};
use crate::{Error, Result};

/// Changes the logits before each token is chosen. Closures of this signature implement it.
pub trait LogitsProcessor: Send + Sync {
    /// `tokens` is the sequence so far, prompt included, with any
    /// [`SoftTokens`](crate::model::SoftTokens). A logit of -inf forbids its token.
    fn process(&self, tokens: &[u32], logits: &mut [f32]);
}

impl<F: Fn(&[u32], &mut [f32]) + Send + Sync> LogitsProcessor for F {
    fn process(&self, tokens: &[u32], logits: &mut [f32]) {
        self(tokens, logits);
    }
}

impl fmt::Debug for dyn LogitsProcessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LogitsProcessor")
    }
}

/// How the next token is chosen. The steps run in llama.cpp's order: processors, penalties,
/// top-k, top-p, min-p, temperature. Mirostat takes the place of top-k, top-p and min-p.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repeat_last_n: usize,
    repeat_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    mirostat: u8,
    mirostat_tau: f32,
    mirostat_eta: f32,
    seed: Option<u64>,
    processors: Vec<Arc<dyn LogitsProcessor>>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $name: $type) -> Self {
            Self { $name, ..self }
        }
    )*};
}
pub(super) use setters;

impl Sampling {
    /// Always the likeliest token, and of equals the first. This is temperature 0.
    pub fn greedy() -> Self {
        Self::random().temperature(0.0)
    }

    /// llama.cpp's defaults: temperature 0.8, top-k 40, top-p 0.95, min-p 0.05 and no penalties.
    pub fn random() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_last_n: 64,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            mirostat: 0,
            mirostat_tau: 5.0,
            mirostat_eta: 0.1,
            seed: None,
            processors: Vec::new(),
        }
    }

    setters! {
        /// Divides the logits. 0 or less is greedy.
        temperature: f32,
        /// Keeps this many of the likeliest tokens. 0 keeps all.
        top_k: usize,
        /// Keeps the fewest tokens whose probabilities add up to this. 1 keeps all.
        top_p: f32,
        /// Keeps the tokens whose probability is at least this share of the highest. 0 keeps all.
        min_p: f32,
        /// How many of the latest tokens, prompt included, the penalties count. The default is 64.
        repeat_last_n: usize,
        /// Divides a recent token's logit if it is positive, and multiplies it if not. 1 is none.
        repeat_penalty: f32,
        /// Is taken from a token's logit for each time that it occurred recently.
        frequency_penalty: f32,
        /// Is taken from a token's logit once if it occurred recently.
        presence_penalty: f32,
        /// The version of Mirostat to use, 1 or 2. The default, 0, is none.
        mirostat: u8,
        /// The surprise for each token, in bits, that Mirostat aims at. The default is 5.
        mirostat_tau: f32,
        /// Mirostat's learning rate. The default is 0.1.
        mirostat_eta: f32,
    }

    /// Makes the draws repeatable. Without a seed each generation differs.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Adds a processor, which runs after those added before.
    pub fn processor(mut self, processor: impl LogitsProcessor + 'static) -> Self {
        self.processors.push(Arc::new(processor));
        self
    }

    fn check(&self) -> Result<()> {
        let (share, any, positive) = (0.0..=1.0, f32::MIN..=f32::MAX, f32::MIN_POSITIVE..=f32::MAX);
        let settings = [
            ("temperature", self.temperature, &any, "finite"),
            ("top-p", self.top_p, &share, "from 0 to 1"),
            ("min-p", self.min_p, &share, "from 0 to 1"),
            ("the repeat penalty", self.repeat_penalty, &positive, "above 0"),
            ("the frequency penalty", self.frequency_penalty, &any, "finite"),
            ("the presence penalty", self.presence_penalty, &any, "finite"),
            ("Mirostat's version", self.mirostat.into(), &(0.0..=2.0), "0, 1 or 2"),
            ("Mirostat's target entropy", self.mirostat_tau, &(0.0..=f32::MAX), "0 or more"),
            ("Mirostat's learning rate", self.mirostat_eta, &(0.0..=f32::MAX), "0 or more"),
        ];
        match settings.iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, rule)) => {
                Err(Error::InvalidArgument(format!("{name} must be {rule}, not {value}")))
            }
            None => Ok(()),
        }
    }

    /// The logits after the processors and the penalties.
    fn adjusted<'a>(&self, tokens: &[u32], logits: &'a [f32]) -> Cow<'a, [f32]> {
        let mut logits = Cow::Borrowed(logits);
        for processor in &self.processors {
            processor.process(tokens, logits.to_mut());
        }
        if (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) != (1.0, 0.0, 0.0) {
            let mut recent = tokens[tokens.len().saturating_sub(self.repeat_last_n)..].to_vec();
            recent.sort_unstable();
            for repeats in recent.chunk_by(u32::eq) {
                let Some(logit) = logits.to_mut().get_mut(repeats[0] as usize) else { break };
                *logit *=
                    if *logit > 0.0 { self.repeat_penalty.recip() } else { self.repeat_penalty };
                *logit -= repeats.len() as f32 * self.frequency_penalty + self.presence_penalty;
            }
        }
        logits
    }

    /// The tokens that top-k, top-p and min-p leave, best first.
    fn shortlist(&self, logits: &[f32], max: f32) -> Vec<Scored> {
        let floor = max + self.min_p.ln();
        let weight = |logit: f32| f64::from((logit - max).exp());
        // Top-p counts the probability of all that top-k left, whatever min-p removes afterwards.
        let (mut kept, total) = if self.top_k == 0 {
            let total = logits.iter().copied().map(weight).sum::<f64>();
            // All the tokens below this together weigh less than top-p discards.
            let slight = (f64::from(1.0 - self.top_p) * total / logits.len() as f64).ln() as f32;
            (logits::top(logits, usize::MAX, floor.max(max + slight.min(0.0))), total)
        } else {
            let kept = logits::top(logits, self.top_k, f32::MIN);
            let total = kept.iter().map(|&(_, logit)| weight(logit)).sum();
            (kept, total)
        };
        if self.top_p < 1.0 {
            let mut missing = f64::from(self.top_p) * total;
            let reaches = kept.iter().position(|&(_, logit)| {
                missing -= weight(logit);
                missing <= 0.0
            });
            kept.truncate(reaches.map_or(kept.len(), |last| last + 1));
        }
        kept.retain(|&(_, logit)| logit >= floor);
        kept
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self::greedy()
    }
}

/// Chooses the tokens of one sequence, for a decoding loop of your own.
///
/// ```
/// use ggml_torch::model::{Sampler, Sampling};
///
/// let mut sampler = Sampler::new(&Sampling::random().top_k(2).seed(1))?;
/// assert_ne!(sampler.sample(&[], &[1.0, 0.5, 2.0])?, 1);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    rng: Pcg64,
    /// The most surprise that Mirostat allows, in bits.
    mu: f64,
}

impl Sampler {
    /// It fails if a setting is out of range.
    pub fn new(settings: &Sampling) -> Result<Self> {
        settings.check()?;
        let rng = settings.seed.map_or_else(Pcg64::from_os_rng, Pcg64::seed_from_u64);
        Ok(Self { settings: settings.clone(), rng, mu: 2.0 * f64::from(settings.mirostat_tau) })
    }

    /// The token to follow `tokens`, which the penalties and processors look at.
    pub fn sample(&mut self, tokens: &[u32], logits: &[f32]) -> Result<u32> {
        self.sample_within(tokens, logits, None)
    }

    pub(super) fn sample_within(
        &mut self,
        tokens: &[u32],
        logits: &[f32],
        constraint: Option<&mut Box<dyn Forkable>>,
    ) -> Result<u32> {
        let mut logits = self.settings.adjusted(tokens, logits);
        let mut drawn = self.draw(&logits)?;
        if let Some(constraint) = constraint
            && !constraint.surely_allows(drawn.0)
        {
            constraint.mask(logits.to_mut())?;
            drawn = self.draw(&logits)?;
        }
        let ((token, surprise), Sampling { mirostat_tau: tau, mirostat_eta: eta, .. }) =
            (drawn, &self.settings);
        self.mu -= f64::from(*eta) * (surprise - f64::from(*tau));
        Ok(token)
    }

    pub(super) fn for_beams(settings: &Sampling) -> Result<Self> {
        if settings.mirostat != 0 {
            return Err(Error::InvalidArgument("Mirostat cannot be used in a beam search".into()));
        }
        Self::new(settings)
    }

    /// The tokens that may follow a beam, among them its `count` best, with their log-probabilities.
    ///
    /// Each has noise, to add before the best of all the beams' are taken. Gumbel noise makes that
    /// a draw without replacement.
    pub(super) fn continuations(
        &mut self,
        tokens: &[u32],
        logits: &[f32],
        constraint: Option<&mut Box<dyn Forkable>>,
        count: usize,
    ) -> Result<Vec<(Scored, f64)>> {
        let excess = logits::log_sum_exp(logits)?;
        let log_probs = Vec::from_iter(logits.iter().map(|logit| logit - excess));
        let mut log_probs = self.settings.adjusted(tokens, &log_probs);
        constraint.map_or(Ok(()), |constraint| constraint.mask(log_probs.to_mut()))?;
        // A dead end is this beam's alone.
        if log_probs.iter().all(|&log_prob| log_prob == f32::NEG_INFINITY) {
            return Ok(Vec::new());
        }
        let ((_, max), temperature) = (logits::best(&log_probs)?, self.settings.temperature);
        if temperature <= 0.0 {
            let best = logits::top(&log_probs, count, f32::MIN);
            return Ok(best.into_iter().map(|scored| (scored, 0.0)).collect());
        }
        let noisy = |(token, log_prob): Scored| {
            ((token, log_prob / temperature), -(-self.rng.random::<f64>().ln()).ln())
        };
        Ok(self.settings.shortlist(&log_probs, max).into_iter().map(noisy).collect())
    }

    /// A token, and its surprise in bits.
    fn draw(&mut self, logits: &[f32]) -> Result<(u32, f64)> {
        let (best, max) = logits::best(logits)?;
        let temperature = f64::from(self.settings.temperature);
        if temperature <= 0.0 {
            return Ok((best, 0.0));
        }
        let weight = |logit: f32| (f64::from(logit - max) / temperature).exp();
        let candidates = match self.settings.mirostat {
            0 => self.settings.shortlist(logits, max),
            1 => logits::top(logits, self.zipf_count(logits), f32::MIN),
            _ => {
                let total: f64 = logits.iter().copied().map(weight).sum();
                let below_max = temperature * (total.ln() - self.mu * std::f64::consts::LN_2);
                logits::top(logits, usize::MAX, max + below_max.min(0.0) as f32)
            }
        };

        let total: f64 = candidates.iter().map(|&(_, logit)| weight(logit)).sum();
        let mut left = self.rng.random::<f64>() * total;
        let drawn = candidates.into_iter().find(|&(_, logit)| {
            left -= weight(logit);
            left < 0.0
        });
        let (token, logit) = drawn.unwrap_or((best, max));
        Ok((token, -(weight(logit) / total).log2()))
    }

    /// Mirostat 1: how many tokens give the wanted surprise, if probabilities follow Zipf's law.
    fn zipf_count(&self, logits: &[f32]) -> usize {
        const FITTED: usize = 100;
        let (mut products, mut squares) = (0.0, 0.0);
        for (pair, rank) in logits::top(logits, FITTED, f32::MIN).windows(2).zip(1..) {
            let step = (f64::from(rank + 1) / f64::from(rank)).ln();
            products += step * f64::from((pair[0].1 - pair[1].1) / self.settings.temperature);
            squares += step * step;
        }
        let exponent = products / squares;
        let excess = exponent - 1.0;
        let count = excess * self.mu.exp2() / (1.0 - (logits.len() as f64).powf(-excess));
        (count.powf(exponent.recip()) as usize).max(1)
    }
}

#[cfg(test)]
mod tests;
