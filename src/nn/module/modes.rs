//! Switching a whole module between training and inference.

use std::any::Any;

use indexmap::IndexMap;

use super::{Open, join, slots};
use crate::Tensor;
use crate::nn::derived::{Member, MemberMut, MemberRef};
use crate::nn::{BatchNorm2d, Dropout, Module};

/// The layers of type `L` in and below `root`, with their paths, in the order of their fields.
pub(crate) fn layers<L: Module>(root: MemberRef<'_>) -> Vec<(String, &L)> {
    let found = modules(root, |module| (*module as &dyn Any).is::<L>()).into_iter();
    found.filter_map(|(path, module)| Some((path, (module as &dyn Any).downcast_ref()?))).collect()
}

/// Like [`layers`], to change them.
pub(crate) fn layers_mut<L: Module>(root: MemberMut<'_>) -> Vec<(String, &mut L)> {
    let found = modules(root, |module| (&**module as &dyn Any).is::<L>()).into_iter();
    found
        .filter_map(|(path, module)| Some((path, (module as &mut dyn Any).downcast_mut()?)))
        .collect()
}

/// The outermost modules that are wanted.
fn modules<'a, M: Open<'a>>(
    root: Member<'a, M::Tensor, M>,
    is_wanted: impl Fn(&M) -> bool,
) -> Vec<(String, M)> {
    let (mut found, mut stack) = (Vec::new(), vec![(String::new(), root)]);
    while let Some((path, member)) = stack.pop() {
        let members = match member {
            Member::Module(module) if is_wanted(&module) => {
                found.push((path, module));
                continue;
            }
            Member::Module(module) => module.open(),
            Member::List(members) => members,
            _ => continue,
        };
        stack.extend(members.into_iter().rev().map(|(name, member)| (join(&path, &name), member)));
    }
    found
}

pub(super) fn train(root: MemberMut<'_>, mode: bool) {
    let has_modes = |layer: &dyn Any| layer.is::<Dropout>() || layer.is::<BatchNorm2d>();
    for (_, layer) in modules(root, |module| has_modes(&**module)) {
        let layer: &mut dyn Any = layer;
        if let Some(dropout) = layer.downcast_mut::<Dropout>() {
            dropout.training = mode;
        } else if let Some(norm) = layer.downcast_mut::<BatchNorm2d>() {
            norm.set_training(mode);
        }
    }
}

/// A tied parameter stays tied, and is trained if `wanted` accepts any of its keys.
pub(crate) fn require_grads(root: MemberMut<'_>, wanted: &dyn Fn(&str) -> bool) {
    let mut ties: IndexMap<_, (bool, Vec<&mut Tensor>)> = IndexMap::new();
    for slot in slots(root).into_iter().filter(|slot| !slot.is_buffer) {
        let (is_wanted, fields) = ties.entry(slot.tensor.identity()).or_default();
        *is_wanted |= slot.tensor.dtype().is_floating_point() && wanted(&slot.key);
        fields.push(slot.tensor);
    }
    for (is_wanted, fields) in ties.into_values() {
        let parameter = fields[0].requires_grad_(is_wanted);
        fields.into_iter().for_each(|field| *field = parameter.clone());
    }
}
