//! Choosing experts for each token.

use crate::nn::{Forward, Linear, Module};
use crate::{Context, Tensor, keepdim};

/// The router of a mixture of experts (MoE): it scores every expert, and keeps the best few.
///
/// By default the scores are a softmax, and those that are kept are scaled to add up to 1. The keys
/// are GGUF's: `ffn_gate_inp`, and `exp_probs_b.bias` for the selection bias.
///
/// ```
/// use ggml_torch::{Context, nn::Router};
///
/// let ctx = Context::cpu()?;
/// let deepseek = Router::new(&ctx, 16, 8, 2).sigmoid().selection_bias(true).groups(2, 1).scale(2.5);
/// let (shares, ids) = deepseek.forward(&ctx.randn((3, 16)));
/// assert_eq!(ids.sizes(), [3, 2]);
/// assert!((shares.sum(..).item::<f32>()? - 3.0 * 2.5).abs() < 1e-5);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct Router {
    /// Gives a logit for each expert.
    #[module(rename = "ffn_gate_inp")]
    pub logits: Linear,
    /// Added to the scores for choosing, but not to the shares.
    #[module(buffer, rename = "exp_probs_b.bias")]
    pub selection_bias: Option<Tensor>,
    used: usize,
    sigmoid: bool,
    normalize: bool,
    scale: Option<f32>,
    /// How many groups there are, and how many of them a token may use.
    groups: Option<[usize; 2]>,
}

impl Router {
    /// A router that sends each token to `used` of `experts`.
    #[track_caller]
    pub fn new(ctx: &Context, dim: usize, experts: usize, used: usize) -> Self {
        assert!((1..=experts).contains(&used), "Router: cannot use {used} of {experts} experts");
        Self {
            logits: Linear::new(ctx, dim, experts).bias(false),
            selection_bias: None,
            used,
            sigmoid: false,
            normalize: true,
            scale: None,
            groups: None,
        }
    }

    /// Whether the logits have a bias. The default is false.
    pub fn bias(self, bias: bool) -> Self {
        Self { logits: self.logits.bias(bias), ..self }
    }

    /// Whether there is a selection bias: transformers' `e_score_correction_bias`.
    pub fn selection_bias(self, bias: bool) -> Self {
        let weight = &self.logits.weight;
        Self { selection_bias: bias.then(|| weight.context().zeros(weight.size(0))), ..self }
    }

    /// Scores each expert by the sigmoid of its logit.
    pub fn sigmoid(self) -> Self {
        Self { sigmoid: true, ..self }
    }

    /// Whether the shares are scaled to add up to 1: transformers' `norm_topk_prob`.
    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    /// Multiplies the shares in the end: transformers' `routed_scaling_factor`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale).filter(|&scale| scale != 1.0), ..self }
    }

    /// Divides the experts into `count` groups, and chooses within the `used` groups whose two best
    /// scores have the highest sum.
    #[track_caller]
    pub fn groups(self, count: usize, used: usize) -> Self {
        let experts = self.logits.weight.size(0);
        let size = experts.checked_div(count).filter(|size| size * count == experts).unwrap_or(0);
        let fits = size >= 2 && used <= count && used * size >= self.used;
        assert!(fits, "Router: {used} of {count} groups do not suit {} of {experts}", self.used);
        Self { groups: Some([count, used]), ..self }
    }

    /// The shares and the numbers of the chosen experts, each `[tokens, used]`. All dimensions of
    /// `x` but the last count as tokens.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> (Tensor, Tensor) {
        // One row for each token keeps every step within what other devices can index.
        let logits = self.logits.forward(&x.unsqueeze(0).flatten(0, -2));
        let scores = if self.sigmoid { logits.sigmoid() } else { logits.softmax(-1) };
        let mut merit = self.selection_bias.as_ref().map_or(scores.clone(), |bias| &scores + bias);
        if let Some([count, used]) = self.groups {
            merit = within_best_groups(&merit, count, used);
        }
        let (_, ids) = merit.topk(self.used, -1);
        let mut shares = scores.gather(-1, &ids);
        if self.normalize {
            let total = shares.sum(keepdim(-1));
            // Sigmoids can all be zero.
            shares /= if self.sigmoid { total + 1e-20 } else { total };
        }
        (self.scale.map(|scale| &shares * scale).unwrap_or(shares), ids)
    }
}

/// `merit`, with minus infinity outside each token's best groups.
#[track_caller]
fn within_best_groups(merit: &Tensor, count: usize, used: usize) -> Tensor {
    let grouped = merit.unflatten(-1, (count, merit.size(-1) / count));
    let (_, best) = grouped.topk(2, -1).0.sum(-1).topk(used, -1);
    let best = best.unsqueeze(-1).expand((-1, -1, grouped.size(-1)));
    let hidden = grouped.full_like(f32::NEG_INFINITY);
    hidden.scatter(1, &best, grouped.gather(1, &best)).view_as(merit)
}
