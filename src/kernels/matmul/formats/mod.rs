//! ggml's block formats, unpacked so that each lane is a row of the weight.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

mod q4_0;
mod q4_k;
mod q5_0;
mod q6_k;
mod q8_0;

pub(super) use q4_0::Q4_0;
pub(super) use q4_k::AffineK;
pub(super) use q5_0::Q5_0;
pub(super) use q6_k::Q6K;
pub(super) use q8_0::Q8_0;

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
