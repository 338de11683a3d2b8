//! The standard layers.

mod activation;
mod attention;
mod batch_norm;
mod causal_conv;
mod conv;
mod dropout;
mod embedding;
mod experts;
mod feed_forward;
mod group_norm;
mod linear;
mod low_rank;
mod mixture;
mod norm;
mod pool;
mod rotary;
mod router;

pub use activation::{Activation, Identity};
pub use attention::MultiheadAttention;
pub use batch_norm::BatchNorm2d;
pub use causal_conv::CausalConv1d;
pub use conv::{Conv1d, Conv2d, ConvTranspose1d};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use experts::{ExpertLinear, Experts, SparseMoe};
pub use feed_forward::FeedForward;
pub use group_norm::GroupNorm;
pub use linear::Linear;
pub(crate) use low_rank::LowRank;
pub use mixture::MixtureOfExperts;
pub use norm::{LayerNorm, RMSNorm};
pub use pool::{AdaptiveAvgPool2d, AvgPool2d, MaxPool2d};
pub use rotary::RotaryEmbedding;
pub use router::Router;
