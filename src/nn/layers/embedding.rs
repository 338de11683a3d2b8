//! The embedding layer.

use crate::nn::inspect::trace;
use crate::nn::{Forward, LowRank, Module};
use crate::{Context, Tensor};

/// A table with a row for each index. An index past the table fails the evaluation.
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct Embedding {
    /// `[num_embeddings, embedding_dim]`, of any float or quantized type.
    pub weight: Tensor,
    padding_idx: Option<usize>,
    #[module(flatten)]
    pub(crate) lora: Option<LowRank>,
}

impl Embedding {
    /// A table of standard normal values, as in PyTorch.
    #[track_caller]
    pub fn new(ctx: &Context, num_embeddings: usize, embedding_dim: usize) -> Self {
        Self { weight: ctx.randn((num_embeddings, embedding_dim)), padding_idx: None, lora: None }
    }

    /// Zeroes the row `index`, and gives it no gradient.
    #[track_caller]
    pub fn padding_idx(self, index: usize) -> Self {
        let rows = self.weight.size(0);
        assert!(index < rows, "Embedding: padding_idx {index} is none of {rows} rows");
        let is_padding = self.weight.context().arange(rows).eq(index).unsqueeze(1);
        Self { weight: self.weight.masked_fill(&is_padding, 0.0), padding_idx: Some(index), ..self }
    }
}

impl Forward for Embedding {
    #[track_caller]
    fn forward(&self, indices: &Tensor) -> Tensor {
        let mut rows = match self.padding_idx {
            Some(index) => indices.embedding_with(&self.weight, index),
            None => indices.embedding(&self.weight),
        };
        if let Some(lora) = &self.lora {
            rows += lora.change_of_rows(indices);
        }
        trace::layer(self, indices, rows)
    }
}
