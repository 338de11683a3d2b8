//! One type for a checkpoint of either format.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;

use super::folder::{self, Weights};
use super::stored::{PICKLE_ADVICE, Source};
use super::{Gguf, StoredTensor, read_json, safetensors};
use crate::{Error, Result};

/// A GGUF file, a safetensors file or a Hugging Face folder.
///
/// Opening reads and checks headers alone. Weights are mapped when they are asked for, and their
/// files must then not be truncated or rewritten in place for as long as they live.
#[derive(Clone, Debug)]
pub struct Checkpoint(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Gguf(Gguf),
    Safetensors(Safetensors),
}

#[derive(Clone, Debug)]
struct Safetensors {
    path: PathBuf,
    folder: PathBuf,
    config: Option<serde_json::Value>,
    tensors: IndexMap<String, StoredTensor>,
    why_empty: Option<String>,
}

impl Checkpoint {
    /// Opens a file, whose format is told from its content, or a folder.
    ///
    /// A folder's weights are `model.safetensors`, the shards that its index lists, or else its
    /// only safetensors or GGUF file. A safetensors file takes the `config.json` beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let parent = super::output::folder_of(path);
        let (folder, weights) = if path.is_dir() {
            (path, folder::find_weights(path)?)
        } else {
            let start = Source::open(path)?.start()?;
            let weights = match name.as_str() {
                _ if start.starts_with(super::gguf::MAGIC) => Weights::Gguf(path.to_owned()),
                "config.json" => folder::find_weights(parent)?,
                _ if name.ends_with(".index.json") => Weights::Safetensors(folder::shards(path)?),
                _ if name.ends_with(".safetensors") || safetensors::is_start(&start) => {
                    Weights::Safetensors(vec![path.to_owned()])
                }
                // torch.save writes a ZIP archive, or before version 1.6 a bare pickle.
                _ if !name.ends_with(".zip")
                    && matches!(start[..], [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..]) =>
                {
                    return Err(Error::format(path, format!("this {PICKLE_ADVICE}")));
                }
                _ => Weights::Gguf(path.to_owned()),
            };
            (parent, weights)
        };

        let config = folder.join("config.json");
        let (files, why_empty) = match weights {
            Weights::Gguf(file) => return Ok(Gguf::open(file)?.into()),
            Weights::Safetensors(files) => (files, None),
            Weights::Absent(why) if folder.join("tokenizer.json").exists() => (vec![], Some(why)),
            Weights::Absent(why) => return Err(Error::format(folder, why)),
        };
        Ok(Self(Kind::Safetensors(Safetensors {
            path: path.to_owned(),
            folder: folder.to_owned(),
            config: config.exists().then(|| read_json(&config)).transpose()?,
            tensors: folder::read_all(&files)?,
            why_empty,
        })))
    }

    /// With `false`, weights are read into memory instead of mapped.
    #[must_use]
    pub fn with_mmap(mut self, mmap: bool) -> Self {
        let (Kind::Gguf(Gguf { tensors, .. }) | Kind::Safetensors(Safetensors { tensors, .. })) =
            &mut self.0;
        tensors.values_mut().for_each(|tensor| tensor.mmap = mmap);
        self
    }

    /// Whether `path` is one of its files, by whatever name. A folder's JSON and templates count.
    pub(crate) fn includes(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        let listed = self.folder().and_then(|folder| folder.read_dir().ok());
        let listed = listed.into_iter().flatten().flatten().map(|entry| entry.path());
        let settings = listed
            .filter(|file| file.extension().is_some_and(|end| end == "json" || end == "jinja"));
        let weights = BTreeSet::from_iter(self.tensors().map(|tensor| tensor.path().to_owned()));
        settings.chain(weights).any(|file| file.canonicalize().is_ok_and(|file| file == path))
    }

    /// Says why a folder that was opened for its tokenizer has no weights.
    pub(crate) fn require_weights(&self) -> Result<()> {
        match &self.0 {
            Kind::Safetensors(Safetensors { why_empty: Some(why), folder, .. }) => {
                Err(Error::format(folder, why))
            }
            _ => Ok(()),
        }
    }

    /// The file or folder.
    pub fn path(&self) -> &Path {
        match &self.0 {
            Kind::Gguf(file) => file.path(),
            Kind::Safetensors(files) => &files.path,
        }
    }

    /// The GGUF file, if it is one.
    pub fn gguf(&self) -> Option<&Gguf> {
        match &self.0 {
            Kind::Gguf(file) => Some(file),
            Kind::Safetensors(_) => None,
        }
    }

    /// The folder that holds `config.json` and the tokenizer, unless this is a GGUF file.
    pub fn folder(&self) -> Option<&Path> {
        match &self.0 {
            Kind::Gguf(_) => None,
            Kind::Safetensors(files) => Some(&files.folder),
        }
    }

    /// A GGUF file's `general.architecture`, or the `model_type` of `config.json`.
    pub fn architecture(&self) -> Result<&str> {
        match &self.0 {
            Kind::Gguf(file) => file.metadata().require("general.architecture"),
            Kind::Safetensors(files) => files.config()?["model_type"].as_str().ok_or_else(|| {
                Error::format(&files.folder.join("config.json"), "no \"model_type\" is named")
            }),
        }
    }

    /// Fills a struct from `config.json`, or as [`Gguf::config`] does. Errors name the key.
    pub fn config<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        match &self.0 {
            Kind::Gguf(file) => file.config(),
            Kind::Safetensors(files) => serde_path_to_error::deserialize(files.config()?)
                .map_err(|error| Error::Config(format!("config.json: {error}"))),
        }
    }

    /// The tensors, in the order of the files.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &StoredTensor> {
        self.table().values()
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<&StoredTensor> {
        self.table().get(name)
    }

    fn table(&self) -> &IndexMap<String, StoredTensor> {
        match &self.0 {
            Kind::Gguf(file) => &file.tensors,
            Kind::Safetensors(files) => &files.tensors,
        }
    }
}

impl Safetensors {
    fn config(&self) -> Result<&serde_json::Value> {
        let why = self.why_empty.as_deref().unwrap_or("the folder has no config.json");
        self.config.as_ref().ok_or_else(|| Error::format(&self.folder, why))
    }
}

impl From<Gguf> for Checkpoint {
    fn from(file: Gguf) -> Self {
        Self(Kind::Gguf(file))
    }
}
