//! Large products with F16 and BF16 weights, in 16-bit integers, which are twice as fast as floats.
//!
//! Each chunk of a row is scaled to a Euclidean length of 32,767 and rounded. No element is longer
//! than that, and no product of two chunks exceeds its square, so 32-bit sums cannot overflow.
//! The relative error is about 1.4e-4, where rounding the activations to F16 would cost 2e-4.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use super::{Lookahead, Tile};
use crate::Result;
use crate::kernels::simd::tiles::{Matrix, transpose};
use crate::kernels::simd::{Element, IntSimd, Scratch};

pub(super) const CHUNK_LEN: usize = 128;
/// Pairs of values, then their scale.
pub(super) const CHUNK_FLOATS: usize = PAIRS + 1;
const PAIRS: usize = CHUNK_LEN / 2;
const PANEL_VECTORS: usize = 2;

/// Whether a product is large enough to repay the rounding of its weights.
pub(super) fn suits(tokens: usize, depth: usize) -> bool {
    tokens >= 32 && depth >= 2 * CHUNK_LEN && depth.is_multiple_of(32)
}

/// Rounds up to a chunk of values, a multiple of 32. NaN or infinity makes the scale the same.
#[inline(always)]
pub(super) fn round_chunk<S: IntSimd, E: Element>(simd: S, from: &[E], to: &mut [f32]) {
    let to = &mut to[..CHUNK_FLOATS];
    assert!(from.len() <= CHUNK_LEN);
    let mut squares = [simd.zero(); 2];
    for two in from.chunks_exact(2 * S::LANES) {
        for i in 0..2 {
            // SAFETY: there are two vectors.
            let values = unsafe { E::load(simd, two.as_ptr().add(i * S::LANES)) };
            squares[i] = simd.fma(values, values, squares[i]);
        }
    }
    let squares = simd.reduce(simd.add(squares[0], squares[1]), |a, b| a + b);
    let is_safe = (1e-30..1e30).contains(&squares);
    to[PAIRS] = if is_safe { squares.sqrt() * (1.0 / 32767.0) } else { extreme_scale(from) };
    let inverse = simd.splat(to[PAIRS].recip());
    for (number, vector) in from.chunks_exact(S::LANES).enumerate() {
        // SAFETY: `to` has room for a chunk of 16-bit values.
        unsafe {
            let rounded = simd.round(simd.mul(E::load(simd, vector.as_ptr()), inverse));
            simd.store_words(to.as_mut_ptr().cast::<i16>().add(number * S::LANES), rounded);
        }
    }
}

/// The scale of values whose squares are beyond an f32. Its inverse is finite.
#[cold]
fn extreme_scale<E: Element>(values: &[E]) -> f32 {
    let squares: f64 = values.iter().map(|&value| f64::from(value.into()).powi(2)).sum();
    (squares.sqrt() / 32767.0) as f32 + f32::MIN_POSITIVE
}

/// For activations from [`round_chunk`], and weights `[columns, depth]` with contiguous rows.
pub(super) fn multiply<S: IntSimd, E: Element>(
    simd: S,
    w: Matrix<'_, E>,
    tile: &Tile<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (width, height) = (PANEL_VECTORS * S::LANES, if S::ROOMY { 12 } else { 6 });
    let lens = [width * CHUNK_FLOATS; 2];
    let mut scratch = Scratch::with_parts(&lens)?;
    let [rows, panel] = scratch.parts(lens);
    let at = |[column, chunk]: [usize; 2]| column * w.row_step + chunk * CHUNK_LEN;
    for chunk in 0..tile.depth.div_ceil(CHUNK_LEN) {
        let len = CHUNK_LEN.min(tile.depth - chunk * CHUNK_LEN);
        for column in (0..tile.columns).step_by(width) {
            let columns = width.min(tile.columns - column);
            simd.run(
                #[inline(always)]
                || {
                    for (row, to) in rows.chunks_exact_mut(CHUNK_FLOATS).take(columns).enumerate() {
                        round_chunk(simd, &w.data[at([column + row, chunk])..][..len], to);
                        panel[PAIRS * width + row] = to[PAIRS];
                    }
                },
            );
            // Pairs move as the bits of floats.
            transpose(simd, |row| &rows[row * CHUNK_FLOATS..], [columns, len / 2], panel, width);

            let next = at(tile.next_panel(column + width, chunk, CHUNK_LEN));
            let (next, size) = (w.data.as_ptr().wrapping_add(next).cast(), size_of::<E>());
            let sizes = [width, CHUNK_LEN * size];
            let mut ahead = Lookahead::new(next, sizes, w.row_step * size, tile.tokens / height);
            let mut done = 0;
            while done < tile.tokens {
                ahead.advance();
                let sweep = match tile.tokens - done {
                    12.. if S::ROOMY => sweep::<S, 12>,
                    6.. if !S::ROOMY => sweep::<S, 6>,
                    4.. => sweep::<S, 4>,
                    _ => sweep::<S, 1>,
                };
                let x = &tile.chunk(chunk)[done * CHUNK_FLOATS..];
                let out = &mut out[done * tile.step + column..];
                done += sweep(simd, [x, panel], len / 2, out, tile.step, chunk > 0);
            }
        }
    }
    Ok(())
}

/// Multiplies `pairs` rows of a panel by the first `T` tokens, and returns `T`.
fn sweep<S: IntSimd, const T: usize>(
    simd: S,
    [x, panel]: [&[f32]; 2],
    pairs: usize,
    out: &mut [f32],
    step: usize,
    add: bool,
) -> usize {
    simd.run(
        #[inline(always)]
        move || {
            let width = PANEL_VECTORS * S::LANES;
            let (x, panel) = (&x[..T * CHUNK_FLOATS], &panel[..CHUNK_FLOATS * width]);
            let out = &mut out[..(T - 1) * step + width];
            let mut sums = [[simd.splat_int(0); PANEL_VECTORS]; T];
            for pair in 0..pairs.min(PAIRS) {
                for t in 0..T {
                    let two = simd.splat_int(x[t * CHUNK_FLOATS + pair].to_bits() as i32);
                    for v in 0..PANEL_VECTORS {
                        let weights = simd.bits(simd.read(&panel[pair * width + v * S::LANES..]));
                        sums[t][v] = simd.dot_add_words(sums[t][v], weights, two);
                    }
                }
            }
            for t in 0..T {
                let scale = simd.splat(x[t * CHUNK_FLOATS + PAIRS]);
                for v in 0..PANEL_VECTORS {
                    let scales = simd.read(&panel[PAIRS * width + v * S::LANES..]);
                    let term = simd.mul(simd.float(sums[t][v]), scales);
                    // SAFETY: the length of `out` was checked above.
                    unsafe {
                        let to = out.as_mut_ptr().add(t * step + v * S::LANES);
                        let old = if add { simd.load(to) } else { simd.zero() };
                        simd.store(to, simd.fma(term, scale, old));
                    }
                }
            }
        },
    );
    T
}
