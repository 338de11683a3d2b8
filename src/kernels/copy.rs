//! Making views dense, converting between dtypes, and joining.

use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::elementwise::{each, map_runs};
use super::runs::{GRAIN, Runs, gather_run, rows_per_task};
use super::{Cpu, Isa, View, by_size};
use crate::DType::{self, Bool, F32, I32, I64};
use crate::backend::quant::{dequantize, quantize};
use crate::layout::{Layout, coalesce};
use crate::{Error, Result};

/// The columns that are transposed together: a cache line of F32.
const TILE: usize = 16;

/// Writes `x` densely as `dtype`. One of the two types is F32, or else neither is a float.
///
/// Quantizing needs a contiguous `x`.
pub(crate) fn copy(cpu: Cpu<'_>, x: View<'_>, dtype: DType, out: &mut [u8]) -> Result<()> {
    macro_rules! convert {
        (|$x:ident: $from:ty| -> $to:ty { $value:expr }) => {
            each!(cpu, Isa::PORTABLE, [x], out, |$x: $from| -> $to { $value })
        };
    }
    match (x.dtype, dtype) {
        (from, to) if from == to => {
            let (size, layout) = in_units(x);
            by_size!(size, |T| copy_units::<T>(cpu, x.elements(), &layout, cast_slice_mut(out)));
        }
        (Bool, F32) => convert!(|x: u8| -> f32 { x.into() }),
        (Bool, I32) => convert!(|x: u8| -> i32 { x.into() }),
        (Bool, I64) => convert!(|x: u8| -> i64 { x.into() }),
        (I32, F32) => convert!(|x: i32| -> f32 { x as f32 }),
        (I32, I64) => convert!(|x: i32| -> i64 { x.into() }),
        (I32, Bool) => convert!(|x: i32| -> u8 { (x != 0).into() }),
        (I64, F32) => convert!(|x: i64| -> f32 { x as f32 }),
        (I64, I32) => convert!(|x: i64| -> i32 { x as i32 }),
        (I64, Bool) => convert!(|x: i64| -> u8 { (x != 0).into() }),
        (F32, I32) => convert!(|x: f32| -> i32 { x as i32 }),
        (F32, I64) => convert!(|x: f32| -> i64 { x as i64 }),
        (F32, Bool) => convert!(|x: f32| -> u8 { (x != 0.0).into() }),
        (from, F32) if from.is_quantized() => {
            Runs::new([x.layout]).fill(cpu, cast_slice_mut(out), |_: &mut (), [start], out| {
                dequantize(from, &x.data[from.bytes(start)..from.bytes(start + out.len())], out);
            });
        }
        (from, F32) => map_runs(cpu, [x], out, &|[halves]: [&[u16]; 1], out| {
            dequantize(from, cast_slice(halves), out);
        }),
        (F32, to) if to.is_quantized() => return quantize_all(cpu, x.dense(), to, out),
        (F32, to) => map_runs(cpu, [x], out, &|[values], out: &mut [u16]| {
            let _always = quantize(to, values, cast_slice_mut(out));
        }),
        (from, to) => unreachable!("{from} to {to} goes through f32"),
    }
    Ok(())
}

fn quantize_all(cpu: Cpu<'_>, values: &[f32], dtype: DType, out: &mut [u8]) -> Result<()> {
    let failed = AtomicBool::new(false);
    cpu.workers.for_each_chunk(out, dtype.bytes(GRAIN), |start, out| {
        let elements = |bytes: usize| bytes / dtype.type_size() * dtype.block_size();
        if !quantize(dtype, &values[elements(start)..elements(start + out.len())], out) {
            failed.store(true, Ordering::Relaxed);
        }
    });
    match failed.into_inner() {
        true => {
            Err(Error::InvalidArgument(format!("NaN and infinity cannot be quantized to {dtype}")))
        }
        false => Ok(()),
    }
}

/// The size of the units in which `x` is copied, and its layout in them. Blocks go as bytes.
fn in_units(x: View<'_>) -> (usize, Layout) {
    let mut layout = x.layout.clone();
    if !x.dtype.is_quantized() {
        return (x.dtype.type_size(), layout);
    }
    let last = layout.rank() - 1;
    let in_bytes = [&mut layout.offset, &mut layout.sizes[last]]
        .into_iter()
        .chain(&mut layout.strides[..last]);
    in_bytes.for_each(|elements| *elements = x.dtype.bytes(*elements));
    (1, layout)
}

