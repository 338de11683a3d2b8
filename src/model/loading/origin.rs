//! What a model remembers of its checkpoint, to translate adapters to and from transformers' terms.

use super::is_built_in;
use super::transformers::{Change, change_of, key_of, name_of};
use crate::checkpoint::Metadata;
use crate::{Error, Result, Tensor};

/// For all but the built-in architectures, names and values translate to themselves.
#[derive(Clone, Default)]
pub struct Origin {
    architecture: Option<String>,
    /// Known for the built-in architectures.
    head_dim: Option<usize>,
}

impl Origin {
    pub(super) fn new(metadata: &Metadata) -> Self {
        let architecture: Option<String> = metadata.get("general.architecture").ok().flatten();
        let head_dim = architecture.as_deref().filter(|name| is_built_in(name)).and_then(|name| {
            let count = |key: &str| metadata.get::<usize>(&format!("{name}.{key}")).ok().flatten();
            let usual = || count("embedding_length")?.checked_div(count("attention.head_count")?);
            count("attention.key_length").or_else(usual)
        });
        Self { architecture, head_dim }
    }

    pub(crate) fn architecture(&self) -> Option<&str> {
        self.architecture.as_deref()
    }

    fn built_in(&self) -> Option<&str> {
        self.head_dim.and(self.architecture())
    }

    /// transformers' name for the layer at `path`.
    pub(crate) fn layer_name(&self, path: &str) -> String {
        let name = self.built_in().map(|known| name_of(known, &format!("{path}.weight")));
        name.as_deref().and_then(|name| name.strip_suffix(".weight")).unwrap_or(path).into()
    }

    /// The path of the layer that transformers calls `name`.
    pub(crate) fn layer_path(&self, name: &str) -> String {
        self.key(&format!("{name}.weight")).strip_suffix(".weight").unwrap_or(name).into()
    }

    fn key(&self, name: &str) -> String {
        match self.built_in().and_then(|known| key_of(known, name)) {
            Some((key, None)) => key,
            _ => name.into(),
        }
    }

    /// A tensor whose rows do not fit the change is left as it is, for its shape to be reported.
    fn change(&self, key: &str, tensor: &Tensor) -> Change {
        let (Some(architecture), Some(head_dim)) = (self.architecture(), self.head_dim) else {
            return Change::None;
        };
        let has_heads = head_dim.is_multiple_of(2)
            && tensor.numel() > 0
            && tensor.sizes().first().is_some_and(|rows| rows.is_multiple_of(head_dim));
        match change_of(architecture, key, head_dim) {
            Change::Interleave { .. } if !has_heads => Change::None,
            Change::Transpose if tensor.dim() != 2 => Change::None,
            change => change,
        }
    }

    /// `rows`, one for each output of the layer at `path`, in the model's order.
    pub(crate) fn rows_from_transformers(&self, path: &str, rows: &Tensor) -> Tensor {
        match self.change(&format!("{path}.weight"), rows) {
            change @ Change::Interleave { .. } => change.apply(rows),
            _ => rows.clone(),
        }
    }

    /// The inverse of [`rows_from_transformers`](Self::rows_from_transformers).
    pub(crate) fn rows_to_transformers(&self, path: &str, rows: &Tensor) -> Tensor {
        let Change::Interleave { head_dim } = self.change(&format!("{path}.weight"), rows) else {
            return rows.clone();
        };
        let heads = rows.size(0) / head_dim;
        rows.detach().reshape((heads, head_dim / 2, 2, -1)).transpose(1, 2).view_as(rows)
    }

    /// The key and the values of transformers' parameter `name`.
    pub(crate) fn tensor_from_transformers(
        &self,
        name: &str,
        tensor: &Tensor,
    ) -> Result<(String, Tensor)> {
        let key = self.key(name);
        match self.change(&key, tensor) {
            // It may carry the scale of the attention scores too, which only `config.json` tells.
            Change::AddOne { .. } if key.ends_with("attn_q_norm.weight") => {
                Err(Error::Unsupported(format!("an adapter cannot replace {name:?}")))
            }
            change => Ok((key, change.apply(tensor))),
        }
    }
}
