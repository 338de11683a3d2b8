//! Products with quantized weights, in 8-bit arithmetic: each panel is unpacked into the cache, and
//! meets all the tokens there.

use bytemuck::{cast_slice, cast_slice_mut};

use super::formats::{CHUNK_LEN, Source, Strip, Unpacker};
use super::pacing::Pace;
use super::rounding::Chunk;
use super::scheme::{FEW_TOKENS, Scheme};
use super::sweep::{Panel, STRIPS, WIDE_STRIPS, height, sweep};
use super::{Lookahead, Tile};
use crate::kernels::simd::{IntSimd, Scratch, Stream};
use crate::{DType, Result};

/// Tokens of up to this size stay in the second-level cache, so weights can be read in order.
const CACHED_BYTES: usize = 256 << 10;

/// How weights of `dtype` meet this many tokens.
pub(super) fn prepare<S: IntSimd>(simd: S, dtype: DType, tokens: usize) -> (Unpacker<S>, Scheme) {
    let unpacker = Unpacker::new(dtype, simd.has_vnni() && tokens > FEW_TOKENS);
    (unpacker, Scheme::new(unpacker.coding, simd.has_vnni(), tokens))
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
    let (unpacker, scheme) = prepare(simd, dtype, tile.tokens);
    let (row_bytes, chunk_bytes) = (dtype.bytes(tile.depth), dtype.bytes(CHUNK_LEN));
    assert!((tile.columns - 1) * step + row_bytes <= weights.len());

    let chunks = tile.depth.div_ceil(CHUNK_LEN);
    let is_in_order =
        tile.tokens * chunks * size_of::<Chunk>() <= CACHED_BYTES && step == row_bytes;
    let covered = |strips: usize| tile.columns.next_multiple_of(strips * S::LANES);
    let is_wide = S::LANES == 16
        && scheme.shares_scales
        && !is_in_order
        && covered(WIDE_STRIPS) <= covered(STRIPS);
    let count = if is_wide { WIDE_STRIPS } else { STRIPS };

    // The rows that do not fill a strip are copied, and the last is repeated.
    let whole = tile.columns - tile.columns % S::LANES;
    let padded_bytes = if whole < tile.columns { S::LANES * row_bytes } else { 0 };
    let lens = [count * size_of::<Strip<S>>() / 4, padded_bytes.div_ceil(4)];
    let mut scratch = Scratch::with_parts(&lens)?;
    let [strips, padded] = scratch.parts(lens);
    // SAFETY: vectors have no invalid values.
    let ([], strips, []) = (unsafe { strips.align_to_mut::<Strip<S>>() }) else {
        unreachable!("scratch memory starts on a cache line")
    };
    let padded: &mut [u8] = cast_slice_mut(padded);
    for (row, to) in (whole..).zip(padded.chunks_exact_mut(row_bytes)) {
        to.copy_from_slice(&weights[row.min(tile.columns - 1) * step..][..row_bytes]);
    }
    let last_strip = (tile.columns - 1) / S::LANES * S::LANES;
    let source = |column: usize, chunk: usize| {
        let (rows, step) = match column.min(last_strip) {
            column if column < whole => (&weights[column * step..], step),
            _ => (&*padded, row_bytes),
        };
        Source { simd, start: rows[chunk * chunk_bytes..].as_ptr(), step }
    };

    let width = count * S::LANES;
    let (panels, calls) = (tile.columns.div_ceil(width), tile.tokens.div_ceil(height::<S>(count)));
    let mut run = |column: usize, chunk: usize, stream: &mut Stream, pace: Pace, ahead: &mut _| {
        let len = CHUNK_LEN.min(tile.depth - chunk * CHUNK_LEN);
        for (number, strip) in strips.iter_mut().enumerate() {
            let rows = source(column + number * S::LANES, chunk);
            let stream = (number < pace.strips).then_some(&mut *stream);
            // SAFETY: the extent of the weights was checked above.
            unsafe { (unpacker.unpack)(rows, len, strip, stream) };
        }
        let out = &mut out[column..];
        let panel =
            Panel { strips, len, out, step: tile.step, accumulates: chunk > 0, stream, pace };
        sweep(simd, scheme, panel, cast_slice(tile.chunk(chunk)), ahead);
    };
    let at = |column: usize| weights.as_ptr().wrapping_add(column * step);
    if is_in_order {
        let pace = Pace::new::<S>(chunk_bytes, tile.tokens);
        let mut nothing = Lookahead::new(at(0), [0, 0], step, calls);
        for column in (0..panels).map(|panel| panel * width) {
            let mut stream = Stream::after(at(column), width * step);
            (0..chunks).for_each(|chunk| run(column, chunk, &mut stream, pace, &mut nothing));
        }
    } else {
        for chunk in 0..chunks {
            for column in (0..panels).map(|panel| panel * width) {
                let [next_column, next_chunk] = tile.next_panel(column + width, chunk, CHUNK_LEN);
                let next = at(next_column).wrapping_add(next_chunk * chunk_bytes);
                let mut ahead = Lookahead::new(next, [width, chunk_bytes], step, calls);
                run(column, chunk, &mut Stream::after(next, 0), Pace::default(), &mut ahead);
            }
        }
    }
    Ok(())
}
