//! Q6_K.

use super::{Block, Coding, Format, Source, bits, twice};
use crate::DType;
use crate::kernels::simd::IntSimd;

/// Q6_K: 128 bytes of nibbles, 64 of high bit pairs, 16 signed scales and their F16 factor.
pub(crate) struct Q6K;

impl Format for Q6K {
    const DTYPE: DType = DType::Q6_K;
    const BITS: i32 = 6;
    const CODING: Coding = Coding::Halves;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // SAFETY: the block has 210 bytes.
        let (simd, scales, tail) = unsafe { (from.simd, from.four(192), from.four(194)) };
        let factor = simd.float_of_half(simd.shift_right(tail[3], 16));
        for half in 0..2 {
            // SAFETY: as above.
            let high = unsafe { from.eight(128 + 32 * half) };
            twice(
                #[inline(always)]
                |odd: usize| {
                    // SAFETY: as above.
                    let low = unsafe { from.eight(64 * half + 32 * odd) };
                    twice(
                        #[inline(always)]
                        |upper: usize| {
                            let (quarter, mut values) = (2 * upper + odd, low);
                            for i in 0..8 {
                                let pair = bits(simd, high[i], 2 * quarter as i32 - 4, 0x30);
                                let rest = bits(simd, low[i], 4 * upper as i32, 15);
                                values[i] = simd.or(rest, pair);
                            }
                            let two =
                                simd.shift_left(scales[2 * half + upper], 16 - 16 * odd as i32);
                            let first =
                                simd.float(simd.shift_right_signed(simd.shift_left(two, 8), 24));
                            let second = simd.float(simd.shift_right_signed(two, 24));
                            let (scale, extra) =
                                (simd.mul(first, factor), simd.mul(second, factor));
                            sink(4 * half + quarter, &Block { values, scale, extra });
                        },
                    );
                },
            );
        }
    }
}
