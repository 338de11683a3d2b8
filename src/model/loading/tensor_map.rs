//! [`TensorMap`]: the names of tensors in transformers and in GGUF.

use super::{TensorRule, split_layer};
use crate::nn::pattern::Pattern;

/// transformers' name and GGUF's, as in Llama and its many followers.
const USUAL: [(&str, &str); 23] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];

/// Towers, multi-token prediction, and constants that older versions saved, in either format.
const LEFT_OUT: [&str; 13] = [
    "a",
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "mm",
    "mtp",
    "multi_modal_projector",
    "v",
    "vision_model",
    "vision_tower",
    "visual",
    "**.input_scale",
    "**.rotary_emb.inv_freq",
];

/// What wrappers put before a name: a head, a multimodal model, `torch.compile` or `DataParallel`.
const WRAPPERS: [&str; 6] =
    ["model", "transformer", "backbone", "language_model", "_orig_mod", "module"];

/// How transformers' tensors become GGUF's, and so how its adapters become the model's.
///
/// Names leave out wrappers and the block: `self_attn.q_proj` and `attn_q` stand for
/// `model.layers.3.self_attn.q_proj` and `blk.3.attn_q`. Experts that are stored one by one leave
/// out their number too, and are stacked. The map starts with Llama's names, and leaves out vision
/// and audio towers and multi-token prediction.
#[derive(Debug)]
pub struct TensorMap {
    /// The architecture's own, which come first in both directions.
    own: Vec<TensorRule>,
    usual: Vec<TensorRule>,
    spellings: Vec<TensorRule>,
    left_out: Vec<Pattern>,
    pub(super) model: String,
    blocks: String,
}

/// Where a stored tensor, or a part of it, goes.
pub(super) struct Target<'a> {
    pub key: String,
    /// Its place in a stack of experts.
    pub expert: Option<usize>,
    pub rule: &'a TensorRule,
}

impl TensorMap {
    pub(super) fn new() -> Self {
        Self {
            own: Vec::new(),
            usual: USUAL.iter().map(|(theirs, ours)| rule(theirs, ours, true)).collect(),
            spellings: Vec::new(),
            left_out: LEFT_OUT.into_iter().map(Pattern::new).collect(),
            model: "model".into(),
            blocks: "layers".into(),
        }
    }

    /// Renames a layer, with its weight and its bias. Several rules can each take a part of one.
    pub fn layer(&mut self, theirs: &str, ours: &str) -> &mut TensorRule {
        self.usual.retain(|rule| rule.from != theirs);
        push(&mut self.own, rule(theirs, ours, true))
    }

    /// [`layer`](Self::layer) for each pair, with the values as they are.
    pub fn layers(&mut self, pairs: &[(&str, &str)]) {
        pairs.iter().for_each(|(theirs, ours)| _ = self.layer(theirs, ours));
    }

    /// Renames one tensor by its whole name, such as `A_log`.
    pub fn parameter(&mut self, theirs: &str, ours: &str) -> &mut TensorRule {
        push(&mut self.own, rule(theirs, ours, false))
    }

    /// The rule that gives GGUF's name `ours`, to add steps to.
    ///
    /// # Panics
    /// If there is none.
    #[track_caller]
    pub fn rule(&mut self, ours: &str) -> &mut TensorRule {
        match self.own.iter_mut().chain(&mut self.usual).find(|rule| rule.to == ours) {
            Some(rule) => rule,
            None => panic!("TensorMap: no rule gives {ours:?}"),
        }
    }

    /// Alternates the two halves of each head of the queries and the keys, for the architectures
    /// in which llama.cpp's RoPE turns neighbours.
    pub fn interleave_heads(&mut self, head_dim: usize) {
        let order = (0..head_dim).map(|row| row / 2 + row % 2 * (head_dim / 2));
        for name in ["attn_q", "attn_k"] {
            self.rule(name).rows(head_dim, order.clone());
        }
    }

    /// Renames a layer of a GGUF file from another writer, or from an older one.
    pub fn spelling(&mut self, other: &str, ours: &str) -> &mut TensorRule {
        push(&mut self.spellings, rule(other, ours, true))
    }

