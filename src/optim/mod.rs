//! Optimizers and learning-rate schedules.
//!
//! ```
//! use ggml_torch::nn::{Forward, Linear, Module};
//! use ggml_torch::optim::{AdamW, Optimizer};
//!
//! let ctx = ggml_torch::Context::cpu()?;
//! let x = ctx.tensor(&[0.0, 1.0, 2.0], (3, 1))?;
//! let y = &x * 2.0 + 1.0;
//!
//! let mut model = Linear::new(&ctx, 1, 1);
//! model.requires_grad_(true);
//! let mut optimizer = AdamW::new(0.1).weight_decay(0.0);
//! for _ in 0..300 {
//!     let loss = (model.forward(&x) - &y).pow(2).mean(..);
//!     optimizer.step(&mut model, &loss.backward()?)?;
//! }
//! assert!((model.weight.item::<f32>()? - 2.0).abs() < 0.01);
//! # Ok::<(), ggml_torch::Error>(())
//! ```

mod adamw;
mod custom;
mod group;
mod schedule;
mod sgd;
mod state;
mod warnings;

pub use adamw::AdamW;
pub use custom::{CustomOptimizer, Update, UpdateRule};
pub use group::ParamGroup;
pub use schedule::Schedule;
pub use sgd::SGD;

use self::state::Rule;
use crate::nn::{Module, StateDict};
use crate::{Gradients, Result};

/// What [`SGD`], [`AdamW`] and a [`CustomOptimizer`] have in common.
///
/// An optimizer knows parameters by their keys, so give it the same module at every step. For
/// other differences than a [`ParamGroup`] has, give each part of a model an optimizer of its own.
pub trait Optimizer: Rule {
    /// Replaces each parameter of `module` that has a gradient with its next value.
    ///
    /// One run computes the loss, the gradients and the update. After an error, the module and the
    /// optimizer are unchanged. It is an error if no parameter has a gradient, as happens when
    /// `grads` were used for an earlier step.
    ///
    /// A parameter's first step warns if it has no gradient and was never frozen. The warning goes to
    /// the `log` crate, or to stderr if logging is off.
    fn step(&mut self, module: &mut dyn Module, grads: &Gradients) -> Result<()> {
        state::step(self, module, grads)
    }

    /// Adds a parameter group. A parameter takes each setting from the first of its groups that has
    /// it, and otherwise from the optimizer. The first step warns of a group that holds nothing.
    #[must_use]
    fn param_group(mut self, group: ParamGroup) -> Self
    where
        Self: Sized,
    {
        self.state_mut().groups.push(group);
        self
    }

    /// The learning rate.
    fn lr(&self) -> f64 {
        self.state().lr
    }

    /// Sets the learning rate for the steps that follow.
    #[track_caller]
    fn set_lr(&mut self, lr: f64) {
        self.state_mut().lr = non_negative("the learning rate", lr);
    }

    /// The number of steps so far, counting those before a resumed run.
    fn steps(&self) -> usize {
        self.state().steps()
    }

    /// What the optimizer has learnt about each parameter, under keys like `fc.weight.exp_avg`.
    ///
    /// Settings, such as the learning rate, are not part of it.
    fn state_dict(&self) -> StateDict {
        state::save(self)
    }

    /// Resumes from a [`state_dict`](Self::state_dict) that was made for `module`.
    ///
    /// On any missing, unexpected or misshapen key the optimizer is left unchanged, and
    /// [`Error::StateDict`](crate::Error::StateDict) lists them all.
    fn load_state_dict(&mut self, module: &dyn Module, state: &StateDict) -> Result<()> {
        state::load(self, module, state)
    }
}

#[track_caller]
fn non_negative(name: &str, value: f64) -> f64 {
    assert!(value >= 0.0 && value.is_finite(), "{name} is {value}, but must be 0 or more");
    value
}
