//! Mixtral's mixture of experts, as one layer.

use super::linear::initial;
use crate::nn::inspect::trace;
use crate::nn::{Activation, Forward, Linear, Module};
use crate::{Context, Tensor};

/// Gated feed-forward blocks, of which a router chooses a few for each token, as in Mixtral.
///
/// The experts' weights are stacked, and the keys are GGUF's: `ffn_gate_inp.weight` for the router,
/// `ffn_gate_exps.weight`, `ffn_up_exps.weight` and `ffn_down_exps.weight`. Any other
/// mixture is a [`SparseMoe`](super::SparseMoe), which has the same keys.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct MixtureOfExperts {
    /// Scores each expert.
    #[module(rename = "ffn_gate_inp")]
    pub router: Linear,
    /// `[experts, hidden_dim, dim]`.
    #[module(rename = "ffn_gate_exps.weight")]
    pub gate: Tensor,
    /// `[experts, hidden_dim, dim]`.
    #[module(rename = "ffn_up_exps.weight")]
    pub up: Tensor,
    /// `[experts, dim, hidden_dim]`.
    #[module(rename = "ffn_down_exps.weight")]
    pub down: Tensor,
    used: usize,
    normalize: bool,
    activation: Activation,
}

impl MixtureOfExperts {
    /// A layer that sends each token to `used` of its `experts`.
    #[track_caller]
    pub fn new(ctx: &Context, dim: usize, hidden_dim: usize, experts: usize, used: usize) -> Self {
        assert!(
            (1..=experts).contains(&used),
            "MixtureOfExperts: cannot use {used} of {experts} experts"
        );
        Self {
            router: Linear::new(ctx, dim, experts).bias(false),
            gate: initial(ctx, (experts, hidden_dim, dim), dim),
            up: initial(ctx, (experts, hidden_dim, dim), dim),
            down: initial(ctx, (experts, dim, hidden_dim), hidden_dim),
            used,
            normalize: true,
            activation: Activation::Silu,
        }
    }

    /// Whether the chosen experts' shares are scaled to add up to 1. The default is true.
    ///
    /// This is transformers' `norm_topk_prob`.
    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    /// The activation of the gate. The default is SiLU.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

impl Forward for MixtureOfExperts {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        // One row for each token keeps every step within what other devices can index.
        let rows = x.unsqueeze(0).flatten(0, -2);
        let (mut shares, ids) = self.router.forward(&rows).softmax(-1).topk(self.used, -1);
        if self.normalize {
            shares = &shares / shares.sum(crate::keepdim(-1));
        }
        let rows = rows.unsqueeze(1);
        let gate = self.activation.forward(&rows.expert_linear(&self.gate, &ids));
        let outputs = (gate * rows.expert_linear(&self.up, &ids)).expert_linear(&self.down, &ids);
        trace::layer(self, x, (outputs * shares.unsqueeze(-1)).sum(1).view_as(x))
    }
}
