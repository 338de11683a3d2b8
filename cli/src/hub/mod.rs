//! Finds the model that `-m` names: on disk, in the Hugging Face cache, or on the hub.

mod remote;
mod select;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::{Cache, Repo};

use remote::Remote;
pub use select::Need;
use select::Selection;

/// The local file or folder of `model`.
pub fn resolve(model: &Path, need: Need) -> Result<PathBuf> {
    let Err(missing) = model.metadata() else { return Ok(model.to_owned()) };
    let Some((id, variant)) = model.to_str().and_then(hub_id) else {
        bail!("{}: {missing}; a model on the hub is named hf://OWNER/NAME", model.display());
    };
    fetch(id, variant, need)
        .with_context(|| format!("{id} is not a local path, and cannot be fetched from the hub"))
}

/// The repository, and what follows a colon. Without a prefix, what looks like a local path is one.
fn hub_id(model: &str) -> Option<(&str, Option<&str>)> {
    let prefixed = ["hf://", "https://huggingface.co/"].iter().find_map(|p| model.strip_prefix(p));
    let rest = prefixed.unwrap_or(model);
    let (id, variant) = rest.split_once(':').map_or((rest, None), |(id, tag)| (id, Some(tag)));
    let (owner, name) = id.split_once('/')?;
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let extensions = [".gguf", ".safetensors", ".bin", ".json"];
    let local = Path::new(owner).is_dir()
        || extensions.iter().any(|extension| name.to_lowercase().ends_with(extension));
    (valid(owner) && valid(name) && (prefixed.is_some() || !local)).then_some((id, variant))
}

fn fetch(id: &str, variant: Option<&str>, need: Need) -> Result<PathBuf> {
    let cache =
        setting("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let cached = snapshot(&cache, id).and_then(|folder| {
        let selection = Selection::new(&files_under(&folder), variant, need).ok()?;
        Some((selection.path_in(&folder), selection.has_tokenizer()))
    });
    let offline = setting("HF_HUB_OFFLINE").is_some_and(|on| !["0", "false"].contains(&&*on));
    match cached {
        Some((path, has_tokenizer)) if has_tokenizer || offline => return Ok(path),
        _ => ensure!(!offline, "it is not in the cache, and HF_HUB_OFFLINE is set"),
    }

    let remote = match (Remote::connect(&cache, id), cached) {
        (Err(_), Some((path, _))) => return Ok(path),
        (remote, _) => remote?,
    };
    let selection = Selection::new(&remote.files, variant, need)?;
    let folder = root(&cache, id).join("snapshots").join(&remote.commit);
    for name in selection.files() {
        remote.download(name, &folder.join(name)).with_context(|| format!("downloading {name}"))?;
    }
    cache.model(id.to_owned()).create_ref(&remote.commit)?;
    Ok(selection.path_in(&folder))
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn root(cache: &Cache, id: &str) -> PathBuf {
    cache.path().join(Repo::model(id.to_owned()).folder_name())
}

/// The folder of the cached revision of `id`.
fn snapshot(cache: &Cache, id: &str) -> Option<PathBuf> {
    let commit = std::fs::read_to_string(root(cache, id).join("refs/main")).ok()?;
    Some(root(cache, id).join("snapshots").join(commit.trim()))
}

/// The files in a snapshot, named as the hub names them.
fn files_under(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(files_under(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else if entry.path().exists() {
            names.push(name);
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::hub_id;

    #[test]
    fn only_hub_ids_go_to_the_hub() {
        assert_eq!(hub_id("Qwen/Qwen3-0.6B"), Some(("Qwen/Qwen3-0.6B", None)));
        assert_eq!(hub_id("a/b-GGUF:Q8_0"), Some(("a/b-GGUF", Some("Q8_0"))));
        assert_eq!(hub_id("hf://src/b.gguf"), Some(("src/b.gguf", None)));
        for local in
            ["model", "models/x.GGUF", "./a", "../a", "/a", "~/a", "a/b/c", "src/typo", "a/"]
        {
            assert_eq!(hub_id(local), None, "{local}");
        }
    }
}
