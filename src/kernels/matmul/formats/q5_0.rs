//! Q5_0.

use super::{Block, Coding, Format, Source, bits, nibbles};
use crate::DType;
use crate::kernels::simd::IntSimd;

/// An F16 scale, 32 fifth bits and 16 bytes of nibbles.
pub(crate) struct Q5_0;

impl Format for Q5_0 {
    const DTYPE: DType = DType::Q5_0;
    const BITS: i32 = 5;
    const CODING: Coding = Coding::Centered;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // Multiplying by this moves bit `i` of a nibble to bit 4 of byte `i`.
        const SPREAD: i32 = 0x0020_4081 << 4;
        // SAFETY: the block has 22 bytes.
        let (simd, head, low) = unsafe { (from.simd, from.four(0), from.four(6)) };
        let mut values = nibbles(simd, low);
        for i in 0..8 {
            let at = 16 + 4 * i;
            let four =
                simd.and(simd.shift_right(head[at / 32], at as i32 % 32), simd.splat_int(15));
            let fifth = bits(simd, simd.mul_int(four, simd.splat_int(SPREAD)), 0, 0x10);
            values[i] = simd.or(values[i], fifth);
        }
        sink(0, &Block { values, scale: simd.float_of_half(head[0]), extra: simd.zero() });
    }
}
