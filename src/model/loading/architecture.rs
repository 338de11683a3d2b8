//! [`Architecture`], and finding the one for a checkpoint.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexSet;

use super::{GgufConfig, HfConfig, TensorMap};
use crate::model::{CausalLm, TextEncoder, architectures};
use crate::{Error, Result};

/// All that is particular to a family of language models.
///
/// [Register](super::LoadOptions::register) one, and it loads from both formats, converts, and
/// takes adapters from PEFT and from llama.cpp, as the built-in ones do. The methods are called in
/// the order in which they stand here.
///
/// ```
/// use ggml_torch::checkpoint::Checkpoint;
/// use ggml_torch::model::architecture::*;
/// use ggml_torch::model::{CausalLm, LoadOptions, Model};
/// use ggml_torch::{Context, Pairing, Result};
///
/// struct MyQwen;
///
/// impl Architecture for MyQwen {
///     fn names(&self) -> &[&str] {
///         &["qwen2"]
///     }
///
///     fn model_types(&self) -> &[&str] {
///         &["qwen2"]
///     }
///
///     fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
///         let rope = Rope::new(config)?.paired(Pairing::Halves);
///         Ok(Box::new(Decoder::new(config, |layer| {
///             let attention = Attention::new(config, layer, Some(&rope))?;
///             Block::new(config, Box::new(attention), config.feed_forward(layer)?)
///         })?))
///     }
/// }
///
/// let folder = Checkpoint::open("tests/data/checkpoints/qwen2")?;
/// let options = LoadOptions::new().register(MyQwen);
/// let model = Model::from_checkpoint(&Context::cpu()?, &folder, &options)?;
/// assert_eq!(model.generate(&[1, 2, 3], 4)?.len(), 4);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub trait Architecture: Send + Sync + 'static {
    /// Its values of `general.architecture`. A folder gets the first, unless
    /// [`describe`](Self::describe) chooses another.
    fn names(&self) -> &[&str];

    /// Its values of `model_type` in `config.json`, those of multimodal wrappers included.
    fn model_types(&self) -> &[&str];

    /// For a folder: restates `config.json` as GGUF keys. By default, those of a plain transformer.
    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.describe_transformer(out)
    }

    /// Fills in the keys that a file may leave out or spell in another way.
    fn defaults(&self, _config: &mut GgufConfig) -> Result<()> {
        Ok(())
    }

    /// States how its tensors' names and values differ from the usual ones, which `map` starts with.
    fn tensors(&self, _config: &GgufConfig, _map: &mut TensorMap) -> Result<()> {
        Ok(())
    }

    /// For a family that gives embeddings and no text: declares its module, which an
    /// [`Embedder`](crate::model::Embedder) runs. [`build`](Self::build) then gives an error.
    fn build_encoder(&self, _config: &GgufConfig) -> Result<Option<Box<dyn TextEncoder>>> {
        Ok(None)
    }

    /// Declares the module, whose keys are GGUF's tensor names. The weights are loaded afterwards.
    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>>;
}

/// The user's architectures, which come before the built-in ones.
#[derive(Clone, Default)]
pub(super) struct Registry(Vec<Arc<dyn Architecture>>);

impl Registry {
    pub fn add(&mut self, architecture: impl Architecture) {
        self.0.insert(0, Arc::new(architecture));
    }

    fn all(&self) -> impl Iterator<Item = &dyn Architecture> {
        self.0.iter().map(|own| &**own).chain(architectures::BUILT_IN.iter().copied())
    }

    pub fn by_name(&self, name: &str) -> Result<&dyn Architecture> {
        let found = self.all().find(|each| each.names().contains(&name));
        found.ok_or_else(|| unknown(name, self.all().flat_map(Architecture::names)))
    }

    /// The one that takes both a wrapper's `model_type` and that of the text model in it.
    pub fn by_model_type(&self, outer: &str, inner: &str) -> Result<&dyn Architecture> {
        let takes = |each: &&dyn Architecture, name| each.model_types().contains(&name);
        let found = self.all().find(|each| takes(each, outer) && takes(each, inner));
        found.ok_or_else(|| {
            let name = if self.all().any(|each| takes(&each, inner)) { outer } else { inner };
            unknown(name, self.all().flat_map(Architecture::model_types))
        })
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().flat_map(|own| own.names())).finish()
    }
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a &'a str>) -> Error {
    let known = Vec::from_iter(IndexSet::<_>::from_iter(known.copied())).join(", ");
    Error::Unsupported(format!("the architecture {name:?} is not supported, only {known}"))
}
