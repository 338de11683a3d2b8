//! Activation functions as layers.

use super::{Forward, Module, trace};
use crate::Tensor;

/// An activation function as a layer.
#[derive(Clone, Copy, Debug, PartialEq, Module)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::relu`].
    Relu,
    /// [`Tensor::gelu`].
    Gelu,
    /// [`Tensor::gelu_tanh`].
    GeluTanh,
    /// [`Tensor::silu`].
    Silu,
    /// [`Tensor::tanh`].
    Tanh,
    /// [`Tensor::sigmoid`].
    Sigmoid,
}

impl Forward for Activation {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let output = match self {
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Silu => x.silu(),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => x.sigmoid(),
        };
        trace::layer(self, x, output)
    }
}
