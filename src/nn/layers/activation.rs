//! Activation functions as layers.

use crate::Tensor;
use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};

/// An activation function as a layer.
///
/// It deserializes from the names in transformers' configs, such as `"gelu_new"`.
#[derive(Clone, Copy, Debug, PartialEq, Module, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::relu`].
    Relu,
    /// [`Tensor::gelu`].
    #[serde(alias = "gelu_python")]
    Gelu,
    /// [`Tensor::gelu_tanh`].
    #[serde(alias = "gelu_new", alias = "gelu_fast", alias = "gelu_pytorch_tanh")]
    GeluTanh,
    /// [`Tensor::silu`].
    #[serde(alias = "swish")]
    Silu,
    /// [`Tensor::tanh`].
    Tanh,
    /// [`Tensor::sigmoid`].
    Sigmoid,
    /// [`Tensor::leaky_relu`] with its slope.
    #[serde(skip)]
    LeakyRelu(f32),
    /// [`Tensor::elu`] with its alpha.
    #[serde(skip)]
    Elu(f32),
    /// [`Tensor::softplus`].
    Softplus,
    /// [`Tensor::mish`].
    Mish,
    /// [`Tensor::hardsigmoid`].
    Hardsigmoid,
    /// [`Tensor::hardswish`].
    Hardswish,
    /// The square of [`Tensor::relu`].
    #[serde(alias = "relu2")]
    ReluSquared,
    /// [`Tensor::quick_gelu`].
    QuickGelu,
    /// [`Tensor::relu6`].
    Relu6,
    /// [`Tensor::hardtanh`] with its limits.
    #[serde(skip)]
    Hardtanh(f32, f32),
    /// [`Tensor::logsigmoid`].
    #[serde(alias = "logsigmoid")]
    LogSigmoid,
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
            Self::LeakyRelu(slope) => x.leaky_relu(*slope),
            Self::Elu(alpha) => x.elu(*alpha),
            Self::Softplus => x.softplus(),
            Self::Mish => x.mish(),
            Self::Hardsigmoid => x.hardsigmoid(),
            Self::Hardswish => x.hardswish(),
            Self::ReluSquared => x.relu().square(),
            Self::QuickGelu => x.quick_gelu(),
            Self::Relu6 => x.relu6(),
            Self::Hardtanh(min, max) => x.hardtanh(*min, *max),
            Self::LogSigmoid => x.logsigmoid(),
        };
        trace::layer(self, x, output)
    }
}

/// A layer that returns its input, to stand where another may be left out.
#[derive(Clone, Copy, Debug, Default, Module)]
pub struct Identity;

impl Forward for Identity {
    fn forward(&self, x: &Tensor) -> Tensor {
        trace::layer(self, x, x.clone())
    }
}
