//! A module with its config and tokenizer, as one GGUF file.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::gguf::{CONFIG_KEY, VERSION, VERSION_KEY};
use super::{Metadata, save_gguf};
use crate::nn::Module;
use crate::text::{self, Tokenizer};
use crate::{Error, Result};

/// Writes any module with its config and its tokenizer as one GGUF file, which appears whole or not
/// at all.
///
/// [`Checkpoint::open`](super::Checkpoint::open) gives back the config and the state dict, with
/// their dtypes and ties, and [`Tokenizer::open`] the tokenizer. So code that loads a Hugging Face
/// folder loads this file too. The architecture is the config's `model_type`, or else the name of
/// the module's type.
///
/// The config is kept as JSON. It is an error if it would not read back, as an infinite `f32` does
/// not. For a file that llama.cpp runs, use [`convert`](crate::model::convert).
///
/// ```
/// use ggml_torch::checkpoint::{Checkpoint, save_pretrained};
/// use ggml_torch::nn::{Embedding, Module};
/// use ggml_torch::text::Tokenizer;
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Config {
///     tokens: usize,
///     width: usize,
/// }
///
/// let (ctx, folder) = (ggml_torch::Context::cpu()?, tempfile::tempdir().unwrap());
/// let (config, path) = (Config { tokens: 512, width: 8 }, folder.path().join("table.gguf"));
/// let table = Embedding::new(&ctx, config.tokens, config.width);
/// save_pretrained(&path, &table, &config, Some(&Tokenizer::open("tests/data/text/chat")?))?;
///
/// let file = Checkpoint::open(&path)?;
/// let config: Config = file.config()?;
/// let mut loaded = Embedding::new(&ctx, config.tokens, config.width);
/// loaded.load_state_dict(&file.state_dict(&ctx)?)?;
/// assert_eq!(loaded.weight, table.weight);
/// assert!(!Tokenizer::open(&path)?.encode("Hello", false)?.is_empty());
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub fn save_pretrained<C: Serialize + DeserializeOwned>(
    path: impl AsRef<Path>,
    module: &(impl Module + ?Sized),
    config: &C,
    tokenizer: Option<&Tokenizer>,
) -> Result<()> {
    let refuse = |why: String| Error::Config(format!("it cannot be saved as JSON: {why}"));
    let json = serde_json::to_string(config).map_err(|why| refuse(why.to_string()))?;
    from_json::<C>(&json).map_err(refuse)?;
    let keys: Value = from_json(&json).map_err(refuse)?;

    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", keys["model_type"].as_str().unwrap_or(module.title()));
    metadata.insert(VERSION_KEY, VERSION);
    metadata.insert(CONFIG_KEY, json);
    metadata.merge(text::whole_metadata(tokenizer, &keys)?);
    save_gguf(path, &metadata, &module.state_dict())
}

/// An error names the key.
pub(super) fn from_json<'a, T: serde::Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    let mut reader = serde_json::Deserializer::from_str(json);
    serde_path_to_error::deserialize(&mut reader).map_err(|why| why.to_string())
}
