//! The other forms in which files hold the same weights, in any architecture.

use super::tensor_rule::{Edit, Selection};
use super::weight::Weight;
use super::weights::Weights;
use super::{TensorMap, split_layer};
use crate::Result;
use crate::nn::{ExpertLinear, Linear, Module, StateDict, layers_mut};

/// Layers that a file may hold as one, and their parts in the order of its rows.
const FUSED: [(&str, &[&str]); 2] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
];

/// Applies the architecture's own spellings to a GGUF file, and drops what it leaves out.
pub(super) fn respell(weights: &mut Weights, map: &TensorMap) -> Result<()> {
    weights.retain(|key| !map.leaves_out(key));
    weights.rewrite(|key, weight| {
        let respelled = map.respellings(&key).into_iter().map(|target| {
            let edits = target.rule.edits_for(&target.key);
            (target.key, Weight { edits, ..weight.clone() })
        });
        let respelled = Vec::from_iter(respelled);
        if respelled.is_empty() { vec![(key, weight)] } else { respelled }
    })
}

/// Splits the fused layers that the module has apart, and adds a suffix that a writer left off.
pub(super) fn fit_to(weights: &mut Weights, wanted: &StateDict) -> Result<()> {
    weights.rewrite(|key, weight| {
        if wanted.get(&key).is_some() {
            return vec![(key, weight)];
        }
        let mut suffixed = ["weight", "bias"].map(|suffix| format!("{key}.{suffix}")).into_iter();
        unfused(&key, &weight, wanted).unwrap_or_else(|| {
            vec![(suffixed.find(|key| wanted.get(key).is_some()).unwrap_or(key), weight)]
        })
    })
}

fn unfused(key: &str, weight: &Weight, wanted: &StateDict) -> Option<Vec<(String, Weight)>> {
    let (layer, name) = split_layer(key);
    let (block, (name, suffix)) = (format!("blk.{}", layer?), name.rsplit_once('.')?);
    let (_, parts) = FUSED.iter().find(|(fused, _)| *fused == name)?;
    let rows = |part: &&str| Some(wanted.get(&format!("{block}.{part}.weight"))?.size(-2));
    let rows: Vec<usize> = parts.iter().map(rows).collect::<Option<_>>()?;

    let (total, mut end) = (rows.iter().sum(), 0);
    let part = |(part, rows): (&&str, &usize)| {
        end += rows;
        let (taken, mut weight) = (Selection::new(total, end - rows..end), weight.clone());
        match suffix {
            "weight" => weight.edits.push(Edit::Rows(taken)),
            "bias" => weight.edits.push(Edit::Columns(taken)),
            _ => {}
        }
        (format!("{block}.{part}.{suffix}"), weight)
    };
    Some(parts.iter().zip(&rows).map(part).collect())
}

/// Gives each layer a place for the factor that a file holds beside its weight, as for NVFP4.
pub(super) fn declare_scales(module: &mut dyn Module, weights: &Weights, wanted: &StateDict) {
    let is_extra = |path: &str| {
        let key = format!("{path}.scale");
        weights.get(&key).is_some() && wanted.get(&key).is_none()
    };
    for (path, layer) in layers_mut::<Linear>(module.member_mut(false)) {
        if is_extra(&path) {
            layer.scale = Some(layer.weight.context().ones(1));
        }
    }
    for (path, layer) in layers_mut::<ExpertLinear>(module.member_mut(false)) {
        if is_extra(&path) {
            layer.scale = Some(layer.weight.context().ones(layer.weight.size(0)));
        }
    }
}
