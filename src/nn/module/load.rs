//! Replacing a module's tensors: loading a state dict, and changing the storage type.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use super::derived::MemberMut;
use super::slots;
use crate::nn::StateDict;
use crate::{Backend, DType, Error, LoadReport, Result, Tensor};

pub(super) fn load(module: MemberMut<'_>, state: &StateDict, strict: bool) -> Result<LoadReport> {
    let slots = slots(module);
    let state = &*super::packed::unpacked(state, &slots);
    // What each group of tied fields is given, by the first of them that has a key.
    let mut given_to_tie = HashMap::new();
    let mut report = LoadReport::default();
    for slot in &slots {
        let Some(given) = state.get(&slot.key) else { continue };
        given.check_context(slot.tensor.context())?;
        if given.sizes() == slot.tensor.sizes() {
            given_to_tie.entry(slot.tensor.identity()).or_insert(given);
        } else {
            let shapes = (slot.tensor.sizes().to_vec(), given.sizes().to_vec());
            report.misshapen.push((slot.key.clone(), shapes.0, shapes.1));
        }
    }

    let mut values = Vec::new();
    for slot in &slots {
        values.push(match state.get(&slot.key) {
            Some(given) => Some(given).filter(|given| given.sizes() == slot.tensor.sizes()),
            None => {
                let tied = given_to_tie.get(&slot.tensor.identity()).copied();
                report.missing.extend(tied.is_none().then(|| slot.key.clone()));
                tied
            }
        });
    }
    let known: HashSet<&str> = slots.iter().map(|slot| slot.key.as_str()).collect();
    report.unexpected =
        state.keys().filter(|key| !known.contains(key)).map(str::to_owned).collect();
    if strict && !report.is_empty() {
        return Err(Error::StateDict(report));
    }

    // Fields that take one tensor stay tied, also where it has to be converted.
    let (mut converted, mut replacements) = (HashMap::new(), Vec::new());
    for (slot, given) in slots.into_iter().zip(values) {
        let (field, Some(given)) = (slot.tensor, given) else { continue };
        let device = device_of(field).map(|device| device.name().to_owned());
        let needs = (given.identity(), field.dtype(), field.requires_grad(), device);
        let value = match converted.entry(needs) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(fitted(given, field)?),
        };
        replacements.push((field, value.clone()));
    }
    replacements.into_iter().for_each(|(field, value)| *field = value);
    Ok(report)
}

/// Floats keep their storage type. Anything else takes the dtype of the field, as in PyTorch.
pub(crate) fn fitted(given: &Tensor, field: &Tensor) -> Result<Tensor> {
    let given = given.detach();
    let value = match (given.dtype().is_floating_point(), field.dtype().is_floating_point()) {
        (true, true) => given,
        (false, true) => given.float(),
        (_, false) => given.to(field.dtype()),
    };
    let value = device_of(field).map_or(Ok(value.clone()), |device| value.sent_to(&device))?;
    Ok(value.requires_grad_(field.requires_grad()))
}

/// Where a tensor was put, unless that is the CPU.
fn device_of(tensor: &Tensor) -> Option<Backend> {
    tensor.context().scheduler().tensor_backend(tensor).filter(|backend| !backend.is_cpu())
}

pub(super) fn convert(module: MemberMut<'_>, dtype: DType) -> Result<()> {
    if !dtype.is_floating_point() || !dtype.is_writable() {
        return Err(Error::InvalidArgument(format!("weights cannot be converted to {dtype}")));
    }
    let mut slots = slots(module);
    slots.retain(|slot| {
        let tensor = &slot.tensor;
        let is_weight = !slot.is_buffer && tensor.dim() > 1;
        tensor.dtype().is_floating_point()
            && (dtype == DType::F32
                || is_weight && tensor.size(-1).is_multiple_of(dtype.block_size()))
    });

    // One at a time, so that only one weight exists as F32 on the way.
    let mut converted = HashMap::new();
    for slot in &slots {
        if let Entry::Vacant(entry) = converted.entry(slot.tensor.identity()) {
            let trains = dtype == DType::F32 && slot.tensor.requires_grad();
            let value = if trains { slot.tensor.clone() } else { slot.tensor.detach().to(dtype) };
            entry.insert(value).eval().map_err(|error| match error {
                Error::InvalidArgument(why) => {
                    Error::InvalidArgument(format!("{}: {why}", slot.key.escape_debug()))
                }
                other => other,
            })?;
        }
    }
    for slot in slots {
        *slot.tensor = converted[&slot.tensor.identity()].clone();
    }
    Ok(())
}
