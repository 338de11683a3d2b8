//! Element types.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// Declares [`DType`] from rows of: variant, name, ggml id, elements and bytes in a block.
macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $id:literal $block:literal $bytes:literal,)*) => {
        /// The type of a tensor's elements.
        ///
        /// `F16`, `BF16` and the quantized types are storage types: arithmetic on them yields `F32`.
        /// Quantized types pack the last dimension in blocks of [`block_size`](Self::block_size).
        ///
        /// ```
        /// use ggml_torch::DType;
        ///
        /// let dtype: DType = "q8_0".parse()?;
        /// assert_eq!((dtype.block_size(), dtype.type_size()), (32, 34));
        /// assert_eq!(dtype.row_size(64), Some(68));
        /// # Ok::<(), ggml_torch::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            const fn row(self) -> (&'static str, u32, usize, usize) {
                match self {
                    $(Self::$variant => ($name, $id, $block, $bytes),)*
                }
            }
        }
    };
}

dtypes! {
    /// 32-bit float, the type of all float arithmetic.
    F32 "f32" 0 1 4,
    /// IEEE 16-bit float.
    F16 "f16" 1 1 2,
    /// 16-bit brain float.
    BF16 "bf16" 30 1 2,
    /// 32-bit signed integer.
    I32 "i32" 26 1 4,
    /// 64-bit signed integer.
    I64 "i64" 27 1 8,
    /// True or false, in one byte.
    Bool "bool" 24 1 1,
    /// 1.125 bits a weight.
    Q1_0 "q1_0" 41 128 18,
    /// 2.25 bits a weight.
    Q2_0 "q2_0" 42 64 18,
    /// 4.5 bits a weight.
    Q4_0 "q4_0" 2 32 18,
    /// 5 bits a weight, with an offset.
    Q4_1 "q4_1" 3 32 20,
    /// 5.5 bits a weight.
    Q5_0 "q5_0" 6 32 22,
    /// 6 bits a weight, with an offset.
    Q5_1 "q5_1" 7 32 24,
    /// 8.5 bits a weight.
    Q8_0 "q8_0" 8 32 34,
    /// K-quant of 2.6 bits a weight.
    Q2_K "q2_k" 10 256 84,
    /// K-quant of 3.4 bits a weight.
    Q3_K "q3_k" 11 256 110,
    /// K-quant of 4.5 bits a weight.
    Q4_K "q4_k" 12 256 144,
    /// K-quant of 5.5 bits a weight.
    Q5_K "q5_k" 13 256 176,
    /// K-quant of 6.6 bits a weight.
    Q6_K "q6_k" 14 256 210,
    /// Codebook of 1.6 bits a weight. Read only.
    IQ1_S "iq1_s" 19 256 50,
    /// Codebook of 1.75 bits a weight. Read only.
    IQ1_M "iq1_m" 29 256 56,
    /// Codebook of 2.1 bits a weight. Read only.
    IQ2_XXS "iq2_xxs" 16 256 66,
    /// Codebook of 2.3 bits a weight. Read only.
    IQ2_XS "iq2_xs" 17 256 74,
    /// Codebook of 2.6 bits a weight. Read only.
    IQ2_S "iq2_s" 22 256 82,
    /// Codebook of 3.1 bits a weight. Read only.
    IQ3_XXS "iq3_xxs" 18 256 98,
    /// Codebook of 3.4 bits a weight. Read only.
    IQ3_S "iq3_s" 21 256 110,
    /// Non-linear 4.5 bits a weight.
    IQ4_NL "iq4_nl" 20 32 18,
    /// Non-linear 4.25 bits a weight.
    IQ4_XS "iq4_xs" 23 256 136,
    /// Ternary, 1.7 bits a weight.
    TQ1_0 "tq1_0" 34 256 54,
    /// Ternary, 2.1 bits a weight.
    TQ2_0 "tq2_0" 35 256 66,
    /// 4-bit floats with a power-of-two scale.
    MXFP4 "mxfp4" 39 32 17,
    /// 4-bit floats with 8-bit float scales.
    NVFP4 "nvfp4" 40 64 36,
}

impl DType {
    /// The number of elements in a block: 1 unless the type is quantized.
    pub const fn block_size(self) -> usize {
        self.row().2
    }

    /// The number of bytes in a block, which for an unquantized type is one element.
    pub const fn type_size(self) -> usize {
        self.row().3
    }

    /// The bytes that `elements` values take, or `None` if they are not whole blocks.
    pub const fn row_size(self, elements: usize) -> Option<usize> {
        if elements.is_multiple_of(self.block_size()) {
            (elements / self.block_size()).checked_mul(self.type_size())
        } else {
            None
        }
    }

    /// Whether values are stored in blocks with a shared scale.
    pub const fn is_quantized(self) -> bool {
        self.block_size() > 1
    }

    /// Whether the values are real numbers, which those of the quantized types are.
    pub const fn is_floating_point(self) -> bool {
        !matches!(self, Self::Bool | Self::I32 | Self::I64)
    }

    /// Whether floats can be converted to this type. The codebook types need calibration data.
    pub(crate) const fn is_writable(self) -> bool {
        !self.has_codebook()
    }

    /// This type if its blocks divide rows of `len`, or else one with smaller blocks and no fewer
    /// bits, as in `llama-quantize`.
    pub(crate) fn for_rows_of(self, len: usize) -> Self {
        use DType::*;
        let smaller_blocks = match self {
            Q1_0 | Q2_0 | Q2_K | Q3_K | TQ1_0 | TQ2_0 => Q4_0,
            IQ4_XS => IQ4_NL,
            Q4_K | NVFP4 => Q5_0,
            Q5_K => Q5_1,
            _ => Q8_0,
        };
        let fits = |dtype: &Self| len.is_multiple_of(dtype.block_size());
        [self, smaller_blocks].into_iter().find(fits).unwrap_or(F16)
    }

    /// Whether a block holds indices into a table of several weights each.
    pub(crate) const fn has_codebook(self) -> bool {
        use DType::*;
        matches!(self, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S)
    }

    /// The alignment that a slice of blocks needs.
    pub(crate) const fn alignment(self) -> usize {
        let size = self.type_size();
        match self.is_quantized() {
            true if size.is_multiple_of(4) => 4,
            true => 2 - size % 2,
            false => size,
        }
    }

    /// The byte offset of element `elements`, which must start a block.
    pub(crate) const fn bytes(self, elements: usize) -> usize {
        elements / self.block_size() * self.type_size()
    }

    /// The id in ggml and in GGUF files. `Bool` is stored as ggml's I8.
    pub(crate) const fn ggml_id(self) -> u32 {
        self.row().1
    }

    /// The inverse of [`ggml_id`](Self::ggml_id). ggml's I8 is not `Bool`, so it gives `None`.
    pub(crate) fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.ggml_id() == id && *dtype != Self::Bool)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().0)
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|dtype| dtype.row().0.eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::InvalidArgument(format!("unknown dtype {name:?}")))
    }
}
