//! Convolution as a matrix product whose windows are gathered a panel at a time, in the cache.

use smallvec::SmallVec;

use super::runs::rows_per_task;
use super::simd::tiles::{Product, Rows};
use super::simd::{Disjoint, Element, Scratch, Simd, share_out, with_simd};
use super::{Cpu, View};
use crate::Result;
use crate::layout::{Layout, coalesce};

/// The places of the output that a task computes, which is the width of a panel.
const PLACES: usize = 48;
/// The elements of a window in one panel, which then takes 24 KiB.
const DEPTH: usize = 128;
/// The most output channels of a task.
const CHANNELS: usize = 128;
/// The floats that are copied together.
const VECTOR: usize = 16;
/// Less work than this, in multiply-adds, is not worth another thread.
const SMALL_JOB: usize = 1 << 16;

/// Places of the output whose windows lie evenly apart in the input.
struct Segment {
    from: usize,
    to: usize,
    len: usize,
}

/// All are F32. `windows` is `[batch, channels, kernel.., outputs..]`, `filters` a contiguous
/// `[groups, filters, depth]`, and `bias` a contiguous vector.
pub(crate) fn convolve(
    cpu: Cpu<'_>,
    [windows, filters]: [View<'_>; 2],
    bias: Option<&[f32]>,
    out: &mut [f32],
) -> Result<()> {
    with_simd!(cpu.isa, |simd| convolve_with(simd, cpu, windows, filters, bias, out))
}

fn convolve_with<S: Simd>(
    simd: S,
    cpu: Cpu<'_>,
    windows: View<'_>,
    filters: View<'_>,
    bias: Option<&[f32]>,
    out: &mut [f32],
) -> Result<()> {
    let (layout, data, weights) =
        (windows.layout, windows.elements::<f32>(), filters.dense::<f32>());
    let [groups, per_group, depth] = [0, 1, 2].map(|dim| filters.layout.sizes[dim]);
    let part = |dims: std::ops::Range<usize>| Layout {
        sizes: layout.sizes[dims.clone()].into(),
        strides: layout.strides[dims].into(),
        offset: 0,
    };
    let middle = layout.rank() / 2 + 1;
    let (window, [outputs]) = (part(1..middle), coalesce([&part(middle..layout.rank())]));
    let taps = crate::fallible::collect((0..depth).map(|tap| window.locate(tap)))?;
    let (places, stride) = (outputs.numel(), outputs.strides[outputs.rank() - 1]);
    let (tiles, blocks) = (places.div_ceil(PLACES), per_group.div_ceil(CHANNELS));
    let threads =
        if out.len().saturating_mul(depth) < SMALL_JOB { 1 } else { cpu.workers.threads() };

    let window_start = |image: usize, group: usize| {
        layout.offset + image * layout.strides[0] + window.locate(group * depth)
    };
    let (last, width) = (outputs.rank() - 1, outputs.sizes[outputs.rank() - 1]);
    if per_group == 1 && stride == 1 && width >= S::LANES {
        // One filter would not repay a panel, so a depthwise convolution reads in place.
        cpu.workers.for_each_chunk(out, rows_per_task(places) * places, |start, out| {
            for (plane, out) in (start / places..).zip(out.chunks_mut(places)) {
                let (image, group) = (plane / groups, plane % groups);
                let data = &data[window_start(image, group)..];
                let filter = &weights[group * depth..][..depth];
                let bias = bias.map_or(0.0, |bias| bias[group]);
                for (row, out) in out.chunks_mut(width).enumerate() {
                    simd.run(
                        #[inline(always)]
                        || {
                            filter_row(
                                simd,
                                &data[outputs.locate_in(last, row)..],
                                &taps,
                                filter,
                                bias,
                                out,
                            )
                        },
                    );
                }
            }
        });
        return Ok(());
    }

    let out = Disjoint::new(out);
    share_out(cpu.workers, threads, layout.sizes[0] * groups * blocks * tiles, &|tasks| {
        let lens = [(DEPTH + 1) * PLACES, CHANNELS * PLACES];
        let mut scratch = Scratch::with_parts(&lens)?;
        let [panel, sums] = scratch.parts(lens);
        for task in tasks {
            let (first_place, rest) = (task % tiles * PLACES, task / tiles);
            let (first_filter, rest) = (rest % blocks * CHANNELS, rest / blocks);
            let (group, image) = (rest % groups, rest / groups);
            let (len, rows) =
                (PLACES.min(places - first_place), CHANNELS.min(per_group - first_filter));
            let start = window_start(image, group);
            let segments = segments(&outputs, first_place, len);
            let channel = group * per_group + first_filter;
            for (done, taps) in (0..).step_by(DEPTH).zip(taps.chunks(DEPTH)) {
                simd.run(
                    #[inline(always)]
                    || gather(&data[start..], taps, &segments, stride, panel),
                );
                let a = Rows::new(&weights[channel * depth + done..], depth).matrix();
                let (b, vectors) = (Rows::new(&*panel, PLACES), len.div_ceil(S::LANES));
                Product { a, b, rows, depth: taps.len(), vectors, accumulate: done > 0, ahead: 0 }
                    .write(simd, sums, PLACES);
            }
            simd.run(
                #[inline(always)]
                || {
                    for (channel, sums) in (channel..channel + rows).zip(sums.chunks(PLACES)) {
                        let at = (image * groups * per_group + channel) * places + first_place;
                        // SAFETY: no two tasks have the same image, channel and place.
                        let out = unsafe { out.slice(at, len) };
                        let bias = bias.map_or(0.0, |bias| bias[channel]);
                        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum + bias);
                    }
                },
            );
        }
        Ok(())
    })
}

