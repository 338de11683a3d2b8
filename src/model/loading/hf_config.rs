//! [`HfConfig`]: `config.json`, in the spellings of transformers 4 and 5.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::gguf_config::limit_of;
use crate::checkpoint::Checkpoint;
use crate::{Error, Result};

/// Other names of keys, with the usual ones.
const SYNONYMS: [(&str, &str); 7] = [
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("hidden_activation", "hidden_act"),
    ("num_local_experts", "num_experts"),
    ("n_routed_experts", "num_experts"),
    ("layers_block_type", "layer_types"),
    ("_sliding_window_pattern", "sliding_window_pattern"),
    ("rope_scaling", "rope_parameters"),
];

/// For these keys, null is a choice and not an omission.
const NULLABLE: [&str; 6] = [
    "attn_logit_softcapping",
    "block_ffn_dim_multiplier",
    "final_logit_softcapping",
    "num_key_value_heads",
    "q_lora_rank",
    "sliding_window",
];

/// The `config.json` of a text model, on its way to becoming GGUF keys.
///
/// A multimodal model's `text_config` is merged into it, and common synonyms have been replaced:
/// read `rms_norm_eps`, `hidden_act`, `num_experts`, `layer_types` and `rope_parameters`.
#[derive(Clone, Debug)]
pub struct HfConfig {
    keys: Map<String, Value>,
    model_type: String,
    /// Whether the text model lies inside another.
    pub(super) is_wrapped: bool,
}

impl HfConfig {
    pub(super) fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let mut keys: Map<String, Value> = checkpoint.config()?;
        keys.values_mut().for_each(unwrap_floats);
        let text = keys.remove("text_config");
        let is_wrapped = text.as_ref().is_some_and(Value::is_object);
        if let Some(Value::Object(mut text)) = text {
            if keys.get("tie_word_embeddings") == Some(&Value::Bool(true)) {
                text.remove("tie_word_embeddings");
            }
            keys.extend(text);
        }
        let stated = keys.get("model_type").and_then(Value::as_str).filter(|name| !name.is_empty());
        let model_type = stated.unwrap_or(checkpoint.architecture()?).to_owned();
        let mut config = Self { keys, model_type, is_wrapped };
        config.rename(&SYNONYMS);
        Ok(config)
    }

    /// The text model's `model_type`.
    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// The value of `key`, unless it is absent or null. An error names the key.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.keys.get(key).filter(|value| !value.is_null());
        let parsed = value.map(serde_path_to_error::deserialize).transpose();
        parsed.map_err(|error| self.invalid(format!("{key}: {error}")))
    }

    /// As [`get`](Self::get), but a missing key is an error too.
    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(format!("{key} is missing")))
    }

    /// Fills a serde struct. An error names the key.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.keys)
            .map_err(|error| self.invalid(error.to_string()))
    }

    /// Sets `key`, whatever the file says.
    ///
    /// # Panics
    /// If JSON cannot hold the value.
    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.keys.insert(key.into(), serde_json::to_value(value).expect("a value for JSON"));
    }

    /// Takes from `defaults`, such as a `json!` object, the keys that the file leaves out.
    ///
    /// # Panics
    /// If `defaults` is not a struct or a map.
    pub fn assume(&mut self, defaults: impl Serialize) {
        let Ok(Value::Object(defaults)) = serde_json::to_value(defaults) else {
            panic!("the defaults are not a JSON object");
        };
        for (key, value) in defaults {
            let is_omitted = |stated: &Value| stated.is_null() && !NULLABLE.contains(&&*key);
            if self.keys.get(&key).is_none_or(is_omitted) {
                self.keys.insert(key, value);
            }
        }
    }

    /// For each pair, moves the value of the first key, if it has one, to the second.
    pub fn rename(&mut self, pairs: &[(&str, &str)]) {
        for &(from, to) in pairs {
            if let Some(value) = self.keys.remove(from).filter(|value| !value.is_null()) {
                self.keys.insert(to.into(), value);
            }
        }
    }

    /// Refuses `key` by name, unless it is absent, null or false.
    pub fn refuse(&self, key: &str) -> Result<()> {
        match self.keys.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => Ok(()),
            Some(value) => Err(unsupported(&format!("{key} = {value}"))),
        }
    }

    /// An error that says why the file cannot be used.
    pub fn invalid(&self, why: impl AsRef<str>) -> Error {
        Error::Config(format!("config.json: {}", why.as_ref()))
    }

    /// `num_hidden_layers`, within its limit.
    pub fn layers(&self) -> Result<usize> {
        let (layers, limit) = (self.require("num_hidden_layers")?, limit_of("block_count"));
        if !(1..=limit).contains(&layers) {
            return Err(
                self.invalid(format!("num_hidden_layers is {layers}, not from 1 to {limit}"))
            );
        }
        Ok(layers)
    }

    /// For each layer, whether `layer_types` calls it `kind` and not `full_attention`. Without that
    /// key, `usual` decides from the layer's number.
    pub fn layers_of_type(&self, kind: &str, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let layers = self.layers()?;
        let Some(types) = self.get::<Vec<String>>("layer_types")? else {
            return Ok((0..layers).map(usual).collect());
        };
        if types.len() != layers {
            return Err(self.invalid("layer_types does not have an entry for each layer"));
        }
        let is_kind = |name: &String| match name.as_str() {
            name if name == kind => Ok(true),
            "mamba" if kind == "linear_attention" => Ok(true),
            "full_attention" | "attention" => Ok(false),
            other => Err(unsupported(&format!("{other:?} in layer_types"))),
        };
        types.iter().map(is_kind).collect()
    }
}

pub(super) fn unsupported(what: &str) -> Error {
    Error::Unsupported(format!("config.json: {what} is not supported"))
}

/// transformers 5 writes infinity as `{"__float__": "Infinity"}`.
fn unwrap_floats(value: &mut Value) {
    match value {
        _ if value["__float__"] == "Infinity" => *value = f64::MAX.into(),
        _ if value["__float__"] == "-Infinity" => *value = f64::MIN.into(),
        Value::Array(items) => items.iter_mut().for_each(unwrap_floats),
        Value::Object(keys) => keys.values_mut().for_each(unwrap_floats),
        _ => {}
    }
}
