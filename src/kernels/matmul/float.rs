//! Products with F32, F16 and BF16 weights of any strides, in F32 arithmetic.

use super::{Lookahead, Tile};
use crate::Result;
use crate::kernels::simd::tiles::{Dots, Matrix, PANEL_VECTORS, Product, Rows, transpose, widen};
use crate::kernels::simd::{Element, Scratch, Simd};

/// The most tokens for which weights are better read in place than packed.
pub(super) const FEW_TOKENS: usize = 8;
/// The tokens that are multiplied between two rounds of prefetching.
const SLAB: usize = 8;

/// The depth of a panel, which then takes at most 24 KiB. Longer sums would also lose precision.
pub(super) const CHUNK_LEN: usize = 128;

/// For activations that are one chunk, and weights `[columns, depth]` with contiguous rows.
pub(super) fn by_dots<S: Simd, E: Element>(
    simd: S,
    w: Matrix<'_, E>,
    tile: &Tile<'_>,
    out: &mut [f32],
) {
    let (a, b) = (Rows::new(tile.chunk(0), tile.chunk_floats), Rows::new(w.data, w.row_step));
    let ahead = 4 * 1024usize.div_ceil(tile.depth * size_of::<E>());
    Dots { a, b, rows: tile.tokens, columns: tile.columns, depth: tile.depth, ahead }
        .write(simd, out, tile.step);
}

/// For activations in chunks of [`CHUNK_LEN`], and any weights `[columns, depth]`.
pub(super) fn by_panels<S: Simd, E: Element>(
    simd: S,
    w: Matrix<'_, E>,
    tile: &Tile<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (width, len, size) = (PANEL_VECTORS * S::LANES, CHUNK_LEN, size_of::<E>());
    let mut scratch = Scratch::new(len * width)?;
    let panel = scratch.floats();
    let tokens = tile.tokens;
    for chunk in 0..tile.depth.div_ceil(len) {
        let depth = len.min(tile.depth - chunk * len);
        let x = Rows::new(tile.chunk(chunk), tile.chunk_floats);
        let at = |[column, chunk]: [usize; 2]| column * w.row_step + chunk * len * w.column_step;
        for column in (0..tile.columns).step_by(width) {
            let columns = width.min(tile.columns - column);
            pack(
                simd,
                Matrix { data: &w.data[at([column, chunk])..], ..w },
                [columns, depth],
                panel,
            );
            let next =
                w.data.as_ptr().wrapping_add(at(tile.next_panel(column + width, chunk, len)));
            let (sizes, step) = match w.column_step {
                1 => ([width, depth * size], w.row_step * size),
                step => ([depth, width * size], step * size),
            };
            let mut ahead = Lookahead::new(next.cast(), sizes, step, tokens / SLAB);
            let (b, vectors) = (Rows::new(&*panel, width), columns.div_ceil(S::LANES));
            for first in (0..tokens).step_by(SLAB) {
                ahead.advance();
                let (a, rows) = (x.skip(first).matrix(), SLAB.min(tokens - first));
                Product { a, b, rows, depth, vectors, accumulate: chunk > 0, ahead: 0 }.write(
                    simd,
                    &mut out[first * tile.step + column..],
                    tile.step,
                );
            }
        }
    }
    Ok(())
}

/// For activations that are one chunk, and F32 weights `[columns, depth]` with contiguous columns,
/// whose rows fill whole vectors. Takes a few steps of depth at a time, to read memory in runs.
pub(super) fn by_columns<S: Simd>(simd: S, w: Matrix<'_, f32>, tile: &Tile<'_>, out: &mut [f32]) {
    const STEPS: usize = 8;
    let (rows, vectors) = (tile.tokens, tile.columns / S::LANES);
    let x = tile.chunk(0);
    for done in (0..tile.depth).step_by(STEPS) {
        let a = Rows::new(&x[done..], tile.chunk_floats).matrix();
        let (b, depth) =
            (Rows::new(w.data, w.column_step).skip(done), STEPS.min(tile.depth - done));
        Product { a, b, rows, depth, vectors, accumulate: done > 0, ahead: 0 }
            .write(simd, out, tile.step);
    }
}

/// Copies `[rows, depth]` weights to a panel `[depth, PANEL_VECTORS * LANES]`.
fn pack<S: Simd, E: Element>(
    simd: S,
    w: Matrix<'_, E>,
    [rows, depth]: [usize; 2],
    panel: &mut [f32],
) {
    let width = PANEL_VECTORS * S::LANES;
    if w.column_step == 1 {
        transpose(simd, |row| &w.data[row * w.row_step..], [rows, depth], panel, width);
    } else if w.row_step == 1 {
        widen(simd, Rows::new(w.data, w.column_step), [depth, rows], panel, width);
    } else {
        for (step, to) in panel.chunks_exact_mut(width).take(depth).enumerate() {
            for (row, to) in to.iter_mut().enumerate() {
                *to = w.data[row.min(rows - 1) * w.row_step + step * w.column_step].into();
            }
        }
    }
}
