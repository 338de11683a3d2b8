//! A session as a GGUF file: its tokens and lengths as metadata, and its cache as tensors.

use std::hash::Hasher;
use std::ops::Deref;
use std::path::Path;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::Session;
use super::prefix_cache::Outline;
use crate::checkpoint::{Gguf, Metadata, save_gguf};
use crate::model::{Model, SoftTokens};
use crate::nn::StateDict;
use crate::{Error, Result, Tensor};

const VERSION: u32 = 1;
const VERSION_KEY: &str = "session.version";
/// A [`Header`], as JSON.
const HEADER_KEY: &str = "session.header";
const CHECKSUM_KEY: &str = "session.checksum";
/// Followed by the first id that soft tokens had, it names their embeddings.
const SOFT_TOKENS: &str = "soft_tokens.";

#[derive(Deserialize, Serialize)]
struct Header {
    /// Its [fingerprint](Model::fingerprint).
    model: u64,
    tokens: Vec<u32>,
    cache: Outline,
    /// A checksum of what the encoder was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    input: Option<u64>,
}

impl<M: Deref<Target = Model>> Session<M> {
    /// Writes the sequence and its cache to a file, which appears whole or not at all.
    ///
    /// ```
    /// use ggml_torch::model::{Model, Session};
    ///
    /// let model = Model::open(&ggml_torch::Context::cpu()?, "tests/data/generation/model.gguf")?;
    /// let (mut first, mut later) = (Session::new(&model), Session::new(&model));
    /// let folder = tempfile::tempdir().unwrap();
    ///
    /// first.prefill(&[1, 2, 3])?;
    /// first.save(folder.path().join("session"))?;
    /// later.load(folder.path().join("session"))?;
    /// assert_eq!(later.feed(&[4])?, first.feed(&[4])?);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (tokens, mut tensors) = (self.state.tokens.clone(), StateDict::new());
        let cache = self.state.prefix.save(&self.model, &tokens, &mut tensors)?;
        for (_, soft) in &self.state.soft_tokens {
            let rows = (soft.len(), soft.values().len() / soft.len());
            let rows = self.model.context().tensor(soft.values(), rows)?;
            tensors.insert(format!("{SOFT_TOKENS}{}", soft[0]), rows);
        }
        let input = self.state.input.as_ref().map(input_checksum).transpose()?;
        let header = Header { model: self.model.fingerprint()?, tokens, cache, input };
        let header = serde_json::to_string(&header).expect("numbers and lists are JSON");

        let mut metadata = Metadata::new();
        metadata.insert("general.type", "session");
        metadata.insert(VERSION_KEY, VERSION);
        metadata.insert(CHECKSUM_KEY, checksum(&header, &tensors)?);
        metadata.insert(HEADER_KEY, header);
        save_gguf(path, &metadata, &tensors)
    }

    /// Takes the sequence and the cache that [`save`](Self::save) wrote. The session keeps its
    /// capacity and the type of its cache, and after an error all that it had.
    ///
    /// A file is refused if it is damaged, or was saved with other weights, adapters or settings of
    /// the checkpoint. Of a weight of over 128 KiB, only samples are compared. For an
    /// encoder-decoder, [`encode`](Self::encode) the same input first. Soft tokens may get other ids.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let refuse = |why: &str| Error::format(path, why);
        let damaged = || refuse("the saved session is damaged");
        let file = Gguf::open(path).map_err(|error| match error {
            Error::Format { reason, .. } => refuse(&format!("not a saved session: {reason}")),
            other => other,
        })?;
        // A snapshot would keep the file mapped, while the cache is a copy.
        let is_all_copied = file.tensors().all(|tensor| tensor.name().starts_with("cache."));
        let (file, model) = (file.with_mmap(is_all_copied), &*self.model);
        let metadata = file.metadata();
        match metadata.get::<u32>(VERSION_KEY) {
            Ok(Some(VERSION)) => {}
            Ok(Some(other)) => {
                return Err(refuse(&format!("the session has version {other}, not {VERSION}")));
            }
            _ => return Err(refuse("not a saved session")),
        }
        let json: &str = metadata.require(HEADER_KEY).map_err(|_| damaged())?;
        let mut header: Header = serde_json::from_str(json).map_err(|_| damaged())?;
        if header.model != model.fingerprint()? {
            return Err(refuse("the session was saved with another model"));
        }
        let mut tensors = file.state_dict(model.context())?;
        if metadata.require::<u64>(CHECKSUM_KEY).ok() != Some(checksum(json, &tensors)?) {
            return Err(damaged());
        }
        if header.input != self.state.input.as_ref().map(input_checksum).transpose()? {
            return Err(refuse("the session was saved with another input to its encoder"));
        }
        let _valid = restore_soft_tokens(model, &mut header.tokens, &mut tensors)?;
        let soft_tokens = self.check(&header.tokens)?;
        let prefix = self.state.prefix.load(model, &header.tokens, &header.cache, tensors)?;
        self.state.prefix = prefix.ok_or_else(|| refuse("the cache does not fit this model"))?;
        (self.state.tokens, self.state.soft_tokens) = (header.tokens, soft_tokens);
        Ok(())
    }
}

/// Takes the embeddings out of `saved`, and gives `tokens` the ids that those have in this process.
fn restore_soft_tokens(
    model: &Model,
    tokens: &mut [u32],
    saved: &mut StateDict,
) -> Result<Vec<SoftTokens>> {
    let first_id = |name: &str| name.strip_prefix(SOFT_TOKENS)?.parse::<u32>().ok();
    let listed = saved.iter().filter_map(|(name, rows)| Some((first_id(name)?, rows)));
    let listed = listed.map(|(first, rows)| Ok((first, model.soft_tokens(rows)?)));
    let restored = listed.collect::<Result<Vec<_>>>()?;
    for token in tokens {
        let new_id = |(first, soft): &(u32, SoftTokens)| {
            soft.get(token.checked_sub(*first)? as usize).copied()
        };
        *token = restored.iter().find_map(new_id).unwrap_or(*token);
    }
    *saved =
        std::mem::take(saved).into_iter().filter(|(name, _)| first_id(name).is_none()).collect();
    Ok(restored.into_iter().map(|(_, soft)| soft).collect())
}

fn input_checksum(input: &Tensor) -> Result<u64> {
    checksum("", &StateDict::from_iter([("input", input.contiguous())]))
}

/// It does not depend on the order of the tensors, which a file changes where two are the same.
fn checksum(header: &str, tensors: &StateDict) -> Result<u64> {
    let mut sum = XxHash64::oneshot(0, header.as_bytes());
    for (name, tensor) in tensors.iter() {
        let mut hasher = XxHash64::with_seed(0);
        hasher.write(format!("{name} {} {:?}", tensor.dtype(), tensor.sizes()).as_bytes());
        hasher.write(&tensor.bytes()?);
        sum = sum.wrapping_add(hasher.finish());
    }
    Ok(sum)
}
