//! Any tokenizer in a GGUF file: its whole `tokenizer.json`, and what the files beside that say.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::Tokenizer as Pipeline;
use twox_hash::XxHash64;

use super::Tokenizer;
use super::conventions::{Conventions, ROLES};
use super::gguf::{END_LIST, invalid};
use crate::checkpoint::Metadata;
use crate::{Error, Result};

/// GGUF's own key for it. Other writers' files are still read by their `tokenizer.ggml` keys.
const JSON_KEY: &str = "tokenizer.huggingface.json";
/// [`Settings`], as JSON.
const SETTINGS_KEY: &str = "tokenizer.ggml_torch.settings";

#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    roles: BTreeMap<String, String>,
    end_tokens: Vec<u32>,
    chat_templates: BTreeMap<String, String>,
    add_bos: Option<bool>,
    add_eos: bool,
    prefix: Vec<u32>,
    suffix: Vec<u32>,
    /// Of the `tokenizer.json`. The `tokenizers` crate panics on some damaged normalizers.
    checksum: u64,
}

/// The keys that hold `tokenizer`, and the end tokens that it and a model's `config` declare.
pub(crate) fn whole_metadata(tokenizer: Option<&Tokenizer>, config: &Value) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    let mut end_tokens = tokenizer.map_or(&[][..], Tokenizer::end_tokens).to_vec();
    let declared = super::folder::end_tokens_of(config).and_then(Result::ok).unwrap_or_default();
    if end_tokens.is_empty() {
        end_tokens = declared;
    }
    if !end_tokens.is_empty() {
        metadata.insert(END_LIST, end_tokens);
    }
    let Some(Tokenizer(parts)) = tokenizer else { return Ok(metadata) };

    let json = parts.pipeline.to_string(false).map_err(invalid)?;
    let Conventions { roles, add_bos, add_eos, end_tokens, chat_templates } =
        parts.conventions.clone();
    let settings = Settings {
        roles: roles.into_iter().map(|(role, text)| (role.to_owned(), text)).collect(),
        end_tokens,
        chat_templates,
        add_bos,
        add_eos,
        prefix: parts.prefix.clone(),
        suffix: parts.suffix.clone(),
        checksum: XxHash64::oneshot(0, json.as_bytes()),
    };
    // A `tokenizer.json` does not state the ids of added tokens, but only their order.
    if settings.pipeline_of(&json)?.get_vocab(true) != parts.pipeline.get_vocab(true) {
        return Err(Error::Unsupported(
            "the tokenizer cannot be saved: as a tokenizer.json it would have other ids".into(),
        ));
    }
    metadata.insert(SETTINGS_KEY, serde_json::to_string(&settings).map_err(invalid)?);
    metadata.insert(JSON_KEY, json);
    Ok(metadata)
}

impl Settings {
    /// `None` for a file that [`whole_metadata`] did not write.
    pub fn read(metadata: &Metadata) -> Result<Option<Self>> {
        let json = metadata.get::<&str>(SETTINGS_KEY)?;
        let parsed = json.map(serde_json::from_str).transpose();
        parsed.map_err(|why| invalid(format!("{SETTINGS_KEY}: {why}")))
    }

    pub fn tokenizer(self, metadata: &Metadata) -> Result<Tokenizer> {
        let pipeline = self.pipeline_of(metadata.require(JSON_KEY)?)?;
        Ok(Tokenizer::assemble(pipeline, self.conventions())?.framed_by(self.prefix, self.suffix))
    }

    pub fn conventions(&self) -> Conventions {
        let role = |&(role, _): &(&'static str, _)| Some((role, self.roles.get(role)?.clone()));
        Conventions {
            roles: ROLES.iter().filter_map(role).collect(),
            add_bos: self.add_bos,
            add_eos: self.add_eos,
            end_tokens: self.end_tokens.clone(),
            chat_templates: self.chat_templates.clone(),
        }
    }

    fn pipeline_of(&self, json: &str) -> Result<Pipeline> {
        if XxHash64::oneshot(0, json.as_bytes()) != self.checksum {
            return Err(invalid(format!("{JSON_KEY} does not match its checksum")));
        }
        let parsed = std::panic::catch_unwind(|| json.parse());
        parsed.map_err(|_| invalid(format!("{JSON_KEY} cannot be read")))?.map_err(invalid)
    }
}
