//! GGUF files, versions 2 and 3.

mod read;
mod stand_ins;
mod write;

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;

pub(super) use self::write::header;
use super::deserialize::Section;
use super::{Metadata, StoredTensor, Value};
use crate::{Error, Result};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
/// GGUF has no type for booleans, so this key lists the I8 tensors that hold them.
const BOOL_TENSORS_KEY: &str = "ggml_torch.bool_tensors";
/// Followed by a key of a tied tensor, this gives the name that the tensor is stored under.
const ALIAS_PREFIX: &str = "ggml_torch.tied.";
const DEFAULT_ALIGNMENT: u64 = 32;
/// Files from [`save_pretrained`](super::save_pretrained) have these keys. The config is JSON.
pub(super) const CONFIG_KEY: &str = "ggml_torch.pretrained.config";
pub(super) const VERSION_KEY: &str = "ggml_torch.pretrained.version";
pub(super) const VERSION: u32 = 1;

/// ggml's own reader takes names shorter than this, and at most `GGML_MAX_RANK` dimensions.
const GGML_NAME_BYTES: usize = 64;
const GGML_MAX_RANK: usize = 4;

const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = (1 << 16) - 1;
const MAX_STRING_BYTES: usize = 1 << 28;
/// Summed over a file's arrays.
const MAX_ELEMENTS: usize = 1 << 24;
const MAX_NESTING: usize = 8;
const MAX_RANK: usize = 16;

/// An open GGUF file, or all the parts of a split one.
///
/// Opening reads and checks the header alone. Weights are mapped when they are asked for, and
/// the file must then not be truncated or rewritten in place for as long as they live.
#[derive(Clone, Debug)]
pub struct Gguf {
    path: PathBuf,
    metadata: Metadata,
    pub(super) tensors: IndexMap<String, StoredTensor>,
}

impl Gguf {
    /// Opens a file. Any part of a split file, `NAME-00001-of-00003.gguf`, opens the whole.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let given = read::file(path.as_ref())?;
        match given.split_key("split.count")? {
            Some(count) if count > 1 => given.join_parts(count),
            _ => Ok(given),
        }
    }

    /// With `false`, weights are read into memory instead of mapped.
    #[must_use]
    pub fn with_mmap(mut self, mmap: bool) -> Self {
        self.tensors.values_mut().for_each(|tensor| tensor.mmap = mmap);
        self
    }

    /// The file, or its first part.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The key-value pairs.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensors, in the file's order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &StoredTensor> {
        self.tensors.values()
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(name)
    }

    /// Fills a struct from the config that [`save_pretrained`](super::save_pretrained) wrote, or
    /// else from the metadata.
    ///
    /// A field is looked up below the file's architecture and then as a whole key. An underscore
    /// matches a dot, and a nested struct takes the keys below its own name. `vocab_size`, which
    /// most files leave out, falls back on the embedding's rows or the tokenizer's tokens.
    ///
    /// ```no_run
    /// #[derive(serde::Deserialize)]
    /// struct Config {
    ///     block_count: usize,          // llama.block_count
    ///     attention_head_count: usize, // llama.attention.head_count
    ///     #[serde(rename = "rope.freq_base")]
    ///     theta: Option<f32>,
    ///     vocab_size: usize,
    /// }
    ///
    /// let config: Config = ggml_torch::checkpoint::Gguf::open("model.gguf")?.config()?;
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn config<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        if self.is_pretrained() {
            let json = self.metadata.require(CONFIG_KEY)?;
            return super::pretrained::from_json(json).map_err(Error::Config);
        }
        let rows = self.tensor("token_embd.weight").and_then(|t| t.sizes().first().copied());
        let vocab_size = rows.or(match self.metadata.value("tokenizer.ggml.tokens") {
            Some(Value::Array(tokens)) => Some(tokens.len()),
            _ => None,
        });
        Ok(T::deserialize(Section::root(&self.metadata, vocab_size)?)?)
    }

    /// Whether [`save_pretrained`](super::save_pretrained) wrote it.
    pub(crate) fn is_pretrained(&self) -> bool {
        self.metadata.value(VERSION_KEY).is_some()
    }

    fn split_key(&self, key: &str) -> Result<Option<usize>> {
        let refuse = |_| Error::format(&self.path, format!("{key:?} is not a count"));
        self.metadata.get(key).map_err(refuse)
    }

    fn join_parts(self, count: usize) -> Result<Self> {
        let suffix = |index: usize| format!("-{:05}-of-{count:05}", index.saturating_add(1));
        let own = suffix(self.split_key("split.no")?.unwrap_or(0));
        let name = self.path.file_name().and_then(|name| name.to_str());
        let Some((stem, extension)) = name.and_then(|name| name.rsplit_once(&own)) else {
            let why = format!(
                "this is one of {count} parts, and the others cannot be found unless it keeps \
                 its name, NAME{own}.gguf"
            );
            return Err(Error::format(&self.path, why));
        };
        let open_part = |index: usize| {
            let path = self.path.with_file_name(format!("{stem}{}{extension}", suffix(index)));
            let part = read::file(&path)?;
            let place = (part.split_key("split.no")?, part.split_key("split.count")?);
            if place != (Some(index), Some(count)) {
                let why = format!("its header does not say part {} of {count}", index + 1);
                return Err(Error::format(&path, why));
            }
            Ok(part)
        };

        let mut whole = open_part(0)?;
        for index in 1..count {
            let part = open_part(index)?;
            for (name, tensor) in part.tensors {
                if let Some(twin) = whole.tensors.insert(name, tensor) {
                    let why = format!("tensor {:?} is also in an earlier part", twin.name());
                    return Err(Error::format(&part.path, why));
                }
            }
        }
        let found = whole.tensors.len();
        match whole.split_key("split.tensors.count")? {
            Some(declared) if declared != found => {
                let why = format!("the parts hold {found} tensors, not the declared {declared}");
                Err(Error::format(&whole.path, why))
            }
            _ => Ok(whole),
        }
    }
}

/// The alignment of tensor data, or why the file's is unusable.
fn alignment(metadata: &Metadata) -> Result<u64, String> {
    match metadata.get::<u32>(ALIGNMENT_KEY) {
        Ok(None) => Ok(DEFAULT_ALIGNMENT),
        Ok(Some(bytes)) if bytes > 0 => Ok(bytes.into()),
        _ => Err(format!("{ALIGNMENT_KEY:?} is not a positive 32-bit integer")),
    }
}
