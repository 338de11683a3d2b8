//! Making a [`Model`] from a checkpoint.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::architecture::Registry;
use super::blueprint::{Blueprint, Built, Purpose};
use super::weight::Weight;
use super::{Architecture, Origin, Placement};
use crate::checkpoint::{Checkpoint, Gguf, StoredTensor};
use crate::model::{CausalLm, Model};
use crate::nn::StateDict;
use crate::{Context, Result, text};

type Build = dyn Fn(&Context, &Checkpoint) -> Result<Box<dyn CausalLm>> + Send + Sync;

/// How [`Model::from_checkpoint`] loads.
#[derive(Clone, Default)]
#[must_use]
pub struct LoadOptions {
    registry: Registry,
    modules: BTreeMap<String, Arc<Build>>,
    placement: Placement,
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the weights go, if the context has backends beside the CPU.
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    /// Adds an architecture of your own, in place of any built-in one with the same names.
    pub fn register(mut self, architecture: impl Architecture) -> Self {
        self.registry.add(architecture);
        self
    }

    /// A short form of [`register`](Self::register), for a module whose keys are the names in the
    /// file. It gets no renaming and no `convert`.
    ///
    /// `build` declares the module for a checkpoint whose
    /// [`architecture`](Checkpoint::architecture) is `name`.
    pub fn architecture<M: CausalLm>(
        mut self,
        name: impl Into<String>,
        build: impl Fn(&Context, &Checkpoint) -> Result<M> + Send + Sync + 'static,
    ) -> Self {
        let boxed: Arc<Build> = Arc::new(move |ctx, file| Ok(Box::new(build(ctx, file)?)));
        self.modules.insert(name.into(), boxed);
        self
    }
}

impl fmt::Debug for LoadOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOptions")
            .field("architectures", &self.registry)
            .field("modules", &self.modules.keys())
            .field("placement", &self.placement)
            .finish()
    }
}

impl Model {
    /// Loads a GGUF file or a Hugging Face folder of a built-in architecture.
    ///
    /// From either format, the module's state dict has the names and the values of a GGUF file.
    ///
    /// ```
    /// use ggml_torch::{Context, model::Model};
    ///
    /// let model = Model::open(&Context::cpu()?, "tests/data/generation/model.gguf")?;
    /// assert_eq!(model.generate(&[1, 42, 128], 4)?.len(), 4);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn open(ctx: &Context, path: impl AsRef<Path>) -> Result<Self> {
        Self::from_checkpoint(ctx, &Checkpoint::open(path)?, &LoadOptions::new())
    }

    /// As [`open`](Self::open), from a checkpoint that is open already, and with options.
    pub fn from_checkpoint(
        ctx: &Context,
        checkpoint: &Checkpoint,
        options: &LoadOptions,
    ) -> Result<Self> {
        match Loaded::new(ctx, checkpoint, options, Purpose::Generate)? {
            Loaded { module: Built::Decoder(module), origin } => {
                Self::loaded(ctx, checkpoint, module, origin)
            }
            _ => unreachable!("no encoder is built to generate"),
        }
    }

    pub(super) fn loaded(
        ctx: &Context,
        checkpoint: &Checkpoint,
        module: Box<dyn CausalLm>,
        origin: Origin,
    ) -> Result<Self> {
        let mut model = Self::from_box(ctx, module);
        model.origin = origin;
        model.set_end_tokens(text::declared_end_tokens(checkpoint)?);
        Ok(model)
    }

    /// Loads the file's weights, of any type, into the module, whose keys must be the file's
    /// tensor names. The end tokens become the file's. On an error nothing has changed.
    pub fn load_gguf(&mut self, file: &Gguf) -> Result<()> {
        let (state, end_tokens) = (file.state_dict(self.context())?, text::end_tokens_in(file)?);
        self.module_mut().load_state_dict(&state)?;
        self.set_end_tokens(end_tokens);
        self.origin = Origin::of_gguf(self.context(), file, &Registry::default());
        Ok(())
    }
}

/// A module with its weights in their places.
pub(super) struct Loaded {
    pub module: Built,
    pub origin: Origin,
}

impl Loaded {
    pub fn new(
        ctx: &Context,
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        purpose: Purpose,
    ) -> Result<Self> {
        let own = checkpoint.architecture().ok().and_then(|name| options.modules.get(name));
        let (mut module, state, homes, origin) = match own {
            Some(build) => {
                let module = build(ctx, checkpoint)?;
                let bytes = |key: &str| checkpoint.tensor(key).map(StoredTensor::nbytes);
                let homes = options.placement.resolve(ctx, &module.state_dict(), bytes)?;
                let origin =
                    checkpoint.gguf().map(|file| Origin::of_gguf(ctx, file, &options.registry));
                (
                    Built::Decoder(module),
                    checkpoint.state_dict(ctx)?,
                    homes,
                    origin.unwrap_or_default(),
                )
            }
            None => {
                let Blueprint { mut module, config, map } =
                    Blueprint::new(ctx, checkpoint, &options.registry, None, purpose)?;
                let bytes = |key: &str| {
                    let weight = config.weights.get(key)?;
                    Some(weight.stored_dtype().bytes(weight.sizes()?.iter().product()))
                };
                let declared = module.as_mut().state_dict();
                let homes = options.placement.resolve(ctx, &declared, bytes)?;
                // Each goes on its way before the next is read, so the host never holds them all.
                let load = |(key, weight): (&str, &Weight)| {
                    let mut tensor = weight.load(ctx, key)?;
                    if let Some(home) = homes.get(key) {
                        tensor = tensor.sent_to(home)?;
                        weight.release();
                    }
                    Ok((key.to_owned(), tensor))
                };
                let wanted = config.weights.iter().filter(|(key, _)| declared.get(key).is_some());
                let state = wanted.map(load).collect::<Result<StateDict>>()?;
                (module, state, homes, Origin::new(&config, map))
            }
        };
        module.as_mut().load_state_dict(&state)?;
        drop(state);
        module.as_mut().place(&|key| homes.get(key).cloned())?;
        Ok(Self { module, origin })
    }
}
