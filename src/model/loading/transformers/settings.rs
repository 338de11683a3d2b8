//! `config.json`, in the spellings of transformers 4 and 5, as GGUF keys.

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::rope::RopeSettings;
use crate::checkpoint::{Checkpoint, Metadata, Value};
use crate::model::loading::config::MAX_LAYERS;
use crate::model::loading::{Weights, unknown};
use crate::{Error, Result};

/// Each `model_type` with its GGUF architecture.
const MODEL_TYPES: [(&str, &str); 10] = [
    ("llama", "llama"),
    ("mistral", "llama"),
    ("mixtral", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3_moe", "qwen3moe"),
    ("gemma3_text", "gemma3"),
    ("gemma3", "gemma3"),
    ("phi3", "phi3"),
    ("gpt2", "gpt2"),
];

/// Other names of keys, with the names that [`Settings`] has for them.
const SYNONYMS: [(&str, &str); 11] = [
    ("n_embd", "hidden_size"),
    ("n_inner", "intermediate_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("n_positions", "max_position_embeddings"),
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("activation_function", "hidden_act"),
    ("hidden_activation", "hidden_act"),
    ("num_local_experts", "num_experts"),
    ("_sliding_window_pattern", "sliding_window_pattern"),
    ("rope_scaling", "rope_parameters"),
];

/// Keys that must be absent, null or false.
const UNSUPPORTED: [&str; 4] = [
    "quantization_config",
    "use_bidirectional_attention",
    "add_cross_attention",
    "attn_logit_softcapping",
];

/// What transformers assumes for a key that is left out.
fn defaults(model_type: &str) -> [Json; 2] {
    let own = match model_type {
        "mistral" => json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096,
        }),
        "mixtral" => json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": true,
        }),
        "qwen2" => json!({ "max_position_embeddings": 32_768, "sliding_window": 4096 }),
        "qwen3" => json!({
            "max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128,
        }),
        "qwen3_moe" => json!({
            "max_position_embeddings": 32_768, "sliding_window": 4096, "num_key_value_heads": 4,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        }),
        "gemma3" | "gemma3_text" => json!({
            "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "rope_theta": 1e6,
            "sliding_window": 4096, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        }),
        "phi3" => json!({
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        }),
        "gpt2" => json!({
            "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "hidden_act": "gelu_new",
            "tie_word_embeddings": true,
        }),
        _ => json!({}),
    };
    let common = json!({
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu",
        "tie_word_embeddings": false, "rope_theta": 1e4, "rope_local_base_freq": 1e4,
        "use_sliding_window": false, "max_window_layers": 28, "sliding_window_pattern": 6,
        "norm_topk_prob": false, "scale_attn_weights": true,
        "scale_attn_by_inverse_layer_idx": false,
    });
    [own, common]
}

#[derive(Deserialize)]
pub(super) struct Settings {
    #[serde(skip)]
    pub architecture: &'static str,
    model_type: String,
    pub hidden_size: usize,
    intermediate_size: Option<usize>,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    rms_norm_eps: f32,
    hidden_act: String,
    pub tie_word_embeddings: bool,

    pub rope_theta: f32,
    pub rope_local_base_freq: f32,
    pub rope_parameters: Option<RopeSettings>,
    pub partial_rotary_factor: Option<f64>,
    pub original_max_position_embeddings: Option<usize>,

    sliding_window: Option<usize>,
    use_sliding_window: bool,
    max_window_layers: usize,
    sliding_window_pattern: usize,
    layer_types: Option<Vec<LayerType>>,

    num_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    norm_topk_prob: bool,

    pub query_pre_attn_scalar: Option<f32>,
    final_logit_softcapping: Option<f32>,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

/// The keys below an architecture's name, as they are written.
pub(super) struct Description {
    architecture: &'static str,
    metadata: Metadata,
}

impl Description {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
    }

    /// llama.cpp reads counts only as 32 bits. A larger one is past every limit anyway.
    pub fn count(&mut self, key: &str, count: usize) {
        self.set(key, u32::try_from(count).unwrap_or(u32::MAX));
    }
}

