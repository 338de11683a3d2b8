//! The modules that most architectures share, under GGUF's names and declared from its keys.

mod attention;
mod decoder;
mod feed_forward;
mod keyed;
mod layers;
mod rope;

pub use attention::Attention;
pub use decoder::{Block, Decoder, Layer};
pub use feed_forward::Mlp;
pub use rope::Rope;
pub(super) use rope::yarn_mscale;
