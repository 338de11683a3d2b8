//! The standard layers.

mod activation;
mod affine;
mod attention;
mod batch_norm;
mod causal_conv;
mod conv;
mod dropout;
mod embedding;
mod experts;
mod feed_forward;
mod group_norm;
mod instance_norm;
mod linear;
mod low_rank;
mod mixture;
mod norm;
mod pool;
mod prelu;
mod reshaping;
mod rnn;
mod rotary;
mod router;

pub use activation::{Activation, Identity};
pub use attention::MultiheadAttention;
pub use batch_norm::{BatchNorm1d, BatchNorm2d, BatchNorm3d};
pub use causal_conv::CausalConv1d;
pub use conv::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use experts::{ExpertLinear, Experts, SparseMoe};
pub use feed_forward::FeedForward;
pub use group_norm::GroupNorm;
pub use instance_norm::{InstanceNorm1d, InstanceNorm2d, InstanceNorm3d};
pub use linear::Linear;
pub(crate) use low_rank::LowRank;
pub use mixture::MixtureOfExperts;
pub use norm::{LayerNorm, RMSNorm};
pub use pool::{
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool2d,
    AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d,
};
pub use prelu::PReLU;
pub use reshaping::{Flatten, PixelShuffle, PixelUnshuffle, Upsample};
pub use rnn::{GRU, LSTM};
pub use rotary::RotaryEmbedding;
pub use router::Router;
