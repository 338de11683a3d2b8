//! Q1_0 and Q2_0: an F16 scale, then 16 bytes with the values in order.

use super::*;

/// 128 signs.
pub(super) struct Q1_0;

impl Format for Q1_0 {
    const DTYPE: DType = DType::Q1_0;
    const CODING: Coding = Coding::new(1, 2);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        to.scales[..4].fill(from.leading_half());
        for (block, signs) in from.four(2).into_iter().enumerate() {
            to.set(block, vectors!(simd; 8; |i| spread(simd, signs, 4 * i, 1)));
        }
    }
}

/// 64 bit pairs, for -1 to 2.
pub(super) struct Q2_0;

impl Format for Q2_0 {
    const DTYPE: DType = DType::Q2_0;
    const CODING: Coding = Coding::new(1, 3);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        to.scales[..2].fill(from.leading_half());
        let words = from.four(2);
        for block in 0..2 {
            let values = vectors!(simd; 8; |i| {
                let byte = field(simd, words[2 * block + i / 4], i as i32 % 4 * 8, 0xff);
                let halves = simd.or(byte, simd.shift_left(byte, 12));
                bits(simd, simd.or(halves, simd.shift_left(halves, 6)), 0, 3)
            });
            to.set(block, values);
        }
    }
}
