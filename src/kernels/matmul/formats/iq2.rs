//! IQ2_XXS, IQ2_XS and IQ2_S: an F16 factor, then an entry of a codebook for each 8 weights, with signs.

use std::ops::Neg;
use std::sync::LazyLock;

use super::codebook::{Codebook, indices, odd_multiple, packed_signs, with_parity};
use super::*;

const CODING: Coding = Coding::new(43, 86);
const UNIT: f32 = 0.125;

/// Each 32 weights have four bytes of indices, 28 signs and a scale of 4 bits.
pub(super) struct Iq2Xxs;

impl Format for Iq2Xxs {
    const DTYPE: DType = DType::IQ2_XXS;
    const CODING: Coding = CODING;

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        static BOOK: LazyLock<Codebook<256, 8>> = LazyLock::new(|| {
            Codebook::read::<Iq2Xxs>(UNIT, |rest, index| rest[0] = index as u8, f32::neg)
        });
        let (book, unit) = (&*BOOK, simd.mul(from.leading_half(), simd.splat(UNIT)));
        for pair in 0..4 {
            let words = from.four(2 + 16 * pair);
            for half in 0..2 {
                let (block, low, rest) = (2 * pair + half, words[2 * half], words[2 * half + 1]);
                let levels = book.levels(simd, indices(simd, low, low, [0, 0]));
                to.set(block, book.signed(simd, levels, packed_signs(simd, rest)));
                to.scales[block] = odd_multiple(simd, unit, rest, 28, 15);
            }
        }
    }
}

/// 32 words of an index in 9 bits and 7 signs, then 16 scales of 4 bits.
pub(super) struct Iq2Xs;

impl Format for Iq2Xs {
    const DTYPE: DType = DType::IQ2_XS;
    const CODING: Coding = CODING.in_halves();

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        static BOOK: LazyLock<Codebook<512, 8>> = LazyLock::new(|| {
            let choose = |rest: &mut [u8], index: u16| [rest[0], rest[1]] = index.to_le_bytes();
            Codebook::read::<Iq2Xs>(UNIT, choose, f32::neg)
        });
        let book = &*BOOK;
        set_scales(simd, from, to);
        for pair in 0..4 {
            let words = from.four(2 + 16 * pair);
            for half in 0..2 {
                let two = [words[2 * half], words[2 * half + 1]];
                let by_parity = vectors!(simd; 2; |odd| simd.or(
                    field(simd, two[0], 16 * odd as i32, 0x0000_ffff),
                    field(simd, two[1], 16 * odd as i32 - 16, 0xffff_0000),
                ));
                let groups =
                    vectors!(simd; 4; |i| simd.shift_right(two[i / 2], 9 + i as i32 % 2 * 16));
                let levels = book.levels(simd, by_parity);
                to.set(2 * pair + half, book.signed(simd, levels, with_parity(simd, groups)));
            }
        }
    }
}

/// 32 bytes of indices, 32 of signs, 8 with two more bits for each index, and 16 scales of 4 bits.
pub(super) struct Iq2S;

impl Format for Iq2S {
    const DTYPE: DType = DType::IQ2_S;
    const CODING: Coding = CODING.in_halves();

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        static BOOK: LazyLock<Codebook<1024, 8>> = LazyLock::new(|| {
            let choose = |rest: &mut [u8], index: u16| [rest[0], rest[64]] = index.to_le_bytes();
            Codebook::read::<Iq2S>(UNIT, choose, f32::neg)
        });
        let (book, low, signs, high) = (&*BOOK, from.eight(2), from.eight(34), from.four(66));
        set_scales(simd, from, to);
        for block in 0..8 {
            let high = simd.shift_right(high[block / 4], block as i32 % 4 * 8);
            let levels = book.levels(simd, indices(simd, low[block], high, [2, 2]));
            to.set(block, book.signed(simd, levels, signs[block]));
        }
    }
}

/// For a block that ends with 16 scales of 4 bits.
#[inline(always)]
fn set_scales<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
    let (unit, tail) = (simd.mul(from.leading_half(), simd.splat(UNIT)), from.four(from.size - 16));
    for_each_half!(|span| {
        to.scales[span] = odd_multiple(simd, unit, tail[2 + span / 8], span % 8 * 4, 15);
    });
}
