//! Checked reading of the metadata keys below an architecture's name.

use std::cell::RefCell;

use serde::Deserialize;

use crate::checkpoint::{Metadata, Value};
use crate::{Error, Result};

/// Keys that would change a model's answers, each with the value at which it does not.
const NEUTRAL: [(&str, f64); 16] = [
    ("attention.causal", 1.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("expert_gating_func", 1.0),
    ("expert_shared_count", 0.0),
    ("expert_weights_scale", 1.0),
    ("final_logit_softcapping", 0.0),
    ("logit_scale", 1.0),
    ("residual_scale", 1.0),
    ("rope.scaling.alpha", 0.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
    ("use_parallel_residual", 0.0),
];

/// Keys that only describe a model, or that converters write whether or not they apply.
const DESCRIPTIVE: [&str; 8] = [
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_feed_forward_length",
    "pooling_type",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "vocab_size",
];

pub(super) struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
    read: RefCell<Vec<&'static str>>,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata, architecture: &'a str) -> Self {
        Self { metadata, architecture, read: RefCell::default() }
    }

    pub fn value(&self, key: &'static str) -> Option<&'a Value> {
        self.read.borrow_mut().push(key);
        self.metadata.value(&self.whole(key))
    }

    pub fn get<T: Deserialize<'a>>(&self, key: &'static str) -> Result<Option<T>> {
        self.read.borrow_mut().push(key);
        self.metadata.get(&self.whole(key))
    }

    /// A count from 1 to `limit`. Without a `default` the key must be there.
    pub fn count(&self, key: &'static str, default: Option<usize>, limit: usize) -> Result<usize> {
        match self.get(key)?.or(default) {
            Some(count) if (1..=limit).contains(&count) => Ok(count),
            Some(count) => Err(self.invalid(key, format!("is {count}, not from 1 to {limit}"))),
            None => Err(self.invalid(key, "is missing")),
        }
    }

    /// A positive number. Files write zero for a setting that is not in use.
    pub fn positive(&self, key: &'static str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            None | Some(0.0) => Ok(None),
            Some(value) if value > 0.0 && value.is_finite() => Ok(Some(value)),
            Some(value) => Err(self.invalid(key, format!("is {value}, not a positive number"))),
        }
    }

    pub fn invalid(&self, key: &str, why: impl AsRef<str>) -> Error {
        Error::Config(format!("{:?} {}", self.whole(key), why.as_ref()))
    }

    /// Refuses the unread keys that are known to matter, and warns of those that are unknown.
    pub fn finish(self) -> Result<()> {
        let prefix = self.whole("");
        for (whole, value) in self.metadata.iter() {
            let Some(key) = whole.strip_prefix(&prefix) else { continue };
            if self.read.borrow().contains(&key) || DESCRIPTIVE.contains(&key) {
                continue;
            }
            let number = match value {
                Value::Bool(flag) => Some(f64::from(*flag)),
                _ => self.metadata.get(whole).ok().flatten(),
            };
            match NEUTRAL.iter().find(|(known, _)| *known == key) {
                None => log::warn!("the unknown key {whole:?} is ignored"),
                Some(&(_, neutral)) if number == Some(neutral) => {}
                Some(_) => {
                    return Err(Error::Unsupported(format!("{whole} = {value} is not supported")));
                }
            }
        }
        Ok(())
    }

    fn whole(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}
