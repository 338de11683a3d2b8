//! Q4_K and Q5_K.

use super::*;

/// Q4_K, or with `FIFTH` Q5_K: F16 factors for the scales and the minimums, eight of each in
/// 6 bits, then for Q5_K 32 bytes of fifth bits, then 32 bytes of nibbles for each 64 weights.
pub(super) struct AffineK<const FIFTH: bool>;

impl<const FIFTH: bool> Format for AffineK<FIFTH> {
    const DTYPE: DType = if FIFTH { DType::Q5_K } else { DType::Q4_K };
    const CODING: Coding =
        if FIFTH { Coding::new(16, 31) } else { Coding::new(0, 15) }.with_minimums();

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let [factors, a, b, c] = from.four(0);
        let scale_factor = simd.float_of_half(factors);
        let min_factor = simd.sub(simd.zero(), simd.float_of_half(simd.shift_right(factors, 16)));
        let scales = [bits(simd, a, 0, 63), simd.or(bits(simd, c, 0, 15), bits(simd, a, 2, 0x30))];
        let mins = [bits(simd, b, 0, 63), simd.or(bits(simd, c, 4, 15), bits(simd, b, 2, 0x30))];
        for span in 0..8 {
            let scale = simd.mul(number(simd, scales[span / 4], span % 4 * 8, 0xff), scale_factor);
            let min = simd.mul(number(simd, mins[span / 4], span % 4 * 8, 0xff), min_factor);
            to.scales[span] = scale;
            to.minimums[span] = if FIFTH { simd.fma(scale, simd.splat(16.0), min) } else { min };
        }
        let mut fifths = if FIFTH { from.eight(16) } else { [factors; 8] };
        for pair in 0..4 {
            let bytes = from.eight(from.size - 128 + 32 * pair);
            for half in 0..2 {
                let mut values = vectors!(simd; 8; |i| bits(simd, bytes[i], 4 * half, 15));
                if FIFTH {
                    values = vectors!(simd; 8; |i| simd.or(values[i], bits(simd, fifths[i], half - 4, 0x10)));
                }
                to.set(2 * pair + half as usize, values);
            }
            fifths = vectors!(simd; 8; |i| simd.shift_right(fifths[i], 2));
        }
    }
}
