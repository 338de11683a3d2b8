//! ggml's block formats, unpacked so that each lane is a row of the weight.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use crate::DType;
use crate::kernels::simd::IntSimd;

/// 32 consecutive weights of `LANES` rows.
#[derive(Clone, Copy)]
pub(super) struct Block<S: IntSimd> {
    /// Unsigned values, four to a lane.
    pub values: [S::I; 8],
    pub scale: S::F,
    /// What [`Coding`] says.
    pub extra: S::F,
}

/// How a value `q` of `BITS` bits stands for a weight.
#[derive(PartialEq)]
pub(super) enum Coding {
    /// `scale * (q - 2^(BITS - 1))`.
    Centered,
    /// The same, but the last 16 values have the scale `extra`.
    Halves,
    /// `scale * q + extra`.
    Affine,
}

pub(super) trait Format {
    const DTYPE: DType;
    const BITS: i32;
    const CODING: Coding;

    /// Passes each [`Block`] of one stored block of each row to `sink`, with its number.
    ///
    /// # Safety
    /// `from` must hold a stored block of each of `LANES` rows.
    unsafe fn unpack<S: IntSimd>(from: Source<S>, sink: impl FnMut(usize, &Block<S>));
}

/// The same stored block of `LANES` rows that are `step` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Source<S> {
    pub simd: S,
    pub start: *const u8,
    pub step: usize,
}

impl<S: IntSimd> Source<S> {
    /// The 16 bytes at `offset`, which must be inside the block.
    #[inline(always)]
    unsafe fn four(self, offset: usize) -> [S::I; 4] {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.simd.load_columns(self.start.add(offset), self.step) }
    }

    /// The 32 bytes at `offset`, which must be inside the block.
    #[inline(always)]
    unsafe fn eight(self, offset: usize) -> [S::I; 8] {
        // SAFETY: the caller vouches for the bytes.
        let ([a, b, c, d], [e, f, g, h]) = unsafe { (self.four(offset), self.four(offset + 16)) };
        [a, b, c, d, e, f, g, h]
    }
}

/// The bits of `mask` in each byte, after shifting right by `shift`, or left if it is negative.
#[inline(always)]
pub(super) fn bits<S: IntSimd>(simd: S, bytes: S::I, shift: i32, mask: u8) -> S::I {
    let moved =
        if shift < 0 { simd.shift_left(bytes, -shift) } else { simd.shift_right(bytes, shift) };
    simd.and(moved, simd.splat_int(i32::from_le_bytes([mask; 4])))
}

/// The low nibbles of 16 bytes, then their high nibbles.
#[inline(always)]
fn nibbles<S: IntSimd>(simd: S, bytes: [S::I; 4]) -> [S::I; 8] {
    let mut values = [bytes[0]; 8];
    for i in 0..8 {
        values[i] = bits(simd, bytes[i % 4], if i < 4 { 0 } else { 4 }, 0x0f);
    }
    values
}

/// A loop over 0 and 1 that is sure to be unrolled.
#[inline(always)]
fn twice(mut body: impl FnMut(usize)) {
    body(0);
    body(1);
}

#[inline(always)]
fn four_times(mut body: impl FnMut(usize)) {
    body(0);
    body(1);
    body(2);
    body(3);
}

/// An F16 scale and 32 signed bytes.
pub(super) struct Q8_0;

impl Format for Q8_0 {
    const DTYPE: DType = DType::Q8_0;
    const BITS: i32 = 8;
    const CODING: Coding = Coding::Centered;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // SAFETY: the block has 34 bytes.
        let (simd, head, mut values) = unsafe { (from.simd, from.four(0), from.eight(2)) };
        for i in 0..8 {
            values[i] = simd.xor(values[i], simd.splat_int(i32::from_le_bytes([0x80; 4])));
        }
        sink(0, &Block { values, scale: simd.float_of_half(head[0]), extra: simd.zero() });
    }
}

/// An F16 scale and 16 bytes of nibbles.
pub(super) struct Q4_0;

impl Format for Q4_0 {
    const DTYPE: DType = DType::Q4_0;
    const BITS: i32 = 4;
    const CODING: Coding = Coding::Centered;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // SAFETY: the block has 18 bytes.
        let (simd, head, low) = unsafe { (from.simd, from.four(0), from.four(2)) };
        let values = nibbles(simd, low);
        sink(0, &Block { values, scale: simd.float_of_half(head[0]), extra: simd.zero() });
    }
}

/// An F16 scale, 32 fifth bits and 16 bytes of nibbles.
pub(super) struct Q5_0;

impl Format for Q5_0 {
    const DTYPE: DType = DType::Q5_0;
    const BITS: i32 = 5;
    const CODING: Coding = Coding::Centered;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // Multiplying by this moves bit `i` of a nibble to bit 4 of byte `i`.
        const SPREAD: i32 = 0x0020_4081 << 4;
        // SAFETY: the block has 22 bytes.
        let (simd, head, low) = unsafe { (from.simd, from.four(0), from.four(6)) };
        let mut values = nibbles(simd, low);
        for i in 0..8 {
            let at = 16 + 4 * i;
            let four =
                simd.and(simd.shift_right(head[at / 32], at as i32 % 32), simd.splat_int(15));
            let fifth = bits(simd, simd.mul_int(four, simd.splat_int(SPREAD)), 0, 0x10);
            values[i] = simd.or(values[i], fifth);
        }
        sink(0, &Block { values, scale: simd.float_of_half(head[0]), extra: simd.zero() });
    }
}

/// Q4_K, or with `FIFTH` Q5_K: F16 factors for the scales and the minimums, eight of each in
/// 6 bits, then for Q5_K 32 bytes of fifth bits, then 32 bytes of nibbles for each 64 weights.
pub(super) struct AffineK<const FIFTH: bool>;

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

/// Q6_K: 128 bytes of nibbles, 64 of high bit pairs, 16 signed scales and their F16 factor.
pub(super) struct Q6K;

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
