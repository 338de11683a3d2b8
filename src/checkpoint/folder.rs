//! Finds the weights in a folder.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use indexmap::IndexMap;

use super::stored::PICKLE_ADVICE;
use super::{StoredTensor, read_json, safetensors};
use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) enum Weights {
    Safetensors(Vec<PathBuf>),
    Gguf(PathBuf),
    /// Why there are none. The folder may still serve for its tokenizer.
    Absent(String),
}

pub(super) fn find_weights(folder: &Path) -> Result<Weights> {
    let mut names = BTreeSet::new();
    for entry in std::fs::read_dir(folder).map_err(Error::io(folder))? {
        names.extend(entry.map_err(Error::io(folder))?.file_name().into_string());
    }
    // macOS leaves a `._NAME` beside each file that it copies.
    names.retain(|name| !name.starts_with('.'));
    let ending = |end: &str| -> Vec<&String> {
        names.iter().filter(|name| name.to_ascii_lowercase().ends_with(end)).collect()
    };

    if names.contains(SINGLE) {
        return Ok(Weights::Safetensors(vec![folder.join(SINGLE)]));
    }
    if names.contains(INDEX) {
        return shards(&folder.join(INDEX)).map(Weights::Safetensors);
    }
    if names.contains("adapter_config.json") {
        return Ok(Weights::Absent("this is a LoRA adapter, not a model".into()));
    }
    let files = ending(".safetensors");
    if files.len() == 1 || !files.is_empty() && files.iter().all(|name| name.contains("-of-")) {
        return Ok(Weights::Safetensors(files.iter().map(|name| folder.join(name)).collect()));
    }
    let mut ggufs = ending(".gguf");
    ggufs.retain(|name| !name.contains("-of-0") || name.contains("-00001-of-"));
    Ok(match (&files[..], &ggufs[..]) {
        ([], [only]) => Weights::Gguf(folder.join(only)),
        ([], []) => Weights::Absent(match [".bin", ".pt", ".pth"].map(ending).concat().first() {
            Some(name) => format!("{name:?} {PICKLE_ADVICE}"),
            None => format!("the folder has neither {SINGLE} nor a GGUF file"),
        }),
        _ => Weights::Absent(format!("name one of the files {:?}", [files, ggufs].concat())),
    })
}

/// The files that an index lists.
pub(super) fn shards(index: &Path) -> Result<Vec<PathBuf>> {
    let json = read_json(index)?;
    let names: Option<BTreeSet<&str>> = json["weight_map"]
        .as_object()
        .and_then(|map| map.values().map(|name| name.as_str()).collect());
    let names = names.ok_or_else(|| Error::format(index, "no \"weight_map\" of file names"))?;
    let beside = |name: &str| {
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(is_inside) || name.contains(char::is_control) {
            return Err(Error::format(index, format!("{name:?} is not a file of the folder")));
        }
        Ok(index.with_file_name(name))
    };
    names.into_iter().map(beside).collect()
}

pub(super) fn read_all(files: &[PathBuf]) -> Result<IndexMap<String, StoredTensor>> {
    let mut tensors = IndexMap::new();
    for file in files {
        for tensor in safetensors::read(file)? {
            if let Some(twin) = tensors.insert(tensor.name().to_owned(), tensor) {
                let why = format!("tensor {:?} is also in an earlier shard", twin.name());
                return Err(Error::format(file, why));
            }
        }
    }
    Ok(tensors)
}
