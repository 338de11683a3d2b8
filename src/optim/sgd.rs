//! Stochastic gradient descent.

use std::sync::Arc;

use super::state::{Moments, Rule, State};
use super::{Optimizer, Update, non_negative};
use crate::{Result, Tensor};

const MOMENT: &str = "momentum_buffer";

/// `torch.optim.SGD`.
#[derive(Clone, Debug)]
#[must_use]
pub struct SGD {
    state: State,
    momentum: f64,
    dampening: f64,
    nesterov: bool,
}

impl SGD {
    /// Plain descent with the learning rate `lr`.
    #[track_caller]
    pub fn new(lr: f64) -> Self {
        Self { state: State::new(lr, 0.0), momentum: 0.0, dampening: 0.0, nesterov: false }
    }

    /// The share of the last step's direction that is kept. The default is 0.
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum: non_negative("the momentum", momentum), ..self }
    }

    /// The share of each later gradient that is left out of the momentum. The default is 0.
    #[track_caller]
    pub fn dampening(self, dampening: f64) -> Self {
        Self { dampening: non_negative("the dampening", dampening), ..self }
    }

    /// Whether to look one step ahead along the momentum. The default is false.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds `decay` times each parameter to its gradient. The default is 0.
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
impl Default for SGD {
    fn default() -> Self {
        Self::new(1e-3)
    }
}

impl Optimizer for SGD {}

impl Rule for SGD {
    fn state(&self) -> &State {
        &self.state
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    fn initial_moments(&self, parameter: &Tensor) -> Moments {
        let zeros = || (MOMENT, parameter.context().zeros(parameter.sizes()));
        Vec::from_iter((self.momentum != 0.0).then(zeros))
    }

    fn update(
        &self,
        update: Update<'_>,
        moments: &[(&'static str, Tensor)],
    ) -> Result<(Tensor, Moments)> {
        let Update { parameter, gradient, lr, weight_decay, .. } = update;
        let gradient = if weight_decay == 0.0 {
            gradient.clone()
        } else {
            gradient + parameter * weight_decay
        };
        if self.momentum == 0.0 {
            return Ok((parameter - gradient * lr, Vec::new()));
        }
        let velocity = match moments {
            [(_, old)] => old * self.momentum + &gradient * (1.0 - self.dampening),
            _ => gradient.clone(),
        };
        let direction =
            if self.nesterov { gradient + &velocity * self.momentum } else { velocity.clone() };
        Ok((parameter - direction * lr, vec![(MOMENT, velocity)]))
    }
}
