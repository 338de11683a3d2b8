//! LoRA: fine-tuning through two small matrices beside each frozen weight, of any type.
//!
//! The functions take any [`Module`] or a [`Model`]. For a `Model` with an
//! [`Architecture`](crate::model::architecture::Architecture), they also translate between GGUF's names and transformers', so an adapter from either side fits a
//! model from either side.
//!
//! ```
//! use ggml_torch::lora::{self, LoraConfig};
//! use ggml_torch::{Context, model::Model};
//!
//! let (ctx, folder) = (Context::cpu()?, tempfile::tempdir().unwrap());
//! let mut model = Model::open(&ctx, "tests/data/generation/model.gguf")?;
//! lora::add(&mut model, &LoraConfig::new(8, ["q_proj", "v_proj"]).alpha(16.0))?;
//! // Train `model.module_mut()`, then:
//! lora::save_peft(&model, folder.path())?;
//!
//! let mut fresh = Model::open(&ctx, "tests/data/generation/model.gguf")?;
//! lora::load(&mut fresh, folder.path())?;
//! lora::merge(&mut fresh)?;
//! # Ok::<(), ggml_torch::Error>(())
//! ```

mod adapter;
mod config;
mod gguf;
mod peft;
mod site;

use std::path::Path;

pub use config::LoraConfig;

use self::adapter::Adapter;
use crate::checkpoint::Checkpoint;
use crate::model::{Model, Origin};
use crate::nn::derived::{MemberMut, MemberRef};
use crate::nn::pattern::Pattern;
use crate::nn::{Linear, LowRank, Module, layers_mut, require_grads};
use crate::{Error, Result};

/// What can have adapters: any [`Module`], or a [`Model`].
pub trait Adaptable: sealed::Adaptable {}

mod sealed {
    use super::{MemberMut, MemberRef, Origin};

    pub trait Adaptable {
        fn root(&self) -> MemberRef<'_>;

        fn root_mut(&mut self) -> MemberMut<'_>;

        fn origin(&self) -> Origin {
            Origin::default()
        }
    }
}

impl<M: Module + ?Sized> Adaptable for M {}
impl<M: Module + ?Sized> sealed::Adaptable for M {
    fn root(&self) -> MemberRef<'_> {
        self.member(false)
    }

    fn root_mut(&mut self) -> MemberMut<'_> {
        self.member_mut(false)
    }
}

impl Adaptable for Model {}
impl sealed::Adaptable for Model {
    fn root(&self) -> MemberRef<'_> {
        self.module().member(false)
    }

    fn root_mut(&mut self) -> MemberMut<'_> {
        self.module_mut().member_mut(false)
    }

    fn origin(&self) -> Origin {
        self.origin.clone()
    }
}

/// Gives the [`Linear`] layers that `config` names an adapter to train, and freezes all else.
///
/// The adapters' keys end in `lora_A.weight` and `lora_B.weight`. It is an error, and nothing
/// changes, if a target names no layer or a layer has an adapter already.
pub fn add(target: &mut (impl Adaptable + ?Sized), config: &LoraConfig) -> Result<()> {
    config.check()?;
    let origin = target.origin();
    let layers = layers_mut::<Linear>(target.root_mut());
    let mut is_chosen = vec![false; layers.len()];
    for name in &config.targets {
        let (pattern, mut is_found) = (Pattern::new(&format!("**.{name}")), false);
        for ((path, layer), is_chosen) in layers.iter().zip(&mut is_chosen) {
            if pattern.find(path).or_else(|| pattern.find(&origin.layer_name(path))).is_none() {
                continue;
            }
            if layer.lora.is_some() {
                let reason = format!("the layer {path:?} has an adapter already: merge that first");
                return Err(Error::InvalidArgument(reason));
            }
            (is_found, *is_chosen) = (true, true);
        }
        if !is_found {
            let names = layers.iter().filter_map(|(path, _)| path.rsplit('.').next());
            let names = indexmap::IndexSet::<_>::from_iter(names);
            let reason = format!("the LoRA target {name:?} is none of the Linear layers {names:?}");
            return Err(Error::InvalidArgument(reason));
        }
    }
    let mut additions = Vec::new();
    for ((_, layer), _) in layers.into_iter().zip(is_chosen).filter(|(_, is_chosen)| *is_chosen) {
        let lora = LowRank::beside(&layer.weight, config.rank, config.alpha, config.dropout);
        additions.push((lora.moved_to(&layer.weight)?, layer));
    }
    additions.into_iter().for_each(|(lora, layer)| layer.lora = Some(lora));
    let is_adapter = |key: &str| key.ends_with("lora_A.weight") || key.ends_with("lora_B.weight");
    require_grads(target.root_mut(), &is_adapter);
    Ok(())
}

/// Applies the adapter in a GGUF file, or in a PEFT folder or its safetensors file.
///
/// It is frozen, with dropout off, and adds to any adapter that is there already. It may adapt an
/// embedding, and may replace the embedding and the head with ones for more tokens. If it does not
/// fit, the error lists why and nothing changes.
pub fn load(target: &mut (impl Adaptable + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    load_scaled(target, path, 1.0)
}

/// Like [`load`], with the adapter's change to the weights multiplied by `scale`.
pub fn load_scaled(
    target: &mut (impl Adaptable + ?Sized),
    path: impl AsRef<Path>,
    scale: f32,
) -> Result<()> {
    if !scale.is_finite() {
        return Err(Error::InvalidArgument(format!("an adapter cannot be scaled by {scale}")));
    }
    let origin = target.origin();
    let Some((_, layer)) = layers_mut::<Linear>(target.root_mut()).pop() else {
        return Err(Error::InvalidArgument("the module has no Linear layer to adapt".into()));
    };
    let ctx = layer.weight.context().clone();
    let file = Checkpoint::open(peft::weights_at(path.as_ref())?)?.with_mmap(false);
    let mut adapter = match file.gguf() {
        Some(file) => gguf::read(&ctx, file, &origin)?,
        None => peft::read(&ctx, &file, &origin)?,
    };
    adapter.layers.values_mut().for_each(|layer| layer.alpha *= scale);
    adapter.changes =
        adapter.changes.into_iter().map(|(key, change)| (key, change * scale)).collect();
    adapter.attach(target)
}

/// Writes the adapters as PEFT does: `adapter_config.json` and `adapter_model.safetensors` in
/// `folder`, which is made if need be.
pub fn save_peft(target: &(impl Adaptable + ?Sized), folder: impl AsRef<Path>) -> Result<()> {
    peft::write(&Adapter::of(target)?, &target.origin(), folder.as_ref())
}

/// Writes the adapters as a file for llama.cpp's `--lora`.
///
/// llama.cpp takes it only if it names an architecture, which it does for a [`Model`] that was
/// loaded from a checkpoint.
pub fn save_gguf(target: &(impl Adaptable + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    gguf::write(&Adapter::of(target)?, &target.origin(), path.as_ref())
}

/// Adds each adapter into its layer's weight and removes it, so that it costs no more time.
///
/// A quantized weight becomes F16, since quantizing again can round the change away; to do that
/// anyway, call [`Module::to`]. After an error, the layers that are not yet merged keep their
/// adapters.
pub fn merge(target: &mut (impl Adaptable + ?Sized)) -> Result<()> {
    site::merge_linear(target.root_mut())?;
    site::merge_embeddings(target.root_mut())
}
