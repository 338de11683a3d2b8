//! The environment, as Python's `huggingface_hub` reads it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::error::{Failure, Result};

pub struct Settings {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let home = path(&["HF_HOME"]).or_else(|| {
            let caches =
                path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| in_home("hub"));
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
            fs::read_to_string(path(&["HF_TOKEN_PATH"]).or_else(|| in_home("token"))?).ok()
        });
        let offline = text(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).unwrap_or_default();
        Ok(Self {
            cache: cache.ok_or_else(|| Failure("there is no home folder: set HF_HOME".into()))?,
            endpoint: text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: ["1", "on", "yes", "true"].iter().any(|on| offline.eq_ignore_ascii_case(on)),
        })
    }
}

/// The first of the variables that is set and not empty.
fn text(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
}

/// As [`text`], with `~` for the home folder.
fn path(names: &[&str]) -> Option<PathBuf> {
    let value = names.iter().filter_map(env::var_os).find(|value| !value.is_empty())?;
    match (Path::new(&value).strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(value.into()),
    }
}
