//! Pooling along one dimension.

use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};

use super::runs::rows_per_task;
use super::{Cpu, Isa, View};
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

    /// The sliding windows that have no padding and do not reach past the end.
    fn whole(&self) -> Range<usize> {
        let Some(Sliding { span, stride, padding, .. }) = self.sliding else { return 0..0 };
        let room = (self.size + padding).checked_sub(span);
        padding.div_ceil(stride)..room.map_or(0, |room| self.count.min(room / stride + 1))
    }
}

/// Along the middle of the contiguous F32 or I64 `[outer, _, inner]`. No window is empty.
pub(crate) fn pool(cpu: Cpu<'_>, pooling: Pooling, windows: Windows, x: View<'_>, out: &mut [u8]) {
    match x.dtype {
        DType::F32 => pool_as::<f32>(cpu, pooling, windows, x, out, |sum, term| sum + term),
        _ => {
            pool_as(Cpu { isa: Isa::PORTABLE, ..cpu }, pooling, windows, x, out, i64::wrapping_add)
        }
    }
}

fn pool_as<T: Pod + PartialOrd + Send + Sync>(
    cpu: Cpu<'_>,
    pooling: Pooling,
    windows: Windows,
    x: View<'_>,
    out: &mut [u8],
    add: impl Fn(T, T) -> T + Copy + Sync,
) {
    let (inner, values) = (x.layout.sizes[2], x.dense::<T>());
    let beats = |new: T, best: T| (new > best) | new.partial_cmp(&new).is_none();
    match pooling {
        Pooling::Sum => {
            let step = |sum, term| (add(sum, term), false);
            fold_windows(cpu, windows, inner, values, cast_slice_mut(out), step, |sum, _| sum);
        }
        Pooling::Max | Pooling::ArgMax => {
            let step = |best, new| (if beats(new, best) { new } else { best }, beats(new, best));
            if pooling == Pooling::Max {
                fold_windows(cpu, windows, inner, values, cast_slice_mut(out), step, |best, _| {
                    best
                });
            } else {
                let place = |_, place| place as i64;
                fold_windows(cpu, windows, inner, values, cast_slice_mut(out), step, place);
            }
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
                            let row = &values[(outer * windows.count + number) * inner..][..inner];
                            for place in windows.places(number) {
                                let sums = out[place * inner..].iter_mut();
                                sums.zip(row).for_each(|(sum, &term)| *sum = add(*sum, term));
                            }
                        }
                    }
                },
            );
        }
    }
}

/// Fills `[outer, windows, inner]`. `step` takes in an element of a window and says whether it is
/// chosen, and `finish` gets what they come to and the place of the last that was.
fn fold_windows<T: Copy + Sync, U: Send>(
    cpu: Cpu<'_>,
    windows: Windows,
    inner: usize,
    values: &[T],
    out: &mut [U],
    step: impl Fn(T, T) -> (T, bool) + Copy + Sync,
    finish: impl Fn(T, usize) -> U + Copy + Sync,
) {
    let (stride, dilation) = windows.sliding.map_or((0, 1), |each| (each.stride, each.dilation));
    let whole = if inner == 1 { windows.whole() } else { 0..0 };
    let rows = rows_per_task(inner * windows.places(0).len());
    cpu.workers.for_each_chunk(out, rows * inner, |start, mut out| {
        let (mut outer, mut number) =
            (start / inner / windows.count, start / inner % windows.count);
        cpu.isa.vectorize(
            #[inline(always)]
            || {
                while !out.is_empty() {
                    // The lanes are windows where those are alike, and otherwise one window's columns.
                    let (count, lane_places) = match whole.contains(&number) {
                        true => (out.len().min(whole.end - number), stride),
                        false => (1, 0),
                    };
                    let mut places = windows.places(number);
                    let (len, first) = (places.len(), places.next().unwrap_or(0));
                    let lanes = Lanes {
                        data: &values[(outer * windows.size + first) * inner..],
                        len,
                        element_step: dilation * inner,
                        first,
                        dilation,
                        lane_places,
                    };
                    let part;
                    (part, out) = std::mem::take(&mut out).split_at_mut(count * inner);
                    match (lane_places.max(1), part.len()) {
                        (1, 16..) => lanes.fold::<16, U>(1, part, step, finish),
                        (2, 16..) => lanes.fold::<16, U>(2, part, step, finish),
                        (apart, 4..) => lanes.fold::<4, U>(apart, part, step, finish),
                        (apart, _) => lanes.fold::<1, U>(apart, part, step, finish),
                    }
                    number += count;
                    if number == windows.count {
                        (outer, number) = (outer + 1, 0);
                    }
                }
            },
        );
    });
}

