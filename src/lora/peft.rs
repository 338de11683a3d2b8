//! PEFT's adapter folders.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::adapter::{Adapter, Role};
use crate::checkpoint::{Checkpoint, read_json, replace, save_safetensors};
use crate::model::{Origin, Translated};
use crate::nn::{Dropout, LowRank, Module, StateDict, join};
use crate::{Context, Error, Result};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT's wrappers put before each of the model's keys.
const PREFIX: &str = "base_model.model";

/// Settings that turn LoRA into something else.
const VARIANTS: [&str; 10] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];
/// The names in `init_lora_weights` that are known to leave the base weights alone.
const PLAIN_STARTS: [&str; 5] = ["eva", "gaussian", "mica", "nora", "orthogonal"];

#[derive(Deserialize)]
struct Settings {
    lora_alpha: Option<f32>,
    lora_dropout: Option<f32>,
    use_rslora: Option<bool>,
    alpha_pattern: Option<Map<String, Value>>,
}

/// The weights of the PEFT folder that `path` stands for, or else `path` itself.
pub(super) fn weights_at(path: &Path) -> Result<PathBuf> {
    let weights = match path {
        _ if path.is_dir() => path.join(WEIGHTS),
        _ if path.ends_with(CONFIG) => path.with_file_name(WEIGHTS),
        _ => return Ok(path.into()),
    };
    if !weights.exists() && weights.with_extension("bin").exists() {
        let why =
            "adapter_model.bin is a pickle, which is not read: save the adapter as safetensors";
        return Err(Error::format(path, why));
    }
    Ok(weights)
}

pub(super) fn read(ctx: &Context, file: &Checkpoint, origin: &Origin) -> Result<Adapter> {
    let config = file.path().with_file_name(CONFIG);
    let settings = Settings::read(&config)?;
    let theirs = Adapter::from_tensors(file.path(), &file.state_dict(ctx)?, role)?;
    let mut ours = Adapter::default();
    for (name, LowRank { a, b, .. }) in theirs.layers {
        if origin.leaves_out(&format!("{name}.weight")) {
            continue;
        }
        let mut alpha = settings.alpha_of(&name).map_err(|why| Error::format(&config, why))?;
        if settings.use_rslora == Some(true) {
            alpha *= (a.size(0) as f32).sqrt();
        }
        let mut dropout = settings.lora_dropout.filter(|&p| p > 0.0).map(Dropout::new);
        dropout.iter_mut().for_each(Module::eval);
        for part in origin.pair_from_transformers(&name, [&a, &b])? {
            match part {
                Translated::Pair(path, [a, b]) => {
                    ours.layers.insert(path, LowRank { a, b, alpha, dropout: dropout.clone() });
                }
                Translated::Change(key, product) => {
                    ours.changes.insert(key, product * (alpha / a.size(0) as f32));
                }
            }
        }
    }
    if ours.layers.is_empty() && ours.changes.is_empty() {
        return Err(Error::format(file.path(), "it adapts only parts that the model leaves out"));
    }
    for (name, tensor) in theirs.replacements {
        let name = unprefixed(&name).replace(".base_layer.", ".");
        if !origin.leaves_out(&name) {
            ours.replacements.extend(origin.tensors_from_transformers(&name, &tensor)?);
        }
    }
    Ok(ours)
}

fn unprefixed(name: &str) -> &str {
    name.strip_prefix(PREFIX).map_or(name, |rest| rest.trim_start_matches('.'))
}

/// A state dict that was saved by hand has the adapter's name after the matrix's.
fn role(name: &str) -> Role<'_> {
    let layer = |which| {
        let linear =
            name.rsplit_once(&format!("lora_{which}.")).filter(|_| name.ends_with(".weight"));
        let (layer, _) = linear.or(name.rsplit_once(&format!("lora_embedding_{which}")))?;
        Some(unprefixed(layer).trim_end_matches('.'))
    };
    (layer("A").map(Role::A)).or(layer("B").map(Role::B)).unwrap_or(Role::Replacement)
}

