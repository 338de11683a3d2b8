//! [`GgufConfig`]: a model's settings, checked so that building and running it cannot panic.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;

use indexmap::IndexSet;
use serde::Deserialize;

use super::weights::Weights;
use crate::checkpoint::{Metadata, Value};
use crate::{Context, Error, Result};

/// The most that a count may be.
pub(super) fn limit_of(key: &str) -> usize {
    match key {
        "context_length" | "rope.scaling.original_context_length" => 1 << 28,
        "attention.sliding_window" => 1 << 28,
        "attention.head_count" | "attention.head_count_kv" | "ssm.group_count" => 1 << 10,
        "ssm.conv_kernel" | "shortconv.l_cache" => 1 << 8,
        "block_count" | "expert_count" | "ssm.state_size" | "ssm.time_step_rank" => 1 << 12,
        _ if key.contains("key_length") || key.contains("value_length") => 1 << 12,
        _ if key.ends_with("feed_forward_length") => 1 << 20,
        _ => 1 << 16,
    }
}

/// The GGUF keys below an architecture's name, such as `block_count`, and the shapes of the tensors.
///
/// It notes which keys were read. An unread key that would change the answers is refused, and one
/// that is unknown is a warning. Errors name the key.
pub struct GgufConfig {
    context: Context,
    name: String,
    /// With the name before each, as in a file.
    pub(super) keys: Metadata,
    pub(in crate::model) weights: Weights,
    /// The keys that were asked for, and the tensors that were read as settings.
    read: RefCell<HashSet<String>>,
    /// What llama.cpp follows in this architecture, though not in most.
    followed: HashSet<String>,
    caveats: RefCell<IndexSet<String>>,
}

impl GgufConfig {
    pub(super) fn new(context: &Context, name: &str, file: &Metadata, weights: Weights) -> Self {
        let (prefix, mut keys) = (format!("{name}."), Metadata::new());
        for (key, value) in file.iter().filter(|(key, _)| key.starts_with(&prefix)) {
            keys.insert(key, value.clone());
        }
        let (context, name) = (context.clone(), name.to_owned());
        let (read, followed, caveats) = Default::default();
        Self { context, name, keys, weights, read, followed, caveats }
    }

    /// The context to declare the module in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// `general.architecture`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The value of `key`, converted as by [`Metadata::get`].
    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.ignore(&[key]);
        self.keys.get(&self.whole(key))
    }

    /// A count that must be there, from 1 to the limit for that key.
    pub fn count(&self, key: &str) -> Result<usize> {
        let count = self.get(key)?.ok_or_else(|| self.invalid(key, "is missing"))?;
        self.checked(key, count, 1)
    }

    /// A count that may be absent or 0, which both give `None`.
    pub fn optional_count(&self, key: &str) -> Result<Option<usize>> {
        let count = self.checked(key, self.get(key)?.unwrap_or(0), 0)?;
        Ok(Some(count).filter(|&count| count > 0))
    }

    /// Like [`optional_count`](Self::optional_count), for a key that may list each layer's.
    pub fn layer_count(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        match self.layer_entry(key, layer)? {
            Some(count) => Ok(Some(self.checked(key, count, 0)?).filter(|&count| count > 0)),
            None => self.optional_count(key),
        }
    }

    /// The entry for `layer`, if `key` is a list.
    pub fn layer_entry<'a, T: Deserialize<'a>>(
        &'a self,
        key: &str,
        layer: usize,
    ) -> Result<Option<T>> {
        let Some(Value::Array(list)) = self.value(key) else { return Ok(None) };
        let layers = self.count("block_count")?;
        if list.len() != layers {
            return Err(self.invalid(key, format!("does not have {layers} entries")));
        }
        Ok(self.get::<Vec<T>>(key)?.and_then(|list| list.into_iter().nth(layer)))
    }

    /// A positive number. Files write zero for a setting that is not in use.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            None | Some(0.0) => Ok(None),
            Some(value) if value > 0.0 && value.is_finite() => Ok(Some(value)),
            Some(value) => Err(self.invalid(key, format!("is {value}, not a positive number"))),
        }
    }

    /// Marks `keys` as read, since they do not change this architecture's answers.
    pub fn ignore(&self, keys: &[&str]) {
        self.read.borrow_mut().extend(keys.iter().map(|&key| key.to_owned()));
    }

    /// An error that goes on from the key's name with `why`.
    pub fn invalid(&self, key: &str, why: impl AsRef<str>) -> Error {
        Error::Config(format!("{:?} {}", self.whole(key), why.as_ref()))
    }

    /// Whether the checkpoint has a tensor under this key, or under this name in any block.
    pub fn has(&self, tensor: &str) -> bool {
        self.weights.has(tensor)
    }

    /// The sizes of the checkpoint's tensor under this key.
    pub fn tensor_sizes(&self, key: &str) -> Option<Vec<usize>> {
        self.weights.get(key)?.sizes()
    }

    fn checked(&self, key: &str, count: usize, least: usize) -> Result<usize> {
        let limit = limit_of(key);
        if (least..=limit).contains(&count) {
            return Ok(count);
        }
        Err(self.invalid(key, format!("is {count}, not from {least} to {limit}")))
    }

    pub(super) fn value(&self, key: &str) -> Option<&Value> {
        self.keys.value(&self.whole(key))
    }

    pub(super) fn whole(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    pub(super) fn was_read(&self, key: &str) -> bool {
        self.read.borrow().contains(key)
    }
}

