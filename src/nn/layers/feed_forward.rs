//! A transformer's feed-forward block.

use crate::nn::inspect::trace;
use crate::nn::{Activation, Forward, Linear, Module};
use crate::{Context, Tensor};

/// `down(act(up(x)))`, or with a gate `down(act(gate(x)) * up(x))`.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct FeedForward {
    /// From `dim` to `hidden_dim`, in a gated block.
    pub gate_proj: Option<Linear>,
    /// From `dim` to `hidden_dim`.
    pub up_proj: Linear,
    /// From `hidden_dim` back to `dim`.
    pub down_proj: Linear,
    activation: Activation,
}

impl FeedForward {
    /// A block without a gate, as in BERT and GPT-2. Its projections have biases.
    #[track_caller]
    pub fn new(ctx: &Context, dim: usize, hidden_dim: usize, activation: Activation) -> Self {
        let (up_proj, down_proj) =
            (Linear::new(ctx, dim, hidden_dim), Linear::new(ctx, hidden_dim, dim));
        Self { gate_proj: None, up_proj, down_proj, activation }
    }

    /// A block with a gate, as in Llama. Its projections have biases.
    #[track_caller]
    pub fn gated(ctx: &Context, dim: usize, hidden_dim: usize, activation: Activation) -> Self {
        Self {
            gate_proj: Some(Linear::new(ctx, dim, hidden_dim)),
            ..Self::new(ctx, dim, hidden_dim, activation)
        }
    }

    /// Whether the projections have biases.
    pub fn bias(self, bias: bool) -> Self {
        let gate_proj = self.gate_proj.map(|gate| gate.bias(bias));
        Self {
            gate_proj,
            up_proj: self.up_proj.bias(bias),
            down_proj: self.down_proj.bias(bias),
            ..self
        }
    }
}

impl Forward for FeedForward {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let hidden = match &self.gate_proj {
            Some(gate) => self.activation.forward(&gate.forward(x)) * self.up_proj.forward(x),
            None => self.activation.forward(&self.up_proj.forward(x)),
        };
        trace::layer(self, x, self.down_proj.forward(&hidden))
    }
}
