//! Products with quantized weights, in 8-bit arithmetic.
//!
//! Each lane is a row of the weight, and four bytes of an activation are broadcast to all lanes,
//! so nothing is summed across lanes. A few tokens meet the weights while those are in registers;
//! for more, a panel is unpacked into the cache first, and also meets the remainders of outliers.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::SmallVec;

use super::formats::{AffineK, Block, Coding, Format, Q4_0, Q5_0, Q6K, Q8_0, Source, bits};
use super::rounding::{CHUNK, CHUNK_LEN, Chunk, Rounded};
use super::{Lookahead, Tile};
use crate::kernels::simd::{IntSimd, Scratch, Stream, prefetch};
use crate::{DType, Result};

/// The most tokens that are multiplied without a panel.
pub(super) const FEW_TOKENS: usize = 16;
/// The vectors in a row of a panel.
pub(super) const PANEL_VECTORS: usize = 2;

pub(super) fn supports(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, Q8_0 | Q4_0 | Q5_0 | Q4_K | Q5_K | Q6_K)
}

/// Multiplies the tile's tokens by the rows of `dtype` that start `weights`, `step` bytes apart.
pub(super) fn multiply<S: IntSimd>(
    simd: S,
    dtype: DType,
    weights: &[u8],
    step: usize,
    tile: &Tile<'_>,
    out: &mut [f32],
) -> Result<()> {
    let kernel = match dtype {
        DType::Q8_0 => whole_vectors::<S, Q8_0>,
        DType::Q4_0 => whole_vectors::<S, Q4_0>,
        DType::Q5_0 => whole_vectors::<S, Q5_0>,
        DType::Q4_K => whole_vectors::<S, AffineK<false>>,
        DType::Q5_K => whole_vectors::<S, AffineK<true>>,
        DType::Q6_K => whole_vectors::<S, Q6K>,
        _ => unreachable!("no kernel for {dtype}"),
    };
    // A panel is written whole, so the rest must start where one does.
    let unit = if tile.tokens > FEW_TOKENS { PANEL_VECTORS * S::LANES } else { S::LANES };
    let rest = if tile.columns.is_multiple_of(S::LANES) { 0 } else { tile.columns % unit };
    let whole = tile.columns - rest;
    if whole > 0 {
        kernel(simd, weights, step, &Tile { columns: whole, ..*tile }, out);
    }
    if rest > 0 {
        let (len, columns) = (dtype.bytes(tile.depth), rest.next_multiple_of(S::LANES));
        let mut scratch = Scratch::new((columns * len).div_ceil(4))?;
        let padded: &mut [u8] = cast_slice_mut(scratch.floats());
        for (row, to) in (whole..).zip(padded.chunks_exact_mut(len)) {
            to.copy_from_slice(&weights[row.min(tile.columns - 1) * step..][..len]);
        }
        kernel(simd, padded, len, &Tile { columns, ..*tile }, &mut out[whole..]);
    }
    Ok(())
}

fn whole_vectors<S: IntSimd, F: Format>(
    simd: S,
    weights: &[u8],
    step: usize,
    tile: &Tile<'_>,
    out: &mut [f32],
) {
    assert!(tile.columns.is_multiple_of(S::LANES));
    assert!((tile.columns - 1) * step + F::DTYPE.bytes(tile.depth) <= weights.len());
    let source = Source { simd, start: weights.as_ptr(), step };
    // SAFETY: the extent of the weights was just checked.
    unsafe {
        if tile.tokens > FEW_TOKENS {
            return by_panels::<S, F>(source, tile, out);
        }
        for column in (0..tile.columns).step_by(S::LANES) {
            stream::<S, F>(
                Source { start: source.start.add(column * step), ..source },
                tile,
                &mut out[column..],
            );
        }
    }
}

/// The tile's tokens for chunk number `chunk`.
#[inline(always)]
fn activations<'a>(tile: &Tile<'a>, chunk: usize) -> &'a [Chunk] {
    cast_slice(tile.chunk(chunk))
}

