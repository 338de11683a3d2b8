//! [`FileType`]: which tensor gets which dtype.

use std::fmt;
use std::str::FromStr;

use super::split_layer;
use super::weight::is_matrix;
use crate::{DType, Error};

/// The precision of a converted model. Names and mixes of dtypes are those of `llama-quantize`.
///
/// Norms, biases, filters, routers and tables of positions always stay F32, and MXFP4 stays MXFP4
/// in a quantized file. The quantized types keep more bits in
/// the layer that gives logits, and take the nearest type with smaller blocks for rows that their
/// own blocks do not divide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum FileType {
    /// 32-bit floats.
    F32,
    /// IEEE 16-bit floats.
    F16,
    /// 16-bit brain floats.
    BF16,
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight.
    Q4_0,
    /// 5.5 bits a weight.
    Q5_0,
    /// Q4_K, with Q6_K for the values and the down projections of half the layers.
    Q4_K_M,
    /// Q5_K, with Q6_K for the values and the down projections of half the layers.
    Q5_K_M,
    /// 6.6 bits a weight.
    Q6_K,
}

/// Each with its name, its `general.file_type`, and the dtype of most of its tensors.
const FILE_TYPES: [(FileType, &str, u32, DType); 9] = [
    (FileType::F32, "f32", 0, DType::F32),
    (FileType::F16, "f16", 1, DType::F16),
    (FileType::BF16, "bf16", 32, DType::BF16),
    (FileType::Q8_0, "q8_0", 7, DType::Q8_0),
    (FileType::Q4_0, "q4_0", 2, DType::Q4_0),
    (FileType::Q5_0, "q5_0", 8, DType::Q5_0),
    (FileType::Q4_K_M, "q4_k_m", 15, DType::Q4_K),
    (FileType::Q5_K_M, "q5_k_m", 17, DType::Q5_K),
    (FileType::Q6_K, "q6_k", 18, DType::Q6_K),
];

/// What the choice of a dtype depends on, apart from the tensor itself.
pub(super) struct Proportions {
    pub layers: usize,
    pub experts: usize,
    pub is_tied: bool,
}

impl FileType {
    fn row(self) -> (Self, &'static str, u32, DType) {
        FILE_TYPES[self as usize]
    }

    pub(super) fn gguf_id(self) -> u32 {
        self.row().2
    }

    pub(super) fn dtype_of(self, key: &str, sizes: &[usize], model: &Proportions) -> DType {
        let ((layer, name), usual) = (split_layer(key), self.row().3);
        let Some(&row) = sizes.last().filter(|_| is_matrix(key, sizes)) else { return DType::F32 };
        let is_touchy = |layer: usize| {
            let eighth = model.layers / 8;
            layer < eighth || layer >= 7 * model.layers / 8 || (layer - eighth) % 3 == 2
        };
        let is_mixed = matches!(self, Self::Q4_K_M | Self::Q5_K_M);
        let wanted = match name.strip_suffix(".weight").unwrap_or(name) {
            "ffn_gate_inp" | "ffn_gate_inp_shexp" | "position_embd" | "token_types" => DType::F32,
            _ if !usual.is_quantized() || usual == DType::Q8_0 => usual,
            "output" => DType::Q6_K,
            "token_embd" if model.is_tied => DType::Q6_K,
            // Beside Mixtral's experts, attention is so small that more bits cost little.
            "attn_k" | "attn_v" | "attn_qkv" if model.experts == 8 => DType::Q8_0,
            "attn_output" if model.experts == 8 && self == Self::Q4_K_M => DType::Q5_K,
            "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps"
                if is_mixed && layer.is_some_and(is_touchy) =>
            {
                DType::Q6_K
            }
            _ => usual,
        };
        wanted.for_rows_of(row)
    }
}

impl fmt::Display for FileType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().1)
    }
}

impl FromStr for FileType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        // As in `llama-quantize`, `q4_k` is short for `q4_k_m`.
        let spellings = [name.to_lowercase(), name.to_lowercase() + "_m"];
        let found = FILE_TYPES.iter().find(|row| spellings.iter().any(|name| name == row.1));
        found.map(|row| row.0).ok_or_else(|| {
            let known = FILE_TYPES.map(|row| row.1).join(", ");
            Error::InvalidArgument(format!("the type {name:?} is not one of {known}"))
        })
    }
}
