//! Reading and writing elements by index. Every index is checked.

use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};

use super::runs::{GRAIN, Runs, gather_run, rows_per_task, run};
use super::{Cpu, View, by_size, q8_0};
use crate::backend::quant::{dequantize, quantize};
use crate::layout::{Layout, coalesce};
use crate::{DType, Error, Result};

/// The data of an I32 or I64 view.
#[derive(Clone, Copy)]
pub(super) enum Integers<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

impl<'a> Integers<'a> {
    pub fn new(view: View<'a>) -> Self {
        match view.dtype {
            DType::I32 => Self::I32(view.elements()),
            _ => Self::I64(view.elements()),
        }
    }

    #[inline]
    pub fn get(self, at: usize) -> i64 {
        match self {
            Self::I32(data) => data[at].into(),
            Self::I64(data) => data[at],
        }
    }

    #[inline]
    fn below(self, at: usize, size: usize) -> Result<usize> {
        let index = self.get(at);
        if (index as u64) < size as u64 {
            Ok(index as usize)
        } else {
            Err(Error::IndexOutOfRange { index, size })
        }
    }
}

/// `layout` with the sizes of `index` and with `dim` left to the indices; then `dim`'s own.
fn indexed(layout: &Layout, dim: usize, index: &Layout) -> (Layout, usize, usize) {
    let mut rest = Layout { sizes: index.sizes.clone(), ..layout.clone() };
    let stride = std::mem::take(&mut rest.strides[dim]);
    (rest, layout.sizes[dim], stride)
}