/// Unpacks the blocks `blocks` of 32 of `LANES` rows, which must be inside `rows`.
#[inline(always)]
unsafe fn unpack<S: IntSimd, F: Format>(
    rows: Source<S>,
    blocks: Range<usize>,
    mut sink: impl FnMut(usize, &Block<S>),
) {
    let each = F::DTYPE.block_size() / 32;
    for stored in blocks.start / each..blocks.end / each {
        // SAFETY: the caller vouches for the blocks.
        unsafe {
            let from = Source { start: rows.start.add(stored * F::DTYPE.type_size()), ..rows };
            F::unpack(
                from,
                #[inline(always)]
                |number, block| sink((stored * each + number) % CHUNK, block),
            );
        }
    }
}

/// One vector of columns for a few tokens, while the next rows are fetched in the order of memory.
unsafe fn stream<S: IntSimd, F: Format>(rows: Source<S>, tile: &Tile<'_>, out: &mut [f32]) {
    let simd = rows.simd;
    simd.run(
        #[inline(always)]
        move || {
            let pace = S::LANES * F::DTYPE.type_size() * 32 / F::DTYPE.block_size();
            let mut ahead = Stream::after(rows.start, S::LANES * rows.step);
            let (mut sums, blocks) = ([[simd.zero()]; FEW_TOKENS], tile.depth / 32);
            let count = tile.tokens.min(FEW_TOKENS);
            for chunk in 0..blocks.div_ceil(CHUNK) {
                let tokens = &activations(tile, chunk)[..count];
                // SAFETY: the caller vouches for `tile.depth` weights of each row.
                unsafe {
                    unpack::<S, F>(
                        rows,
                        chunk * CHUNK..blocks.min((chunk + 1) * CHUNK),
                        #[inline(always)]
                        |number, block| {
                            ahead.fetch(pace);
                            let weights = [Weights::new::<F>(simd, block)];
                            let (fours, rest) = sums[..count].as_chunks_mut::<4>();
                            for (sums, x) in fours.iter_mut().zip(tokens.as_chunks::<4>().0) {
                                let x = [
                                    &x[0].blocks[number],
                                    &x[1].blocks[number],
                                    &x[2].blocks[number],
                                    &x[3].blocks[number],
                                ];
                                accumulate::<S, F, 1, 4, false>(simd, &weights, x, sums);
                            }
                            for (sums, x) in rest.iter_mut().zip(&tokens[count / 4 * 4..]) {
                                let sums = std::array::from_mut(sums);
                                accumulate::<S, F, 1, 1, false>(
                                    simd,
                                    &weights,
                                    [&x.blocks[number]],
                                    sums,
                                );
                            }
                        },
                    );
                }
            }
            for token in 0..count {
                simd.write(&mut out[token * tile.step..], sums[token][0]);
            }
        },
    );
}

type Panel<S> = [[Weights<S>; PANEL_VECTORS]; CHUNK];

unsafe fn by_panels<S: IntSimd, F: Format>(rows: Source<S>, tile: &Tile<'_>, out: &mut [f32]) {
    let (simd, width, blocks) = (rows.simd, PANEL_VECTORS * S::LANES, tile.depth / 32);
    let (values, zero) = simd.run(
        #[inline(always)]
        || ([simd.splat_int(0); 8], simd.zero()),
    );
    let blank = Weights { block: Block { values, scale: zero, extra: zero }, high: values };
    let panel: &mut Panel<S> = &mut [[blank; PANEL_VECTORS]; CHUNK];
    let chunk_bytes = F::DTYPE.bytes(CHUNK_LEN);
    for chunk in 0..blocks.div_ceil(CHUNK) {
        let (range, tokens) =
            (chunk * CHUNK..blocks.min((chunk + 1) * CHUNK), activations(tile, chunk));
        let mut outliers = SmallVec::<[usize; 256]>::new();
        for column in (0..tile.columns).step_by(width) {
            for vector in 0..PANEL_VECTORS.min((tile.columns - column) / S::LANES) {
                let start = rows.start.wrapping_add((column + vector * S::LANES) * rows.step);
                simd.run(
                    #[inline(always)]
                    // SAFETY: the caller vouches for `tile.depth` weights of `tile.columns` rows.
                    || unsafe {
                        unpack::<S, F>(
                            Source { start, ..rows },
                            range.clone(),
                            #[inline(always)]
                            |number, block| {
                                let (new, slot) =
                                    (Weights::new::<F>(simd, block), &mut panel[number][vector]);
                                slot.block = new.block;
                                if is_split::<S, F>() {
                                    slot.high = new.high;
                                }
                            },
                        );
                    },
                );
            }
            let [next_column, next_chunk] = tile.next_panel(column + width, chunk, CHUNK_LEN);
            let next = rows.start.wrapping_add(next_column * rows.step + next_chunk * chunk_bytes);
            let height = if S::ROOMY { 6 } else { 4 };
            let mut ahead =
                Lookahead::new(next, [width, chunk_bytes], rows.step, tokens.len() / height);
            let (panel, mut done) = (&panel[..range.len()], 0);
            while done < tokens.len() {
                ahead.advance();
                let (x, out) = (&tokens[done..], &mut out[done * tile.step + column..]);
                let sweep = match x.len() {
                    6.. if S::ROOMY => sweep::<S, F, 6>,
                    4.. => sweep::<S, F, 4>,
                    _ => sweep::<S, F, 1>,
                };
                done += sweep(simd, panel, x, out, tile.step, chunk > 0);
            }
            if column == 0 {
                // Now that the tokens are in the cache.
                outliers.extend((0..tokens.len()).filter(|&at| tokens[at].remainder().is_some()));
            }
            add_remainders::<S, F>(simd, panel, tokens, &outliers, &mut out[column..], tile.step);
        }
    }
}

