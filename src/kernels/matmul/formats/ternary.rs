//! TQ1_0 and TQ2_0, whose values are -1, 0 and 1 and which end with an F16 scale.

use super::*;

/// Bytes that are fractions in base 3: 32 and then 16 of five digits, and four of four.
pub(super) struct Tq1;

impl Format for Tq1 {
    const DTYPE: DType = DType::TQ1_0;
    const CODING: Coding = Coding::new(1, 2);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (mut first, mut second, tail) = (from.eight(0), from.four(32), from.four(38));
        to.scales[..8].fill(simd.float_of_half(simd.shift_right(tail[3], 16)));
        for block in 0..5 {
            to.set(block, vectors!(simd; 8; |i| next_digits(simd, &mut first[i])));
        }
        for block in 5..7 {
            to.set(block, vectors!(simd; 8; |i| next_digits(simd, &mut second[i % 4])));
        }
        let mut third = word_at(simd, &tail, 10);
        let values = vectors!(simd; 8; |i| next_digits(simd, if i < 4 { &mut second[i] } else { &mut third }));
        to.set(7, values);
    }
}

/// Takes the leading digit off each byte.
#[inline(always)]
fn next_digits<S: IntSimd>(simd: S, bytes: &mut S::I) -> S::I {
    const LOW: u32 = 0x00ff_00ff;
    let [even, odd] = vectors!(simd; 2; |i| {
        let alone = field(simd, *bytes, 8 * i as i32, LOW);
        simd.add_int(alone, simd.shift_left(alone, 1))
    });
    *bytes = simd.or(field(simd, even, 0, LOW), field(simd, odd, -8, !LOW));
    simd.or(field(simd, even, 8, LOW), field(simd, odd, 0, !LOW))
}

/// 64 bytes of bit pairs.
pub(super) struct Tq2;

impl Format for Tq2 {
    const DTYPE: DType = DType::TQ2_0;
    const CODING: Coding = Coding::new(1, 3);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        to.scales[..8].fill(from.trailing_half());
        for half in 0..2 {
            let bytes = from.eight(32 * half);
            for pair in 0..4 {
                to.set(
                    4 * half + pair,
                    vectors!(simd; 8; |i| bits(simd, bytes[i], 2 * pair as i32, 3)),
                );
            }
        }
    }
}
