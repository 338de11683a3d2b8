//! The keys of `torch.nn.MultiheadAttention`, which has no layers for its input projections.

use std::borrow::Cow;
use std::collections::HashMap;

use super::Slot;
use crate::Tensor;
use crate::nn::StateDict;

const PROJECTIONS: [&str; 3] = ["q_proj", "k_proj", "v_proj"];

/// `state`, with PyTorch's keys replaced wherever `slots` has the three projections in their place.
pub(super) fn unpacked<'a>(
    state: &'a StateDict,
    slots: &[Slot<&mut Tensor>],
) -> Cow<'a, StateDict> {
    let own: HashMap<&str, &Tensor> =
        slots.iter().map(|slot| (slot.key.as_str(), &*slot.tensor)).collect();
    let is_open = |key: &String| own.contains_key(key.as_str()) && state.get(key).is_none();
    let mut result = Cow::Borrowed(state);
    for (key, given) in state.iter().filter(|(key, _)| !own.contains_key(key)) {
        let (path, name) = key.split_at(key.rfind('.').map_or(0, |dot| dot + 1));
        let (layers, parameter) = match name.rsplit_once('_') {
            Some(("in_proj", parameter)) => (PROJECTIONS.to_vec(), parameter),
            Some((layer, parameter)) if PROJECTIONS.contains(&layer) => (vec![layer], parameter),
            _ => continue,
        };
        let keys = Vec::from_iter(layers.iter().map(|layer| format!("{path}{layer}.{parameter}")));
        if !keys.iter().all(is_open) {
            continue;
        }
        let rows = keys.iter().map(|key| own[key.as_str()].sizes().first().copied().unwrap_or(0));
        let rows = Vec::from_iter(rows);
        if given.sizes().first() == Some(&rows.iter().sum()) {
            result.to_mut().remove(key);
            result.to_mut().extend(keys.into_iter().zip(given.split_with_sizes(rows, 0)));
        }
    }
    result
}
