//! Loading a state dict into a module.

use std::collections::{HashMap, HashSet};

use super::StateDict;
use super::derived::MemberMut;
use super::module::slots;
use crate::{Error, LoadReport, Result, Tensor};

pub(super) fn load(module: MemberMut<'_>, state: &StateDict) -> Result<()> {
    let slots = slots(module);
    // What each group of tied fields is given, by the first of them that has a key.
    let mut given_to_tie = HashMap::new();
    for slot in &slots {
        if let Some(given) = state.get(&slot.key) {
            given.check_context(slot.tensor.context())?;
            given_to_tie.entry(slot.tensor.identity()).or_insert(given);
        }
    }

    let (mut report, mut values) = (LoadReport::default(), Vec::new());
    for slot in &slots {
        let own = state.get(&slot.key);
        if let Some(given) = own.filter(|given| given.sizes() != slot.tensor.sizes()) {
            report.misshapen.push((
                slot.key.clone(),
                slot.tensor.sizes().to_vec(),
                given.sizes().to_vec(),
            ));
        }
        match own.or(given_to_tie.get(&slot.tensor.identity()).copied()) {
            Some(given) => values.push(given),
            None => report.missing.push(slot.key.clone()),
        }
    }
    let known: HashSet<&str> = slots.iter().map(|slot| slot.key.as_str()).collect();
    report.unexpected =
        state.keys().filter(|key| !known.contains(key)).map(str::to_owned).collect();
    if !report.is_empty() {
        return Err(Error::StateDict(report));
    }

    for (slot, given) in slots.into_iter().zip(values) {
        *slot.tensor = fitted(given, slot.tensor);
    }
    Ok(())
}

/// Floats keep their storage type. Anything else takes the dtype of the field, as in PyTorch.
fn fitted(given: &Tensor, field: &Tensor) -> Tensor {
    match (given.dtype().is_floating_point(), field.dtype().is_floating_point()) {
        (true, true) => given.clone(),
        (false, true) => given.float(),
        (_, false) => given.to(field.dtype()),
    }
}
