//! A checkpoint in GGUF's terms, with a module that its weights are known to fit.

use std::collections::HashSet;

use super::architecture::Registry;
use super::weight::{Source, Weight};
use super::weights::Weights;
use super::{Architecture, GgufConfig, HfConfig, TensorMap, quantized, spellings};
use crate::checkpoint::{Checkpoint, Gguf, Metadata};
use crate::model::{CausalLm, TextEncoder};
use crate::nn::{Module, StateDict};
use crate::{Context, Error, LoadReport, Result};

pub(super) struct Blueprint {
    pub config: GgufConfig,
    pub map: TensorMap,
    /// No weights are in it yet.
    pub module: Built,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// An encoder is an error.
    Generate,
    /// A decoder needs no head.
    Embed,
    Convert,
}

pub(super) enum Built {
    Decoder(Box<dyn CausalLm>),
    Encoder(Box<dyn TextEncoder>),
}

impl Built {
    fn new(architecture: &dyn Architecture, config: &GgufConfig, purpose: Purpose) -> Result<Self> {
        if purpose != Purpose::Generate
            && let Some(encoder) = architecture.build_encoder(config)?
        {
            return Ok(Self::Encoder(encoder));
        }
        architecture.build(config).map(Self::Decoder)
    }

    pub fn as_mut(&mut self) -> &mut dyn Module {
        match self {
            Self::Decoder(module) => &mut **module,
            Self::Encoder(module) => &mut **module,
        }
    }

    pub fn vocab_size(&self) -> usize {
        match self {
            Self::Decoder(module) => module.vocab_size(),
            Self::Encoder(module) => module.vocab_size(),
        }
    }
}

impl Blueprint {
    /// `replacement` is the state dict of a model like this one, to take the checkpoint's place.
    pub fn new(
        ctx: &Context,
        checkpoint: &Checkpoint,
        registry: &Registry,
        replacement: Option<&StateDict>,
        purpose: Purpose,
    ) -> Result<Self> {
        let (architecture, mut config, map) = match checkpoint.gguf() {
            Some(file) if file.is_pretrained() => read_pretrained(ctx, checkpoint, registry)?,
            Some(file) => read_gguf(ctx, file, registry)?,
            None => read_folder(ctx, checkpoint, registry, purpose)?,
        };
        if config.weights.iter().next().is_none() {
            return Err(Error::format(checkpoint.path(), "it holds no weights"));
        }
        if let Some(state) = replacement {
            replace_weights(&mut config.weights, state);
        }
        config.note_extensions()?;
        let mut module = Built::new(architecture, &config, purpose)?;
        config.check_unread_keys()?;

        let wanted = module.as_mut().state_dict();
        spellings::fit_to(&mut config.weights, &wanted)?;
        spellings::declare_scales(module.as_mut(), &config.weights, &wanted);
        let mut blueprint = Self { config, map, module };
        blueprint.check(checkpoint.gguf().is_some() || replacement.is_some()).map(|()| blueprint)
    }

    /// Compares names and shapes before any weight is read, and reports in the checkpoint's terms.
    fn check(&mut self, has_gguf_names: bool) -> Result<()> {
        let (wanted, mut report) = (self.module.as_mut().state_dict(), LoadReport::default());
        let stored = wanted.iter().filter(|(key, _)| self.config.weights.get(key).is_some());
        let stored = HashSet::<_>::from_iter(stored.map(|(_, x)| x.identity()));
        for (key, slot) in wanted.iter() {
            match self.config.weights.get_mut(key) {
                Some(weight) => {
                    if !weight.fit(slot.sizes()) {
                        report.misshapen.push(weight.misfit(slot.sizes()));
                    }
                }
                // It is tied to another.
                None if stored.contains(&slot.identity()) => {}
                None => {
                    let theirs = self.map.source(key).filter(|_| !has_gguf_names);
                    report.missing.push(theirs.map_or(key.to_owned(), |(name, _)| name));
                }
            }
        }
        let is_used = |key: &str| wanted.get(key).is_some() || self.config.was_read(key);
        let unused = self.config.weights.iter().filter(|(key, _)| !is_used(key));
        report.unexpected = unused.map(|(_, weight)| weight.stored_name().to_owned()).collect();
        if report.is_empty() { Ok(()) } else { Err(Error::StateDict(report)) }
    }
}

type Restated<'a> = (&'a dyn Architecture, GgufConfig, TensorMap);

