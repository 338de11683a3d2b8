//! A model's weights under GGUF's names, and how each is made from what a checkpoint stores.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use crate::checkpoint::{Gguf, StoredTensor};
use crate::{Context, DType, Error, Result, Tensor};

/// How GGUF's values differ from transformers'.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    None,
    /// GPT-2's `Conv1D` is `[in, out]`.
    Transpose,
    /// The two halves of each head's rows alternate, so that RoPE turns neighbours.
    Interleave {
        head_dim: usize,
    },
    /// Gemma's norms multiply by one plus their weight.
    AddOne {
        then_scale: f32,
    },
    /// One half of the rows of each expert, from gates and values that are stored together.
    Half(usize),
}

impl Change {
    /// `stored` has the sizes that the model expects before the change.
    pub fn apply(self, stored: &Tensor) -> Tensor {
        match self {
            Self::None => stored.clone(),
            Self::Transpose => stored.t(),
            Self::Interleave { head_dim } => {
                let heads = stored.size(0) / head_dim;
                stored.reshape((heads, 2, head_dim / 2, -1)).transpose(1, 2).view_as(stored)
            }
            Self::AddOne { then_scale } => (stored + 1.0) * then_scale,
            Self::Half(index) => stored.chunk(2, 1).swap_remove(index),
        }
    }
}

pub(in crate::model) struct Weight {
    source: Source,
    change: Change,
}

enum Source {
    Stored(StoredTensor),
    /// One tensor for each expert, all alike.
    Stacked(BTreeMap<usize, StoredTensor>),
    /// Numbers that transformers computes from `config.json`.
    Values(Vec<f32>),
    Given(Tensor),
}

impl Weight {
    pub fn stored_name(&self) -> &str {
        self.parts().next().map_or("config.json", StoredTensor::name)
    }

    pub fn dtype(&self) -> DType {
        match &self.source {
            Source::Given(tensor) => tensor.dtype(),
            _ => self.parts().next().map_or(DType::F32, StoredTensor::dtype),
        }
    }

    fn parts(&self) -> Box<dyn Iterator<Item = &StoredTensor> + '_> {
        match &self.source {
            Source::Stored(tensor) => Box::new([tensor].into_iter()),
            Source::Stacked(experts) => Box::new(experts.values()),
            Source::Values(_) | Source::Given(_) => Box::new([].into_iter()),
        }
    }

    fn stored_sizes(&self) -> Vec<usize> {
        let each = self.parts().next().map_or(&[][..], StoredTensor::sizes);
        match &self.source {
            Source::Stored(_) => each.to_vec(),
            Source::Stacked(experts) => [&[experts.len()], each].concat(),
            Source::Values(values) => vec![values.len()],
            Source::Given(tensor) => tensor.sizes().to_vec(),
        }
    }

    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes = self.stored_sizes();
        match (self.change, &mut sizes[..]) {
            (Change::Transpose, sizes) => sizes.reverse(),
            // An odd number of rows has no halves, and fits no model as zero.
            (Change::Half(_), [_, rows, _]) => *rows = *rows / 2 * (1 - *rows % 2),
            _ => {}
        }
        sizes
    }

    /// The name, the `wanted` sizes and the actual ones, all as the checkpoint has them.
    pub fn misfit(&self, wanted: &[usize]) -> (String, Vec<usize>, Vec<usize>) {
        let mut wanted = wanted.to_vec();
        match self.change {
            Change::Transpose => wanted.reverse(),
            Change::Half(_) => wanted[1] *= 2,
            _ => {}
        }
        (self.stored_name().to_owned(), wanted, self.stored_sizes())
    }

    /// The values, in the file's own memory unless they have to be changed.
    pub fn load(&self, ctx: &Context) -> Result<Tensor> {
        if !self.dtype().is_floating_point() {
            let (name, dtype) = (self.stored_name(), self.dtype());
            return Err(Error::Unsupported(format!("the weight {name:?} holds {dtype} values")));
        }
        // Vectors are small, and would otherwise be widened for every token.
        let dtype = if self.sizes().len() == 1 { DType::F32 } else { self.dtype() };
        let stored = match &self.source {
            Source::Stored(tensor) if self.change == Change::None && dtype == tensor.dtype() => {
                return tensor.load(ctx);
            }
            Source::Values(values) => return ctx.tensor(values, values.len()),
            Source::Given(tensor) => return Ok(tensor.clone()),
            _ => StoredTensor::read_joined(ctx, self.parts(), &self.stored_sizes())?,
        };
        let changed = self.change.apply(&stored).to(dtype);
        // A half must not keep the whole alive.
        let dense = match self.change {
            Change::Half(_) => changed.deep_clone(),
            _ => changed.contiguous(),
        };
        dense.eval().map(|()| dense)
    }

    /// Takes the file's pages out of this process's memory, until they are read again.
    pub fn release(&self) {
        self.parts().for_each(StoredTensor::release);
    }
}

