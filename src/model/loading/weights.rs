//! A model's weights under GGUF's names.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use indexmap::IndexMap;

use super::quantized::Stored;
use super::split_layer;
use super::tensor_map::Target;
use super::weight::{Source, Weight};
use crate::checkpoint::Gguf;
use crate::{Error, Result, Tensor};

#[derive(Default)]
pub(in crate::model) struct Weights {
    by_key: IndexMap<String, Weight>,
    /// Every key that has been added, without its block.
    names: HashSet<String>,
}

impl Weights {
    pub(super) fn of_gguf(file: &Gguf) -> Result<Self> {
        let mut weights = Self::default();
        for tensor in file.tensors() {
            let stored = Stored::Plain(tensor.clone());
            // The first Mixtral files have a tensor for each expert.
            match Vec::from_iter(tensor.name().split('.'))[..] {
                ["blk", layer, kind @ ("ffn_gate" | "ffn_up" | "ffn_down"), expert, "weight"]
                    if expert.parse::<usize>().is_ok() =>
                {
                    let key = format!("blk.{layer}.{kind}_exps.weight");
                    weights.add_expert(key, expert.parse().unwrap_or_default(), stored)?;
                }
                _ => weights.add(tensor.name().to_owned(), Weight::new(Source::Stored(stored)))?,
            }
        }
        weights.check_experts(0).map(|()| weights)
    }

    pub(super) fn add(&mut self, key: String, weight: Weight) -> Result<()> {
        if let Some(twin) = self.get(&key) {
            return Err(twins(twin.stored_name(), weight.stored_name()));
        }
        self.set(key, weight);
        Ok(())
    }

    fn set(&mut self, key: String, weight: Weight) {
        self.names.insert(split_layer(&key).1.to_owned());
        self.by_key.insert(key, weight);
    }

    pub(super) fn add_values(&mut self, key: &str, values: Vec<f32>) {
        self.set(key.into(), Weight::new(Source::Values(values)));
    }

    pub(super) fn add_tensor(&mut self, key: String, tensor: Tensor) {
        self.set(key, Weight::new(Source::Given(tensor)));
    }

    /// Adds what `target` makes of `stored`.
    pub(super) fn add_target(&mut self, target: Target<'_>, stored: Stored) -> Result<()> {
        let Target { key, expert, rule } = target;
        match expert {
            Some(at) => self.add_expert(key.clone(), at, stored)?,
            None => self.add(key.clone(), Weight::new(Source::Stored(stored)))?,
        }
        self.by_key[&key].edits = rule.edits_for(&key);
        Ok(())
    }

    fn add_expert(&mut self, key: String, at: usize, stored: Stored) -> Result<()> {
        if self.get(&key).is_none() {
            self.set(key.clone(), Weight::new(Source::Stacked(BTreeMap::new())));
        }
        let weight = &mut self.by_key[&key];
        let (name, other) = (stored.name(), weight.stored_name().to_owned());
        let form = |stored: &Stored| (stored.dtype(), stored.sizes());
        if weight.parts().next().is_some_and(|first| form(first) != form(&stored)) {
            return Err(Error::Config(format!("{name:?} and {other:?} differ in shape or type")));
        }
        match &mut weight.source {
            Source::Stacked(experts) if !experts.contains_key(&at) => {
                experts.insert(at, stored);
                Ok(())
            }
            _ => Err(twins(&other, name)),
        }
    }

    /// Whether each stack has no gaps, and at least `count` experts.
    pub(super) fn check_experts(&self, count: usize) -> Result<()> {
        for weight in self.by_key.values() {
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
        const HEAD: &str = "output.weight";
        const TABLE: &str = "token_embd.weight";
        let stored = |key| self.get(key).and_then(|weight| weight.parts().next());
        let is_tied = match (stored(HEAD), stored(TABLE)) {
            (Some(Stored::Plain(head)), Some(Stored::Plain(table))) => head.has_values_of(table)?,
            (head, table) => head.is_some() && table.is_none(),
        };
        if is_tied && let Some(head) = self.by_key.shift_remove(HEAD) {
            self.by_key.entry(TABLE.into()).or_insert(head);
            self.names.remove(HEAD);
            self.names.insert(TABLE.into());
        }
        Ok(())
    }

    /// Puts in place of each weight those that `replace` gives for it.
    pub(super) fn rewrite(
        &mut self,
        mut replace: impl FnMut(String, Weight) -> Vec<(String, Weight)>,
    ) -> Result<()> {
        let before = std::mem::take(self).by_key.into_iter();
        let mut after = before.flat_map(|(key, weight)| replace(key, weight));
        after.try_for_each(|(key, weight)| self.add(key, weight))
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.by_key.retain(|key, _| keep(key));
        self.names = self.by_key.keys().map(|key| split_layer(key).1.to_owned()).collect();
    }

    pub(super) fn drop_layers(&mut self, layers: Range<usize>) {
        self.retain(|key| split_layer(key).0.is_none_or(|layer| !layers.contains(&layer)));
    }

    /// Whether there is a weight under this key, or under this name in any block.
    pub fn has(&self, name: &str) -> bool {
        self.by_key.contains_key(name) || self.names.contains(name)
    }

    pub fn get(&self, key: &str) -> Option<&Weight> {
        self.by_key.get(key)
    }

    pub(super) fn get_mut(&mut self, key: &str) -> Option<&mut Weight> {
        self.by_key.get_mut(key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &Weight)> {
        self.by_key.iter().map(|(key, weight)| (key.as_str(), weight))
    }
}

fn twins(first: &str, second: &str) -> Error {
    Error::Config(format!("{first:?} and {second:?} are the same weight"))
}
