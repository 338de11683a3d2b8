//! Tensors by name.

use std::fmt;
use std::ops::Index;

use indexmap::IndexMap;

use crate::Tensor;
use crate::load_report::did_you_mean;

/// Tensors by key, in the order in which they were inserted.
#[derive(Clone, Default)]
pub struct StateDict(IndexMap<String, Tensor>);

impl StateDict {
    /// An empty state dict.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The tensor under `key`.
    pub fn get(&self, key: &str) -> Option<&Tensor> {
        self.0.get(key)
    }

    /// Sets the tensor under `key`, and returns the one that was there.
    pub fn insert(&mut self, key: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        self.0.insert(key.into(), tensor)
    }

    /// Takes out the tensor under `key`.
    pub fn remove(&mut self, key: &str) -> Option<Tensor> {
        self.0.shift_remove(key)
    }

    /// The keys.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The keys with their tensors.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(key, tensor)| (key.as_str(), tensor))
    }
}

/// Panics if the key is absent.
impl Index<&str> for StateDict {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, key: &str) -> &Tensor {
        match self.get(key) {
            Some(tensor) => tensor,
            None => panic!("the state dict has no key {key:?}{}", did_you_mean(key, self.keys())),
        }
    }
}

impl<K: Into<String>> Extend<(K, Tensor)> for StateDict {
    fn extend<I: IntoIterator<Item = (K, Tensor)>>(&mut self, entries: I) {
        self.0.extend(entries.into_iter().map(|(key, tensor)| (key.into(), tensor)));
    }
}

impl<K: Into<String>> FromIterator<(K, Tensor)> for StateDict {
    fn from_iter<I: IntoIterator<Item = (K, Tensor)>>(entries: I) -> Self {
        let mut state = Self::new();
        state.extend(entries);
        state
    }
}

impl IntoIterator for StateDict {
    type Item = (String, Tensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.0).into_iter()
    }
}

/// Shows shapes and dtypes, and evaluates nothing.
impl fmt::Debug for StateDict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.iter().map(|(key, tensor)| (key, (tensor.dtype(), tensor.sizes()))))
            .finish()
    }
}
