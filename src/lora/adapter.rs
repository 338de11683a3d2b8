//! An adapter apart from its model, on its way to or from a file.

use std::collections::HashMap;
use std::path::Path;

use indexmap::IndexMap;

use super::Adaptable;
use crate::nn::derived::MemberRef;
use crate::nn::{Linear, LowRank, StateDict, fitted, join, layers, layers_mut, slots};
use crate::{Error, LoadReport, Result, Tensor};

/// In the module's own terms.
pub(super) struct Adapter {
    /// By the path of the layer. There is at least one.
    pub layers: IndexMap<String, LowRank>,
    /// Parameters that are replaced whole, such as PEFT's `modules_to_save`.
    pub replacements: StateDict,
}

/// What a tensor of an adapter file is, with the name of its layer.
pub(super) enum Role<'a> {
    A(&'a str),
    B(&'a str),
    Replacement,
}

impl Adapter {
    pub fn of(root: MemberRef<'_>) -> Result<Self> {
        let adapted = |(path, layer): (String, &Linear)| Some((path, layer.lora.clone()?));
        let layers: IndexMap<_, _> = layers(root).into_iter().filter_map(adapted).collect();
        if layers.is_empty() {
            return Err(Error::InvalidArgument("the module has no adapters to save".into()));
        }
        Ok(Self { layers, replacements: StateDict::new() })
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
        Ok(Self { layers, replacements })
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
        self.check_fit(target)?;
        for (path, layer) in layers::<Linear>(target.root()) {
            let Some(new) = self.layers.get_mut(&path) else { continue };
            let both = layer.lora.as_ref().map(|old| old.joined(new));
            *new = both.as_ref().unwrap_or(new).moved_to(&layer.weight)?;
        }
        for slot in slots(target.root()) {
            if let Some(given) = self.replacements.get(&slot.key) {
                self.replacements.insert(slot.key, fitted(given, slot.tensor)?);
            }
        }
        let matrices = self.layers.values().flat_map(|layer| [&layer.a, &layer.b]);
        let tensors = matrices.chain(self.replacements.iter().map(|(_, tensor)| tensor));
        self.layers[0].a.context().eval(tensors)?;

        for slot in slots(target.root_mut()) {
            if let Some(tensor) = self.replacements.get(&slot.key) {
                *slot.tensor = tensor.clone();
            }
        }
        for (path, layer) in layers_mut::<Linear>(target.root_mut()) {
            layer.lora = self.layers.swap_remove(&path).or(layer.lora.take());
        }
        Ok(())
    }

    fn check_fit(&self, target: &(impl Adaptable + ?Sized)) -> Result<()> {
        let mut report = LoadReport::default();
        let mut check = |key: String, given: &Tensor, wanted: Option<Vec<usize>>| match wanted {
            Some(wanted) if wanted == given.sizes() => {}
            Some(wanted) => report.misshapen.push((key, wanted, given.sizes().into())),
            None => report.unexpected.push(key),
        };
        let linear: HashMap<String, &Linear> = layers(target.root()).into_iter().collect();
        for (path, lora) in &self.layers {
            let (sizes, rank) = (linear.get(path).map(|layer| layer.weight.dims()), lora.rank());
            check(join(path, "lora_A.weight"), &lora.a, sizes.map(|[_, from]| vec![rank, from]));
            check(join(path, "lora_B.weight"), &lora.b, sizes.map(|[to, _]| vec![to, rank]));
        }
        let own = slots(target.root()).into_iter().map(|slot| (slot.key, slot.tensor));
        let own: HashMap<String, &Tensor> = own.collect();
        for (key, given) in self.replacements.iter() {
            check(key.into(), given, own.get(key).map(|tensor| tensor.sizes().into()));
        }
        if report.is_empty() { Ok(()) } else { Err(Error::StateDict(report)) }
    }
}
