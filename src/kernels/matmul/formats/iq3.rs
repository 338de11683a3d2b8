//! IQ3_XXS and IQ3_S: an F16 factor, then a byte of a codebook's index for each 4 weights.

use std::ops::Neg;
use std::sync::LazyLock;

use super::codebook::{Codebook, indices, odd_multiple, packed_signs};
use super::*;

/// After the indices, each 32 weights have 28 signs and a scale of 4 bits.
pub(super) struct Iq3Xxs;

impl Format for Iq3Xxs {
    const DTYPE: DType = DType::IQ3_XXS;
    const CODING: Coding = Coding::new(31, 62);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        // The scale is half of this, and the levels are all even.
        const UNIT: f32 = 0.5;
        static BOOK: LazyLock<Codebook<256, 4>> = LazyLock::new(|| {
            Codebook::read::<Iq3Xxs>(UNIT, |rest, index| rest[0] = index as u8, f32::neg)
        });
        let (book, rest) = (&*BOOK, from.eight(66));
        let unit = simd.mul(from.leading_half(), simd.splat(UNIT));
        for pair in 0..4 {
            let words = from.four(2 + 16 * pair);
            for half in 0..2 {
                let (block, [a, b]) = (2 * pair + half, [words[2 * half], words[2 * half + 1]]);
                let both = [indices(simd, a, a, [0, 0]), indices(simd, b, b, [0, 0])];
                let levels = book.levels(simd, both);
                to.set(block, book.signed(simd, levels, packed_signs(simd, rest[block])));
                to.scales[block] = odd_multiple(simd, unit, rest[block], 28, 15);
            }
        }
    }
}

/// After the indices come a ninth bit for each, 32 bytes of signs, and 8 scales of 4 bits.
pub(super) struct Iq3S;

impl Format for Iq3S {
    const DTYPE: DType = DType::IQ3_S;
    const CODING: Coding = Coding::new(15, 30);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        static BOOK: LazyLock<Codebook<512, 4>> = LazyLock::new(|| {
            let choose = |rest: &mut [u8], index: u16| [rest[0], rest[64]] = index.to_le_bytes();
            Codebook::read::<Iq3S>(1.0, choose, f32::neg)
        });
        let (book, unit) = (&*BOOK, from.leading_half());
        let (head, middle, tail) = (from.four(66), from.four(82), from.four(94));
        let signs = [head[2], head[3], middle[0], middle[1], middle[2], tail[0], tail[1], tail[2]];
        for pair in 0..4 {
            let words = from.four(2 + 16 * pair);
            for half in 0..2 {
                let (block, [a, b]) = (2 * pair + half, [words[2 * half], words[2 * half + 1]]);
                let high = simd.shift_right(head[block / 4], block as i32 % 4 * 8);
                let later = simd.shift_right(high, 4);
                let both = [indices(simd, a, high, [1, 1]), indices(simd, b, later, [1, 1])];
                to.set(block, book.signed(simd, book.levels(simd, both), signs[block]));
                to.scales[block] = odd_multiple(simd, unit, tail[3], 4 * block, 15);
            }
        }
    }
}
