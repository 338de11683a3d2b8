//! An adapter apart from its model, on its way to or from a file.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use indexmap::IndexMap;

use super::Adaptable;
use super::site::{Site, changed, sites};
use crate::nn::{Embedding, Linear, LowRank, StateDict, fitted, join, layers_mut, slots};
use crate::{Error, LoadReport, Result, Tensor};

/// In the module's own terms.
#[derive(Default)]
pub(super) struct Adapter {
    /// By the path of the layer.
    pub layers: IndexMap<String, LowRank>,
    /// Parameters that are replaced whole, such as PEFT's `modules_to_save`.
    pub replacements: StateDict,
    /// What is added to tensors that have no layer to hold an adapter.
    pub changes: StateDict,
    /// The paths of those of `layers` that are embeddings, for writing.
    pub embeddings: HashSet<String>,
}

/// What a tensor of an adapter file is, with the name of its layer.
pub(super) enum Role<'a> {
    A(&'a str),
    B(&'a str),
    Replacement,
}

impl Adapter {
    pub fn of(target: &(impl Adaptable + ?Sized)) -> Result<Self> {
        let mut adapter = Self::default();
        for Site { path, lora, is_embedding, .. } in sites(|| target.root()) {
            adapter.embeddings.extend(is_embedding.then(|| path.clone()));
            adapter.layers.extend(lora.map(|lora| (path, lora)));
        }
        if adapter.layers.is_empty() {
            return Err(Error::InvalidArgument("the module has no adapters to save".into()));
        }
        Ok(adapter)
    }

    /// Pairs the tensors of the file at `path`. Each layer's alpha is its rank, for a scale of 1.
    pub fn from_tensors(
        path: &Path,
        tensors: &StateDict,
        role: fn(&str) -> Role<'_>,
    ) -> Result<Self> {
        let refuse = |why: String| Err(Error::format(path, why));
        let mut pairs: IndexMap<&str, [Option<Tensor>; 2]> = IndexMap::new();
        let mut replacements = StateDict::new();
        for (name, tensor) in tensors.iter() {
            if !tensor.dtype().is_floating_point() {
                return refuse(format!("the tensor {name:?} holds {} values", tensor.dtype()));
            }
            let twin = match role(name) {
                Role::A(layer) => pairs.entry(layer).or_default()[0].replace(tensor.clone()),
                Role::B(layer) => pairs.entry(layer).or_default()[1].replace(tensor.clone()),
                Role::Replacement => replacements.insert(name, tensor.clone()),
            };
            if twin.is_some() {
                return refuse(format!("{name:?} belongs to a second adapter in the same file"));
            }
        }
        let mut layers = IndexMap::new();
        for (layer, pair) in pairs {
            let [Some(a), Some(b)] = pair else {
                return refuse(format!(
                    "the adapter of {layer:?} has only one of its two matrices"
                ));
            };
            match (a.sizes(), b.sizes()) {
                (&[rank, _], &[_, inner]) if rank == inner && rank > 0 => {
                    layers.insert(layer.into(), LowRank { alpha: rank as f32, a, b, dropout: None })
                }
                (a, b) => {
                    return refuse(format!(
                        "the matrices {a:?} and {b:?} of {layer:?} do not pair"
                    ));
                }
            };
        }
        if layers.is_empty() {
            return refuse("this is not a LoRA adapter: it holds no pairs of matrices".into());
        }
        Ok(Self { layers, replacements, ..Self::default() })
    }

    /// One alpha for a file, and each layer's matrices with any difference from it multiplied in.
    pub fn with_one_alpha(&self) -> (f32, impl Iterator<Item = (&str, [Tensor; 2])>) {
        let alpha = self.layers.values().map(|layer| layer.alpha).find(|&alpha| alpha > 0.0);
        let alpha = alpha.unwrap_or(1.0);
        let layers = self.layers.iter().map(move |(path, LowRank { a, b, alpha: own, .. })| {
            let b = if *own == alpha { b.clone() } else { b.detach() * (own / alpha) };
            (path.as_str(), [a.clone(), b])
        });
        (alpha, layers)
    }

    pub fn attach(mut self, target: &mut (impl Adaptable + ?Sized)) -> Result<()> {
        let sites = sites(|| target.root());
        self.check_fit(target, &sites)?;
        for Site { path, weight, lora, .. } in &sites {
            let Some(new) = self.layers.get_mut(path) else { continue };
            let both = lora.as_ref().map(|old| old.joined(new));
            *new = both.as_ref().unwrap_or(new).moved_to(weight)?;
        }
        for slot in slots(target.root()) {
            let mut value = self.replacements.get(&slot.key).cloned();
            if let Some(change) = self.changes.get(&slot.key) {
                value = Some(changed(value.as_ref().unwrap_or(slot.tensor), change)?);
            }
            if let Some(value) = value {
                self.replacements.insert(slot.key, fitted(&value, slot.tensor)?);
            }
        }
        let matrices = self.layers.values().flat_map(|layer| [&layer.a, &layer.b]);
        let tensors = matrices.chain(self.replacements.iter().map(|(_, tensor)| tensor));
        sites[0].weight.context().eval(tensors)?;

        for slot in slots(target.root_mut()) {
            if let Some(tensor) = self.replacements.get(&slot.key) {
                *slot.tensor = tensor.clone();
            }
        }
        for (path, layer) in layers_mut::<Linear>(target.root_mut()) {
            layer.lora = self.layers.swap_remove(&path).or(layer.lora.take());
        }
        for (path, table) in layers_mut::<Embedding>(target.root_mut()) {
            table.lora = self.layers.swap_remove(&path).or(table.lora.take());
        }
        Ok(())
    }

    fn check_fit(&self, target: &(impl Adaptable + ?Sized), sites: &[Site]) -> Result<()> {
        let own =
            slots(target.root()).into_iter().map(|slot| (slot.key, slot.tensor.sizes().to_vec()));
        let mut own: HashMap<String, Vec<usize>> = own.collect();
        let mut report = LoadReport::default();
        for (site, tokens) in self.resized(sites) {
            if site.lora.is_some() {
                let reason =
                    format!("{:?} has an adapter, so its vocabulary cannot change", site.path);
                return Err(Error::InvalidArgument(reason));
            }
            for key in ["weight", "bias"].map(|name| join(&site.path, name)) {
                let Some(sizes) = own.get_mut(&key) else { continue };
                sizes[0] = tokens;
                report.missing.extend(self.replacements.get(&key).is_none().then_some(key));
            }
        }
        for Site { path, is_embedding, .. } in sites {
            let (Some(lora), sizes) = (self.layers.get(path), own[&join(path, "weight")].clone())
            else {
                continue;
            };
            let [to, from] =
                if *is_embedding { [sizes[1], sizes[0]] } else { [sizes[0], sizes[1]] };
            own.insert(join(path, "lora_A.weight"), vec![lora.rank(), from]);
            own.insert(join(path, "lora_B.weight"), vec![to, lora.rank()]);
        }

        let matrices = self.layers.iter().flat_map(|(path, lora)| {
            [(join(path, "lora_A.weight"), &lora.a), (join(path, "lora_B.weight"), &lora.b)]
        });
        let whole = self.replacements.iter().chain(self.changes.iter());
        for (key, given) in matrices.chain(whole.map(|(key, given)| (key.to_owned(), given))) {
            match own.get(&key) {
                Some(wanted) if wanted == given.sizes() => {}
                Some(wanted) => report.misshapen.push((key, wanted.clone(), given.sizes().into())),
                None => report.unexpected.push(key),
            }
        }
        if report.is_empty() { Ok(()) } else { Err(Error::StateDict(report)) }
    }

    /// If the first embedding is replaced by one for another number of tokens: each layer with a
    /// row for every token, and that number. The head is the last linear layer.
    fn resized<'a>(&self, sites: &'a [Site]) -> Vec<(&'a Site, usize)> {
        let Some(first) = sites.first().filter(|site| site.is_embedding) else { return Vec::new() };
        let (before, given) =
            (first.weight.size(0), self.replacements.get(&join(&first.path, "weight")));
        let Some(&[tokens @ (1..), _]) = given.map(Tensor::sizes) else { return Vec::new() };
        let by_token = sites.iter().filter(|site| site.is_embedding).chain(sites.last());
        let by_token = by_token.filter(|site| site.weight.size(0) == before && tokens != before);
        by_token.map(|site| (site, tokens)).collect()
    }
}
