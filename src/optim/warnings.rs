//! Saying once what a step leaves untrained, where that looks like an oversight.

use std::collections::HashSet;

use crate::error::warn_visibly;
use crate::nn::{BatchNorm2d, Module, layers};
use crate::{Gradients, Tensor};

/// A whole model's names would bury the advice.
const NAMES_SHOWN: usize = 8;

/// The parameters and layers that an optimizer has looked at.
#[derive(Clone, Default)]
pub struct Warnings {
    seen: HashSet<String>,
}

impl Warnings {
    /// Judges the groups at the first step.
    pub fn check_groups(&self, groups: &[super::ParamGroup], parameters: &[(String, Tensor)]) {
        if self.seen.is_empty() {
            let is_empty =
                |at: &usize| !parameters.iter().any(|(key, x)| (groups[*at].holds)(key, x));
            let empty = (0..groups.len()).filter(is_empty).map(|at| format!("group {at}"));
            warn(&Vec::from_iter(empty), "these parameter groups hold no parameter");
        }
    }

    /// Judges each of `module`'s `parameters` at its first step.
    pub fn check(
        &mut self,
        module: &dyn Module,
        parameters: &[(String, Tensor)],
        grads: &Gradients,
    ) {
        let new = Vec::from_iter(parameters.iter().filter(|(key, _)| !self.seen.contains(key)));
        if new.is_empty() {
            return;
        }
        let untrained = |is_leaf: bool| {
            let overlooked = new.iter().filter(move |(_, x)| {
                let could_train = x.dtype().is_floating_point() && x.numel() > 0 && !x.is_frozen();
                could_train && x.requires_grad() == is_leaf && grads.get(x).is_none()
            });
            Vec::from_iter(overlooked.map(|(key, _)| key.clone()))
        };
        warn(
            &untrained(false),
            "these parameters are not trained, and were never frozen: call requires_grad_(true) to \
             train them, or requires_grad_(false) to keep them as they are",
        );
        warn(&untrained(true), "these parameters got no gradient, as the loss does not use them");

        let is_newly_trained = |weight: &Tensor| {
            grads.get(weight).is_some()
                && new.iter().any(|(_, x)| x.identity() == weight.identity())
        };
        let norms = layers::<BatchNorm2d>(module.member(false)).into_iter();
        let norms = norms.filter(|(_, norm)| norm.has_no_mode() && is_newly_trained(&norm.weight));
        warn(
            &Vec::from_iter(norms.map(|(path, _)| path)),
            "these BatchNorm2d layers are trained with fixed statistics: call train() to use each \
             batch's, or eval() to keep them",
        );
        self.seen.extend(new.into_iter().map(|(key, _)| key.clone()));
    }
}

fn warn(names: &[String], what: &str) {
    if names.is_empty() {
        return;
    }
    let shown = Vec::from_iter(names.iter().take(NAMES_SHOWN).map(|name| format!("{name:?}")));
    let more = match names.len() - shown.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    warn_visibly(module_path!(), &format!("{what} ({}{more})", shown.join(", ")));
}
