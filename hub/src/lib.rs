//! Finds a model by name: on disk, in the Hugging Face cache, or on the hub.
//!
//! | Name | Meaning |
//! |---|---|
//! | A path that exists | That file or folder |
//! | `OWNER/NAME` | A repository's safetensors, or else its only GGUF file or its Q4_K_M one |
//! | `OWNER/NAME:Q8_0`, `OWNER/NAME:FILE` | One GGUF file of a repository |
//! | `hf://OWNER/NAME` | The repository, even if `OWNER` is a local folder |
//!
//! The cache is that of Python's `huggingface_hub`, and its environment variables apply. A model
//! that is cached is used without the network. Progress is shown on stderr if that is a terminal,
//! and retries are logged as warnings.

mod cache;
mod download;
mod error;
mod listing;
mod remote;
mod select;
mod settings;

use std::path::{Path, PathBuf};

use cache::{Repository, files_under};
pub use error::Error;
use error::{Failure, Result};
use listing::Listing;
use remote::Remote;
use select::{EMBEDDING_SETTINGS, Need, Selection};
use settings::Settings;

/// The local file or folder of `model`, downloaded if need be.
///
/// ```no_run
/// let folder = ggml_torch_hub::resolve("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// assert!(folder.join("config.json").exists());
/// # Ok::<(), ggml_torch_hub::Error>(())
/// ```
pub fn resolve(model: impl AsRef<Path>) -> Result<PathBuf, Error> {
    find(model.as_ref(), Need::Everything)
}

/// As [`resolve`], but a folder's weights are not downloaded.
pub fn resolve_tokenizer(model: impl AsRef<Path>) -> Result<PathBuf, Error> {
    find(model.as_ref(), Need::Tokenizer)
}

fn find(model: &Path, need: Need) -> Result<PathBuf, Error> {
    let Err(reason) = model.metadata() else { return Ok(model.to_owned()) };
    let Some((id, variant)) = model.to_str().and_then(hub_id) else {
        return Err(Error::NoSuchPath { path: model.to_owned(), reason });
    };
    fetch(id, variant, need).map_err(|Failure(reason)| Error::Fetch { id: id.to_owned(), reason })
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
    let settings = Settings::from_env()?;
    let cache = Repository::new(&settings.cache, id);
    let guess = match cached(&cache, variant, need) {
        Some(Cached::Certain(path)) => return Ok(path),
        Some(Cached::Guess(path)) => Some(path),
        None => None,
    };
    let connect = || {
        if settings.offline {
            return Err(not_cached(&cache));
        }
        let remote = Remote::new(&settings, id)?;
        Ok((remote.listing()?, remote))
    };
    match (connect(), guess) {
        (Ok((listing, remote)), _) => download_all(&remote, &cache, &listing, variant, need),
        (Err(_), Some(path)) => {
            log::warn!("the hub cannot be asked what {id} holds, so {} is used", path.display());
            Ok(path)
        }
        (Err(failure), None) => Err(failure),
    }
}

enum Cached {
    Certain(PathBuf),
    /// The hub may have a better choice, or files that are missing here.
    Guess(PathBuf),
}

fn cached(cache: &Repository, variant: Option<&str>, need: Need) -> Option<Cached> {
    let commit = cache.commit()?;
    let (snapshot, listing) = (cache.snapshot(&commit), cache.listing(&commit));
    let held = files_under(&snapshot);
    let names =
        listing.as_ref().map_or_else(|| held.iter().map(|name| &**name).collect(), Listing::names);
    let selection = Selection::new(&names, variant, need).ok()?;

    let is_whole = |name: &String| match &listing {
        Some(listing) => {
            listing.file(name).is_some_and(|f| f.expected().fits(&snapshot.join(name)))
        }
        None => held.contains(name),
    };
    let shards = selection.shards(&snapshot).ok()?;
    let lacking = Vec::from_iter(selection.files().iter().chain(&shards).filter(|n| !is_whole(n)));
    if !lacking.is_empty() {
        // Most uses of a model need none of these.
        let is_usable = lacking.iter().all(|name| EMBEDDING_SETTINGS.contains(&name.as_str()));
        return is_usable.then(|| Cached::Guess(selection.path_in(&snapshot)));
    }
    let is_certain = listing.is_some()
        || match selection {
            Selection::Gguf(_) => variant.is_some(),
            Selection::Folder(_) => selection.has_tokenizer(),
        };
    let path = selection.path_in(&snapshot);
    Some(if is_certain { Cached::Certain(path) } else { Cached::Guess(path) })
}

fn not_cached(cache: &Repository) -> Failure {
    let mut held =
        cache.commit().map_or(Vec::new(), |commit| files_under(&cache.snapshot(&commit)));
    held.retain(|name| name.to_lowercase().ends_with(".gguf"));
    held.sort();
    let mut reason = "it is not in the cache, and HF_HUB_OFFLINE is set".to_owned();
    if !held.is_empty() {
        reason += &format!("; OWNER/NAME:FILE can name one that is: {}", held.join(", "));
    }
    Failure(reason)
}

fn download_all(
    remote: &Remote,
    cache: &Repository,
    listing: &Listing,
    variant: Option<&str>,
    need: Need,
) -> Result<PathBuf> {
    let selection = Selection::new(&listing.names(), variant, need)?;
    let snapshot = cache.snapshot(&listing.commit);
    let download = |name: &String| {
        let absent = || Failure(format!("its index names {name:?}, which it does not have"));
        download::download(remote, cache, &listing.commit, listing.file(name).ok_or_else(absent)?)
            .map_err(|reason| Failure(format!("downloading {name}: {reason}")))
    };
    selection.files().iter().try_for_each(download)?;
    selection.shards(&snapshot)?.iter().try_for_each(download)?;
    cache.adopt(listing)?;
    Ok(selection.path_in(&snapshot))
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
