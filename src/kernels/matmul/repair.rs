//! Corrects a product that ggml's CPU kernels have computed.
//!
//! They round the input to F16, or to bytes whose scale is an F16. That drops NaN, overflows on
//! large values and erases small ones. The rare rows to which this has happened are multiplied again
//! in F32.

use super::dim;
use crate::backend::quant;
use crate::kernels::reduce::fold;
use crate::kernels::simd::tiles::{Dots, Rows};
use crate::kernels::simd::{Disjoint, Scratch, try_for_each, with_simd};
use crate::kernels::{Cpu, View};
use crate::{DType, Error, Result};

/// The rows of the weight that are decoded at once.
const COLUMNS: usize = 16;

/// Whether ggml rounds the input of a product with weights of `dtype` to less than F32's range.
pub(crate) fn needs_repair(dtype: DType) -> bool {
    dtype == DType::F16 || dtype.is_quantized()
}

/// `x`, `w` and `experts` are as in [`MatmulArgs`](super::MatmulArgs), with contiguous rows.
/// `out` holds ggml's result.
pub(crate) fn repair(
    cpu: Cpu<'_>,
    [x, w]: [View<'_>; 2],
    experts: Option<View<'_>>,
    out: &mut [f32],
) -> Result<()> {
    let (depth, width) = (dim(x, 0).0, dim(w, 1).0);
    let input = |row| &x.elements::<f32>()[x.layout.locate_in(x.layout.rank() - 1, row)..][..depth];
    let matrix = |row: usize| match experts {
        Some(ids) => ids.elements::<i32>()[ids.layout.locate(row)] as usize,
        None => row / dim(x, 1).0,
    };
    // Below this an F16, or an F16 scale of bytes, has lost bits. Blocks of 256 have an F32 scale.
    let least: f32 = match w.dtype.block_size() {
        1 => 1.0 / 16384.0,
        256 => 1e-30,
        _ => 1.0 / 1024.0,
    };
    let mut spoiled = Vec::new();
    cpu.isa.vectorize(
        #[inline(always)]
        || {
            for (row, results) in out.chunks_exact(width).enumerate() {
                let (largest, infinite) = (magnitude_bits(input(row)), f32::INFINITY.to_bits());
                let is_tiny = (1..least.to_bits()).contains(&largest);
                if is_tiny || largest.max(magnitude_bits(results)) >= infinite {
                    spoiled.try_reserve(1).map_err(|_| Error::out_of_host_memory(16 * row))?;
                    spoiled.push((matrix(row), row));
                }
            }
            Ok::<(), Error>(())
        },
    )?;
    spoiled.sort_unstable();

    let out = Disjoint::new(out);
    for rows in spoiled.chunk_by(|a, b| a.0 == b.0) {
        let start = w.layout.locate_in(w.layout.rank() - 2, rows[0].0);
        try_for_each(cpu.workers, width.div_ceil(COLUMNS), &|task| {
            let (first, columns) = (task * COLUMNS, COLUMNS.min(width - task * COLUMNS));
            let mut decoded = Scratch::new(columns * depth)?;
            for (column, to) in (first..).zip(decoded.floats().chunks_exact_mut(depth)) {
                let row = &w.data[w.dtype.bytes(start + column * dim(w, 1).1)..];
                quant::dequantize(w.dtype, &row[..w.dtype.bytes(depth)], to);
            }
            let b = Rows::new(&*decoded.floats(), depth);
            for &(_, row) in rows {
                // SAFETY: each task has columns of its own.
                let out = unsafe { out.slice(row * width + first, columns) };
                let dots =
                    Dots { a: Rows::new(input(row), depth), b, rows: 1, columns, depth, ahead: 0 };
                with_simd!(cpu.isa, |simd| dots.write(simd, out, 0));
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The bits of the largest magnitude, among which NaN is above infinity.
#[inline(always)]
fn magnitude_bits(values: &[f32]) -> u32 {
    fold(bytemuck::cast_slice(values), 0, |bits| bits & (u32::MAX >> 1), u32::max)
}
