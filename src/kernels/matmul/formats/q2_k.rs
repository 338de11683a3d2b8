//! Q2_K.

use super::*;

/// 16 bytes that each have a scale and a minimum, 64 bytes of bit pairs, and two F16 factors.
pub(super) struct Q2K;

impl Format for Q2K {
    const DTYPE: DType = DType::Q2_K;
    const CODING: Coding = Coding::new(0, 3).with_minimums().in_halves();

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (both, factors) = (from.four(0), from.four(68)[3]);
        let scale_factor = simd.float_of_half(factors);
        let min_factor = simd.sub(simd.zero(), simd.float_of_half(simd.shift_right(factors, 16)));
        for_each_half!(|span| {
            let (both, shift) = (both[span / 4], span % 4 * 8);
            to.scales[span] = simd.mul(number(simd, both, shift, 15), scale_factor);
            to.minimums[span] = simd.mul(number(simd, both, shift + 4, 15), min_factor);
        });
        for half in 0..2 {
            let bytes = from.eight(16 + 32 * half);
            for pair in 0..4 {
                to.set(
                    4 * half + pair,
                    vectors!(simd; 8; |i| bits(simd, bytes[i], 2 * pair as i32, 3)),
                );
            }
        }
    }
}
