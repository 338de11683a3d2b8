//! What a checkpoint says about its embeddings, in sentence-transformers' files or in GGUF's keys.

use std::path::{Component, Path};

use serde_json::Value;

use super::pooling::{MODES, Pooling};
use crate::checkpoint::{Checkpoint, Metadata, read_json};
use crate::{Error, Result};

/// Keys of ours, for what GGUF's `pooling_type` cannot say.
const POOLING: &str = "ggml_torch.embedding.pooling";
const NORMALIZE: &str = "ggml_torch.embedding.normalize";
const MAX_TOKENS: &str = "ggml_torch.embedding.max_tokens";
const LOWERCASE: &str = "ggml_torch.embedding.lowercase";

/// The `pooling_type` of a model that scores pairs of texts.
const RANK: u32 = 4;

#[derive(Clone, Debug)]
pub(in crate::model) struct Settings {
    /// Their vectors are joined. It is empty if the checkpoint does not say.
    pub pooling: Vec<Pooling>,
    pub normalize: bool,
    pub max_tokens: usize,
    pub lowercase: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { pooling: Vec::new(), normalize: true, max_tokens: usize::MAX, lowercase: false }
    }
}

impl Settings {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        match (checkpoint.gguf(), checkpoint.folder()) {
            (Some(file), _) => Self::of_gguf(file.metadata(), checkpoint.architecture()?),
            (None, Some(folder)) => Ok(Self::of_folder(folder)?.unwrap_or_default()),
            (None, None) => Ok(Self::default()),
        }
    }

    fn of_gguf(metadata: &Metadata, architecture: &str) -> Result<Self> {
        let id = metadata.get(&pooling_type(architecture))?;
        if id == Some(RANK) {
            return Err(Error::Unsupported("this model ranks texts, and embeds none".into()));
        }
        let pooling = match metadata.get::<Vec<&str>>(POOLING)? {
            Some(names) => names.into_iter().map(str::parse).collect::<Result<_>>()?,
            None => MODES.iter().filter(|mode| id.is_some() && mode.3 == id).map(|m| m.0).collect(),
        };
        Ok(Self {
            pooling,
            normalize: metadata.get(NORMALIZE)?.unwrap_or(true),
            max_tokens: metadata.get(MAX_TOKENS)?.unwrap_or(usize::MAX),
            lowercase: metadata.get(LOWERCASE)?.unwrap_or(false),
        })
    }

    /// `None` unless sentence-transformers saved the folder.
    pub fn of_folder(folder: &Path) -> Result<Option<Self>> {
        let list = folder.join("modules.json");
        if !list.exists() {
            return Ok(None);
        }
        let optional = |name: &str| match folder.join(name) {
            path if path.exists() => read_json(&path),
            _ => Ok(Value::Null),
        };
        let (config, tokenizer) =
            (optional("sentence_bert_config.json")?, optional("tokenizer_config.json")?);
        let length = config["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64());
        let mut settings = Self {
            pooling: Vec::new(),
            normalize: false,
            max_tokens: length.and_then(|length| length.try_into().ok()).unwrap_or(usize::MAX),
            lowercase: config["do_lower_case"] == true,
        };
        let Value::Array(modules) = read_json(&list)? else {
            return Err(Error::format(&list, "it is not a list of modules"));
        };
        for module in modules {
            let class = module["type"].as_str().unwrap_or_default();
            let place = Path::new(module["path"].as_str().unwrap_or_default());
            if !place.components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::format(&list, format!("{place:?} is outside the folder")));
            }
            match class.rsplit('.').next() {
                Some("Transformer") => {}
                Some("Pooling") => {
                    settings.pooling = modes(&folder.join(place).join("config.json"))?
                }
                Some("Normalize") => settings.normalize = true,
                _ => {
                    let why = format!("modules.json: the module {class:?} is not supported");
                    return Err(Error::Unsupported(why));
                }
            }
        }
        if let Some(name) =
            optional("config_sentence_transformers.json")?["default_prompt_name"].as_str()
        {
            log::warn!("the model's default prompt {name:?} is not added: put it before each text");
        }
        Ok(Some(settings))
    }

    pub fn write(&self, metadata: &mut Metadata, architecture: &str) {
        match Vec::from_iter(self.pooling.iter().map(|mode| mode.gguf_id()))[..] {
            [] => {}
            [Some(id)] => _ = metadata.insert(pooling_type(architecture), id),
            _ => {
                log::warn!(
                    "llama.cpp does not have this model's pooling, so its embeddings differ"
                );
                let names = self.pooling.iter().map(|mode| mode.name().to_owned());
                metadata.insert(POOLING, Vec::from_iter(names));
            }
        }
        metadata.insert(NORMALIZE, self.normalize);
        metadata.insert(LOWERCASE, self.lowercase);
        if let Ok(count) = u32::try_from(self.max_tokens) {
            metadata.insert(MAX_TOKENS, count);
        }
    }
}

fn pooling_type(architecture: &str) -> String {
    format!("{architecture}.pooling_type")
}

/// The modes in the config of a `Pooling` module.
fn modes(path: &Path) -> Result<Vec<Pooling>> {
    let config = read_json(path)?;
    let names = match &config["pooling_mode"] {
        Value::Null => {
            let flagged = MODES.iter().filter(|mode| config[mode.2] == true).map(|mode| mode.0);
            let flagged = Vec::from_iter(flagged);
            return Ok(if flagged.is_empty() { vec![Pooling::Mean] } else { flagged });
        }
        Value::Array(names) => names,
        name => std::slice::from_ref(name),
    };
    let parse = |name: &Value| name.as_str().unwrap_or_default().parse();
    let modes: Result<_> = names.iter().map(parse).collect();
    modes.map_err(|error| Error::format(path, error.to_string()))
}