/// PyTorch's `gather`.
///
/// `dtype` is that of `x`, or F32 if whole contiguous rows are taken, which are then decoded.
pub(crate) fn gather(
    cpu: Cpu<'_>,
    [x, index]: [View<'_>; 2],
    dim: usize,
    dtype: DType,
    out: &mut [u8],
) -> Result<()> {
    let (rest, size, step) = indexed(x.layout, dim, index.layout);
    let (runs, indices) = (Runs::new([&rest, index.layout]), Integers::new(index));
    let [stride, index_stride] = runs.strides;
    let failure = OnceLock::new();
    let locate = |start: usize, at: usize| match indices.below(at, size) {
        Ok(index) => start + index * step,
        Err(error) => {
            let _ = failure.set(error);
            start
        }
    };
    if dtype != x.dtype {
        runs.fill(cpu, cast_slice_mut(out), |_: &mut (), [start, at], out| {
            let from = locate(start, at);
            dequantize(x.dtype, &x.data[x.dtype.bytes(from)..x.dtype.bytes(from + out.len())], out);
        });
    } else {
        by_size!(dtype.type_size(), |T| {
            let data = x.elements::<T>();
            runs.fill(cpu, cast_slice_mut(out), |_: &mut (), [start, at], out| {
                if index_stride == 0 {
                    return gather_run(&data[locate(start, at)..], stride, out);
                }
                if let (Integers::I64(all), [0, 1], 1) = (indices, runs.strides, step)
                    && pick(&data[start..][..size], &all[at..], out).is_some()
                {
                    return;
                }
                for (i, out) in out.iter_mut().enumerate() {
                    *out = data[locate(start + i * stride, at + i * index_stride)];
                }
            });
        });
    }
    failure.into_inner().map_or(Ok(()), Err)
}

/// The usual gather, along a contiguous row. It gives up at an index out of range.
#[inline(never)]
fn pick<T: Copy>(row: &[T], indices: &[i64], out: &mut [T]) -> Option<()> {
    for (out, &index) in out.iter_mut().zip(indices) {
        *out = *row.get(usize::try_from(index as u64).ok()?)?;
    }
    Some(())
}

/// PyTorch's `scatter` or `scatter_add` into the dense `out`. Of repeated indices the last wins.
///
/// `source` has `dtype`, or is F32 for a 16-bit float `dtype` or Q8_0. Only F32 and integers can be
/// added to, and Q8_0 takes only whole contiguous rows.
pub(crate) fn scatter(
    cpu: Cpu<'_>,
    [index, source]: [View<'_>; 2],
    dim: usize,
    add: bool,
    (dtype, sizes): (DType, &[usize]),
    out: &mut [u8],
) -> Result<()> {
    let Layout { sizes: written, strides, .. } = index.layout;
    let takes_rows = dim + 2 == sizes.len()
        && (&written[..dim], written[dim + 1]) == (&sizes[..dim], sizes[dim + 1])
        && strides[dim + 1] == 0
        && source.layout.has_contiguous_rows();
    if takes_rows && !add {
        return set_rows(cpu, [index, source], (dtype, sizes), out);
    }
    let (rest, size, step) = indexed(&Layout::dense(sizes), dim, index.layout);
    let (runs, indices) = (Runs::new([&rest, index.layout, source.layout]), Integers::new(index));
    let [stride, index_stride, source_stride] = runs.strides;
    // The gradient of the usual gather: sums into each of many contiguous rows.
    if let (DType::F32, Integers::I64(all), [0, 1, _], 1) = (dtype, indices, runs.strides, step)
        && add
        && written[..dim] == sizes[..dim]
    {
        let (each, failure) = (written[dim], OnceLock::new());
        let task = rows_per_task(each) * size;
        cpu.workers.for_each_chunk(cast_slice_mut(out), task, |first, out: &mut [f32]| {
            let (rows, mut spare) = (first / size..(first + out.len()) / size, Vec::new());
            runs.walk(rows.start * each..rows.end * each, |[start, at, from], part| {
                let values = run(&source.elements()[from..], source_stride, part.len(), &mut spare);
                if let Err(index) = add_at(&mut out[start - first..][..size], &all[at..], values) {
                    let _ = failure.set(Error::IndexOutOfRange { index, size });
                }
            });
        });
        return failure.into_inner().map_or(Ok(()), Err);
    }
    let mut outcome = Ok(());
    macro_rules! write {
        ($from:ty, $to:ty, |$values:ident| $prepare:expr, $combine:expr) => {{
            let (out, mut spare) = (cast_slice_mut::<_, $to>(out), Vec::<$from>::new());
            runs.walk(0..index.layout.numel(), |[start, at, from], part| {
                let $values =
                    run(&source.elements()[from..], source_stride, part.len(), &mut spare);
                let values: &[$to] = $prepare;
                let together = if (stride, index_stride) == (1, 0) { values.len() } else { 1 };
                for (i, values) in values.chunks(together).enumerate() {
                    match indices.below(at + i * index_stride, size) {
                        Ok(index) => {
                            (out[start + i * stride + index * step..].iter_mut().zip(values))
                                .for_each(|(out, &value)| *out = $combine(*out, value))
                        }
                        Err(error) => outcome = Err(error),
                    }
                }
            });
        }};
    }
    match dtype {
        DType::F32 if add => write!(f32, f32, |values| values, |old, new| old + new),
        DType::I32 if add => write!(i32, i32, |values| values, i32::wrapping_add),
        DType::I64 if add => write!(i64, i64, |values| values, i64::wrapping_add),
        _ if source.dtype != dtype => {
            let mut halves = Vec::<u16>::new();
            write!(
                f32,
                u16,
                |values| {
                    halves.resize(values.len(), 0);
                    let _always = quantize(dtype, values, cast_slice_mut(&mut halves));
                    cast_slice(&halves)
                },
                |_, new| new
            );
        }
        _ => by_size!(dtype.type_size(), |T| write!(T, T, |values| values, |_, new| new)),
    }
    outcome
}

/// The adjoint of [`pick`]. It gives up at an index out of range, and returns that.
#[inline(never)]
fn add_at(row: &mut [f32], indices: &[i64], values: &[f32]) -> Result<(), i64> {
    for (value, &index) in values.iter().zip(indices) {
        *usize::try_from(index as u64).ok().and_then(|at| row.get_mut(at)).ok_or(index)? += value;
    }
    Ok(())
}

/// [`scatter`] of whole rows into each matrix, as into a KV cache.
fn set_rows(
    cpu: Cpu<'_>,
    [index, source]: [View<'_>; 2],
    (dtype, sizes): (DType, &[usize]),
    out: &mut [u8],
) -> Result<()> {
    let dim = sizes.len() - 2;
    let (size, width, count) = (sizes[dim], sizes[dim + 1], index.layout.sizes[dim]);
    let (row_len, indices, failure) = (dtype.bytes(width), Integers::new(index), OnceLock::new());
    let matrices = GRAIN.div_ceil(count * width).min(out.len() / (size * row_len));
    cpu.workers.for_each_chunk(out, matrices * size * row_len, |start, out| {
        for (matrix, out) in (start / (size * row_len)..).zip(out.chunks_mut(size * row_len)) {
            let [at, from] = [index, source].map(|x| x.layout.locate_in(dim, matrix));
            for row in 0..count {
                let to = match indices.below(at + row * index.layout.strides[dim], size) {
                    Ok(index) => &mut out[index * row_len..][..row_len],
                    Err(error) => return drop(failure.set(error)),
                };
                let from = source.dtype.bytes(from + row * source.layout.strides[dim]);
                let from = &source.data[from..][..source.dtype.bytes(width)];
                match dtype {
                    _ if source.dtype == dtype => to.copy_from_slice(from),
                    DType::Q8_0 => q8_0::encode(cpu.isa, cast_slice(from), cast_slice_mut(to)),
                    _ => _ = quantize(dtype, cast_slice(from), to),
                }
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Writes `index` densely as I32, once every value is known to be below `size`, if one is given.
pub(crate) fn checked_indices(index: View<'_>, size: Option<usize>, out: &mut [i32]) -> Result<()> {
    let indices = Integers::new(index);
    out.iter_mut().enumerate().try_for_each(|(i, out)| {
        let at = index.layout.locate(i);
        *out = size
            .map_or(Ok(indices.get(at) as i32), |size| indices.below(at, size).map(|i| i as i32))?;
        Ok(())
    })
}

/// Adds each element of the F32 `x` to zeros, at the place that `target` gives it.
pub(crate) fn unview(cpu: Cpu<'_>, x: View<'_>, target: &Layout, out: &mut [f32]) {
    // Threads can share the outermost dimension if each of its slices keeps to a part of `out`.
    let [merged] = coalesce([target]);
    let (count, apart) = (merged.sizes[0], merged.strides[0]);
    let is_divided = count * apart == out.len() && merged.select(0, 0).end() <= apart;
    let count = if is_divided { count } else { 1 };
    let (each, apart) = (target.numel() / count, out.len() / count);
    let runs = Runs::new([x.layout, target]);
    cpu.workers.for_each_chunk(out, rows_per_task(each.max(apart)) * apart, |first, out| {
        out.fill(0.0);
        let (slices, mut spare) = (first / apart..(first + out.len()) / apart, Vec::new());
        runs.walk(slices.start * each..slices.end * each, |[from, to], part| {
            let values = run::<f32>(&x.elements()[from..], runs.strides[0], part.len(), &mut spare);
            let out = &mut out[to - first..];
            match runs.strides[1] {
                1 => out.iter_mut().zip(values).for_each(|(out, value)| *out += value),
                stride => values.iter().enumerate().for_each(|(i, value)| out[i * stride] += value),
            }
        });
    });
}