/// Adds the products of a panel and the remainders of the tokens numbered `outliers`.
fn add_remainders<S: IntSimd, F: Format>(
    simd: S,
    panel: &[[Weights<S>; PANEL_VECTORS]],
    tokens: &[Chunk],
    outliers: &[usize],
    out: &mut [f32],
    step: usize,
) {
    simd.run(
        #[inline(always)]
        move || {
            for &token in outliers {
                let Some((number, remainder)) = tokens[token].remainder() else { continue };
                let out = &mut out[token * step..][..PANEL_VECTORS * S::LANES];
                let mut sums = [[simd.read(out), simd.read(&out[S::LANES..])]];
                accumulate::<S, F, PANEL_VECTORS, 1, false>(
                    simd,
                    &panel[number],
                    [remainder],
                    &mut sums,
                );
                simd.write(out, sums[0][0]);
                simd.write(&mut out[S::LANES..], sums[0][1]);
            }
        },
    );
}

/// Multiplies a panel by the first `T` tokens, and returns `T`.
fn sweep<S: IntSimd, F: Format, const T: usize>(
    simd: S,
    panel: &[[Weights<S>; PANEL_VECTORS]],
    tokens: &[Chunk],
    out: &mut [f32],
    step: usize,
    add: bool,
) -> usize {
    simd.run(
        #[inline(always)]
        move || {
            let (tokens, out) =
                (&tokens[..T], &mut out[..(T - 1) * step + PANEL_VECTORS * S::LANES]);
            let mut sums = [[simd.zero(); PANEL_VECTORS]; T];
            for (number, weights) in panel.iter().take(CHUNK).enumerate() {
                let mut x = [&tokens[0].blocks[number]; T];
                for t in 0..T {
                    x[t] = &tokens[t].blocks[number];
                }
                // This block's share of the next tokens.
                let share = (T * size_of::<Chunk>()).div_ceil(CHUNK);
                for line in 0..share.div_ceil(64) {
                    prefetch(tokens.as_ptr_range().end, number * share + 64 * line);
                }
                accumulate::<S, F, PANEL_VECTORS, T, true>(simd, weights, x, &mut sums);
            }
            for t in 0..T {
                for v in 0..PANEL_VECTORS {
                    // SAFETY: the length of `out` was checked above.
                    unsafe {
                        let to = out.as_mut_ptr().add(t * step + v * S::LANES);
                        let old = if add { simd.load(to) } else { simd.zero() };
                        simd.store(to, simd.fma(sums[t][v], simd.splat(tokens[t].scale), old));
                    }
                }
            }
        },
    );
    T
}

/// Whether values are multiplied as two nibbles, because whole ones would overflow 16-bit sums.
const fn is_split<S: IntSimd, F: Format>() -> bool {
    !S::WIDE_SUMS && F::BITS == 8
}

/// A block that is ready to be multiplied.
#[derive(Clone, Copy)]
struct Weights<S: IntSimd> {
    block: Block<S>,
    /// The high nibbles, if [`is_split`]. The block then has the low ones.
    high: [S::I; 8],
}

