//! Modules, state dicts, layers and the KV cache.
//!
//! ```
//! use ggml_torch::nn::{Forward, Linear, Module, RMSNorm};
//! use ggml_torch::{Context, Tensor};
//!
//! #[derive(Module)]
//! struct Block {
//!     norm: RMSNorm,
//!     proj: Linear,
//! }
//!
//! impl Forward for Block {
//!     fn forward(&self, x: &Tensor) -> Tensor {
//!         x + self.proj.forward(&self.norm.forward(x)).silu()
//!     }
//! }
//!
//! let ctx = Context::cpu()?;
//! let block = Block { norm: RMSNorm::new(&ctx, 8), proj: Linear::new(&ctx, 8, 8) };
//! assert!(block.state_dict().keys().eq(["norm.weight", "proj.weight", "proj.bias"]));
//! assert_eq!(block.forward(&ctx.randn((3, 8))).sizes(), [3, 8]);
//! # Ok::<(), ggml_torch::Error>(())
//! ```

mod activation;
mod attention;
mod channel_norm;
mod compare;
mod containers;
mod conv;
#[doc(hidden)]
pub mod derived;
mod dropout;
mod embedding;
mod experts;
mod feed_forward;
mod kv_cache;
mod layer_cache;
mod linear;
mod list;
mod load;
mod low_rank;
mod modes;
mod module;
mod norm;
mod packed;
pub(crate) mod pattern;
mod placement;
mod pool;
mod remap;
mod rotary;
mod state_dict;
mod summary;
mod table;
mod trace;
mod tree;

pub use activation::{Activation, Identity};
pub use attention::MultiheadAttention;
pub use channel_norm::{BatchNorm2d, GroupNorm};
pub use compare::{Comparison, compare};
pub use containers::{ModuleDict, Sequential};
pub use conv::{Conv1d, Conv2d, ConvTranspose1d};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use experts::MixtureOfExperts;
pub use feed_forward::FeedForward;
pub use ggml_torch_macros::Module;
pub use kv_cache::KvCache;
pub use layer_cache::LayerCache;
pub use linear::Linear;
pub use list::ModuleList;
pub(crate) use load::fitted;
pub(crate) use low_rank::LowRank;
pub(crate) use modes::{layers, layers_mut, require_grads};
pub use module::{Forward, Module};
pub(crate) use module::{join, slots};
pub use norm::{LayerNorm, RMSNorm};
pub use pool::{AdaptiveAvgPool2d, AvgPool2d, MaxPool2d};
pub use rotary::RotaryEmbedding;
pub use state_dict::StateDict;

pub use crate::load_report::LoadReport;
