//! Rotary position embedding as a layer.

use crate::nn::Module;
use crate::{RopeConfig, Tensor};

/// [`Tensor::rope`] as a layer. It has no weights.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct RotaryEmbedding {
    config: RopeConfig,
}

impl RotaryEmbedding {
    /// A layer that turns by `config`.
    pub fn new(config: RopeConfig) -> Self {
        Self { config }
    }

    /// Turns `[batch, heads, tokens, head_dim]` by `positions`: `[tokens]` or `[batch, tokens]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        x.rope(positions, &self.config)
    }
}
