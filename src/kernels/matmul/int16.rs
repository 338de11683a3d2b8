//! Large products with F16 and BF16 weights, in 16-bit integers, which are up to twice as fast as floats.
//!
//! Each chunk of a row is scaled to a Euclidean length of 32,767 and rounded. No element is longer
//! than that, and no product of two chunks exceeds its square, so 32-bit sums cannot overflow.
//! The relative error is about 1.4e-4, where rounding the activations to F16 would cost 2e-4.
//!
//! A chunk in which a few large values would erase the rest is not rounded. It gets a scale of 0,
//! and is multiplied in F32.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use smallvec::SmallVec;

use super::{Lookahead, Tile};
use crate::Result;
use crate::kernels::simd::tiles::{Dots, Matrix, Rows, transpose, widen};
use crate::kernels::simd::{Element, IntSimd, Scratch};

pub(super) const CHUNK_LEN: usize = 128;
/// Pairs of values, then their scale.
pub(super) const CHUNK_FLOATS: usize = PAIRS + 1;
const PAIRS: usize = CHUNK_LEN / 2;
const PANEL_VECTORS: usize = 2;
/// A value that rounds to less than this keeps fewer bits than a BF16 has.
const FAINT: f32 = 128.0;

/// Whether a product is large enough to repay the rounding of its weights. Without VNNI, 512 bits
/// of integers are no faster than floats, and neither are Arm's.
pub(super) fn suits<S: IntSimd>(simd: S, tokens: usize, depth: usize) -> bool {
    let is_faster = !S::IS_NEON && simd.has_vnni() || S::LANES == 8;
    is_faster && tokens >= 32 && depth >= 2 * CHUNK_LEN && depth.is_multiple_of(32)
}

/// Rounds up to a chunk of values, a multiple of 32, and says whether that stands for them.
#[inline(always)]
fn round_chunk<S: IntSimd, E: Element>(simd: S, from: &[E], to: &mut [f32]) -> bool {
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
    if !(1e-30..1e30).contains(&squares) {
        to[PAIRS] = 0.0;
        return from.iter().all(|&value| value.into() == 0.0);
    }
    let scale = squares.sqrt() * (1.0 / 32767.0);
    let (inverse, mut faint) = (simd.splat(scale.recip()), simd.zero());
    for (number, vector) in from.chunks_exact(S::LANES).enumerate() {
        // SAFETY: `to` has room for a chunk of 16-bit values.
        let scaled = unsafe {
            let scaled = simd.mul(E::load(simd, vector.as_ptr()), inverse);
            simd.store_words(
                to.as_mut_ptr().cast::<i16>().add(number * S::LANES),
                simd.round(scaled),
            );
            scaled
        };
        let (square, more) = (simd.mul(scaled, scaled), simd.add(faint, simd.splat(1.0)));
        faint = simd.if_less(square, simd.splat(FAINT * FAINT), more, faint);
    }
    let faint = simd.reduce(faint, |a, b| a + b) as usize;
    // Zeros lose nothing, so they count on neither side.
    let zeros = || from.iter().filter(|&&value| value.into() == 0.0).count();
    let is_faithful = 2 * faint < from.len() || 2 * faint < from.len() + zeros();
    to[PAIRS] = if is_faithful { scale } else { 0.0 };
    is_faithful
}

/// The floats that a token's chunk takes: [`CHUNK_FLOATS`] among those of all tokens, and then
/// [`CHUNK_LEN`], which are touched only if it is not rounded.
pub(super) const PACKED_FLOATS: usize = CHUNK_FLOATS + CHUNK_LEN;

/// Packs a token's chunk.
pub(super) fn pack<S: IntSimd>(simd: S, from: &[f32], rounded: &mut [f32], exact: &mut [f32]) {
    simd.run(
        #[inline(always)]
        move || {
            if !round_chunk(simd, from, rounded) {
                rounded[PAIRS] = UNROUNDED;
                exact[..from.len()].copy_from_slice(from);
            }
        },
    );
}

/// The scale of a packed chunk that is not rounded. A chunk of zeros has the other zero.
const UNROUNDED: f32 = -0.0;

/// One chunk of a tile's tokens.
#[derive(Clone, Copy)]
struct Tokens<'a> {
    rounded: &'a [f32],
    exact: Rows<'a, f32>,
    count: usize,
    len: usize,
}

impl<'a> Tokens<'a> {
    fn new(tile: &Tile<'a>, chunk: usize) -> Self {
        let (rounded, exact) = tile.chunk(chunk).split_at(tile.tokens * CHUNK_FLOATS);
        let len = CHUNK_LEN.min(tile.depth - chunk * CHUNK_LEN);
        Self { rounded, exact: Rows::new(exact, CHUNK_LEN), count: tile.tokens, len }
    }

    fn is_exact(self, token: usize) -> bool {
        self.rounded[token * CHUNK_FLOATS + PAIRS].to_bits() == UNROUNDED.to_bits()
    }

