//! What becomes of the keys that an architecture does not read, or that llama.cpp does not.

use super::{GgufConfig, ROPE_FACTORS};
use crate::checkpoint::Value;
use crate::{Error, Result};

/// Keys that would change a model's answers, each with the value at which it does not.
const NEUTRAL: [(&str, f64); 21] = [
    ("attention.causal", 1.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.shared_kv_layers", 0.0),
    ("attention.sliding_window", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attention.value_scale", 1.0),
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
    ("router_logit_softcapping", 0.0),
    ("ssm.dt_b_c_rms", 0.0),
    ("use_parallel_residual", 0.0),
];

/// The starts of keys that only describe a model or its towers, or that converters write whether
/// or not they apply.
const DESCRIPTIVE: [&str; 26] = [
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "audio.",
    "deepstack_mapping",
    "expert_count",
    "expert_feed_forward_length",
    "expert_group_",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "expert_weights_norm",
    "image_token_id",
    "leading_dense_block_count",
    "mm.",
    "mrope_sections",
    "n_deepstack_layers",
    "pooling_type",
    "rope.dimension_sections",
    "rope.freq_base_swa",
    "rope.mrope_",
    "rope.scaling.finetuned",
    // llama.cpp never reads it, and transformers has no such setting.
    "rope.scaling.yarn_attn_factor",
    "tensor_data_layout",
    "video_token_id",
    "vision.",
    "vision_",
    "vocab_size",
];

/// The keys that a file may hold a list for, with an entry for each layer.
const PER_LAYER: [&str; 7] = [
    "attention.head_count",
    "attention.head_count_kv",
    "attention.recurrent_layers",
    "attention.sliding_window_pattern",
    "expert_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
];

impl GgufConfig {
    /// Refuses the unread keys that are known to matter, and warns of those that are unknown.
    pub(super) fn check_unread_keys(&self) -> Result<()> {
        for (whole, value) in self.keys.iter() {
            let key = &whole[self.name().len() + 1..];
            if self.was_read(key) || DESCRIPTIVE.iter().any(|start| key.starts_with(start)) {
                continue;
            }
            let number = match value {
                Value::Bool(flag) => Some(f64::from(*flag)),
                _ => self.keys.get(whole).ok().flatten(),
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

    /// Notes the settings that llama.cpp follows in few architectures or none, and leaves out
    /// those that have their usual values.
    pub(super) fn note_extensions(&mut self) -> Result<()> {
        let usual: [(&str, Option<Value>); 6] = [
            ("attention.scale", None),
            ("expert_weights_norm", Some(true.into())),
            ("hidden_activation", Some("silu".into())),
            ("rope.scaling.yarn_beta_fast", Some(32.0_f32.into())),
            ("rope.scaling.yarn_beta_slow", Some(1.0_f32.into())),
            ("rope.scaling.yarn_truncate", Some(true.into())),
        ];
        for (key, usual) in usual {
            if self.is_followed(key) {
                continue;
            }
            if self.value(key) == usual.as_ref() {
                self.keys.remove(&self.whole(key));
            } else if self.value(key).is_some() {
                self.note_ignored(key);
            }
        }
        const WINDOW: &str = "attention.sliding_window";
        let window = self.keys.get::<usize>(&self.whole(WINDOW))?.filter(|&size| size > 0);
        if window.is_some() && window < self.get("context_length")? && !self.is_followed(WINDOW) {
            self.note_ignored(WINDOW);
        }
        if self.has(ROPE_FACTORS) && !self.is_followed(ROPE_FACTORS) {
            self.caveat(format!("llama.cpp will refuse {ROPE_FACTORS} in a {} file", self.name()));
        }
        Ok(())
    }

    /// Leaves out the last blocks of a GGUF file, if they serve only multi-token prediction.
    pub(super) fn drop_prediction_layers(&mut self) -> Result<()> {
        const KEY: &str = "nextn_predict_layers";
        let Some(extra) = self.optional_count(KEY)? else { return Ok(()) };
        let all = self.count("block_count")?;
        let Some(layers) = all.checked_sub(extra).filter(|&layers| layers > 0) else {
            return Err(self.invalid(KEY, "leaves the model no layers"));
        };
        for key in PER_LAYER {
            if !matches!(self.value(key), Some(Value::Array(list)) if list.len() == all) {
                continue;
            }
            let whole = self.whole(key);
            match self.keys.require::<Vec<bool>>(&whole) {
                Ok(flags) => self.set(key, flags[..layers].to_vec()),
                Err(_) => self.set(key, self.keys.require::<Vec<u32>>(&whole)?[..layers].to_vec()),
            }
        }
        self.set_count("block_count", layers);
        self.keys.remove(&self.whole(KEY));
        self.weights.drop_layers(layers..all);
        Ok(())
    }
}