    /// Leaves out what `pattern` matches, by either name: `h.*.attn.bias` or `blk.3.attn_k`. The
    /// patterns are those of [`StateDict::ignore`](crate::nn::StateDict::ignore).
    pub fn ignore(&mut self, pattern: &str) {
        self.left_out.push(Pattern::new(pattern));
    }

    /// What transformers calls the model below the head, and its list of blocks. The usual names
    /// are `model` and `layers`.
    pub fn prefixes(&mut self, model: &str, blocks: &str) {
        (self.model, self.blocks) = (model.into(), blocks.into());
    }

    pub(super) fn leaves_out(&self, name: &str) -> bool {
        let name = self.unwrapped(name).join(".");
        self.left_out.iter().any(|pattern| pattern.find(&name).is_some())
    }

    /// The block that transformers' tensor `name` is in, and the parts of its name there.
    pub(super) fn locate<'a>(&self, name: &'a str) -> (Option<usize>, Vec<&'a str>) {
        let (mut parts, blocks) = (self.unwrapped(name), Vec::from_iter(self.blocks.split('.')));
        let layer = parts.strip_prefix(&blocks[..]).and_then(|rest| rest.first()?.parse().ok());
        parts.drain(..if layer.is_some() { blocks.len() + 1 } else { 0 });
        (layer, parts)
    }

    fn unwrapped<'a>(&self, name: &'a str) -> Vec<&'a str> {
        name.split('.').skip_while(|part| WRAPPERS.contains(part) || *part == self.model).collect()
    }

    /// What becomes of transformers' tensor `name`.
    pub(super) fn targets(&self, name: &str) -> Vec<Target<'_>> {
        let (layer, mut parts) = self.locate(name);
        let numbered = parts.iter().position(|&part| part == "experts").map(|at| at + 1);
        let expert = numbered.and_then(|at| parts.get(at)?.parse().ok());
        if let (Some(at), Some(_)) = (numbered, expert) {
            parts.remove(at);
        }
        matches(self.own.iter().chain(&self.usual), layer, &parts.join("."), expert)
    }

    /// What becomes of the GGUF tensor `key`, if it has another writer's spelling.
    pub(super) fn respellings(&self, key: &str) -> Vec<Target<'_>> {
        let (layer, name) = split_layer(key);
        matches(self.spellings.iter(), layer, name, None)
    }

    /// transformers' name for the GGUF tensor `key`, and the rule between the two.
    pub(super) fn source(&self, key: &str) -> Option<(String, &TensorRule)> {
        let (layer, name) = split_layer(key);
        let (rule, suffix) = self.own.iter().chain(&self.usual).find_map(|rule| {
            let suffix = name.strip_prefix(&rule.to)?;
            let fits = if rule.is_layer {
                [".weight", ".bias"].contains(&suffix)
            } else {
                suffix.is_empty()
            };
            fits.then_some((rule, suffix))
        })?;
        let (Self { model, blocks, .. }, theirs) = (self, &rule.from);
        let name = match layer {
            None if rule.to == "output" => format!("{theirs}{suffix}"),
            None => format!("{model}.{theirs}{suffix}"),
            Some(layer) => format!("{model}.{blocks}.{layer}.{theirs}{suffix}"),
        };
        Some((name, rule))
    }
}

fn rule(from: &str, to: &str, is_layer: bool) -> TensorRule {
    TensorRule { from: from.into(), to: to.into(), is_layer, edits: Vec::new() }
}

fn push(rules: &mut Vec<TensorRule>, rule: TensorRule) -> &mut TensorRule {
    rules.push(rule);
    rules.last_mut().expect("it was just added")
}

fn matches<'a>(
    rules: impl Iterator<Item = &'a TensorRule>,
    layer: Option<usize>,
    name: &str,
    expert: Option<usize>,
) -> Vec<Target<'a>> {
    let block = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
    let target = |rule: &'a TensorRule| {
        let suffix = match (name.strip_prefix(&rule.from)?, rule.is_layer) {
            ("", false) => "",
            // Stacked experts are bare parameters.
            ("" | ".weight", true) => ".weight",
            ("_bias" | ".bias", true) => ".bias",
            _ => return None,
        };
        Some(Target { key: format!("{block}{}{suffix}", rule.to), expert, rule })
    };
    rules.filter_map(target).collect()
}
