//! Making a [`Model`] from a checkpoint.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::architecture::Blueprint;
use super::{CausalLm, Model};
use crate::checkpoint::{Checkpoint, Gguf};
use crate::nn::StateDict;
use crate::{Context, Result, text};

type Build = dyn Fn(&Context, &Checkpoint) -> Result<Box<dyn CausalLm>> + Send + Sync;

/// How [`Model::from_checkpoint`] loads.
#[derive(Clone, Default)]
#[must_use]
pub struct LoadOptions {
    architectures: BTreeMap<String, Arc<Build>>,
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Registers an architecture of your own, in place of any built-in one of that name.
    ///
    /// `build` declares the module for a checkpoint whose
    /// [`architecture`](Checkpoint::architecture) is `name`. The checkpoint's tensors are then
    /// loaded into it, under the names that they have in the file.
    pub fn architecture<M: CausalLm>(
        mut self,
        name: impl Into<String>,
        build: impl Fn(&Context, &Checkpoint) -> Result<M> + Send + Sync + 'static,
    ) -> Self {
        let boxed: Arc<Build> = Arc::new(move |ctx, file| Ok(Box::new(build(ctx, file)?)));
        self.architectures.insert(name.into(), boxed);
        self
    }
}

impl fmt::Debug for LoadOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOptions").field("architectures", &self.architectures.keys()).finish()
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
        let own = checkpoint.architecture().ok().and_then(|name| options.architectures.get(name));
        let (mut module, state) = match own {
            Some(build) => (build(ctx, checkpoint)?, checkpoint.state_dict(ctx)?),
            None => {
                let Blueprint { module, config, weights, .. } = Blueprint::new(ctx, checkpoint)?;
                let weights = weights.iter().filter(|(key, _)| !config.rope.reads(key));
                let state = weights.map(|(key, weight)| Ok((key, weight.load(ctx)?)));
                (module, state.collect::<Result<StateDict>>()?)
            }
        };
        module.eval();
        module.load_state_dict(&state)?;
        let mut model = Self::from_box(ctx, module);
        model.set_end_tokens(text::declared_end_tokens(checkpoint)?);
        Ok(model)
    }

    /// Loads the file's weights, of any type, into the module, whose keys must be the file's
    /// tensor names. The end tokens become the file's. On an error nothing has changed.
    pub fn load_gguf(&mut self, file: &Gguf) -> Result<()> {
        let (state, end_tokens) = (file.state_dict(self.context())?, text::end_tokens_in(file)?);
        self.module_mut().load_state_dict(&state)?;
        self.set_end_tokens(end_tokens);
        Ok(())
    }
}
