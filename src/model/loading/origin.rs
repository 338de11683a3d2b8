//! What a model remembers of its checkpoint, to translate adapters to and from transformers' terms.

use std::sync::Arc;

use twox_hash::XxHash64;

use super::architecture::Registry;
use super::blueprint::read_gguf;
use super::tensor_map::Target;
use super::tensor_rule::Edit;
use super::{GgufConfig, TensorMap};
use crate::checkpoint::{Gguf, Metadata};
use crate::{Context, Error, Result, Tensor};

/// Without an [`Architecture`](super::Architecture), names and values translate to themselves.
#[derive(Clone, Default)]
pub struct Origin {
    architecture: Option<String>,
    map: Option<Arc<TensorMap>>,
    settings_hash: u64,
}

/// What a pair of LoRA matrices becomes in the model.
pub(crate) enum Translated {
    /// The matrices for the layer at a path.
    Pair(String, [Tensor; 2]),
    /// Their product for the tensor under a key, which has no layer of its own.
    Change(String, Tensor),
}

impl Origin {
    pub(super) fn new(config: &GgufConfig, map: TensorMap) -> Self {
        let settings_hash = hash_settings(config.name(), &config.keys);
        Self { architecture: Some(config.name().into()), map: Some(Arc::new(map)), settings_hash }
    }

    /// For a module that was declared by hand. Its file may still be of a known architecture.
    pub(super) fn of_gguf(ctx: &Context, file: &Gguf, registry: &Registry) -> Self {
        let map = read_gguf(ctx, file, registry).ok().map(|(_, _, map)| Arc::new(map));
        let name: Option<&str> = file.metadata().get("general.architecture").ok().flatten();
        let settings_hash = name.map_or(0, |name| hash_settings(name, file.metadata()));
        Self { architecture: name.map(Into::into), map, settings_hash }
    }

    /// It differs between checkpoints that compute differently with the same weights.
    pub(crate) fn settings_hash(&self) -> u64 {
        self.settings_hash
    }

    pub(crate) fn architecture(&self) -> Option<&str> {
        self.architecture.as_deref()
    }

    /// Whether transformers' `name` belongs to a part that the model leaves out.
    pub(crate) fn leaves_out(&self, name: &str) -> bool {
        self.map.as_ref().is_some_and(|map| {
            let is_dropped = |target: &Target<'_>| map.leaves_out(&target.key);
            map.leaves_out(name) || map.targets(name).iter().any(is_dropped)
        })
    }

    /// transformers' name for the layer at `path`, and the steps from its weight to ours.
    fn source(&self, path: &str) -> (String, &[Edit]) {
        let found = self.map.as_ref().and_then(|map| map.source(&format!("{path}.weight")));
        match found {
            Some((name, rule)) => (name.trim_end_matches(".weight").into(), &rule.edits),
            None => (path.into(), &[]),
        }
    }

    /// transformers' name for the layer at `path`.
    pub(crate) fn layer_name(&self, path: &str) -> String {
        self.source(path).0
    }

    /// Whether transformers keeps the weight of the layer at `path` as `[in, out]`.
    pub(crate) fn is_transposed(&self, path: &str) -> bool {
        self.source(path).1.iter().any(|edit| matches!(edit, Edit::Transpose))
    }

    /// The keys that transformers' tensor `name` goes to, each with its steps.
    fn targets(&self, name: &str) -> Vec<(String, Vec<Edit>)> {
        let targets = self.map.iter().flat_map(|map| map.targets(name));
        let whole = targets.filter(|target| target.expert.is_none());
        let found = whole.map(|target| (target.rule.edits_for(&target.key), target.key));
        let found = Vec::from_iter(found.map(|(edits, key)| (key, edits)));
        if found.is_empty() { vec![(name.into(), Vec::new())] } else { found }
    }

    /// The keys and the values of transformers' parameter `name`.
    pub(crate) fn tensors_from_transformers(
        &self,
        name: &str,
        tensor: &Tensor,
    ) -> Result<Vec<(String, Tensor)>> {
        let translate = |(key, edits): (String, Vec<Edit>)| Ok((key, edited(tensor, &edits)?));
        self.targets(name).into_iter().map(translate).collect()
    }

    /// The LoRA matrices of transformers' layer `name`, for each of ours that is made from it.
    pub(crate) fn pair_from_transformers(
        &self,
        name: &str,
        [a, b]: [&Tensor; 2],
    ) -> Result<Vec<Translated>> {
        let translate = |(key, edits): (String, Vec<Edit>)| {
            check_linear(name, &edits)?;
            if edits.iter().any(|edit| matches!(edit, Edit::Reshape(_))) {
                return Ok(Translated::Change(key, edited(&b.matmul(a), &edits)?));
            }
            let steps = |is_wanted: fn(&&Edit) -> bool| {
                Vec::from_iter(edits.iter().filter(is_wanted).cloned())
            };
            let a = edited(a, &steps(|edit| matches!(edit, Edit::Columns(_))))?;
            let b = edited(b, &steps(|edit| matches!(edit, Edit::Rows(_))))?;
            Ok(Translated::Pair(key.strip_suffix(".weight").unwrap_or(&key).into(), [a, b]))
        };
        self.targets(&format!("{name}.weight")).into_iter().map(translate).collect()
    }

    /// The inverse, for the layer at `path`. Rows that belong to other layers of ours are zeros.
    pub(crate) fn pair_to_transformers(
        &self,
        path: &str,
        pair: [Tensor; 2],
    ) -> Result<[Tensor; 2]> {
        let (name, edits) = self.source(path);
        check_linear(&name, edits)?;
        edits.iter().rev().try_fold(pair, |[a, b], edit| {
            Ok(match edit {
                Edit::Rows(rows) => [a, rows.put_back(&b, 0)?],
                Edit::Columns(columns) => [columns.put_back(&a, 1)?, b],
                _ => [a, b],
            })
        })
    }
}

/// Of the keys below `architecture`, in any order.
fn hash_settings(architecture: &str, metadata: &Metadata) -> u64 {
    let prefix = format!("{architecture}.");
    let settings = metadata.iter().filter(|(key, _)| key.starts_with(&prefix));
    let hash = |(key, value)| XxHash64::oneshot(0, format!("{key} {value}").as_bytes());
    settings.map(hash).fold(0, u64::wrapping_add)
}

fn check_linear(name: &str, edits: &[Edit]) -> Result<()> {
    if edits.iter().any(|edit| matches!(edit, Edit::Map(_))) {
        let why =
            format!("an adapter of {name:?} cannot follow the function that its weight takes");
        return Err(Error::Unsupported(why));
    }
    Ok(())
}

/// A tensor that does not fit the steps is left as it is, for its shape to be reported.
fn edited(tensor: &Tensor, edits: &[Edit]) -> Result<Tensor> {
    let sizes =
        edits.iter().try_fold(tensor.sizes().to_vec(), |sizes, edit| edit.sizes_after(sizes));
    let edits = if sizes.is_some() { edits } else { &[] };
    Ok(edits.iter().try_fold(tensor.clone(), |x, edit| edit.apply(&x))?.contiguous())
}