#[derive(Default)]
pub(in crate::model) struct Weights(IndexMap<String, Weight>);

impl Weights {
    pub fn of_gguf(file: &Gguf) -> Result<Self> {
        let mut weights = Self::default();
        for tensor in file.tensors() {
            // The first Mixtral files have a tensor for each expert.
            match Vec::from_iter(tensor.name().split('.'))[..] {
                ["blk", layer, kind @ ("ffn_gate" | "ffn_up" | "ffn_down"), expert, "weight"]
                    if expert.parse::<usize>().is_ok() =>
                {
                    let key = format!("blk.{layer}.{kind}_exps.weight");
                    weights.add_expert(key, expert.parse().unwrap_or_default(), tensor)?;
                }
                _ => weights.add(tensor.name().to_owned(), tensor, Change::None)?,
            }
        }
        weights.check_experts(0).map(|()| weights)
    }

    pub(super) fn add(&mut self, key: String, tensor: &StoredTensor, change: Change) -> Result<()> {
        match self.0.insert(key, Weight { source: Source::Stored(tensor.clone()), change }) {
            Some(twin) => Err(twins(twin.stored_name(), tensor.name())),
            None => Ok(()),
        }
    }

    pub(super) fn add_values(&mut self, key: &str, values: Vec<f32>) {
        self.0.insert(key.into(), Weight { source: Source::Values(values), change: Change::None });
    }

    pub(super) fn add_tensor(&mut self, key: String, tensor: Tensor) {
        self.0.insert(key, Weight { source: Source::Given(tensor), change: Change::None });
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| keep(key));
    }

    pub(super) fn add_expert(
        &mut self,
        key: String,
        at: usize,
        tensor: &StoredTensor,
    ) -> Result<()> {
        let empty = || Weight { source: Source::Stacked(BTreeMap::new()), change: Change::None };
        let weight = self.0.entry(key).or_insert_with(empty);
        let (dtype, other) = (tensor.dtype(), weight.stored_name().to_owned());
        if weight.parts().next().is_some_and(|t| (t.dtype(), t.sizes()) != (dtype, tensor.sizes()))
        {
            let name = tensor.name();
            return Err(Error::Config(format!("{name:?} and {other:?} differ in shape or type")));
        }
        match &mut weight.source {
            Source::Stacked(experts) if !experts.contains_key(&at) => {
                experts.insert(at, tensor.clone());
                Ok(())
            }
            _ => Err(twins(&other, tensor.name())),
        }
    }

    /// Whether each stack has no gaps, and at least `count` experts.
    pub(super) fn check_experts(&self, count: usize) -> Result<()> {
        for weight in self.0.values() {
            let Source::Stacked(experts) = &weight.source else { continue };
            if let Some(gap) = (0..count.max(experts.len())).find(|at| !experts.contains_key(at)) {
                let name = weight.stored_name();
                return Err(Error::Config(format!("expert {gap} is missing beside {name:?}")));
            }
        }
        Ok(())
    }

    /// Keeps a tied weight as the embedding, whether it is stored as that, as the head or as both.
    pub(super) fn tie(&mut self) -> Result<()> {
        if self.get("token_embd.weight").is_none()
            && let Some(head) = self.0.shift_remove("output.weight")
        {
            self.0.insert("token_embd.weight".into(), head);
        }
        let stored = |key| self.get(key).and_then(|weight| weight.parts().next());
        if let (Some(head), Some(table)) = (stored("output.weight"), stored("token_embd.weight"))
            && head.has_values_of(table)?
        {
            self.0.shift_remove("output.weight");
        }
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<&Weight> {
        self.0.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Weight)> {
        self.0.iter().map(|(key, weight)| (key.as_str(), weight))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn twins(first: &str, second: &str) -> Error {
    Error::Config(format!("{first:?} and {second:?} are the same weight"))
}

/// The block that `key` is in, if any, and the rest of the key.
pub(in crate::model) fn split_layer(key: &str) -> (Option<usize>, &str) {
    let inside = key.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let inside = inside.and_then(|(layer, rest)| Some((Some(layer.parse().ok()?), rest)));
    inside.unwrap_or((None, key))
}