/// Windows of `len` elements that lie evenly apart.
struct Lanes<'a, T> {
    data: &'a [T],
    len: usize,
    element_step: usize,
    /// Element `i` of lane `j` has the place `first + i * dilation + j * lane_places`.
    first: usize,
    dilation: usize,
    lane_places: usize,
}

impl<T: Copy> Lanes<'_, T> {
    /// `N` lanes at a time, of which the last overlap those before them.
    #[inline(always)]
    fn fold<const N: usize, U>(
        &self,
        apart: usize,
        out: &mut [U],
        step: impl Fn(T, T) -> (T, bool),
        finish: impl Fn(T, usize) -> U,
    ) {
        let last = out.len() - N;
        for start in (0..out.len()).step_by(N).map(|start| start.min(last)) {
            let row = |at: usize| {
                &self.data[at * self.element_step + start * apart..][..(N - 1) * apart + 1]
            };
            let (mut totals, mut chosen) = ([self.data[0]; N], [0; N]);
            let values = row(0);
            (0..N).for_each(|lane| totals[lane] = values[lane * apart]);
            for at in 1..self.len {
                let (values, place) = (row(at), at * self.dilation);
                for lane in 0..N {
                    let (total, is_chosen) = step(totals[lane], values[lane * apart]);
                    (totals[lane], chosen[lane]) =
                        (total, if is_chosen { place } else { chosen[lane] });
                }
            }
            for (lane, out) in out[start..][..N].iter_mut().enumerate() {
                *out = finish(
                    totals[lane],
                    self.first + chosen[lane] + (start + lane) * self.lane_places,
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::cpu::Workers;
    use crate::kernels::simd::testing::rng;
    use crate::layout::Layout;

    #[test]
    fn each_window_gives_its_plain_sum_and_its_first_maximum() {
        let workers = Workers::new(2);
        for seed in 0..400 {
            let rng = &mut rng(seed);
            let [kernel, stride, dilation] = [4, 4, 2].map(|most| rng.random_range(1..=most));
            let (span, padding) = ((kernel - 1) * dilation + 1, rng.random_range(0..=kernel / 2));
            let size: usize = span + rng.random_range(0..90);
            let sliding =
                rng.random_bool(0.8).then_some(Sliding { span, stride, padding, dilation });
            let windows =
                Windows { size, count: (size + 2 * padding - span) / stride + 1, sliding };
            let inner = if rng.random_bool(0.5) { 1 } else { rng.random_range(2..40) };
            let outer = if seed % 20 == 0 { 700 / inner } else { 2 };
            let layout = &Layout::dense(&[outer, size, inner]);
            let value = |_| match rng.random_range(0..40u8) {
                0 => f32::NAN,
                1..4 => f32::NEG_INFINITY,
                other => f32::from(other % 7) - 3.0,
            };
            let values = Vec::from_iter((0..layout.numel()).map(value));
            let x = View { data: bytemuck::cast_slice(&values), dtype: DType::F32, layout };
            let (cpu, len) =
                (Cpu { isa: Isa::best(), workers: &workers }, outer * windows.count * inner);
            let (mut sums, mut maxima, mut places) =
                (vec![0f32; len], vec![0f32; len], vec![0i64; len]);
            pool(cpu, Pooling::Sum, windows, x, cast_slice_mut(&mut sums));
            pool(cpu, Pooling::Max, windows, x, cast_slice_mut(&mut maxima));
            pool(cpu, Pooling::ArgMax, windows, x, cast_slice_mut(&mut places));
            for at in 0..len {
                let (row, window) =
                    (at / inner / windows.count, windows.places(at / inner % windows.count));
                let value =
                    |place: usize| f64::from(values[(row * size + place) * inner + at % inner]);
                let pick = |best, new| {
                    if value(new) > value(best) || value(new).is_nan() { new } else { best }
                };
                let best = window.clone().reduce(pick).unwrap();
                let same =
                    |got: f32, want: f64| f64::from(got) == want || got.is_nan() && want.is_nan();
                assert!(same(sums[at], window.map(value).sum()), "seed {seed}");
                assert!(same(maxima[at], value(best)) && places[at] == best as i64, "seed {seed}");
            }
        }
    }
}
