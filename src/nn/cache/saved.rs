//! A cache and its snapshots as named tensors, for a file.

use super::key_values::KeyValues;
use super::snapshot::{Layer, Snapshot};
use crate::Tensor;
use crate::nn::{KvCache, StateDict};

/// The last part of the names of a layer's keys and values.
const KINDS: [&str; 2] = ["keys", "values"];

impl KvCache {
    /// Adds the keys and values of one sequence to `saved`. Its state is a snapshot's to save.
    pub(crate) fn save(&self, saved: &mut StateDict) {
        for (index, layer) in self.layers.iter().enumerate() {
            save_layer(&layer.key_values, &format!("cache.{index}"), saved);
        }
    }

    /// The cache of `len` tokens that was [saved](Self::save), if it fits this one.
    ///
    /// This is one of the same model that holds a token: it tells the shapes, the windows and the
    /// devices. The copying is pending.
    pub(crate) fn load_like(&self, len: usize, saved: &mut StateDict) -> Option<Self> {
        let mut cache = self.clone();
        for (index, layer) in cache.layers.iter_mut().enumerate() {
            layer.key_values =
                load_layer(&layer.key_values, len, &format!("cache.{index}"), saved)?;
        }
        Some(cache)
    }
}

impl Snapshot {
    pub fn save(&self, prefix: &str, saved: &mut StateDict) {
        for (index, layer) in self.layers.iter().enumerate() {
            let states = layer.states.iter().enumerate();
            for (slot, state) in states.filter_map(|(slot, state)| Some((slot, state.clone()?))) {
                saved.insert(format!("{prefix}.{index}.state.{slot}"), state);
            }
            if let Some(mut retired) = layer.retired.clone() {
                retired.truncate(self.len());
                save_layer(&retired, &format!("{prefix}.{index}"), saved);
            }
        }
    }

    /// Undoes [`save`](Self::save), with a `model` cache as for [`KvCache::load_like`].
    pub fn load_like(
        model: &KvCache,
        len: usize,
        prefix: &str,
        saved: &mut StateDict,
    ) -> Option<Self> {
        let mut layers = Vec::new();
        for (index, like) in model.layers.iter().enumerate() {
            let (name, mut states) = (format!("{prefix}.{index}"), like.states.clone());
            for (slot, state) in states.iter_mut().enumerate() {
                if let Some(state) = state {
                    let is_alike =
                        |x: &Tensor| (x.dtype(), x.sizes()) == (state.dtype(), state.sizes());
                    *state = saved.remove(&format!("{name}.state.{slot}")).filter(is_alike)?;
                }
            }
            let retired = match saved.get(&format!("{name}.keys")) {
                Some(_) => Some(load_layer(&like.key_values, len, &name, saved)?),
                None => None,
            };
            layers.push(Layer { states, retired });
        }
        Some(Self { len, layers })
    }
}

fn save_layer(layer: &KeyValues, prefix: &str, saved: &mut StateDict) {
    for (kind, tensor) in KINDS.iter().zip(layer.tensors()) {
        saved.insert(format!("{prefix}.{kind}"), tensor.narrow(2, 0, layer.used()));
    }
}

fn load_layer(
    like: &KeyValues,
    len: usize,
    prefix: &str,
    saved: &mut StateDict,
) -> Option<KeyValues> {
    let kinds = &KINDS[..like.tensors().len()];
    let tensors = kinds.iter().map(|kind| saved.remove(&format!("{prefix}.{kind}")));
    like.refilled(&tensors.collect::<Option<Vec<_>>>()?, len)
}
