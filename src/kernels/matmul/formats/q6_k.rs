//! Q6_K.

use super::*;

/// 128 bytes of nibbles, 64 of high bit pairs, 16 signed scales and their F16 factor.
pub(super) struct Q6K;

impl Format for Q6K {
    const DTYPE: DType = DType::Q6_K;
    const CODING: Coding = Coding::new(32, 63).in_halves();

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (scales, factor) = (from.four(192), from.trailing_half());
        for_each_half!(|span| {
            let on_top = simd.shift_left(scales[span / 4], 24 - span as i32 % 4 * 8);
            to.scales[span] = simd.mul(simd.float(simd.shift_right_signed(on_top, 24)), factor);
        });
        for half in 0..2 {
            let mut high = from.eight(128 + 32 * half);
            for odd in 0..2 {
                let low = from.eight(64 * half + 32 * odd);
                for upper in 0..2 {
                    let values = vectors!(simd; 8; |i| simd.or(
                        bits(simd, low[i], 4 * upper, 15),
                        bits(simd, high[i], 4 * upper - 4, 0x30),
                    ));
                    to.set(4 * half + 2 * upper as usize + odd, values);
                }
                high = vectors!(simd; 8; |i| simd.shift_right(high[i], 2));
            }
        }
    }
}
