//! The names of tensors in transformers and in GGUF.

use crate::model::loading::weights::split_layer;

/// transformers' name and GGUF's, without the block's number and without `.weight` or `.bias`.
/// In both directions the first match counts.
type Names = &'static [(&'static str, &'static str)];

const COMMON: Names = &[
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
];
const MIXTRAL: Names = &[
    ("block_sparse_moe.gate", "ffn_gate_inp"),
    ("block_sparse_moe.experts.w1", "ffn_gate_exps"),
    ("block_sparse_moe.experts.w2", "ffn_down_exps"),
    ("block_sparse_moe.experts.w3", "ffn_up_exps"),
];
const GEMMA3: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];
const PHI3: Names = &[("mlp.gate_up_proj", "ffn_up")];
const GPT2: Names = &[
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("ln_f", "output_norm"),
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
];

/// What wrappers put before a name: a head, a multimodal model, `torch.compile` or `DataParallel`.
const WRAPPERS: [&str; 5] = ["model", "transformer", "language_model", "_orig_mod", "module"];

fn names(architecture: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let own = match architecture {
        "llama" => MIXTRAL,
        "gemma3" => GEMMA3,
        "phi3" => PHI3,
        "gpt2" => GPT2,
        _ => &[],
    };
    own.iter().chain(COMMON).copied()
}

fn unwrapped(name: &str) -> Vec<&str> {
    name.split('.').skip_while(|part| WRAPPERS.contains(part)).collect()
}

/// Whether a tensor is a constant that older versions saved, or belongs to Gemma's vision model.
pub(super) fn is_unused(name: &str) -> bool {
    matches!(
        unwrapped(name)[..],
        ["vision_tower" | "multi_modal_projector", ..]
            | ["h", _, "attn", "bias" | "masked_bias"]
            | [.., "rotary_emb", "inv_freq"]
    )
}

/// GGUF's name for transformers' tensor `name`, and which expert of that stack it is.
pub(crate) fn key_of(architecture: &str, name: &str) -> Option<(String, Option<usize>)> {
    let mut parts = unwrapped(name);
    // Stacked experts are bare parameters.
    let suffix = parts.pop_if(|last| ["weight", "bias"].contains(last)).unwrap_or("weight");
    let mut block = String::new();
    if let ["layers" | "h", layer, ..] = parts[..] {
        block = format!("blk.{}.", layer.parse::<usize>().ok()?);
        parts.drain(..2);
    }
    let expert = match parts[..] {
        [_, "experts", _, _] => Some(parts.remove(2).parse().ok()?),
        _ => None,
    };
    let inner = parts.join(".");
    let (_, key) = names(architecture).find(|(theirs, _)| *theirs == inner)?;
    Some((format!("{block}{key}.{suffix}"), expert))
}

/// transformers' name for the GGUF tensor `key`, or `key` itself if it has none.
pub(crate) fn name_of(architecture: &str, key: &str) -> String {
    let (model, blocks) = match architecture {
        "gpt2" => ("transformer", "h"),
        _ => ("model", "layers"),
    };
    let (layer, rest) = split_layer(key);
    let (inner, suffix) = rest.rsplit_once('.').unwrap_or_default();
    match (names(architecture).find(|(_, ours)| *ours == inner), layer) {
        (None, _) => key.to_owned(),
        (Some((name @ "lm_head", _)), _) => format!("{name}.{suffix}"),
        (Some((name, _)), None) => format!("{model}.{name}.{suffix}"),
        (Some((name, _)), Some(layer)) => format!("{model}.{blocks}.{layer}.{name}.{suffix}"),
    }
}
