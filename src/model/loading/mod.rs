//! From a checkpoint to a model, and to a GGUF file.
//!
//! Models know GGUF alone: its keys, its tensor names and its values. A Hugging Face folder is
//! first restated in those terms, so loading it and converting it cannot disagree.

mod architecture;
mod blueprint;
mod convert;
mod describe;
mod describe_rope;
mod embedder;
mod file_type;
mod gguf_config;
mod hf_config;
mod known_keys;
mod load;
mod origin;
mod placement;
mod quantized;
mod sampling_defaults;
mod spellings;
mod tensor_map;
mod tensor_rule;
mod weight;
mod weights;

pub use architecture::Architecture;
pub use convert::{ConvertOptions, convert};
pub use file_type::FileType;
pub use gguf_config::GgufConfig;
pub use hf_config::HfConfig;
pub use load::LoadOptions;
pub(crate) use origin::{Origin, Translated};
pub use placement::Placement;
pub use tensor_map::TensorMap;
pub use tensor_rule::TensorRule;

/// The tensors that hold a divisor for each of RoPE's frequencies.
pub(super) const ROPE_FACTORS: &str = "rope_freqs.weight";
pub(super) const SHORT_ROPE_FACTORS: &str = "rope_factors_short.weight";
pub(super) const LONG_ROPE_FACTORS: &str = "rope_factors_long.weight";

/// The block that `key` is in, if any, and the rest of the key.
fn split_layer(key: &str) -> (Option<usize>, &str) {
    let inside = key.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let inside = inside.and_then(|(layer, rest)| Some((Some(layer.parse().ok()?), rest)));
    inside.unwrap_or((None, key))
}
