//! The sampling that a checkpoint's makers recommend.

use serde_json::Value;

use crate::checkpoint::{Checkpoint, Metadata, read_json};
use crate::model::Sampling;
use crate::{Error, Result};

const PREFIX: &str = "general.sampling";

type Setter = fn(Sampling, f32) -> Sampling;

/// Each setting's key in GGUF and in `generation_config.json`.
const SETTINGS: [(&str, &str, Setter); 9] = [
    ("temp", "temperature", Sampling::temperature),
    ("top_k", "top_k", |sampling, count| sampling.top_k(count as usize)),
    ("top_p", "top_p", Sampling::top_p),
    ("min_p", "min_p", Sampling::min_p),
    ("penalty_repeat", "repetition_penalty", Sampling::repeat_penalty),
    ("penalty_last_n", "penalty_last_n", |sampling, count| {
        sampling.repeat_last_n(if count < 0.0 { usize::MAX } else { count as usize })
    }),
    ("mirostat", "mirostat", |sampling, version| sampling.mirostat(version as u8)),
    ("mirostat_tau", "mirostat_tau", Sampling::mirostat_tau),
    ("mirostat_eta", "mirostat_eta", Sampling::mirostat_eta),
];

impl Sampling {
    /// This sampling, with the settings that the checkpoint recommends in place of its own: those
    /// of `generation_config.json`, or GGUF's `general.sampling` keys.
    pub fn checkpoint_defaults(mut self, checkpoint: &Checkpoint) -> Result<Self> {
        let of_folder = sampling_keys(checkpoint)?;
        let keys = checkpoint.gguf().map_or(&of_folder, |file| file.metadata());
        for (name, _, set) in SETTINGS {
            if let Some(value) = keys.get(&format!("{PREFIX}.{name}"))? {
                self = set(self, value);
            }
        }
        Ok(self)
    }
}

/// A folder's recommendations, as GGUF's keys.
pub(super) fn sampling_keys(checkpoint: &Checkpoint) -> Result<Metadata> {
    let mut keys = Metadata::new();
    let path = checkpoint.folder().map(|folder| folder.join("generation_config.json"));
    let Some(path) = path.filter(|path| path.exists()) else { return Ok(keys) };
    let config = read_json(&path)?;
    for (name, theirs, _) in SETTINGS {
        let number = match &config[theirs] {
            _ if name == "temp" && config["do_sample"] == false => 0.0,
            Value::Null => continue,
            value => (value.as_f64()).ok_or_else(|| {
                Error::format(&path, format!("{theirs} is {value}, not a number"))
            })?,
        };
        // These are the types that llama.cpp reads.
        match name {
            "top_k" | "penalty_last_n" | "mirostat" => {
                keys.insert(format!("{PREFIX}.{name}"), number as i32)
            }
            _ => keys.insert(format!("{PREFIX}.{name}"), number as f32),
        };
    }
    Ok(keys)
}
