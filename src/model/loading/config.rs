//! The settings of a built-in model, checked so that building and running it cannot panic.

use std::collections::HashSet;

use super::Weights;
use super::keys::Keys;
use super::rope::Rope;
use super::weights::split_layer;
use crate::checkpoint::{Metadata, Value};
use crate::nn::{Activation, Embedding, Linear, RMSNorm};
use crate::{AttentionOptions, Context, Error, Result};

pub(super) const MAX_LAYERS: usize = 1 << 12;
pub(super) const MAX_HEAD_DIM: usize = 1 << 12;
const MAX_HEADS: usize = 1 << 10;
const MAX_EXPERTS: usize = 1 << 12;
const MAX_WIDTH: usize = 1 << 16;
const MAX_HIDDEN: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 24;
pub(super) const MAX_CONTEXT: usize = 1 << 28;
const MAX_ELEMENTS: usize = 1 << 40;

pub(in crate::model) struct Config {
    pub architecture: &'static str,
    pub vocab_size: usize,
    pub context_length: usize,
    pub layers: usize,
    pub width: usize,
    /// The inner width of a feed-forward block.
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub eps: f32,
    pub activation: Activation,
    pub rope: Rope,
    pub logit_cap: Option<f32>,
    attention: Vec<AttentionOptions>,
    windows: Vec<Option<usize>>,
    experts: Vec<Option<Experts>>,
    /// The linear layers that have a bias, in any block.
    biased: HashSet<String>,
}

#[derive(Clone, Copy)]
pub(in crate::model) struct Experts {
    pub count: usize,
    pub used: usize,
    pub hidden: usize,
    pub normalize: bool,
}

impl Config {
    pub fn new(
        ctx: &Context,
        architecture: &'static str,
        metadata: &Metadata,
        weights: &Weights,
    ) -> Result<Self> {
        let keys = Keys::new(metadata, architecture);
        let (is_gemma, is_gpt2) = (architecture == "gemma3", architecture == "gpt2");

        let layers = keys.count("block_count", None, MAX_LAYERS)?;
        let context_length = keys.count("context_length", None, MAX_CONTEXT)?;
        let width = keys.count("embedding_length", None, MAX_WIDTH)?;
        let hidden = keys.count("feed_forward_length", None, MAX_HIDDEN)?;
        let [heads, kv_heads, head_dim] = head_sizes(&keys, width)?;
        if is_gpt2 && (heads * head_dim != width || kv_heads != heads) {
            return Err(keys.invalid("attention.head_count", "does not divide the width evenly"));
        }
        let eps_key = match is_gpt2 {
            true => "attention.layer_norm_epsilon",
            false => "attention.layer_norm_rms_epsilon",
        };
        keys.value(eps_key).ok_or_else(|| keys.invalid(eps_key, "is missing"))?;

        let windows = windows(&keys, layers, if is_gemma { 6 } else { 0 })?;
        let query_size =
            if is_gemma { gemma_query_size(layers, width, heads, head_dim) } else { head_dim };
        let biases = weights.iter().filter_map(|(key, _)| split_layer(key).1.strip_suffix(".bias"));
        let config = Self {
            architecture,
            vocab_size: vocab_size(&keys, weights)?,
            context_length,
            layers,
            width,
            hidden,
            heads,
            kv_heads,
            head_dim,
            eps: keys.positive(eps_key)?.unwrap_or(0.0),
            activation: activation(&keys, if is_gemma || is_gpt2 { "gelu_new" } else { "silu" })?,
            rope: match is_gpt2 {
                true => Rope::default(),
                false => Rope::new(ctx, &keys, weights, architecture, head_dim, context_length)?,
            },
            logit_cap: if is_gemma { keys.positive("final_logit_softcapping")? } else { None },
            attention: attention(&keys, &windows, query_size)?,
            windows,
            experts: experts(&keys, weights, layers, width, hidden)?,
            biased: biases.map(str::to_owned).collect(),
        };
        keys.finish().map(|()| config)
    }

    /// A linear layer that has a bias if the checkpoint has one for `name`.
    pub fn linear(&self, ctx: &Context, name: &str, inputs: usize, outputs: usize) -> Linear {
        Linear::new(ctx, inputs, outputs).bias(self.biased.contains(name))
    }

    pub fn rms_norm(&self, ctx: &Context, width: usize) -> RMSNorm {
        RMSNorm::new(ctx, width).eps(self.eps)
    }

    /// The layer that gives logits. It stays tied unless the checkpoint has a weight for it.
    pub fn head(&self, embedding: &Embedding) -> Linear {
        let ctx = embedding.weight.context();
        let mut head = self.linear(ctx, "output", self.width, self.vocab_size);
        head.weight = embedding.weight.clone();
        head
    }

    pub fn attention(&self, layer: usize) -> AttentionOptions {
        self.attention[layer].clone()
    }

    pub fn window(&self, layer: usize) -> Option<usize> {
        self.windows[layer]
    }

    pub fn experts_in(&self, layer: usize) -> Option<Experts> {
        self.experts[layer]
    }
}

