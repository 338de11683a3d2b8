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

mod cache;
// cargo-semver-checks knows a derived trait by the path that defines it, so this stays here.
#[doc(hidden)]
pub mod derived;
mod inspect;
mod layers;
mod module;

pub(crate) use cache::Snapshot;
pub use cache::{KvCache, LayerCache};
pub use ggml_torch_macros::Module;
pub use inspect::{Comparison, compare};
pub use layers::*;
pub use module::{Forward, Module, ModuleDict, ModuleList, Sequential, StateDict};
pub(crate) use module::{
    fitted, join, layers, layers_mut, overflows, pattern, require_grads, slots,
};

pub use crate::load_report::LoadReport;
