//! A matrix product that finds its operands through tables of offsets.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use crate::kernels::simd::{Simd, prefetch_far};

/// The most rows of a strip.
pub(super) const TALLEST: usize = 8;

/// For each term of a sum, its offsets in the two operands.
pub(super) struct Terms {
    offsets: Vec<[usize; 2]>,
    largest: [usize; 2],
}

impl Terms {
    pub fn new(offsets: Vec<[usize; 2]>) -> Self {
        let largest = [0, 1].map(|side| offsets.iter().map(|pair| pair[side]).max().unwrap_or(0));
        Self { offsets, largest }
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }
}

/// The rows of the next strip, if `left` remain. Each such height has tiles that fill the registers.
pub(super) fn strip_height<S: Simd>(left: usize, vectors: usize) -> usize {
    match left {
        6.. if S::ROOMY && vectors == 4 && left != 8 => 6,
        8.. if S::ROOMY && vectors != 4 => 8,
        4.. => 4,
        2.. => 2,
        _ => 1,
    }
}

/// The vectors of each tile along a strip of `height`, after the number of those before it.
pub(super) fn tiles<S: Simd>(height: usize, vectors: usize) -> impl Iterator<Item = [usize; 2]> {
    let widest = if height <= 2 || S::ROOMY && height <= 6 { 4 } else { 3 };
    let mut done = 0;
    std::iter::from_fn(move || {
        // Two tiles of two vectors keep more sums in flight than three and one.
        let left = vectors - done;
        let width = if left == 4 && widest == 3 { 2 } else { left.min(widest) };
        done += width;
        (width > 0).then_some([done - width, width])
    })
}

/// Element `(i, j)` is the sum of `a[rows[i] + p] * b[q + j]` over the offsets `[p, q]` of `terms`.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub a: &'a [f32],
    pub rows: &'a [usize],
    pub b: &'a [f32],
    pub vectors: usize,
    pub terms: &'a Terms,
    /// Whether to add to the output.
    pub accumulate: bool,
    /// What to prefetch, and how many bytes of it for each term.
    pub ahead: (*const f32, usize),
}

impl Tile<'_> {
    /// Writes rows that are `step` apart. The sizes come from [`strip_height`] and [`tiles`].
    pub fn write<S: Simd>(&self, simd: S, out: &mut [f32], step: usize) {
        let ([in_a, in_b], width) = (self.terms.largest, self.vectors * S::LANES);
        assert!(self.rows.iter().all(|row| row + in_a < self.a.len()));
        assert!(in_b + width <= self.b.len() && (self.rows.len() - 1) * step + width <= out.len());
        macro_rules! of_height {
            ($height:literal: $($width:literal)*) => {
                [$(Self::sum::<S, $height, $width>),*][self.vectors - 1]
            };
        }
        let sum = match self.rows.len() {
            8 if S::ROOMY => of_height!(8: 1 2 3),
            6 if S::ROOMY && self.vectors == 4 => Self::sum::<S, 6, 4>,
            4 if S::ROOMY => of_height!(4: 1 2 3 4),
            4 => of_height!(4: 1 2 3),
            2 => of_height!(2: 1 2 3 4),
            1 => of_height!(1: 1 2 3 4),
            height => unreachable!("no strip has {height} rows"),
        };
        // SAFETY: the three extents were checked above.
        unsafe { sum(self, simd, out.as_mut_ptr(), step) };
    }

    /// `H` rows by `W` vectors, summed in registers.
    unsafe fn sum<S: Simd, const H: usize, const W: usize>(
        &self,
        simd: S,
        out: *mut f32,
        step: usize,
    ) {
        simd.run(
            #[inline(always)]
            // SAFETY: the caller vouches for the extents.
            move || unsafe {
                let mut left = [self.a.as_ptr(); H];
                for i in 0..H {
                    left[i] = left[i].add(self.rows[i]);
                }
                let (right, mut sums) = (self.b.as_ptr(), [[simd.zero(); W]; H]);
                let (mut ahead, pace) = self.ahead;
                for &[p, q] in &self.terms.offsets {
                    prefetch_far(ahead, 0);
                    ahead = ahead.wrapping_byte_add(pace);
                    let mut vectors = [simd.zero(); W];
                    for j in 0..W {
                        vectors[j] = simd.load(right.add(q + j * S::LANES));
                    }
                    for i in 0..H {
                        let factor = simd.splat(*left[i].add(p));
                        for j in 0..W {
                            sums[i][j] = simd.fma_in_order(factor, vectors[j], sums[i][j]);
                        }
                    }
                }
                for i in 0..H {
                    for j in 0..W {
                        let to = out.add(i * step + j * S::LANES);
                        let old = if self.accumulate { simd.load(to) } else { simd.zero() };
                        simd.store(to, simd.add(old, sums[i][j]));
                    }
                }
            },
        );
    }
}
