//! Restates a Hugging Face checkpoint in GGUF's terms, for loading and for converting alike.

mod names;
mod rope;
mod settings;

pub(crate) use names::{key_of, name_of};

use super::Weights;
use super::config::gemma_query_size;
pub(crate) use super::weights::Change;
use super::weights::split_layer;
use crate::checkpoint::{Checkpoint, Metadata, StoredTensor};
use crate::{Error, LoadReport, Result};
use settings::Settings;

pub(super) fn restate(checkpoint: &Checkpoint) -> Result<(Metadata, Weights)> {
    let settings = Settings::read(checkpoint)?;
    let mut weights = Weights::default();
    let metadata = settings.describe(&mut weights)?;
    checkpoint.require_weights()?;
    for tensor in checkpoint.tensors().filter(|tensor| !names::is_unused(tensor.name())) {
        add(&mut weights, &settings, tensor)?;
    }
    weights.check_experts(settings.experts())?;

    if settings.tie_word_embeddings {
        weights.tie()?;
    } else if weights.get("output.weight").is_none() {
        let mut report = LoadReport::default();
        report.missing.push("lm_head.weight".into());
        return Err(Error::StateDict(report));
    }
    Ok((metadata, weights))
}

fn add(weights: &mut Weights, settings: &Settings, tensor: &StoredTensor) -> Result<()> {
    let Some((key, expert)) = key_of(settings.architecture, tensor.name()) else {
        // Under a key that no model has, it is reported together with all else that is amiss.
        return weights.add(format!("?{}", tensor.name()), tensor, Change::None);
    };
    if let Some(expert) = expert {
        return weights.add_expert(key, expert, tensor);
    }
    if key.contains("gate_up_exps") {
        weights.add(key.replace("gate_up", "gate"), tensor, Change::Half(0))?;
        return weights.add(key.replace("gate_up", "up"), tensor, Change::Half(1));
    }
    let change = match change_of(settings.architecture, &key, settings.head_dim()) {
        // GGUF cannot state Gemma's scale of the scores, but the queries' norm can carry it.
        Change::AddOne { .. } if key.ends_with("attn_q_norm.weight") => {
            let Settings { num_hidden_layers, hidden_size, num_attention_heads, .. } = *settings;
            let head_dim = settings.head_dim();
            let assumed =
                gemma_query_size(num_hidden_layers, hidden_size, num_attention_heads, head_dim)
                    as f32;
            let stated = settings.query_pre_attn_scalar.unwrap_or(assumed);
            Change::AddOne { then_scale: (assumed / stated).sqrt() }
        }
        change => change,
    };
    weights.add(key, tensor, change)
}

/// What turns transformers' values for the GGUF tensor `key` into GGUF's.
pub(crate) fn change_of(architecture: &str, key: &str, head_dim: usize) -> Change {
    let (layer, name) = split_layer(key);
    match (architecture, name.rsplit_once('.').unwrap_or_default()) {
        ("llama", ("attn_q" | "attn_k", _)) => Change::Interleave { head_dim },
        ("gemma3", (name, "weight")) if name.ends_with("norm") => {
            Change::AddOne { then_scale: 1.0 }
        }
        ("gpt2", (name, "weight")) if layer.is_some() && !name.ends_with("norm") => {
            Change::Transpose
        }
        _ => Change::None,
    }
}
