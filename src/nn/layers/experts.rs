//! The experts of a mixture, and the layer that joins them with a router.

use std::fmt;
use std::sync::Arc;

use super::linear::initial;
use crate::nn::inspect::trace;
use crate::nn::{Activation, Forward, Module, Router};
use crate::{Context, Tensor};

/// A linear layer for each expert, as one stack.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct ExpertLinear {
    /// `[experts, out_features, in_features]`, of any float or quantized type.
    pub weight: Tensor,
    /// `[experts, out_features]`.
    pub bias: Option<Tensor>,
    /// `[experts]`: multiplies each product, before the bias.
    pub scale: Option<Tensor>,
}

impl ExpertLinear {
    #[track_caller]
    fn new(ctx: &Context, experts: usize, inputs: usize, outputs: usize) -> Self {
        Self { weight: initial(ctx, (experts, outputs, inputs), inputs), bias: None, scale: None }
    }

    /// [`Tensor::expert_linear`], with each chosen expert's scale and bias.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, ids: &Tensor) -> Tensor {
        let mut y = x.expert_linear(&self.weight, ids);
        if let Some(scale) = &self.scale {
            y *= ids.embedding(&scale.unsqueeze(1));
        }
        if let Some(bias) = &self.bias {
            y += ids.embedding(bias);
        }
        y
    }
}

type Gate = dyn Fn(&Tensor, &Tensor) -> Tensor + Send + Sync;

/// A stack of MLPs, each `down(activation(gate(x)) * up(x))`. The keys are GGUF's.
#[derive(Clone, Module)]
#[must_use]
#[non_exhaustive]
pub struct Experts {
    /// Without it, each expert is `down(activation(up(x)))`.
    #[module(rename = "ffn_gate_exps")]
    pub gate: Option<ExpertLinear>,
    /// From `dim` to `hidden_dim`.
    #[module(rename = "ffn_up_exps")]
    pub up: ExpertLinear,
    /// From `hidden_dim` back to `dim`.
    #[module(rename = "ffn_down_exps")]
    pub down: ExpertLinear,
    activation: Activation,
    #[module(skip)]
    own_gate: Option<Arc<Gate>>,
}

impl Experts {
    /// `count` experts with a SiLU gate and no biases.
    #[track_caller]
    pub fn new(ctx: &Context, dim: usize, hidden_dim: usize, count: usize) -> Self {
        Self {
            gate: Some(ExpertLinear::new(ctx, count, dim, hidden_dim)),
            up: ExpertLinear::new(ctx, count, dim, hidden_dim),
            down: ExpertLinear::new(ctx, count, hidden_dim, dim),
            activation: Activation::Silu,
            own_gate: None,
        }
    }

    /// Whether the projections have biases.
    pub fn bias(mut self, bias: bool) -> Self {
        for layer in self.gate.iter_mut().chain([&mut self.up, &mut self.down]) {
            let [count, outputs, inputs] = layer.weight.dims();
            layer.bias = bias.then(|| initial(layer.weight.context(), (count, outputs), inputs));
        }
        self
    }

    /// The activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Joins the two projections by `gate(gate(x), up(x))`, in place of the activation.
    pub fn gate_with(
        self,
        gate: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        Self { own_gate: Some(Arc::new(gate)), ..self }
    }

    /// The sum of the chosen experts' results by their shares, as a [`Router`] gives them.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, (shares, ids): &(Tensor, Tensor)) -> Tensor {
        let rows = x.unsqueeze(0).flatten(0, -2).unsqueeze(1);
        let gate = self.gate.as_ref().map(|gate| gate.forward(&rows, ids));
        let up = self.up.forward(&rows, ids);
        let hidden = match (gate, &self.own_gate) {
            (Some(gate), Some(join)) => join(&gate, &up),
            (Some(gate), None) => self.activation.forward(&gate) * up,
            (None, _) => self.activation.forward(&up),
        };
        (self.down.forward(&hidden, ids) * shares.unsqueeze(-1)).sum(1).view_as(x)
    }
}

impl fmt::Debug for Experts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tree())
    }
}

/// A mixture of experts (MoE): a [`Router`], its [`Experts`], and perhaps a shared expert.
///
/// ```
/// use ggml_torch::nn::{Activation, Experts, FeedForward, Forward, Router, SparseMoe};
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let mut moe = SparseMoe::new(Router::new(&ctx, 16, 8, 2).sigmoid(), Experts::new(&ctx, 16, 32, 8));
/// moe.shared = Some(Box::new(FeedForward::gated(&ctx, 16, 32, Activation::Silu)));
/// assert_eq!(moe.forward(&ctx.randn((2, 5, 16))).sizes(), [2, 5, 16]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Module)]
#[must_use]
#[non_exhaustive]
pub struct SparseMoe {
    /// Chooses the experts.
    #[module(flatten)]
    pub router: Router,
    /// Those that it chooses from.
    #[module(flatten)]
    pub experts: Experts,
    /// Every token goes through it too, and its result is added.
    #[module(flatten)]
    pub shared: Option<Box<dyn Forward>>,
}

impl SparseMoe {
    /// A mixture without a shared expert.
    pub fn new(router: Router, experts: Experts) -> Self {
        Self { router, experts, shared: None }
    }
}

impl Forward for SparseMoe {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let mut y = self.experts.forward(x, &self.router.forward(x));
        if let Some(shared) = &self.shared {
            y += shared.forward_contained(x);
        }
        trace::layer(self, x, y)
    }
}

impl fmt::Debug for SparseMoe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tree())
    }
}
