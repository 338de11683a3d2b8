//! Q4_K and Q5_K.

use super::{Block, Coding, Format, Source, bits, four_times, twice};
use crate::DType;
use crate::kernels::simd::IntSimd;

/// Q4_K, or with `FIFTH` Q5_K: F16 factors for the scales and the minimums, eight of each in
/// 6 bits, then for Q5_K 32 bytes of fifth bits, then 32 bytes of nibbles for each 64 weights.
pub(crate) struct AffineK<const FIFTH: bool>;

impl<const FIFTH: bool> Format for AffineK<FIFTH> {
    const DTYPE: DType = if FIFTH { DType::Q5_K } else { DType::Q4_K };
    const BITS: i32 = if FIFTH { 5 } else { 4 };
    const CODING: Coding = Coding::Affine;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // SAFETY: the block has at least 144 bytes.
        let (simd, [factors, a, b, c], fifths) =
            unsafe { (from.simd, from.four(0), from.eight(16)) };
        let scale_factor = simd.float_of_half(factors);
        let min_factor = simd.sub(simd.zero(), simd.float_of_half(simd.shift_right(factors, 16)));
        let scales = [bits(simd, a, 0, 63), simd.or(bits(simd, c, 0, 15), bits(simd, a, 2, 0x30))];
        let mins = [bits(simd, b, 0, 63), simd.or(bits(simd, c, 4, 15), bits(simd, b, 2, 0x30))];
        // Where sums are wide, high nibbles stay in place and their scale makes up for it.
        let in_place = S::WIDE_SUMS && !FIFTH;
        let high_factor =
            simd.mul(scale_factor, simd.splat(if in_place { 1.0 / 16.0 } else { 1.0 }));
        four_times(
            #[inline(always)]
            |pair: usize| {
                // SAFETY: the nibbles are the block's last 128 bytes.
                let bytes = unsafe { from.eight(Self::DTYPE.type_size() - 128 + 32 * pair) };
                twice(
                    #[inline(always)]
                    |half: usize| {
                        let (number, mut values) = (2 * pair + half, bytes);
                        for i in 0..8 {
                            let (shift, mask) =
                                if in_place { (0, 15 << (4 * half)) } else { (4 * half, 15) };
                            values[i] = bits(simd, bytes[i], shift as i32, mask);
                            if FIFTH {
                                let fifth = bits(simd, fifths[i], number as i32 - 4, 0x10);
                                values[i] = simd.or(values[i], fifth);
                            }
                        }
                        let (shift, byte) = (number as i32 % 4 * 8, simd.splat_int(0xff));
                        let scale =
                            simd.float(simd.and(simd.shift_right(scales[pair / 2], shift), byte));
                        let min =
                            simd.float(simd.and(simd.shift_right(mins[pair / 2], shift), byte));
                        let scale = simd.mul(scale, [scale_factor, high_factor][half]);
                        let extra = simd.mul(min, min_factor);
                        sink(number, &Block { values, scale, extra });
                    },
                );
            },
        );
    }
}
