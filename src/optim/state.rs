//! What an optimizer remembers of each parameter, and the step that all optimizers share.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;

use super::warnings::Warnings;
use crate::nn::{Module, StateDict, slots};
use crate::{Context, Error, Gradients, LoadReport, Result, Tensor, no_grad};

/// The key of a parameter's count of updates.
const STEP: &str = "step";

/// An update rule. Outside the crate it cannot be named, which seals `Optimizer`.
pub trait Rule {
    fn state(&self) -> &State;

    fn state_mut(&mut self) -> &mut State;

    /// PyTorch's names for the tensors that are kept beside each parameter.
    fn moment_names(&self) -> &'static [&'static str];

    /// The parameter's next value and moments.
    fn update(&self, update: Update<'_>) -> (Tensor, Vec<Tensor>);
}

pub struct Update<'a> {
    pub parameter: &'a Tensor,
    pub gradient: &'a Tensor,
    /// Empty at first.
    pub moments: &'a [Tensor],
    /// Counts this update too.
    pub step: usize,
    pub weight_decay: f64,
}

type Filter = dyn Fn(&str, &Tensor) -> bool + Send + Sync;

#[derive(Clone)]
pub struct State {
    pub lr: f64,
    pub weight_decay: f64,
    pub decays: Arc<Filter>,
    history: IndexMap<String, History>,
    warnings: Warnings,
}

#[derive(Clone)]
struct History {
    context: Context,
    steps: usize,
    moments: Vec<Tensor>,
}

impl State {
    #[track_caller]
    pub fn new(lr: f64, weight_decay: f64) -> Self {
        let lr = super::non_negative("the learning rate", lr);
        let (history, warnings) = (IndexMap::new(), Warnings::default());
        Self { lr, weight_decay, decays: Arc::new(|_, _| true), history, warnings }
    }

    pub fn steps(&self) -> usize {
        self.history.values().map(|history| history.steps).max().unwrap_or(0)
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State")
            .field("lr", &self.lr)
            .field("weight_decay", &self.weight_decay)
            .field("steps", &self.steps())
            .finish_non_exhaustive()
    }
}

pub fn step(
    rule: &mut (impl Rule + ?Sized),
    module: &mut dyn Module,
    grads: &Gradients,
) -> Result<()> {
    let (mut values, mut histories) = (IndexMap::new(), Vec::new());
    let parameters = module.named_parameters();
    for (key, parameter) in &parameters {
        if parameter.requires_grad() && !parameter.is_leaf() {
            return Err(Error::InvalidArgument(format!(
                "the parameter {key:?} was computed from another: make it a leaf with requires_grad_"
            )));
        }
        let Some(gradient) = grads.get(parameter) else { continue };
        let state = rule.state();
        let (steps, moments) =
            state.history.get(key).map_or((0, &[][..]), |old| (old.steps, &old.moments));
        if let Some(moment) = moments.iter().find(|moment| moment.sizes() != parameter.sizes()) {
            let (now, before) = (parameter.sizes(), moment.sizes());
            return Err(Error::Shape(format!(
                "the parameter {key:?} has shape {now:?}, but had {before:?} at the last step"
            )));
        }
        moments.iter().try_for_each(|moment| moment.check_context(parameter.context()))?;
        let weight_decay = if (state.decays)(key, parameter) { state.weight_decay } else { 0.0 };
        let update = Update { parameter, gradient, moments, step: steps + 1, weight_decay };
        let (value, moments) = no_grad(|| rule.update(update));
        values.insert(parameter.identity(), value);
        let context = parameter.context().clone();
        histories.push((key.clone(), History { context, steps: steps + 1, moments }));
    }
    if values.is_empty() {
        let reason = "no parameter of the module has a gradient: each step needs a new backward()";
        return Err(Error::InvalidArgument(reason.into()));
    }

    rule.state_mut().warnings.check(module, &parameters, grads);

    let moments = histories.iter().flat_map(|(_, history)| &history.moments);
    grads.eval_with(values.values().chain(moments))?;
    values.values_mut().for_each(|value| *value = value.requires_grad_(true));
    for slot in slots(module.member_mut(false)) {
        if let Some(value) = values.get(&slot.tensor.identity()) {
            *slot.tensor = value.clone();
        }
    }
    rule.state_mut().history.extend(histories);
    Ok(())
}

pub fn save(rule: &(impl Rule + ?Sized)) -> StateDict {
    let mut saved = StateDict::new();
    for (key, history) in &rule.state().history {
        saved.insert(format!("{key}.{STEP}"), history.context.full((), history.steps));
        for (name, moment) in rule.moment_names().iter().zip(&history.moments) {
            saved.insert(format!("{key}.{name}"), moment.clone());
        }
    }
    saved
}

pub fn load(rule: &mut (impl Rule + ?Sized), module: &dyn Module, saved: &StateDict) -> Result<()> {
    let (mut report, mut history) = (LoadReport::default(), IndexMap::new());
    let mut unused: IndexMap<&str, &Tensor> = saved.iter().collect();
    for (key, parameter) in module.named_parameters() {
        let names = [STEP].iter().chain(rule.moment_names());
        let keys = Vec::from_iter(names.map(|name| format!("{key}.{name}")));
        // It has not had a gradient yet.
        if keys.iter().all(|key| saved.get(key).is_none()) {
            continue;
        }
        let mut found = Vec::new();
        for (at, key) in keys.into_iter().enumerate() {
            let sizes = if at == 0 { &[] } else { parameter.sizes() };
            match unused.swap_remove(key.as_str()) {
                None => report.missing.push(key),
                // GGUF has no rank 0.
                Some(given) if given.sizes() == sizes || sizes.is_empty() && given.numel() == 1 => {
                    given.check_context(parameter.context())?;
                    found.push(given.reshape(sizes).detach());
                }
                Some(given) => report.misshapen.push((key, sizes.into(), given.sizes().into())),
            }
        }
        if let ([step, moments @ ..], true) = (&found[..], report.is_empty()) {
            let steps = step.item::<u32>()? as usize;
            let moments = moments.iter().map(Tensor::float).collect();
            history.insert(key, History { context: step.context().clone(), steps, moments });
        }
    }
    report.unexpected = unused.into_keys().map(str::to_owned).collect();
    if !report.is_empty() {
        return Err(Error::StateDict(report));
    }
    rule.state_mut().history = history;
    Ok(())
}
