//! From a checkpoint to one of the built-in models.
//!
//! The models know GGUF alone: its keys, its tensor names and its values. A Hugging Face folder is
//! first restated in those terms, so loading it and converting it cannot disagree.

mod config;
mod convert;
mod file_type;
mod keys;
mod load;
mod origin;
mod placement;
mod rope;
pub(crate) mod transformers;
mod weights;

use std::borrow::Cow;

pub(super) use config::Config;
pub use convert::{ConvertOptions, convert};
pub use file_type::FileType;
pub use load::LoadOptions;
pub(crate) use origin::Origin;
pub use placement::Placement;
pub(super) use weights::{Weight, Weights, split_layer};

use super::CausalLm;
use super::architectures::gemma3::Gemma3;
use super::architectures::gpt2::Gpt2;
use super::architectures::llama::Llama;
use super::architectures::phi3::Phi3;
use super::architectures::qwen::{qwen2, qwen3};
use crate::checkpoint::{Checkpoint, Metadata};
use crate::nn::StateDict;
use crate::{Context, Error, LoadReport, Result};

type Build = fn(&Context, &Config) -> Box<dyn CausalLm>;

/// By `general.architecture`.
const BUILT_IN: [(&str, Build); 7] = [
    ("llama", |ctx, config| Box::new(Llama::new(ctx, config))),
    ("qwen2", |ctx, config| Box::new(qwen2(ctx, config))),
    ("qwen3", |ctx, config| Box::new(qwen3(ctx, config))),
    ("qwen3moe", |ctx, config| Box::new(qwen3(ctx, config))),
    ("gemma3", |ctx, config| Box::new(Gemma3::new(ctx, config))),
    ("phi3", |ctx, config| Box::new(Phi3::new(ctx, config))),
    ("gpt2", |ctx, config| Box::new(Gpt2::new(ctx, config))),
];

pub(super) fn is_built_in(architecture: &str) -> bool {
    BUILT_IN.iter().any(|(known, _)| *known == architecture)
}

/// A checkpoint in GGUF's terms, with a module that its weights are known to fit.
pub(super) struct Blueprint<'a> {
    pub metadata: Cow<'a, Metadata>,
    pub config: Config,
    pub weights: Weights,
    /// No weights are in it yet.
    pub module: Box<dyn CausalLm>,
}

impl<'a> Blueprint<'a> {
    pub fn new(ctx: &Context, checkpoint: &'a Checkpoint) -> Result<Self> {
        let (metadata, weights) = match checkpoint.gguf() {
            Some(file) => (Cow::Borrowed(file.metadata()), Weights::of_gguf(file)?),
            None => {
                let (metadata, weights) = transformers::restate(checkpoint)?;
                (Cow::Owned(metadata), weights)
            }
        };
        let refuse = |why: &str| Err(Error::format(checkpoint.path(), why));
        match metadata.get("general.type")? {
            Some("adapter") => return refuse("this is a LoRA adapter, not a model"),
            Some("mmproj") => return refuse("this is a vision or audio projector, not a model"),
            Some("imatrix") => return refuse("this is an importance matrix, not a model"),
            _ => {}
        }
        let name: &str = metadata.require("general.architecture")?;
        let Some((name, build)) = BUILT_IN.iter().find(|(known, _)| *known == name) else {
            return Err(unknown(name, BUILT_IN.iter().map(|(known, _)| *known)));
        };
        if weights.is_empty() {
            return refuse("it holds no weights");
        }

        let config = Config::new(ctx, name, &metadata, &weights)?;
        let module = build(ctx, &config);
        let blueprint = Self { metadata, config, weights, module };
        blueprint.check(checkpoint).map(|()| blueprint)
    }

    /// Takes the weights of a module like this one, in place of the checkpoint's.
    pub fn replace_weights(&mut self, state: &StateDict) -> Result<()> {
        self.module.load_state_dict(state)?;
        self.weights.retain(|key| self.config.rope.reads(key));
        for (key, tensor) in self.module.named_parameters() {
            self.weights.add_tensor(key, tensor);
        }
        Ok(())
    }

    /// Compares names and shapes before any weight is read, and reports in the checkpoint's terms.
    fn check(&self, checkpoint: &Checkpoint) -> Result<()> {
        let (wanted, mut report) = (self.module.state_dict(), LoadReport::default());
        for (key, slot) in wanted.iter() {
            match self.weights.get(key) {
                Some(weight) if weight.sizes() == slot.sizes() => {}
                Some(weight) => report.misshapen.push(weight.misfit(slot.sizes())),
                None if key == "output.weight" => {}
                None if checkpoint.gguf().is_some() => report.missing.push(key.to_owned()),
                None => report.missing.push(transformers::name_of(self.config.architecture, key)),
            }
        }
        let is_used = |key: &str| wanted.get(key).is_some() || self.config.rope.reads(key);
        let unused = self.weights.iter().filter(|(key, _)| !is_used(key));
        report.unexpected = unused.map(|(_, weight)| weight.stored_name().to_owned()).collect();
        if report.is_empty() { Ok(()) } else { Err(Error::StateDict(report)) }
    }
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let known = Vec::from_iter(known).join(", ");
    Error::Unsupported(format!("the architecture {name:?} is not supported, only {known}"))
}