impl<S: IntSimd> Weights<S> {
    #[inline(always)]
    fn new<F: Format>(simd: S, block: &Block<S>) -> Self {
        let mut weights = Self { block: *block, high: block.values };
        if is_split::<S, F>() {
            for i in 0..8 {
                weights.block.values[i] = bits(simd, block.values[i], 0, 15);
                weights.high[i] = bits(simd, block.values[i], 4, 15);
            }
        }
        weights
    }
}

/// Adds the products of one block of `V` vectors of rows and `T` tokens to `sums`.
///
/// Tokens that were rounded for a `PANEL` leave the sums to be multiplied by their chunk's scale.
#[inline(always)]
fn accumulate<S: IntSimd, F: Format, const V: usize, const T: usize, const PANEL: bool>(
    simd: S,
    weights: &[Weights<S>; V],
    x: [&Rounded; T],
    sums: &mut [[S::F; V]; T],
) {
    let halves = F::CODING == Coding::Halves;
    let mut dots = [[[simd.splat_int(0); V]; T]; 2];
    for t in 0..T {
        let [first, second] = match (F::CODING, F::BITS) {
            (Coding::Affine, _) => [if PANEL { x[t].scale.to_bits() as i32 } else { 0 }, 0],
            (Coding::Halves, _) => x[t].half_centring,
            (Coding::Centered, 4) => [x[t].centring[0], 0],
            (Coding::Centered, 5) => [x[t].centring[1], 0],
            (Coding::Centered, _) => [x[t].centring[2], 0],
        };
        (dots[0][t], dots[1][t]) = ([simd.splat_int(first); V], [simd.splat_int(second); V]);
    }
    let [first, second] = &mut dots;
    if halves {
        add_dots::<S, F, V, T, 4>(simd, weights, x, 0, first);
        add_dots::<S, F, V, T, 4>(simd, weights, x, 4, second);
    } else {
        add_dots::<S, F, V, T, 8>(simd, weights, x, 0, first);
    }
    for t in 0..T {
        for v in 0..V {
            let Block { scale, extra, .. } = weights[v].block;
            let x_scale = simd.splat(x[t].scale);
            let (a, b) = (first[t][v], second[t][v]);
            let [a, b] = match PANEL {
                true => {
                    [simd.sub(simd.with_bits(a), x_scale), simd.sub(simd.with_bits(b), x_scale)]
                }
                false => [simd.float(a), simd.float(b)],
            };
            let scaled = if PANEL { simd.fma(a, scale, sums[t][v]) } else { simd.mul(a, scale) };
            let total = match F::CODING {
                Coding::Centered => scaled,
                Coding::Halves => simd.fma(b, extra, scaled),
                Coding::Affine => simd.fma(simd.splat(x[t].sum), extra, scaled),
            };
            sums[t][v] = if PANEL { total } else { simd.fma(total, x_scale, sums[t][v]) };
        }
    }
}

/// Adds the integer products of `STEPS` steps of four values, from step `start`, to `dots`.
#[inline(always)]
fn add_dots<S: IntSimd, F: Format, const V: usize, const T: usize, const STEPS: usize>(
    simd: S,
    weights: &[Weights<S>; V],
    x: [&Rounded; T],
    start: usize,
    dots: &mut [[S::I; V]; T],
) {
    // A 16-bit sum holds 16 products of a nibble and a byte. A lone 32-bit sum is cut in two, so
    // that each instruction need not wait for the one before.
    let run = match (S::WIDE_SUMS, F::BITS) {
        (true, _) if V * T == 1 => 4,
        (true, _) | (false, 4 | 8) => STEPS,
        (false, bits) => 8 >> (bits - 4),
    };
    for part in 0..STEPS / run {
        for high in 0..1 + usize::from(is_split::<S, F>()) {
            let in_place = S::WIDE_SUMS && part == 0;
            let mut partial = if in_place { *dots } else { [[simd.splat_int(0); V]; T] };
            for step in start + part * run..start + (part + 1) * run {
                for t in 0..T {
                    let four = simd.splat_int(x[t].values[step]);
                    for v in 0..V {
                        let values =
                            if high == 1 { &weights[v].high } else { &weights[v].block.values };
                        partial[t][v] = simd.dot_add(partial[t][v], values[step], four);
                    }
                }
            }
            for t in 0..T {
                for v in 0..V {
                    let total = simd.dot_total(partial[t][v], if high == 1 { 16 } else { 1 });
                    dots[t][v] = if in_place { total } else { simd.add_int(dots[t][v], total) };
                }
            }
        }
    }
}
