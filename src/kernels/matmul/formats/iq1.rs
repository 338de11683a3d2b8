//! IQ1_S and IQ1_M: an entry of a ternary codebook for each 8 weights, an eighth up or down.

use std::sync::LazyLock;

use super::codebook::{Codebook, indices, odd_multiple};
use super::*;

const UNIT: f32 = 0.125;

/// The two types share it.
static BOOK: LazyLock<Codebook<2048, 8>> = LazyLock::new(|| {
    let choose = |rest: &mut [u8], index: u16| [rest[0], rest[32]] = index.to_le_bytes();
    Codebook::read::<Iq1S>(UNIT, choose, |up| up - 2.0)
});

/// An F16 factor and 32 bytes of indices. Then each 32 weights have 16 bits: three more for each
/// index, three for the scale, and one for going down.
pub(super) struct Iq1S;

impl Format for Iq1S {
    const DTYPE: DType = DType::IQ1_S;
    const CODING: Coding = Coding::new(9, 18);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (book, low, rest) = (&*BOOK, from.eight(2), from.four(34));
        let unit = simd.mul(from.leading_half(), simd.splat(UNIT));
        for block in 0..8 {
            let rest = simd.shift_right(rest[block / 2], block as i32 % 2 * 16);
            let levels = book.levels(simd, indices(simd, low[block], rest, [3, 3]));
            to.set(block, book.values(simd, levels, [goes_down(simd, rest, 15); 8]));
            to.scales[block] = odd_multiple(simd, unit, rest, 12, 7);
        }
    }
}

/// 32 bytes of indices, and a nibble for each with three more bits and one for going down. Then
/// four words, which each have four scales of 3 bits and a nibble of the F16 factor.
pub(super) struct Iq1M;

impl Format for Iq1M {
    const DTYPE: DType = DType::IQ1_M;
    const CODING: Coding = Iq1S::CODING.in_halves();

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (book, low, rest, [.., a, b]) = (&*BOOK, from.eight(0), from.four(32), from.four(40));
        let words = [a, simd.shift_right(a, 16), b, simd.shift_right(b, 16)];
        let [a, b, c, d] =
            vectors!(simd; 4; |i| field(simd, words[i], 12 - 4 * i as i32, 15 << (4 * i)));
        let factor = simd.float_of_half(simd.or(simd.or(a, b), simd.or(c, d)));
        let unit = simd.mul(factor, simd.splat(UNIT));
        for_each_half!(|span| {
            to.scales[span] = odd_multiple(simd, unit, words[span / 4], span % 4 * 3, 7);
        });
        for block in 0..8 {
            let rest = simd.shift_right(rest[block / 2], block as i32 % 2 * 16);
            let levels = book.levels(simd, indices(simd, low[block], rest, [3, 4]));
            let flips = vectors!(simd; 8; |i| goes_down(simd, rest, 3 + i as i32 / 2 * 4));
            to.set(block, book.values(simd, levels, flips));
        }
    }
}

/// Copies one `bit` of each lane to bit 3 of its bytes.
#[inline(always)]
fn goes_down<S: IntSimd>(simd: S, lanes: S::I, bit: i32) -> S::I {
    bits(simd, simd.shift_right_signed(simd.shift_left(lanes, 31 - bit), 31), 0, 8)
}
