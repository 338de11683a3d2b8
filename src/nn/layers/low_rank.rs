//! The part of a linear layer or an embedding that LoRA trains.

use super::linear::initial;
use crate::nn::{Dropout, Forward, Module, fitted};
use crate::{Result, Tensor};

/// Stands for `alpha / rank * b @ a`, which is added to a weight. The keys are PEFT's.
#[derive(Clone, Debug, Module)]
pub(crate) struct LowRank {
    /// `[rank, in_features]`.
    #[module(rename = "lora_A.weight")]
    pub a: Tensor,
    /// `[out_features, rank]`.
    #[module(rename = "lora_B.weight")]
    pub b: Tensor,
    #[module(rename = "lora_alpha")]
    pub alpha: f32,
    #[module(rename = "lora_dropout")]
    pub dropout: Option<Dropout>,
}

impl LowRank {
    /// One that is ready to train, and changes nothing until then.
    pub fn beside(weight: &Tensor, rank: usize, alpha: f32, dropout: f32) -> Self {
        let (ctx, [outputs, inputs]) = (weight.context(), weight.dims());
        Self {
            a: initial(ctx, (rank, inputs), inputs).requires_grad_(true),
            b: ctx.zeros((outputs, rank)).requires_grad_(true),
            alpha,
            dropout: (dropout > 0.0).then(|| Dropout::new(dropout)),
        }
    }

    /// The same on the device of `weight`.
    pub fn moved_to(&self, weight: &Tensor) -> Result<Self> {
        let moved = |x: &Tensor| fitted(x, weight).map(|at| at.requires_grad_(x.requires_grad()));
        Ok(Self { a: moved(&self.a)?, b: moved(&self.b)?, ..self.clone() })
    }

    pub fn rank(&self) -> usize {
        self.a.size(0)
    }

    pub fn scale(&self) -> f32 {
        self.alpha / self.rank() as f32
    }

    /// What is added to the weight, `[out_features, in_features]`.
    pub fn product(&self) -> Tensor {
        (self.b.detach() * self.scale()).matmul(&self.a.detach())
    }

    /// What is added to the layer's result.
    #[track_caller]
    pub fn change(&self, x: &Tensor) -> Tensor {
        let x = match &self.dropout {
            Some(dropout) => &dropout.forward(x),
            None => x,
        };
        (x.linear(&self.a, None) * self.scale()).linear(&self.b, None)
    }

    /// What is added to the rows of an embedding, as if `indices` were one-hot inputs.
    #[track_caller]
    pub fn change_of_rows(&self, indices: &Tensor) -> Tensor {
        (indices.embedding(&self.a.t()) * self.scale()).linear(&self.b, None)
    }

    /// One that changes a weight by as much as both do.
    pub fn joined(&self, other: &Self) -> Self {
        let a = Tensor::cat(&[&self.a, &other.a], 0).detach();
        let b = Tensor::cat(&[&self.b * self.scale(), &other.b * other.scale()], 1).detach();
        Self { alpha: a.size(0) as f32, a, b, dropout: self.dropout.clone() }
    }
}