impl Settings {
    fn read(path: &Path) -> Result<Self> {
        let (config, refuse) = (read_json(path)?, |why: String| Err(Error::format(path, why)));
        if !config.is_object() {
            return refuse("it does not hold an object".into());
        }
        if config["peft_type"].as_str().is_some_and(|kind| kind != "LORA") {
            return refuse(format!("the adapter is {}, and not LoRA", config["peft_type"]));
        }
        let is_set = |key: &&str| match &config[key] {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            _ => true,
        };
        if let Some(key) = VARIANTS.into_iter().find(is_set) {
            return refuse(format!("{key} is not supported"));
        }
        let init = config["init_lora_weights"].as_str();
        if let Some(init) = init.filter(|init| !PLAIN_STARTS.contains(&&*init.to_lowercase())) {
            let advice = "may have changed the base weights: convert it to plain LoRA";
            return refuse(format!("init_lora_weights = {init:?} {advice}"));
        }
        let settings: Self = serde_path_to_error::deserialize(&config)
            .map_err(|error| Error::format(path, error.to_string()))?;
        match settings.lora_dropout {
            Some(p) if !(0.0..=1.0).contains(&p) => refuse(format!("lora_dropout is {p}")),
            _ => Ok(settings),
        }
    }

    /// A key of `alpha_pattern` is a regular expression for the last parts of a name.
    fn alpha_of(&self, layer: &str) -> Result<f32, String> {
        let mut alpha = self.lora_alpha.unwrap_or(8.0);
        for (key, own) in self.alpha_pattern.iter().flatten() {
            let text = key.trim_start_matches('^').trim_end_matches('$').replace("\\.", ".");
            if text.contains(|c: char| !c.is_alphanumeric() && !"._-".contains(c)) {
                return Err(format!("alpha_pattern holds {key:?}, but only names are supported"));
            }
            if layer == text || !key.starts_with('^') && layer.ends_with(&format!(".{text}")) {
                alpha =
                    own.as_f64().ok_or(format!("alpha_pattern gives {key:?} no number"))? as f32;
                break;
            }
        }
        if alpha.is_finite() { Ok(alpha) } else { Err(format!("lora_alpha is {alpha}")) }
    }
}

pub(super) fn write(adapter: &Adapter, origin: &Origin, folder: &Path) -> Result<()> {
    // Layers of ours that are parts of one of theirs join, and their ranks add up.
    let mut theirs = Adapter::default();
    for (path, lora) in &adapter.layers {
        let [a, b] = origin.pair_to_transformers(path, [lora.a.clone(), lora.b.clone()])?;
        let (name, lora) = (origin.layer_name(path), LowRank { a, b, ..lora.clone() });
        theirs.embeddings.extend(adapter.embeddings.contains(path).then(|| name.clone()));
        let whole = theirs.layers.get(&name).map(|part| part.joined(&lora));
        theirs.layers.insert(name, whole.unwrap_or(lora));
    }
    let ((alpha, layers), first) = (theirs.with_one_alpha(), &theirs.layers[0]);
    let (mut tensors, mut names, mut ranks) = (StateDict::new(), Vec::new(), json!({}));
    for (name, pair) in layers {
        if pair[0].size(0) != first.rank() {
            ranks[name] = pair[0].size(0).into();
        }
        let matrices = match theirs.embeddings.contains(name) {
            true => ["lora_embedding_A", "lora_embedding_B"],
            false => ["lora_A.weight", "lora_B.weight"],
        };
        tensors
            .extend(matrices.map(|matrix| join(&join(PREFIX, name), matrix)).into_iter().zip(pair));
        names.push(name);
    }
    let config = json!({
        "peft_type": "LORA",
        "task_type": origin.architecture().map(|_| "CAUSAL_LM"),
        "inference_mode": true,
        "r": first.rank(),
        "rank_pattern": ranks,
        "lora_alpha": alpha,
        "lora_dropout": first.dropout.as_ref().map_or(0.0, Dropout::p),
        "target_modules": names,
        "fan_in_fan_out": adapter.layers.keys().any(|path| origin.is_transposed(path)),
        "bias": "none",
    });

    // The settings take their name last, so that a failure leaves an older pair as it was.
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    let path = folder.join(CONFIG);
    let unnamed = tempfile::Builder::new().make_in(folder, |name| File::create_new(name));
    let mut file = unnamed.map_err(Error::io(&path))?;
    writeln!(file, "{config:#}").map_err(Error::io(&path))?;
    save_safetensors(folder.join(WEIGHTS), &tensors)?;
    replace(file.into_temp_path(), &path).map_err(Error::io(&path))
}