/// What Gemma 3 divides scores by the root of. No key states it: llama.cpp knows the one model
/// where it is not the head size by its 62 layers.
pub(super) fn gemma_query_size(
    layers: usize,
    width: usize,
    heads: usize,
    head_dim: usize,
) -> usize {
    if layers == 62 { (width / heads.max(1)).max(1) } else { head_dim }
}

fn head_sizes(keys: &Keys, width: usize) -> Result<[usize; 3]> {
    let heads = keys.count("attention.head_count", None, MAX_HEADS)?;
    let kv_heads = keys.count("attention.head_count_kv", Some(heads), MAX_HEADS)?;
    if !heads.is_multiple_of(kv_heads) {
        let why = format!("is {kv_heads}, which does not divide the {heads} heads");
        return Err(keys.invalid("attention.head_count_kv", why));
    }
    let head_dim = keys.count("attention.key_length", Some(width / heads), MAX_HEAD_DIM)?;
    if keys.get("attention.value_length")?.is_some_and(|size: usize| size != head_dim) {
        return Err(keys.invalid("attention.value_length", "differs from the key length"));
    }
    Ok([heads, kv_heads, head_dim])
}

/// The embedding's rows decide, as tokenizers are often smaller. If it is absent or misshapen,
/// any size will do for the report that says so.
fn vocab_size(keys: &Keys, weights: &Weights) -> Result<usize> {
    let embedding = weights.get("token_embd.weight").map(|weight| weight.sizes());
    let rows = embedding.and_then(|sizes| sizes.first().copied());
    match rows.or(keys.get("vocab_size")?).unwrap_or(1) {
        size @ 1..=MAX_VOCABULARY => Ok(size),
        size => Err(Error::Config(format!(
            "the embedding has {size} rows, not from 1 to {MAX_VOCABULARY}"
        ))),
    }
}

/// By transformers' names.
fn activation(keys: &Keys, usual: &str) -> Result<Activation> {
    Ok(match keys.get("hidden_activation")?.unwrap_or(usual) {
        "silu" | "swish" => Activation::Silu,
        "gelu" | "gelu_python" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        "tanh" => Activation::Tanh,
        "sigmoid" => Activation::Sigmoid,
        other => {
            return Err(Error::Unsupported(format!("the activation {other:?} is not supported")));
        }
    })
}

/// The pattern is a flag for each layer, or a period whose last layer sees everything. With a
/// period of 0, every layer slides.
fn windows(keys: &Keys, layers: usize, usual_period: usize) -> Result<Vec<Option<usize>>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let size = keys.get("attention.sliding_window")?.filter(|&size: &usize| size > 0);
    let slides: Vec<bool> = match keys.value(PATTERN) {
        Some(Value::Array(_)) => keys.get(PATTERN)?.unwrap_or_default(),
        _ => {
            let period = keys.get(PATTERN)?.unwrap_or(usual_period);
            (1..=layers).map(|ordinal| !ordinal.is_multiple_of(period)).collect()
        }
    };
    if slides.len() != layers {
        return Err(keys.invalid(PATTERN, format!("does not have {layers} entries")));
    }
    Ok(slides.into_iter().map(|slides| size.filter(|_| slides)).collect())
}

fn attention(keys: &Keys, windows: &[Option<usize>], size: usize) -> Result<Vec<AttentionOptions>> {
    let scale = keys.positive("attention.scale")?.unwrap_or((size as f32).sqrt().recip());
    let by_layer = keys.get("attention.scale_by_inverse_layer")?.unwrap_or(false);
    let options = |(layer, window): (usize, &Option<usize>)| {
        let divisor = if by_layer { layer + 1 } else { 1 };
        let options = AttentionOptions::new().scale(scale / divisor as f32);
        window.iter().copied().fold(options, AttentionOptions::window)
    };
    Ok(windows.iter().enumerate().map(options).collect())
}

fn experts(
    keys: &Keys,
    weights: &Weights,
    layers: usize,
    width: usize,
    dense_hidden: usize,
) -> Result<Vec<Option<Experts>>> {
    const USED: &str = "expert_used_count";
    const HIDDEN: &str = "expert_feed_forward_length";
    if keys.get::<usize>("expert_count")?.unwrap_or(0) == 0 {
        let _ = [USED, HIDDEN].map(|key| keys.value(key));
        return Ok(vec![None; layers]);
    }
    let count = keys.count("expert_count", None, MAX_EXPERTS)?;
    let experts = Experts {
        count,
        used: keys.count(USED, None, count)?,
        hidden: keys.count(HIDDEN, Some(dense_hidden), MAX_HIDDEN)?,
        normalize: keys.get("expert_weights_norm")?.unwrap_or(true),
    };
    if count * experts.hidden * width > MAX_ELEMENTS {
        return Err(keys.invalid("expert_count", "makes a tensor of over 2^40 elements"));
    }
    let is_sparse = |layer| weights.get(&format!("blk.{layer}.ffn_up.weight")).is_none();
    Ok((0..layers).map(|layer| is_sparse(layer).then_some(experts)).collect())
}
