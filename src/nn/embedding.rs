//! The embedding layer.

use super::{Forward, Module, trace};
use crate::{Context, Tensor};

/// A table with a row for each index. An index past the table fails the evaluation.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct Embedding {
    /// `[num_embeddings, embedding_dim]`, of any float or quantized type.
    pub weight: Tensor,
}

impl Embedding {
    /// A table of standard normal values, as in PyTorch.
    #[track_caller]
    pub fn new(ctx: &Context, num_embeddings: usize, embedding_dim: usize) -> Self {
        Self { weight: ctx.randn((num_embeddings, embedding_dim)) }
    }
}

impl Forward for Embedding {
    #[track_caller]
    fn forward(&self, indices: &Tensor) -> Tensor {
        trace::layer(self, indices, indices.embedding(&self.weight))
    }
}