/// # Writing keys
impl GgufConfig {
    /// Changes `general.architecture`, and with it every key's prefix.
    pub fn set_name(&mut self, name: &str) {
        let before = std::mem::take(&mut self.keys);
        for (key, value) in before.iter() {
            self.keys.insert(format!("{name}{}", &key[self.name.len()..]), value.clone());
        }
        self.name = name.to_owned();
    }

    /// Sets `key`. llama.cpp takes numbers only as `f32` and `u32`.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(self.whole(key), value);
    }

    /// Sets `key` to a count.
    pub fn set_count(&mut self, key: &str, count: usize) {
        self.set(key, in_32_bits(count));
    }

    /// Sets `key` to a count for each layer.
    pub fn set_counts(&mut self, key: &str, counts: impl IntoIterator<Item = usize>) {
        self.set(key, Vec::from_iter(counts.into_iter().map(in_32_bits)));
    }

    /// Sets `key`, unless it has a value.
    pub fn assume(&mut self, key: &str, value: impl Into<Value>) {
        if self.value(key).is_none() {
            self.set(key, value);
        }
    }

    /// Moves the value of `from`, if it has one, to `to`.
    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.keys.remove(&self.whole(from)) {
            self.set(to, value);
        }
    }
}

/// # What llama.cpp makes of the file
///
/// [`convert`](super::convert) warns of each setting that llama.cpp would not follow.
impl GgufConfig {
    /// Declares that llama.cpp ignores `key`, and acts as if it were `usual`, which is its default.
    pub fn extension(&mut self, key: &str, usual: impl Into<Value>) {
        let usual = usual.into();
        match self.value(key) {
            None => self.set(key, usual),
            Some(value) if *value != usual => self.note_ignored(key),
            Some(_) => {}
        }
        self.llama_cpp_follows(&[key]);
    }

    /// Declares that in this architecture llama.cpp follows these keys, or `rope_freqs.weight`,
    /// which in most it does not.
    pub fn llama_cpp_follows(&mut self, keys: &[&str]) {
        self.followed.extend(keys.iter().map(|&key| key.to_owned()));
    }

    /// Has `convert` warn with this sentence.
    pub fn caveat(&self, warning: impl Into<String>) {
        self.caveats.borrow_mut().insert(warning.into());
    }

    pub(super) fn note_ignored(&self, key: &str) {
        self.caveat(format!("llama.cpp ignores {}, so its answers may differ", self.whole(key)));
    }

    pub(super) fn is_followed(&self, key: &str) -> bool {
        self.followed.contains(key)
    }

    pub(super) fn caveats(&self) -> IndexSet<String> {
        self.caveats.borrow().clone()
    }
}

impl fmt::Debug for GgufConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GgufConfig").field("keys", &self.keys).finish_non_exhaustive()
    }
}

/// A larger count is past every limit anyway.
fn in_32_bits(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
