//! What an optimizer remembers of each parameter, and the step that all optimizers share.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;

use super::warnings::Warnings;
use super::{ParamGroup, Update};
use crate::nn::{Module, StateDict, slots};
use crate::{Context, Error, Gradients, LoadReport, Result, Tensor, no_grad};

/// The key of a parameter's count of updates.
pub const STEP: &str = "step";

/// An update rule. Outside the crate it cannot be named, which seals `Optimizer`.
pub trait Rule {
    fn state(&self) -> &State;

    fn state_mut(&mut self) -> &mut State;

    /// What is kept beside `parameter`, for its names, shapes and dtypes.
    fn initial_moments(&self, parameter: &Tensor) -> Moments;

    /// The parameter's next value and moments. `moments` is empty at first.
    fn update(
        &self,
        update: Update<'_>,
        moments: &[(&'static str, Tensor)],
    ) -> Result<(Tensor, Moments)>;
}

/// The tensors that are kept beside a parameter, under PyTorch's names.
pub type Moments = Vec<(&'static str, Tensor)>;

pub type Filter = dyn Fn(&str, &Tensor) -> bool + Send + Sync;

#[derive(Clone)]
pub struct State {
    pub lr: f64,
    pub weight_decay: f64,
    pub decays: Arc<Filter>,
    pub groups: Vec<ParamGroup>,
    history: IndexMap<String, History>,
    warnings: Warnings,
}

#[derive(Clone)]
struct History {
    context: Context,
    steps: usize,
    /// The parameter's.
    sizes: Vec<usize>,
    moments: Moments,
}

impl State {
    #[track_caller]
    pub fn new(lr: f64, weight_decay: f64) -> Self {
        let lr = super::non_negative("the learning rate", lr);
        let (history, warnings) = (IndexMap::new(), Warnings::default());
        Self {
            lr,
            weight_decay,
            decays: Arc::new(|_, _| true),
            groups: Vec::new(),
            history,
            warnings,
        }
    }

    /// The learning rate and the weight decay of a parameter.
    fn settings(&self, key: &str, parameter: &Tensor) -> (f64, f64) {
        let groups = || self.groups.iter().filter(|group| (group.holds)(key, parameter));
        let usual_decay = || if (self.decays)(key, parameter) { self.weight_decay } else { 0.0 };
        (
            self.lr * groups().find_map(|group| group.lr_scale).unwrap_or(1.0),
            groups().find_map(|group| group.weight_decay).unwrap_or_else(usual_decay),
        )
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
            .field("groups", &self.groups)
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
        let old = state.history.get(key);
        let (steps, moments) = old.map_or((0, &[][..]), |old| (old.steps, &old.moments));
        if let Some(old) = old.filter(|old| !moments.is_empty() && old.sizes != parameter.sizes()) {
            let (now, before) = (parameter.sizes(), &old.sizes);
            return Err(Error::Shape(format!(
                "the parameter {key:?} has shape {now:?}, but had {before:?} at the last step"
            )));
        }
        moments.iter().try_for_each(|(_, moment)| moment.check_context(parameter.context()))?;
        let (lr, weight_decay) = state.settings(key, parameter);
        let update = Update { key, parameter, gradient, step: steps + 1, lr, weight_decay };
        let (value, moments) = no_grad(|| rule.update(update, moments))?;
        values.insert(parameter.identity(), value);
        let (context, sizes) = (parameter.context().clone(), parameter.sizes().to_vec());
        histories.push((key.clone(), History { context, steps: steps + 1, sizes, moments }));
    }
    if values.is_empty() {
        let reason = "no parameter of the module has a gradient: each step needs a new backward()";
        return Err(Error::InvalidArgument(reason.into()));
    }

    let State { warnings, groups, .. } = rule.state_mut();
    warnings.check_groups(groups, &parameters);
    warnings.check(module, &parameters, grads);

    let moments = histories.iter().flat_map(|(_, history)| &history.moments);
    grads.eval_with(values.values().chain(moments.map(|(_, moment)| moment)))?;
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
        for (name, moment) in &history.moments {
            saved.insert(format!("{key}.{name}"), moment.clone());
        }
    }
    saved
}

pub fn load(rule: &mut (impl Rule + ?Sized), module: &dyn Module, saved: &StateDict) -> Result<()> {
    let (mut report, mut history) = (LoadReport::default(), IndexMap::new());
    let mut unused: IndexMap<&str, &Tensor> = saved.iter().collect();
    for (key, parameter) in module.named_parameters() {
        let initial = no_grad(|| rule.initial_moments(&parameter));
        let names = [STEP].into_iter().chain(initial.iter().map(|(name, _)| *name));
        let keys = Vec::from_iter(names.map(|name| format!("{key}.{name}")));
        // It has not had a gradient yet.
        if keys.iter().all(|key| saved.get(key).is_none()) {
            continue;
        }
        let mut found = Vec::new();
        for (at, key) in keys.into_iter().enumerate() {
            let sizes = if at == 0 { &[] } else { initial[at - 1].1.sizes() };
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
            let moments = initial.iter().zip(moments);
            let moments = moments.map(|((name, like), x)| (*name, x.to(like.dtype()))).collect();
            let (context, sizes) = (step.context().clone(), parameter.sizes().to_vec());
            history.insert(key, History { context, steps, sizes, moments });
        }
    }
    report.unexpected = unused.into_keys().map(str::to_owned).collect();
    if !report.is_empty() {
        return Err(Error::StateDict(report));
    }
    rule.state_mut().history = history;
    Ok(())
}