pub(super) fn read_gguf<'a>(
    ctx: &Context,
    file: &Gguf,
    registry: &'a Registry,
) -> Result<Restated<'a>> {
    let (metadata, refuse) = (file.metadata(), |why: &str| Err(Error::format(file.path(), why)));
    match metadata.get("general.type")? {
        Some("adapter") => return refuse("this is a LoRA adapter, not a model"),
        Some("mmproj") => return refuse("this is a vision or audio projector, not a model"),
        Some("imatrix") => return refuse("this is an importance matrix, not a model"),
        _ => {}
    }
    let name = metadata.require("general.architecture")?;
    let architecture = registry.by_name(name)?;
    if file.tensors().len() == 0 {
        return refuse("it holds no weights");
    }
    let mut config = GgufConfig::new(ctx, name, metadata, Weights::of_gguf(file)?);
    config.drop_prediction_layers()?;
    let map = complete(architecture, &mut config)?;
    spellings::respell(&mut config.weights, &map)?;
    Ok((architecture, config, map))
}

/// A loaded model's own state dict, which was saved with its `config.json`.
fn read_pretrained<'a>(
    ctx: &Context,
    file: &Checkpoint,
    registry: &'a Registry,
) -> Result<Restated<'a>> {
    let (architecture, mut config, map) = restate(ctx, file, registry, &mut HfConfig::read(file)?)?;
    replace_weights(&mut config.weights, &file.state_dict(ctx)?);
    Ok((architecture, config, map))
}

/// What `config.json` says, with no weights yet.
fn restate<'a>(
    ctx: &Context,
    checkpoint: &Checkpoint,
    registry: &'a Registry,
    hf: &mut HfConfig,
) -> Result<Restated<'a>> {
    let architecture = registry.by_model_type(checkpoint.architecture()?, hf.model_type())?;
    let name = architecture.names().first().copied().unwrap_or(hf.model_type());
    let mut config = GgufConfig::new(ctx, name, &Metadata::new(), Weights::default());
    architecture.describe(hf, &mut config)?;
    let mut map = complete(architecture, &mut config)?;
    if hf.is_wrapped {
        map.model += ".language_model";
    }
    Ok((architecture, config, map))
}

fn read_folder<'a>(
    ctx: &Context,
    folder: &Checkpoint,
    registry: &'a Registry,
    purpose: Purpose,
) -> Result<Restated<'a>> {
    let mut hf = HfConfig::read(folder)?;
    let (architecture, mut config, map) = restate(ctx, folder, registry, &mut hf)?;
    let stored = quantized::weights_of(folder, &hf)?;
    folder.require_weights()?;

    let layers = config.count("block_count")?;
    let predicting =
        layers..layers.saturating_add(hf.get("num_nextn_predict_layers")?.unwrap_or(0));
    for tensor in stored {
        let (name, weights) = (tensor.name(), &mut config.weights);
        if map.leaves_out(name) || map.locate(name).0.is_some_and(|at| predicting.contains(&at)) {
            continue;
        }
        let targets = map.targets(name);
        if targets.is_empty() {
            // Under a key that no model has, it is reported together with all else that is amiss.
            weights.add(format!("?{name}"), Weight::new(Source::Stored(tensor.clone())))?;
        }
        for target in targets.into_iter().filter(|target| !map.leaves_out(&target.key)) {
            weights.add_target(target, tensor.clone())?;
        }
    }
    config.weights.check_experts(config.optional_count("expert_count")?.unwrap_or(0))?;

    // sentence-transformers saves a decoder without its head.
    let is_for_embeddings = || folder.folder().is_some_and(|at| at.join("modules.json").exists());
    let needs_head = match purpose {
        Purpose::Generate => true,
        Purpose::Embed => false,
        Purpose::Convert => !is_for_embeddings(),
    };
    if hf.get("tie_word_embeddings")? == Some(true) {
        config.weights.tie()?;
    } else if needs_head && config.weights.get("output.weight").is_none() {
        let mut report = LoadReport::default();
        report.missing.extend(map.source("output.weight").map(|(name, _)| name));
        return Err(Error::StateDict(report));
    }
    Ok((architecture, config, map))
}

/// Fills in the architecture's defaults, and gives its names.
fn complete(architecture: &dyn Architecture, config: &mut GgufConfig) -> Result<TensorMap> {
    let mut map = TensorMap::new();
    architecture.defaults(config)?;
    architecture.tensors(config, &mut map)?;
    Ok(map)
}

/// Keeps only the tensors that are settings. A head that is the embedding stays tied.
fn replace_weights(weights: &mut Weights, state: &StateDict) {
    weights.retain(|key| key.starts_with("rope_"));
    let table = state.get("token_embd.weight").map(|table| table.identity());
    for (key, tensor) in state.iter() {
        if key != "output.weight" || Some(tensor.identity()) != table {
            weights.add_tensor(key.to_owned(), tensor.clone());
        }
    }
}
