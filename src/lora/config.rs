//! The settings of new adapters.

use crate::{Error, Result};

/// Which layers [`add`](super::add) adapts, and how. The names and defaults are PEFT's.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LoraConfig {
    pub(super) rank: usize,
    pub(super) targets: Vec<String>,
    pub(super) alpha: f32,
    pub(super) dropout: f32,
}

impl LoraConfig {
    /// Adapters of `rank` for the `Linear` layers that `target_modules` name.
    ///
    /// A target is the last parts of the path of a layer, or of a module above it, such as
    /// `attn_q` or `blk.3`. Within a part, `*` stands for any text, as in `ffn_*`.
    pub fn new(rank: usize, target_modules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let targets = target_modules.into_iter().map(Into::into).collect();
        Self { rank, targets, alpha: 8.0, dropout: 0.0 }
    }

    /// An adapter's result is multiplied by `alpha / rank`. The default is 8.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// The dropout on an adapter's input. The default is 0.
    pub fn dropout(self, p: f32) -> Self {
        Self { dropout: p, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        const MAX_RANK: usize = 1 << 16;
        let Self { rank, targets, alpha, dropout } = self;
        let reason = if !(1..=MAX_RANK).contains(rank) {
            format!("the rank is {rank}, not from 1 to {MAX_RANK}")
        } else if !(*alpha > 0.0 && alpha.is_finite()) {
            format!("alpha is {alpha}, not a positive number")
        } else if !(0.0..=1.0).contains(dropout) {
            format!("the dropout is {dropout}, not a probability")
        } else if targets.is_empty() || targets.iter().any(String::is_empty) {
            format!("the targets {targets:?} do not all name layers")
        } else {
            return Ok(());
        };
        Err(Error::InvalidArgument(format!("LoRA: {reason}")))
    }
}
