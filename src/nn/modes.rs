//! Switching a whole module between training and inference.

use std::any::Any;

use indexmap::IndexMap;

use super::derived::{Member, MemberMut};
use super::module::{join, slots};
use super::{Dropout, Module};
use crate::Tensor;

/// The layers of type `M` in and below `root`, with their keys, in the order of their fields.
pub(crate) fn layers_mut<M: Module>(root: MemberMut<'_>) -> Vec<(String, &mut M)> {
    let (mut layers, mut stack) = (Vec::new(), vec![(String::new(), root)]);
    while let Some((key, member)) = stack.pop() {
        let members = match member {
            Member::Module(module) if (&*module as &dyn Any).is::<M>() => {
                layers.extend((module as &mut dyn Any).downcast_mut().map(|layer| (key, layer)));
                continue;
            }
            Member::Module(module) => module.members_mut(),
            Member::List(members) => members,
            _ => continue,
        };
        stack.extend(members.into_iter().rev().map(|(name, member)| (join(&key, &name), member)));
    }
    layers
}

pub(super) fn train(root: MemberMut<'_>, mode: bool) {
    layers_mut::<Dropout>(root).into_iter().for_each(|(_, dropout)| dropout.training = mode);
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
