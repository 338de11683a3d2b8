//! Adam with decoupled weight decay.

use std::sync::Arc;

use super::state::{Moments, Rule, State};
use super::{Optimizer, Update, non_negative};
use crate::{Result, Tensor};

const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];

/// `torch.optim.AdamW`.
#[derive(Clone, Debug)]
#[must_use]
pub struct AdamW {
    state: State,
    betas: [f64; 2],
    eps: f64,
}

impl AdamW {
    /// An optimizer with the learning rate `lr`, and otherwise PyTorch's defaults.
    #[track_caller]
    pub fn new(lr: f64) -> Self {
        Self { state: State::new(lr, 0.01), betas: [0.9, 0.999], eps: 1e-8 }
    }

    /// How slowly the means of the gradient and of its square move. The defaults are 0.9 and 0.999.
    #[track_caller]
    pub fn betas(self, first: f64, second: f64) -> Self {
        let fits = [first, second].iter().all(|beta| (0.0..1.0).contains(beta));
        assert!(fits, "AdamW: the betas {first} and {second} are not both in 0..1");
        Self { betas: [first, second], ..self }
    }

    /// What is added to the divisor. The default is 1e-8.
    #[track_caller]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps: non_negative("eps", eps), ..self }
    }

    /// Each step shrinks a parameter by `lr * decay` of itself. The default is 0.01.
    #[track_caller]
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.state.weight_decay = non_negative("the weight decay", decay);
        self
    }

    /// Decays only the parameters that `filter` accepts, as in `|_, weight| weight.dim() > 1`.
    pub fn decay_only(
        mut self,
        filter: impl Fn(&str, &Tensor) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.state.decays = Arc::new(filter);
        self
    }
}

/// PyTorch's learning rate of 0.001.
impl Default for AdamW {
    fn default() -> Self {
        Self::new(1e-3)
    }
}

impl Optimizer for AdamW {}

impl Rule for AdamW {
    fn state(&self) -> &State {
        &self.state
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    fn initial_moments(&self, parameter: &Tensor) -> Moments {
        MOMENTS.map(|name| (name, parameter.context().zeros(parameter.sizes()))).into()
    }

    fn update(
        &self,
        update: Update<'_>,
        moments: &[(&'static str, Tensor)],
    ) -> Result<(Tensor, Moments)> {
        let Update { parameter, gradient, step, lr, weight_decay, .. } = update;
        let [first, second] = self.betas;
        let (mut mean, mut square) =
            (gradient * (1.0 - first), gradient * (1.0 - second) * gradient);
        if let [(_, old_mean), (_, old_square)] = moments {
            (mean, square) = (old_mean * first + mean, old_square * second + square);
        }
        // The means start from 0. Correcting the scalars for that saves a pass over each tensor.
        let [first_share, second_share] = self.betas.map(|beta| 1.0 - beta.powf(step as f64));
        let root = second_share.sqrt();
        let change = &mean / (square.sqrt() + self.eps * root) * (lr * root / first_share);
        let moments = MOMENTS.into_iter().zip([mean, square]).collect();
        Ok((parameter * (1.0 - lr * weight_decay) - change, moments))
    }
}