impl Settings {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let model_type = checkpoint.architecture()?;
        let Some(&(_, architecture)) = MODEL_TYPES.iter().find(|(name, _)| *name == model_type)
        else {
            return Err(unknown(model_type, MODEL_TYPES.iter().map(|(name, _)| *name)));
        };
        let mut keys: Map<String, Json> = checkpoint.config()?;
        if let Some(Json::Object(text)) = keys.remove("text_config") {
            keys.extend(text.into_iter().filter(|(key, _)| key != "model_type"));
        }
        let is_set = |key| !matches!(keys.get(key), None | Some(Json::Null | Json::Bool(false)));
        if let Some(key) = UNSUPPORTED.into_iter().find(|key| is_set(*key)) {
            return Err(Error::Unsupported(format!("config.json: {key:?} is not supported")));
        }
        for (synonym, name) in SYNONYMS {
            if let Some(value) = keys.remove(synonym).filter(|value| !value.is_null()) {
                keys.insert(name.into(), value);
            }
        }
        for (key, value) in defaults(model_type).iter().flat_map(Json::as_object).flatten() {
            // For these alone, null is a choice and not an omission.
            let is_choice = ["sliding_window", "num_key_value_heads"].contains(&key.as_str());
            if keys.get(key).is_none_or(|stated| stated.is_null() && !is_choice) {
                keys.insert(key.clone(), value.clone());
            }
        }
        let settings: Self = serde_path_to_error::deserialize(Json::Object(keys))
            .map_err(|error| Error::Config(format!("config.json: {error}")))?;
        settings.check().map(|()| Self { architecture, ..settings })
    }

    /// What is computed with here. The rest is checked under its GGUF key.
    fn check(&self) -> Result<()> {
        let refuse = |why: &str| Err(Error::Config(format!("config.json: {why}")));
        let layers = self.num_hidden_layers;
        if !(1..=MAX_LAYERS).contains(&layers) {
            return refuse(&format!("num_hidden_layers is {layers}, not from 1 to {MAX_LAYERS}"));
        }
        if self.num_attention_heads == 0 {
            return refuse("num_attention_heads is 0");
        }
        if self.num_key_value_heads.is_some_and(|n| !self.num_attention_heads.is_multiple_of(n)) {
            return refuse("num_key_value_heads does not divide num_attention_heads");
        }
        if self.layer_types.as_ref().is_some_and(|types| types.len() != layers) {
            return refuse("layer_types does not have an entry for each layer");
        }
        if self.query_pre_attn_scalar.is_some_and(|scalar| !(scalar > 0.0 && scalar.is_finite())) {
            return refuse("query_pre_attn_scalar is not a positive number");
        }
        if self.intermediate_size.is_none() && self.model_type != "gpt2" {
            return refuse("intermediate_size is missing");
        }
        Ok(())
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn experts(&self) -> usize {
        let has_experts = matches!(&*self.model_type, "mixtral" | "qwen3_moe");
        self.num_experts.filter(|_| has_experts).unwrap_or(0)
    }

    /// The keys. The tensors that GGUF has in place of settings go into `weights`.
    pub fn describe(&self, weights: &mut Weights) -> Result<Metadata> {
        let mut out = Description { architecture: self.architecture, metadata: Metadata::new() };
        out.metadata.insert("general.architecture", self.architecture);
        out.count("block_count", self.num_hidden_layers);
        out.count("context_length", self.max_position_embeddings);
        out.count("embedding_length", self.hidden_size);
        let hidden = self.intermediate_size.unwrap_or(self.hidden_size.saturating_mul(4));
        out.count("feed_forward_length", hidden);
        out.count("attention.head_count", self.num_attention_heads);
        let is_usual = match self.architecture {
            "gpt2" | "gemma3" => matches!(&*self.hidden_act, "gelu_new" | "gelu_pytorch_tanh"),
            _ => self.hidden_act == "silu",
        };
        if !is_usual {
            out.set("hidden_activation", &*self.hidden_act);
        }

        if self.architecture == "gpt2" {
            out.set("attention.layer_norm_epsilon", self.rms_norm_eps);
            if !self.scale_attn_weights {
                out.set("attention.scale", 1.0_f32);
            }
            if self.scale_attn_by_inverse_layer_idx {
                out.set("attention.scale_by_inverse_layer", true);
            }
            return Ok(out.metadata);
        }
        let kv_heads = self.num_key_value_heads.unwrap_or(self.num_attention_heads);
        out.count("attention.head_count_kv", kv_heads);
        out.count("attention.key_length", self.head_dim());
        out.count("attention.value_length", self.head_dim());
        out.set("attention.layer_norm_rms_epsilon", self.rms_norm_eps);
        if let Some(cap) = self.final_logit_softcapping.filter(|_| self.architecture == "gemma3") {
            out.set("final_logit_softcapping", cap);
        }
        self.describe_windows(&mut out);
        self.describe_experts(&mut out);
        super::rope::describe(self, &mut out, weights)?;
        Ok(out.metadata)
    }

    fn describe_windows(&self, out: &mut Description) {
        let slides = |layer: usize| match (&*self.model_type, &self.layer_types) {
            ("llama", _) => false,
            ("qwen2" | "qwen3" | "qwen3_moe", _) if !self.use_sliding_window => false,
            ("qwen3_moe" | "mixtral" | "phi3", _) => true,
            (_, Some(types)) => types[layer] == LayerType::SlidingAttention,
            ("qwen2" | "qwen3", None) => layer >= self.max_window_layers,
            ("mistral", None) => true,
            (_, None) => !(layer + 1).is_multiple_of(self.sliding_window_pattern),
        };
        let pattern: Vec<bool> = (0..self.num_hidden_layers).map(slides).collect();
        let Some(size) = self.sliding_window.filter(|_| pattern.contains(&true)) else { return };
        out.count("attention.sliding_window", size);
        let usual = |ordinal: usize| self.architecture != "gemma3" || !ordinal.is_multiple_of(6);
        if !pattern.iter().copied().eq((1..=pattern.len()).map(usual)) {
            out.set("attention.sliding_window_pattern", pattern);
        }
    }

    fn describe_experts(&self, out: &mut Description) {
        if self.experts() == 0 {
            return;
        }
        out.count("expert_count", self.experts());
        out.count("expert_used_count", self.num_experts_per_tok.unwrap_or(0));
        if let Some(hidden) = self.moe_intermediate_size {
            out.count("expert_feed_forward_length", hidden);
        }
        if !self.norm_topk_prob {
            out.set("expert_weights_norm", false);
        }
    }
}
