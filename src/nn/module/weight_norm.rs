//! The keys of PyTorch's `weight_norm`, which holds a weight as a direction and its lengths.

use std::borrow::Cow;
use std::collections::HashSet;

use super::Slot;
use crate::Tensor;
use crate::nn::StateDict;

/// `state`, with each such pair replaced by its weight wherever `slots` has that in their place.
pub(super) fn computed<'a>(
    state: &'a StateDict,
    slots: &[Slot<&mut Tensor>],
) -> Cow<'a, StateDict> {
    let own: HashSet<&str> = slots.iter().map(|slot| slot.key.as_str()).collect();
    let mut result = Cow::Borrowed(state);
    for Slot { key, .. } in slots.iter().filter(|slot| state.get(&slot.key).is_none()) {
        let (path, name) = key.split_at(key.rfind('.').map_or(0, |dot| dot + 1));
        let spellings = [
            [0, 1].map(|number| format!("{path}parametrizations.{name}.original{number}")),
            ["g", "v"].map(|letter| format!("{key}_{letter}")),
        ];
        for keys in spellings {
            let given = |key: &String| state.get(key).filter(|_| !own.contains(key.as_str()));
            if let [Some(lengths), Some(direction)] = keys.each_ref().map(given)
                && let Some(weight) = weight(lengths, direction)
            {
                keys.iter().for_each(|key| _ = result.to_mut().remove(key));
                result.to_mut().insert(key, weight);
                break;
            }
        }
    }
    result
}

/// The shape of `lengths` tells which dimension they run along, if they fit any.
fn weight(lengths: &Tensor, direction: &Tensor) -> Option<Tensor> {
    let (given, sizes) = (lengths.sizes(), direction.sizes());
    let are_usable = [lengths, direction].iter().all(|x| x.dtype().is_floating_point())
        && lengths.context() == direction.context()
        && (given.is_empty() || given.len() == sizes.len());
    if !are_usable {
        return None;
    }
    let dim = match Vec::from_iter((0..given.len()).filter(|&dim| given[dim] != 1))[..] {
        [] => -1,
        [dim] if given[dim] == sizes[dim] => dim as i64,
        _ => return None,
    };
    Some(direction.detach().weight_norm(&lengths.detach(), dim))
}