fn copy_units<T: Pod + Send + Sync>(cpu: Cpu<'_>, data: &[T], layout: &Layout, out: &mut [T]) {
    /// Rows that are transposed together, so that each cache line is fetched once.
    const BAND: usize = 64;
    const SHORT: usize = 4;
    let [merged] = coalesce([layout]);
    let outer = merged.rank() - 1;
    let (width, stride) = (merged.sizes[outer], merged.strides[outer]);
    if outer > 0 && width <= SHORT && merged.sizes[outer - 1] > width {
        // A run for each such row would cost more than its elements, so these go by columns.
        let runs = Runs::new([&merged.select(outer, 0)]);
        return cpu.workers.for_each_chunk(out, rows_per_task(width) * width, |start, out| {
            runs.walk(start / width..(start + out.len()) / width, |[from], rows| {
                let (out, [step]) = (&mut out[rows.start * width..rows.end * width], runs.strides);
                for column in 0..width {
                    let data = &data[from + column * stride..];
                    (0..rows.len()).for_each(|row| out[row * width + column] = data[row * step]);
                }
            });
        });
    }
    if outer == 0 || merged.strides[outer - 1] != 1 || stride < TILE || width < TILE {
        let runs = Runs::new([&merged]);
        return runs.fill(cpu, out, |_: &mut (), [start], out| {
            cpu.isa.vectorize(
                #[inline(always)]
                || gather_run(&data[start..], stride, out),
            );
        });
    }
    let height = merged.sizes[outer - 1];
    let rows = GRAIN.div_ceil(width).next_multiple_of(BAND);
    cpu.workers.for_each_chunk(out, rows * width, |start, mut out| {
        let mut row = start / width;
        while !out.is_empty() {
            let count = BAND.min(height - row % height).min(out.len() / width);
            let (band, rest) = out.split_at_mut(count * width);
            transpose_band(cpu.isa, &data[merged.locate_in(outer, row)..], stride, width, band);
            (row, out) = (row + count, rest);
        }
    });
}

/// Element `[row, column]` of `out`, whose rows have `width`, is `data[column * stride + row]`.
fn transpose_band<T: Pod>(isa: Isa, data: &[T], stride: usize, width: usize, out: &mut [T]) {
    let done = match size_of::<T>() {
        4 => transpose_vectors(isa, cast_slice(data), stride, width, cast_slice_mut(out)),
        _ => 0,
    };
    for column in (done..width).step_by(TILE) {
        for (row, out) in out.chunks_mut(width).enumerate() {
            let out = &mut out[column..width.min(column + TILE)];
            gather_run(&data[column * stride + row..], stride, out);
        }
    }
}

/// Does the columns that fill whole vectors, and returns their number.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn transpose_vectors(
    isa: Isa,
    data: &[f32],
    stride: usize,
    width: usize,
    out: &mut [f32],
) -> usize {
    #[cfg(target_arch = "x86_64")]
    let simd = super::simd::Avx2::new(isa);
    #[cfg(target_arch = "aarch64")]
    let simd = super::simd::Neon::new(isa);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Some(simd) = simd {
        let sizes = [width / TILE * TILE, out.len() / width];
        super::simd::tiles::transpose(simd, |column| &data[column * stride..], sizes, out, width);
        return sizes[0];
    }
    0
}

/// Joins inputs of one dtype along `dim`.
pub(crate) fn concat(cpu: Cpu<'_>, inputs: &[View<'_>], dim: usize, out: &mut [u8]) {
    let part = |&x: &View<'_>| {
        let (_, layout) = in_units(x);
        (Runs::new([&layout]), layout.sizes[dim..].iter().product::<usize>())
    };
    let parts: Vec<(Runs<1>, usize)> = inputs.iter().map(part).collect();
    let width: usize = parts.iter().map(|(_, width)| width).sum();
    by_size!(in_units(inputs[0]).0, |T| {
        if width <= GRAIN / 16 {
            return concat_short_rows::<T>(cpu, inputs, dim, width, cast_slice_mut(out));
        }
        cpu.workers.for_each_chunk(cast_slice_mut::<_, T>(out), GRAIN, |start, mut out| {
            let (mut row, mut skip) = (start / width, start % width);
            while !out.is_empty() {
                for (x, (runs, width)) in inputs.iter().zip(&parts) {
                    let (from, len) =
                        (row * width + skip, width.saturating_sub(skip).min(out.len()));
                    skip = skip.saturating_sub(*width);
                    let piece;
                    (piece, out) = out.split_at_mut(len);
                    runs.walk(from..from + len, |[start], part| {
                        gather_run(&x.elements()[start..], runs.strides[0], &mut piece[part]);
                    });
                }
                row += 1;
            }
        });
    });
}

/// Each task takes whole rows of `width`, and walks through each input just once.
fn concat_short_rows<T: Pod + Send + Sync>(
    cpu: Cpu<'_>,
    inputs: &[View<'_>],
    dim: usize,
    width: usize,
    out: &mut [T],
) {
    let layouts = Vec::from_iter(inputs.iter().map(|&x| in_units(x).1));
    let mut sizes = layouts[0].sizes.clone();
    sizes[dim] = layouts.iter().map(|layout| layout.sizes[dim]).sum();
    let (whole, mut end) = (Layout::dense(&sizes), 0);
    let part = |layout: &Layout| {
        let place = whole.slice(dim, end, layout.sizes[dim], 1);
        end += layout.sizes[dim];
        (Runs::new([layout, &place]), layout.sizes[dim..].iter().product::<usize>())
    };
    let parts = Vec::from_iter(layouts.iter().map(part));
    cpu.workers.for_each_chunk(out, rows_per_task(width) * width, |start, out| {
        let (first, last) = (start / width, (start + out.len()) / width);
        for (x, (runs, width)) in inputs.iter().zip(&parts) {
            let (data, [stride, step]) = (x.elements::<T>(), runs.strides);
            runs.walk(first * width..last * width, |[from, to], run| match step {
                1 => gather_run(&data[from..], stride, &mut out[to - start..][..run.len()]),
                _ => (0..run.len())
                    .for_each(|i| out[to - start + i * step] = data[from + i * stride]),
            });
        }
    });
}