/// Four vectors at a time, which share each weight. The last ones overlap those before them.
#[inline(always)]
fn filter_row<S: Simd>(
    simd: S,
    data: &[f32],
    taps: &[usize],
    filter: &[f32],
    bias: f32,
    out: &mut [f32],
) {
    let last = out.len().checked_sub(S::LANES).expect("a row holds a vector");
    for first in (0..out.len()).step_by(4 * S::LANES) {
        let start = |i: usize| last.min(first + i * S::LANES);
        let mut sums = [simd.splat(bias); 4];
        for (&tap, &weight) in taps.iter().zip(filter) {
            let (row, weight) = (&data[tap..][..out.len()], simd.splat(weight));
            for (i, sum) in sums.iter_mut().enumerate() {
                // SAFETY: `row` is as long as `out`, and no vector starts after `last`.
                let values = unsafe { f32::load(simd, row.as_ptr().add(start(i))) };
                *sum = simd.fma(weight, values, *sum);
            }
        }
        for (i, sum) in sums.into_iter().enumerate() {
            // SAFETY: no vector starts after `last`.
            unsafe { simd.store(out.as_mut_ptr().add(start(i)), sum) };
        }
    }
}

/// Cuts `len` places from `first` at the ends of the rows of `outputs`.
fn segments(outputs: &Layout, first: usize, len: usize) -> SmallVec<[Segment; 8]> {
    let (width, mut segments, mut to) = (outputs.sizes[outputs.rank() - 1], SmallVec::new(), 0);
    while to < len {
        let part = (width - (first + to) % width).min(len - to);
        segments.push(Segment { from: outputs.locate(first + to), to, len: part });
        to += part;
    }
    segments
}

/// Fills a row of `panel` for each tap. Whole vectors are copied where `data` has them: what
/// spills over is overwritten by the next segment or row, or lies in the panel's spare row.
#[inline(always)]
fn gather(data: &[f32], taps: &[usize], segments: &[Segment], stride: usize, panel: &mut [f32]) {
    for (row, tap) in taps.iter().enumerate() {
        for segment in segments {
            let mut done = 0;
            while done < segment.len {
                let from = &data[tap + segment.from + done * stride..];
                let to = &mut panel[row * PLACES + segment.to + done..][..VECTOR];
                match (stride, from.first_chunk::<{ 2 * VECTOR }>()) {
                    (1, Some(from)) => to.copy_from_slice(&from[..VECTOR]),
                    (2, Some(from)) => {
                        to.copy_from_slice(&std::array::from_fn::<_, VECTOR, _>(|i| from[2 * i]));
                    }
                    _ => (0..VECTOR.min(segment.len - done)).for_each(|i| to[i] = from[i * stride]),
                }
                done += VECTOR;
            }
        }
    }
}
