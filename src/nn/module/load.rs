//! Replacing a module's tensors: loading a state dict, and changing the storage type.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use super::slots;
use crate::nn::StateDict;
use crate::nn::derived::MemberMut;
use crate::{Backend, DType, Error, LoadReport, Result, Tensor};

pub(super) fn load(module: MemberMut<'_>, state: &StateDict, strict: bool) -> Result<LoadReport> {
    let slots = slots(module);
    let state = &*super::weight_norm::computed(state, &slots);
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

    // What each group of tied fields has been given so far, and what that became.
    let mut ties: HashMap<_, Vec<(&Tensor, Tensor)>> = HashMap::new();
    let (mut taken, mut wholes) = (HashSet::new(), HashMap::new());
    let mut replacements = Vec::new();
    for (slot, given) in slots.into_iter().zip(values) {
        let (field, Some(given)) = (slot.tensor, given) else { continue };
        let tie = ties.entry(field.identity()).or_default();
        if let Some(value) = value_for_the_same(tie, given)? {
            replacements.push((field, value));
            continue;
        }
        // Another module may load the same tensor, so each field gets one that is tied to nothing.
        // Different views of one tensor remain so, and take its memory on a device only once.
        let value = converted_for(given, field)?;
        let value = match wholes.entry((value.whole().identity(), field.is_frozen())) {
            Entry::Occupied(whole) if taken.insert(value.identity()) => {
                value.same_view_of(whole.get())
            }
            Entry::Occupied(_) => value.untied()?,
            Entry::Vacant(_) if !taken.insert(value.identity()) => value.untied()?,
            Entry::Vacant(whole) => whole.insert(value.untied()?).clone(),
        };
        let value = trained_like(value, field);
        tie.push((given, value.clone()));
        replacements.push((field, value));
    }
    replacements.into_iter().for_each(|(field, value)| *field = value);
    Ok(report)
}

/// What a tensor like `given` became, if one is among `earlier`.
fn value_for_the_same(earlier: &[(&Tensor, Tensor)], given: &Tensor) -> Result<Option<Tensor>> {
    for (other, value) in earlier {
        if other.identity() == given.identity() || have_the_same_bytes(other, given)? {
            return Ok(Some(value.clone()));
        }
    }
    Ok(None)
}

/// As the two keys of a tied weight have in a file that cannot share them.
fn have_the_same_bytes(a: &Tensor, b: &Tensor) -> Result<bool> {
    if a.dtype() != b.dtype() || device_of(a) != device_of(b) {
        return Ok(false);
    }
    let same = |a: &Tensor, b: &Tensor| -> Result<bool> {
        Ok(a.contiguous().bytes()?[..] == b.contiguous().bytes()?[..])
    };
    // A row tells most weights apart, so that little of them is read.
    let has_rows = a.dim() > 1 && a.size(0) > 0;
    Ok((!has_rows || same(&a.select(0, 0), &b.select(0, 0))?) && same(a, b)?)
}

/// `given` as the new value of `field`: on its device, and trained or frozen as it is.
pub(crate) fn fitted(given: &Tensor, field: &Tensor) -> Result<Tensor> {
    Ok(trained_like(converted_for(given, field)?, field))
}

/// Floats keep their storage type. Anything else takes the dtype of the field, as in PyTorch.
fn converted_for(given: &Tensor, field: &Tensor) -> Result<Tensor> {
    let given = given.detach();
    let value = match (given.dtype().is_floating_point(), field.dtype().is_floating_point()) {
        (true, true) => given,
        (false, true) => given.float(),
        (_, false) => given.to(field.dtype()),
    };
    device_of(field).map_or(Ok(value.clone()), |device| value.sent_to(&device))
}

pub(super) fn trained_like(value: Tensor, field: &Tensor) -> Tensor {
    match field.requires_grad() {
        true => value.requires_grad_(true),
        false => value.frozen_if(field.is_frozen()),
    }
}

/// Where a tensor was put, unless that is the CPU.
fn device_of(tensor: &Tensor) -> Option<Backend> {
    tensor.context().scheduler().tensor_backend(tensor).filter(|backend| !backend.is_cpu())
}

pub(super) fn convert(
    module: MemberMut<'_>,
    dtype: DType,
    filter: &dyn Fn(&str, &Tensor) -> bool,
) -> Result<Vec<(String, DType)>> {
    if !dtype.is_floating_point() || !dtype.is_writable() {
        return Err(Error::InvalidArgument(format!("weights cannot be converted to {dtype}")));
    }
    let mut slots = slots(module);
    slots.retain(|slot| {
        let tensor = &slot.tensor;
        let is_weight = !slot.is_buffer && tensor.dim() > 1;
        tensor.dtype().is_floating_point() && (dtype == DType::F32 || is_weight)
    });
    let refused = slots.iter().filter(|slot| !filter(&slot.key, slot.tensor));
    let refused = HashSet::<_>::from_iter(refused.map(|slot| slot.tensor.identity()));
    slots.retain(|slot| !refused.contains(&slot.tensor.identity()));

    // One at a time, so that only one weight exists as F32 on the way.
    let mut converted = HashMap::new();
    for slot in &slots {
        if let Entry::Vacant(entry) = converted.entry(slot.tensor.identity()) {
            let dtype = dtype.for_rows_of(slot.tensor.sizes().last().copied().unwrap_or(1));
            let value = stored_as(slot.tensor, dtype).map_err(|error| match error {
                Error::InvalidArgument(why) => {
                    Error::InvalidArgument(format!("{}: {why}", slot.key.escape_debug()))
                }
                other => other,
            })?;
            entry.insert(value);
        }
    }
    let mut report = Vec::new();
    for slot in slots {
        let value = converted[&slot.tensor.identity()].clone();
        report.extend((value.dtype() != slot.tensor.dtype()).then(|| (slot.key, value.dtype())));
        *slot.tensor = value;
    }
    Ok(report)
}

fn stored_as(weight: &Tensor, dtype: DType) -> Result<Tensor> {
    let trains = dtype == DType::F32 && weight.requires_grad();
    let value = if trains { weight.clone() } else { weight.detach().to(dtype) };
    value.eval()?;
    if dtype != DType::F32 && dtype != weight.dtype() && overflows(&weight.detach(), &value)? {
        return Err(Error::InvalidArgument(format!("a weight is too large for {dtype}")));
    }
    Ok(value.frozen_if(dtype != DType::F32 || weight.is_frozen()))
}

/// Whether converting has made a finite element of a matrix infinite or NaN.
pub(crate) fn overflows(before: &Tensor, after: &Tensor) -> Result<bool> {
    /// The elements that are decoded at a time.
    const PIECE: usize = 1 << 22;
    let rows = before.size(0);
    let step = (PIECE * rows / before.numel().max(1)).max(1);
    for start in (0..rows).step_by(step) {
        let [before, after] = [before, after].map(|x| x.narrow(0, start, step.min(rows - start)));
        if before.isfinite().logical_and(after.isfinite().logical_not()).any(..).item()? {
            return Ok(true);
        }
    }
    Ok(false)
}