    /// Adds the products of the tokens that are not rounded with the first `columns` rows of `w`.
    fn add_exact_tokens<S: IntSimd, E: Element>(
        self,
        simd: S,
        w: Rows<'_, E>,
        columns: usize,
        out: &mut [f32],
        step: usize,
    ) -> Result<()> {
        let exact =
            SmallVec::<[usize; 64]>::from_iter((0..self.count).filter(|&at| self.is_exact(at)));
        if exact.is_empty() {
            return Ok(());
        }
        let lens = [exact.len() * CHUNK_LEN, exact.len() * columns];
        let mut scratch = Scratch::with_parts(&lens)?;
        let [gathered, products] = scratch.parts(lens);
        for (&token, to) in exact.iter().zip(gathered.chunks_exact_mut(CHUNK_LEN)) {
            to[..self.len].copy_from_slice(self.exact.row(token, self.len));
        }
        let (a, rows) = (Rows::new(&*gathered, CHUNK_LEN), exact.len());
        Dots { a, b: w, rows, columns, depth: self.len, ahead: 0 }.write(simd, products, columns);
        for (&token, products) in exact.iter().zip(products.chunks_exact(columns)) {
            super::add(&mut out[token * step..], products);
        }
        Ok(())
    }

    /// Adds the products of the rounded tokens with those rows of `w` that were not rounded.
    fn add_exact_columns<S: IntSimd, E: Element>(
        self,
        simd: S,
        w: Rows<'_, E>,
        columns: &[usize],
        out: &mut [f32],
        step: usize,
    ) -> Result<()> {
        let lens = [self.count * CHUNK_LEN, CHUNK_LEN, self.count];
        let mut scratch = Scratch::with_parts(&lens)?;
        let [decoded, weights, products] = scratch.parts(lens);
        for (from, to) in
            self.rounded.chunks_exact(CHUNK_FLOATS).zip(decoded.chunks_exact_mut(CHUNK_LEN))
        {
            let words: &[i16] = bytemuck::cast_slice(&from[..PAIRS]);
            to.iter_mut().zip(words).for_each(|(to, &word)| *to = f32::from(word) * from[PAIRS]);
        }
        for &column in columns {
            widen(simd, w.skip(column), [1, self.len], weights, CHUNK_LEN);
            let (a, b) = (Rows::new(&*weights, CHUNK_LEN), Rows::new(&*decoded, CHUNK_LEN));
            Dots { a, b, rows: 1, columns: self.count, depth: self.len, ahead: 0 }
                .write(simd, products, 0);
            for token in (0..self.count).filter(|&token| !self.is_exact(token)) {
                out[token * step + column] += products[token];
            }
        }
        Ok(())
    }
}

/// For activations from [`pack`], and weights `[columns, depth]` with contiguous rows.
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
        let (tokens, mut unrounded) = (Tokens::new(tile, chunk), Vec::new());
        let len = tokens.len;
        for column in (0..tile.columns).step_by(width) {
            let columns = width.min(tile.columns - column);
            simd.run(
                #[inline(always)]
                || {
                    for (row, to) in rows.chunks_exact_mut(CHUNK_FLOATS).take(columns).enumerate() {
                        if !round_chunk(simd, &w.data[at([column + row, chunk])..][..len], to) {
                            unrounded.push(column + row);
                        }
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
                let sweep = match simd.has_vnni() {
                    true => sweep_for::<S, true>(tile.tokens - done),
                    false => sweep_for::<S, false>(tile.tokens - done),
                };
                let x = &tokens.rounded[done * CHUNK_FLOATS..];
                let out = &mut out[done * tile.step + column..];
                done += sweep(simd, [x, panel], len / 2, out, tile.step, chunk > 0);
            }
        }
        let w = Rows::new(&w.data[at([0, chunk])..], w.row_step);
        tokens.add_exact_tokens(simd, w, tile.columns, out, tile.step)?;
        if !unrounded.is_empty() {
            tokens.add_exact_columns(simd, w, &unrounded, out, tile.step)?;
        }
    }
    Ok(())
}

type Sweep<S> = fn(S, [&[f32]; 2], usize, &mut [f32], usize, bool) -> usize;

/// The sweep that takes the most of `tokens`.
fn sweep_for<S: IntSimd, const FUSED: bool>(tokens: usize) -> Sweep<S> {
    match tokens {
        12.. if S::ROOMY => sweep::<S, FUSED, 12>,
        6.. if !S::ROOMY => sweep::<S, FUSED, 6>,
        4.. => sweep::<S, FUSED, 4>,
        _ => sweep::<S, FUSED, 1>,
    }
}

/// Multiplies `pairs` rows of a panel by the first `T` tokens, and returns `T`.
fn sweep<S: IntSimd, const FUSED: bool, const T: usize>(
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
            assert!(!FUSED || simd.has_vnni());
            let width = PANEL_VECTORS * S::LANES;
            let (x, panel) = (&x[..T * CHUNK_FLOATS], &panel[..CHUNK_FLOATS * width]);
            let out = &mut out[..(T - 1) * step + width];
            let mut sums = [[simd.splat_int(0); PANEL_VECTORS]; T];
            for pair in 0..pairs.min(PAIRS) {
                for t in 0..T {
                    let two = simd.splat_int(x[t * CHUNK_FLOATS + pair].to_bits() as i32);
                    for v in 0..PANEL_VECTORS {
                        let weights = simd.bits(simd.read(&panel[pair * width + v * S::LANES..]));
                        // SAFETY: VNNI was checked above.
                        sums[t][v] =
                            unsafe { simd.dot_add_words::<FUSED>(sums[t][v], weights, two) };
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
