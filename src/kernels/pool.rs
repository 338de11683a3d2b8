//! Pooling along one dimension.

use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};

use super::runs::rows_per_task;
use super::{Cpu, View};
use crate::DType;

/// Where the windows lie along a dimension.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Windows {
    /// The size of the dimension.
    pub size: usize,
    pub count: usize,
    /// If there is none, the windows share the dimension evenly, and overlap where they must.
    pub sliding: Option<Sliding>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sliding {
    /// From a window's first element to its last.
    pub span: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pooling {
    Sum,
    /// The adjoint of the sum: adds each window's value to all of its places.
    Spread,
    /// The largest value, or NaN.
    Max,
    /// The I64 place of the first largest value, or else of the last NaN, as in PyTorch.
    ArgMax,
}

impl Windows {
    /// The places of window `number` that are not padding.
    #[inline(always)]
    pub fn places(&self, number: usize) -> std::iter::StepBy<Range<usize>> {
        let Some(Sliding { span, stride, padding, dilation }) = self.sliding else {
            let edge = |number: usize| number as u128 * self.size as u128;
            let count = self.count as u128;
            let (start, end) = (edge(number) / count, edge(number + 1).div_ceil(count));
            return (start as usize..end as usize).step_by(1);
        };
        let start = number * stride;
        let first = match start.checked_sub(padding) {
            Some(first) => first,
            None => (padding - start).next_multiple_of(dilation) - (padding - start),
        };
        (first..(start + span).saturating_sub(padding).min(self.size)).step_by(dilation)
    }
}

/// Along the middle of the contiguous F32 or I64 `[outer, _, inner]`. No window is empty.
pub(crate) fn pool(cpu: Cpu<'_>, pooling: Pooling, windows: Windows, x: View<'_>, out: &mut [u8]) {
    match x.dtype {
        DType::F32 => pool_as::<f32>(cpu, pooling, windows, x, out, |sum, term| *sum += term),
        _ => {
            pool_as::<i64>(cpu, pooling, windows, x, out, |sum, term| *sum = sum.wrapping_add(term))
        }
    }
}

fn pool_as<T: Pod + PartialOrd + Send + Sync>(
    cpu: Cpu<'_>,
    pooling: Pooling,
    windows: Windows,
    x: View<'_>,
    out: &mut [u8],
    add: impl Fn(&mut T, T) + Sync,
) {
    let (len, inner, values) = (x.layout.sizes[1], x.layout.sizes[2], x.dense::<T>());
    let row = |outer: usize, place: usize| &values[(outer * len + place) * inner..][..inner];
    let beats = |new: T, best: T| new > best || new.partial_cmp(&new).is_none();
    match pooling {
        Pooling::Sum => {
            for_each_window(cpu, windows, inner, cast_slice_mut(out), |outer, number, out| {
                out.fill(T::zeroed());
                for place in windows.places(number) {
                    out.iter_mut().zip(row(outer, place)).for_each(|(sum, &term)| add(sum, term));
                }
            })
        }
        Pooling::Max => {
            for_each_window(cpu, windows, inner, cast_slice_mut(out), |outer, number, out| {
                for (at, place) in windows.places(number).enumerate() {
                    for (best, &new) in out.iter_mut().zip(row(outer, place)) {
                        *best = if at == 0 || beats(new, *best) { new } else { *best };
                    }
                }
            })
        }
        Pooling::ArgMax => {
            for_each_window(cpu, windows, inner, cast_slice_mut(out), |outer, number, out| {
                for (column, out) in out.iter_mut().enumerate() {
                    let value = |place: usize| row(outer, place)[column];
                    let pick = |best, new| if beats(value(new), value(best)) { new } else { best };
                    *out = windows.places(number).reduce(pick).unwrap_or(0) as i64;
                }
            })
        }
        Pooling::Spread => {
            let plane = windows.size * inner;
            cpu.workers.for_each_chunk(
                cast_slice_mut(out),
                rows_per_task(plane) * plane,
                |start, out| {
                    out.fill(T::zeroed());
                    for (outer, out) in (start / plane..).zip(out.chunks_mut(plane)) {
                        for number in 0..windows.count {
                            for place in windows.places(number) {
                                let sums = out[place * inner..].iter_mut();
                                sums.zip(row(outer, number))
                                    .for_each(|(sum, &term)| add(sum, term));
                            }
                        }
                    }
                },
            );
        }
    }
}

/// Calls `body(outer, window, row)` for each row of `out`, which is `[outer, windows, inner]`.
fn for_each_window<T: Send>(
    cpu: Cpu<'_>,
    windows: Windows,
    inner: usize,
    out: &mut [T],
    body: impl Fn(usize, usize, &mut [T]) + Sync,
) {
    let rows = rows_per_task(inner * windows.places(0).len());
    cpu.workers.for_each_chunk(out, rows * inner, |start, out| {
        let (mut outer, mut number) =
            (start / inner / windows.count, start / inner % windows.count);
        for out in out.chunks_mut(inner) {
            body(outer, number, out);
            (outer, number) =
                if number + 1 < windows.count { (outer, number + 1) } else { (outer + 1, 0) };
        }
    });
}
