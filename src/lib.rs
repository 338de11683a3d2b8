//! PyTorch-style tensors and modules on ggml.
//!
//! ```
//! use ggml_torch::Context;
//! use ggml_torch::nn::{Forward, Linear};
//!
//! let ctx = Context::cpu()?;
//! let layer = Linear::new(&ctx, 64, 10);
//! let odds = layer.forward(&ctx.randn((2, 64))).softmax(-1);
//! assert!((odds.sum(..).item::<f32>()? - 2.0).abs() < 1e-5);
//! # Ok::<(), ggml_torch::Error>(())
//! ```
//!
//! | Start at | To |
//! |---|---|
//! | [`Context`], [`Tensor`] | Make tensors and compute with them |
//! | [`nn`] | Define a model, and load a state dict into it |
//! | [`model`] | Load a language model; generate, for one user or many; embed |
//! | [`checkpoint`], [`text`] | Read and write GGUF and safetensors; tokenize and chat |
//! | `export` | Run a program from `torch.export`, or port it to Rust |
//! | [`optim`] | Train |
//! | [`Backend`], [`BackendScheduler`] | Use GPUs and other machines |

// Lets `derive(Module)` name this crate from inside it too.
extern crate self as ggml_torch;

mod backend;
pub mod checkpoint;
mod cpu;
mod dtype;
mod error;
#[cfg(feature = "export")]
pub mod export;
mod fallible;
mod graph;
mod kernels;
mod layout;
mod load_report;
pub mod lora;
pub mod model;
pub mod nn;
pub mod optim;
mod tensor;
pub mod text;

/// The types around [`Backend`], [`BackendBuffer`] and [`BackendScheduler`].
pub mod device {
    pub use crate::backend::{
        BufferUsage, DeviceInfo, DeviceKind, GraphInfo, Numa, Priority, Split,
    };
    pub use crate::tensor::Evaluation;
}

pub use backend::{Backend, BackendBuffer, CancelToken, CpuOptions, Kernels};
pub use dtype::DType;
pub use error::{Error, Result};
pub use graph::no_grad;
pub use half::{bf16, f16};
pub(crate) use load_report::LoadReport;
pub use tensor::{
    AttentionOptions, Axes, BackendScheduler, Context, ConvOptions, CrossEntropyOptions, Element,
    Gradients, GridPadding, GridSampleOptions, Indexer, Int, InterpolateOptions, InterpolationMode,
    KeepDim, OpTime, PaddingMode, Pairing, PendingGraph, PoolOptions, Profile, Reduction,
    RnnOptions, RopeConfig, Scalar, Shape, Steps, Tensor, TensorOrScalar, Yarn, keepdim,
};
pub use tensor::{BceOptions, CustomOp, OpInput, ScatterReduction, StftOptions, TriangularOptions};

/// This library's version, with the ggml and the backends that were linked. Meant for people.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("GGML_TORCH_ENGINE"), ")");

/// Has the code in the manual tested.
#[cfg(doctest)]
#[doc = include_str!("../docs/porting.md")]
#[doc = include_str!("../docs/training.md")]
#[doc = include_str!("../docs/extending.md")]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/backends.md")]
struct Manual;
