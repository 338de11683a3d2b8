//! llama.cpp's adapter files.

use std::path::Path;

use super::adapter::{Adapter, Role};
use crate::checkpoint::{Gguf, Metadata, save_gguf};
use crate::model::Origin;
use crate::nn::{StateDict, join};
use crate::{Context, Error, Result};

const ALPHA: &str = "adapter.lora.alpha";
/// The one matrix that llama.cpp keeps transposed.
const EMBEDDING_A: &str = "token_embd.weight.lora_a";
const ARCHITECTURE: &str = "general.architecture";

pub(super) fn read(ctx: &Context, file: &Gguf, origin: &Origin) -> Result<Adapter> {
    let (metadata, refuse) = (file.metadata(), |why: String| Err(Error::format(file.path(), why)));
    if metadata.get("general.type")? != Some("adapter") {
        return refuse("this is not a LoRA adapter: its general.type is not \"adapter\"".into());
    }
    if let Some(other) = metadata.get::<&str>("adapter.type")?.filter(|&kind| kind != "lora") {
        return refuse(format!("this is a {other:?} adapter, and not LoRA"));
    }
    if metadata.value("adapter.alora.invocation_tokens").is_some() {
        return refuse("activated LoRA, which starts at certain tokens, is not supported".into());
    }
    if let (Some(theirs), Some(ours)) = (metadata.get::<&str>(ARCHITECTURE)?, origin.architecture())
        && theirs != ours
    {
        return refuse(format!("the adapter is for a {theirs:?} model, but this one is {ours:?}"));
    }

    let mut tensors = file.state_dict(ctx)?;
    if let Some(by_token) = tensors.get(EMBEDDING_A).filter(|a| a.dim() == 2) {
        tensors.insert(EMBEDDING_A, by_token.t().contiguous());
    }
    let mut adapter = Adapter::from_tensors(file.path(), &tensors, role)?;
    match metadata.get::<f32>(ALPHA)? {
        // llama.cpp then leaves the product unscaled.
        None | Some(0.0) => {}
        Some(alpha) if !alpha.is_finite() => return refuse(format!("{ALPHA} is {alpha}")),
        Some(alpha) => adapter.layers.values_mut().for_each(|layer| layer.alpha = alpha),
    }
    Ok(adapter)
}

fn role(name: &str) -> Role<'_> {
    let layer = |suffix| Some(name.strip_suffix(suffix)?.trim_end_matches('.'));
    (layer("weight.lora_a").map(Role::A))
        .or(layer("weight.lora_b").map(Role::B))
        .unwrap_or(Role::Replacement)
}

pub(super) fn write(adapter: &Adapter, origin: &Origin, path: &Path) -> Result<()> {
    let ((alpha, layers), mut tensors) = (adapter.with_one_alpha(), StateDict::new());
    for (layer, [a, b]) in layers {
        let key = join(layer, "weight.lora_a");
        let a = if key == EMBEDDING_A { a.t() } else { a };
        tensors.extend([(key, a), (join(layer, "weight.lora_b"), b)]);
    }
    let mut metadata = Metadata::new();
    if let Some(architecture) = origin.architecture() {
        metadata.insert(ARCHITECTURE, architecture);
    }
    metadata.insert("general.type", "adapter");
    metadata.insert("adapter.type", "lora");
    metadata.insert(ALPHA, alpha);
    save_gguf(path, &metadata, &tensors)
}
