//! The losses that compare each element with its own target.

use super::promote::common_sizes;
use super::{Reduction, Scalar, Tensor};

/// The options of the binary cross-entropies, such as [`Tensor::binary_cross_entropy_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BceOptions {
    weight: Option<Tensor>,
    pos_weight: Option<Tensor>,
    reduction: Reduction,
}

impl BceOptions {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// A weight for each element, which broadcasts to the input.
    pub fn weight(self, weight: &Tensor) -> Self {
        Self { weight: Some(weight.clone()), ..self }
    }

    /// A weight for the positive targets alone, which broadcasts likewise. It is only for logits.
    pub fn pos_weight(self, weight: &Tensor) -> Self {
        Self { pos_weight: Some(weight.clone()), ..self }
    }

    /// How the losses are combined. The default is their mean.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    #[track_caller]
    fn check(&self, op: &str, input: &Tensor, target: &Tensor) {
        let (own, given) = (input.sizes(), target.sizes());
        assert!(own == given, "{op}: a target of shape {given:?} for an input of {own:?}");
        for weight in self.weight.iter().chain(&self.pos_weight) {
            let (fits, sizes) = (weight.layout().broadcast(own).is_some(), weight.sizes());
            assert!(fits, "{op}: weights of shape {sizes:?} for an input of {own:?}");
        }
    }

    #[track_caller]
    fn combine(&self, losses: Tensor) -> Tensor {
        match &self.weight {
            Some(weight) => (losses * weight).reduced(self.reduction),
            None => losses.reduced(self.reduction),
        }
    }
}

impl Tensor {
    /// The mean binary cross-entropy of these probabilities, against a `target` of the same shape.
    ///
    /// As in PyTorch, a logarithm is at least -100. A probability outside `[0, 1]` gives NaN.
    #[track_caller]
    pub fn binary_cross_entropy(&self, target: &Self) -> Self {
        self.binary_cross_entropy_with(target, &BceOptions::new())
    }

    /// [`binary_cross_entropy`](Self::binary_cross_entropy) with weights or another reduction.
    #[track_caller]
    pub fn binary_cross_entropy_with(&self, target: &Self, options: &BceOptions) -> Self {
        const OP: &str = "binary_cross_entropy";
        options.check(OP, self, target);
        assert!(options.pos_weight.is_none(), "{OP}: pos_weight is only for logits");
        let (x, target) = (self.floats_only(OP), target.float());
        let losses =
            (&target - 1.0) * (-&x).log1p().clamp_min(-100.0) - &target * x.log().clamp_min(-100.0);
        options.combine(losses.derived_by([&x, &target], |g, _, [x, target]| {
            [g * (x - target) / ((1.0 - x) * x).clamp_min(1e-12), -g * (x / (1.0 - x)).log()]
        }))
    }

    /// [`binary_cross_entropy`](Self::binary_cross_entropy) of the sigmoid of these logits, computed
    /// without overflow.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(&self, target: &Self) -> Self {
        self.binary_cross_entropy_with_logits_with(target, &BceOptions::new())
    }

    /// [`binary_cross_entropy_with_logits`](Self::binary_cross_entropy_with_logits) with weights or
    /// another reduction.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits_with(
        &self,
        target: &Self,
        options: &BceOptions,
    ) -> Self {
        const OP: &str = "binary_cross_entropy_with_logits";
        options.check(OP, self, target);
        let (x, target) = (self.floats_only(OP), target.float());
        let mut positive = x.logsigmoid();
        if let Some(weight) = &options.pos_weight {
            positive *= (weight - 1.0) * &target + 1.0;
        }
        options.combine((1.0 - target) * x - positive)
    }

    /// The mean of the absolute differences from `target`.
    #[track_caller]
    pub fn l1_loss(&self, target: &Self) -> Self {
        self.l1_loss_with(target, Reduction::Mean)
    }

    /// The absolute differences from `target`, combined by `reduction`.
    #[track_caller]
    pub fn l1_loss_with(&self, target: &Self, reduction: Reduction) -> Self {
        self.errors("l1_loss", target).abs().reduced(reduction)
    }

    /// [`l1_loss`](Self::l1_loss), less a half, and rounded to a parabola for differences below 1.
    #[track_caller]
    pub fn smooth_l1_loss(&self, target: &Self) -> Self {
        self.smooth_l1_loss_with(target, 1, Reduction::Mean)
    }

    /// [`smooth_l1_loss`](Self::smooth_l1_loss) with the parabola reaching to `beta`.
    #[track_caller]
    pub fn smooth_l1_loss_with(
        &self,
        target: &Self,
        beta: impl Scalar,
        reduction: Reduction,
    ) -> Self {
        let (errors, beta) = (self.errors("smooth_l1_loss", target), beta.number().to_f64());
        assert!(beta >= 0.0, "smooth_l1_loss: beta is {beta}, but must be 0 or more");
        if beta == 0.0 { errors.abs() } else { errors.huber(beta) / beta }.reduced(reduction)
    }

    /// The mean of half the squared differences from `target`, which grow in a line from 1 on.
    #[track_caller]
    pub fn huber_loss(&self, target: &Self) -> Self {
        self.huber_loss_with(target, 1, Reduction::Mean)
    }

    /// [`huber_loss`](Self::huber_loss) with the line starting at `delta`.
    #[track_caller]
    pub fn huber_loss_with(&self, target: &Self, delta: impl Scalar, reduction: Reduction) -> Self {
        let delta = delta.number().to_f64();
        assert!(delta > 0.0, "huber_loss: delta is {delta}, but must be positive");
        self.errors("huber_loss", target).huber(delta).reduced(reduction)
    }

    #[track_caller]
    fn huber(&self, delta: f64) -> Self {
        let size = self.abs();
        let losses = size.lt(delta).if_else(self * 0.5 * self, (&size - 0.5 * delta) * delta);
        losses.derived_by([self], move |g, _, [errors]| [g * errors.clamp(-delta, delta)])
    }

    /// The Kullback-Leibler divergence of the probabilities `target` from these log-probabilities.
    ///
    /// [`Reduction::BatchMean`] gives the divergence of a batch's average member.
    #[track_caller]
    pub fn kl_div(&self, target: &Self, reduction: Reduction) -> Self {
        common_sizes("kl_div", self.sizes(), target.sizes());
        let (x, target) = (self.floats_only("kl_div"), target.floats_only("kl_div"));
        let entropy = target.eq(0.0).if_else(0.0, &target * target.log());
        (entropy - target * x).reduced(reduction)
    }

    /// [`kl_div`](Self::kl_div) with `log_target=True`: `target` holds log-probabilities too.
    #[track_caller]
    pub fn kl_div_log_target(&self, target: &Self, reduction: Reduction) -> Self {
        let errors = self.floats_only("kl_div").errors("kl_div", &target.floats_only("kl_div"));
        (target.exp() * -errors).reduced(reduction)
    }

    #[track_caller]
    fn errors(&self, op: &str, target: &Self) -> Self {
        self.float().broadcast(&common_sizes(op, self.sizes(), target.sizes())) - target
    }
}
