//! Optimizers with an update rule of the user's.

use super::state::{Moments, Rule, State};
use super::{Optimizer, non_negative};
use crate::{Error, Result, Tensor};

/// How an optimizer of your own moves one parameter. [`CustomOptimizer`] does the rest.
///
/// ```
/// use ggml_torch::optim::{CustomOptimizer, Update, UpdateRule};
/// use ggml_torch::{Result, Tensor};
///
/// struct Adagrad;
///
/// impl UpdateRule for Adagrad {
///     fn initial_state(&self, parameter: &Tensor) -> Vec<(&'static str, Tensor)> {
///         vec![("sum", parameter.zeros_like())]
///     }
///
///     fn update(&self, update: &Update<'_>, state: &mut [Tensor]) -> Result<Tensor> {
///         state[0] += update.gradient.square();
///         Ok(update.parameter - update.gradient / (state[0].sqrt() + 1e-10) * update.lr)
///     }
/// }
///
/// let optimizer = CustomOptimizer::new(Adagrad, 0.01);
/// ```
pub trait UpdateRule {
    /// The tensors to keep for `parameter`, each with its name in a state dict and its first value.
    ///
    /// They may have any shape. The name `step` is taken. By default there are none.
    fn initial_state(&self, parameter: &Tensor) -> Vec<(&'static str, Tensor)> {
        let _ = parameter;
        Vec::new()
    }

    /// Gives the parameter's next value, and replaces its `state`, which keeps its order and shapes.
    ///
    /// It runs under [`no_grad`](crate::no_grad). An error is that of the step, which then changes nothing.
    fn update(&self, update: &Update<'_>, state: &mut [Tensor]) -> Result<Tensor>;
}

/// One step of one parameter, as an [`UpdateRule`] sees it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter's key in its module.
    pub key: &'a str,
    /// Its value.
    pub parameter: &'a Tensor,
    /// Its gradient.
    pub gradient: &'a Tensor,
    /// How often it has been updated, counting this time.
    pub step: usize,
    /// The learning rate of its [group](super::ParamGroup).
    pub lr: f64,
    /// The weight decay of its group, which is for the rule to apply.
    pub weight_decay: f64,
}

/// An [`Optimizer`] from an [`UpdateRule`], with schedules, groups, saving and resuming like the others.
#[derive(Clone, Debug)]
#[must_use]
pub struct CustomOptimizer<R> {
    rule: R,
    state: State,
}

impl<R: UpdateRule> CustomOptimizer<R> {
    /// An optimizer with the learning rate `lr`.
    #[track_caller]
    pub fn new(rule: R, lr: f64) -> Self {
        Self { rule, state: State::new(lr, 0.0) }
    }

    /// What the rule gets as [`Update::weight_decay`]. The default is 0.
    #[track_caller]
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.state.weight_decay = non_negative("the weight decay", decay);
        self
    }

    /// The rule, to change its settings between steps.
    pub fn rule_mut(&mut self) -> &mut R {
        &mut self.rule
    }
}

impl<R: UpdateRule> Optimizer for CustomOptimizer<R> {}

impl<R: UpdateRule> Rule for CustomOptimizer<R> {
    fn state(&self) -> &State {
        &self.state
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    fn initial_moments(&self, parameter: &Tensor) -> Moments {
        self.rule.initial_state(parameter)
    }

    fn update(
        &self,
        update: Update<'_>,
        moments: &[(&'static str, Tensor)],
    ) -> Result<(Tensor, Moments)> {
        let Update { key, parameter, .. } = update;
        let before =
            if moments.is_empty() { self.initial_moments(parameter) } else { moments.to_vec() };
        let (names, mut state): (Vec<_>, Vec<_>) = before.iter().cloned().unzip();
        let is_taken =
            |at: &usize| names[*at] == super::state::STEP || names[..*at].contains(&names[*at]);
        if let Some(at) = (0..names.len()).find(is_taken) {
            let reason = format!("the name {:?} is taken in the state of {key:?}", names[at]);
            return Err(Error::InvalidArgument(reason));
        }
        let value = self.rule.update(&update, &mut state)?;
        let results = before.iter().map(|(name, old)| (*name, old)).zip(&state);
        for ((name, old), new) in results.chain([(("value", parameter), &value)]) {
            new.check_context(parameter.context())?;
            if new.sizes() != old.sizes() {
                let (new, old) = (new.sizes(), old.sizes());
                return Err(Error::Shape(format!(
                    "the update rule changed the {name} of {key:?} from shape {old:?} to {new:?}"
                )));
            }
        }
        // Loading gives these dtypes, and a resumed run must go on alike.
        let kept = before
            .iter()
            .zip(state)
            .map(|((name, old), new)| (*name, new.to(old.dtype()).detach()));
        Ok((value.float().detach(), kept.collect()))
    }
}
