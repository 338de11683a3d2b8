//! The Rust types that tensors are made from and read as.

use half::{bf16, f16};

use crate::DType;

/// A Rust type that tensors are made from and read as.
///
/// `f32`, `f16`, `bf16`, `i32`, `i64` and `bool` have dtypes of their own. `f64` is kept as F32,
/// `u32`, the type of token ids, as I64, and `u8`, `i8` and `i16` as I32. Reading a value that does
/// not fit the Rust type is an error.
pub trait Element: sealed::Element {}

mod sealed {
    pub trait Element: Copy {
        const DTYPE: crate::DType;
        type Stored: bytemuck::Pod;

        fn store(self) -> Self::Stored;
        fn load(stored: Self::Stored) -> Option<Self>;
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident $stored:ty, $store:expr, $load:expr;)*) => {$(
        impl Element for $type {}
        impl sealed::Element for $type {
            const DTYPE: DType = DType::$dtype;
            type Stored = $stored;

            #[inline]
            fn store(self) -> $stored {
                ($store)(self)
            }

            #[inline]
            fn load(stored: $stored) -> Option<Self> {
                ($load)(stored)
            }
        }
    )*};
}

elements! {
    f32 => F32 f32, f32::from, Some;
    f16 => F16 f16, f16::from, Some;
    bf16 => BF16 bf16, bf16::from, Some;
    i32 => I32 i32, i32::from, Some;
    i64 => I64 i64, i64::from, Some;
    bool => Bool u8, u8::from, |byte| Some(byte != 0);
    f64 => F32 f32, |value| value as f32, |value| Some(f64::from(value));
    u32 => I64 i64, i64::from, |value| u32::try_from(value).ok();
    u8 => I32 i32, i32::from, |value| u8::try_from(value).ok();
    i8 => I32 i32, i32::from, |value| i8::try_from(value).ok();
    i16 => I32 i32, i32::from, |value| i16::try_from(value).ok();
}
