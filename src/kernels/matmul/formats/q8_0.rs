//! Q8_0.

use super::{Block, Coding, Format, Source};
use crate::DType;
use crate::kernels::simd::IntSimd;

/// An F16 scale and 32 signed bytes.
pub(crate) struct Q8_0;

impl Format for Q8_0 {
    const DTYPE: DType = DType::Q8_0;
    const BITS: i32 = 8;
    const CODING: Coding = Coding::Centered;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // SAFETY: the block has 34 bytes.
        let (simd, head, mut values) = unsafe { (from.simd, from.four(0), from.eight(2)) };
        for i in 0..8 {
            values[i] = simd.xor(values[i], simd.splat_int(i32::from_le_bytes([0x80; 4])));
        }
        sink(0, &Block { values, scale: simd.float_of_half(head[0]), extra: simd.zero() });
    }
}
