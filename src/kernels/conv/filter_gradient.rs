//! The gradient of a convolution's filters: a sum over places. Each lane is a filter, or a place
//! where a group has too few filters for that.

use std::ops::Range;

use super::axes::{axes, nest};
use super::product::{Terms, Tile, strip_height, tiles};
use super::staging::{Block, Demand, Staging, copy_run};
use super::{Convolution, threads_for};
use crate::kernels::runs::GRAIN;
use crate::kernels::simd::tiles::transpose;
use crate::kernels::simd::{Disjoint, MAX_LANES, Scratch, Simd, prefetch_bytes, share_out};
use crate::kernels::{Cpu, View};
use crate::layout::{Dims, Layout};
use crate::{Result, fallible};

const FEW_FILTERS: usize = 4;
/// The places of a block, if the lanes are filters and if they are places.
const MOST_PLACES: [usize; 2] = [192, 3072];
/// The most filters of a task, and about how many weights of each.
const TASK_FILTERS: usize = 96;
const TASK_WEIGHTS: usize = 576;
/// Small filters make fewer tasks than this, so their places are divided too. It does not follow
/// the number of threads, and so neither does the result.
const TASKS: usize = 16;
const LEAST_PLACES_OF_TASK: usize = 1024;

struct Job<'a, S> {
    simd: S,
    g: View<'a>,
    staging: Staging<'a>,
    /// Where each weight of a task's filter finds its input among the staged channels.
    rows: Vec<usize>,
    taps: usize,
    /// The distance between rows that have a lane for each filter.
    step: usize,
}

/// Its channels are those of the input, and its filters those of the result.
struct Task {
    channels: Range<usize>,
    filters: Range<usize>,
    blocks: Range<usize>,
}

pub(super) fn sum<S: Simd>(
    simd: S,
    cpu: Cpu<'_>,
    convolution: &Convolution,
    [x, g]: [View<'_>; 2],
    sizes: &[usize],
    out: &mut [f32],
) -> Result<()> {
    let (groups, taps) = (convolution.groups, sizes[2..].iter().product::<usize>());
    let (filters, channels, places) = (sizes[0] / groups, sizes[1], g.layout.numel() / sizes[0]);
    assert!(!convolution.transposed && out.len() == sizes[0] * channels * taps);
    let evenly = |all: usize, most: usize| all.div_ceil(all.div_ceil(most.max(1)));
    let task_channels = evenly(channels, TASK_WEIGHTS / taps);
    let task_filters = evenly(filters, TASK_FILTERS).next_multiple_of(MAX_LANES);

    let axes = axes(convolution, [x.layout, &Layout::dense(sizes), g.layout])?;
    let has_few = filters <= FEW_FILTERS;
    let demand = Demand {
        channels: task_channels,
        work: if has_few { filters * taps } else { 0 },
        most_places: MOST_PLACES[usize::from(has_few)],
    };
    let staging = Staging::new(&axes, demand)?;
    let starts = Vec::from_iter((0..task_channels).map(|at| [0, at * staging.channel_len]));
    let offsets = nest(&starts, staging.taps(&Dims::from_elem(0, axes.len()))?.into_iter())?;
    let rows = fallible::collect(offsets.into_iter().map(|[_, staged]| staged))?;
    let job = Job { simd, g, staging, rows, taps, step: task_filters | MAX_LANES };

    let (across, down) = (channels.div_ceil(task_channels), filters.div_ceil(task_filters));
    let (tasks, blocks) = (groups * down * across, job.staging.blocks());
    let parts = (TASKS / tasks).min(places / LEAST_PLACES_OF_TASK).clamp(1, blocks);
    let mut partial = Scratch::new((parts - 1) * out.len())?;
    let (len, targets) = (out.len(), [&mut *out, partial.floats()].map(Disjoint::new));
    share_out(cpu.workers, threads_for(cpu, len, places), parts * tasks, &|numbers| {
        let largest = job.staging.block(0);
        let lanes = match has_few {
            true => 2 * job.staging.span(&largest).next_multiple_of(MAX_LANES),
            false => largest.iter().map(Range::len).product::<usize>() * job.step,
        };
        let weights = job.rows.len().next_multiple_of(MAX_LANES);
        let lens =
            [job.staging.len(task_channels), lanes, job.rows.len() * job.step, MAX_LANES * weights];
        let mut scratch = Scratch::with_parts(&lens)?;
        let [staged, lanes, sums, turned] = scratch.parts(lens);
        for number in numbers {
            let (part, group) = (number / tasks, number % tasks / (down * across));
            let (channel, filter) =
                (number % across * task_channels, number / across % down * task_filters);
            let within = |all: usize, first: usize, most: usize| {
                group * all + first..group * all + all.min(first + most)
            };
            let task = Task {
                channels: within(channels, channel, task_channels),
                filters: within(filters, filter, task_filters),
                blocks: blocks * part / parts..blocks * (part + 1) / parts,
            };
            for number in task.blocks.clone() {
                let (block, is_first) = (job.staging.block(number), number == task.blocks.start);
                let input = &x.elements()[x.start(&[0, task.channels.start])..];
                let input = (input, [task.channels.len(), x.layout.strides[1]]);
                // What lies in the gaps is not multiplied here.
                job.staging.stage(simd, &job.staging.source(&block)?, input, (staged, false));
                let add = if has_few { Job::add_by_dots } else { Job::add_by_tiles };
                add(&job, &task, &block, [staged, lanes, sums], !is_first)?;
            }

            let (target, start) = (targets[part.min(1)], part.saturating_sub(1) * len);
            let count = task.channels.len() * taps;
            for (done, filter) in task.filters.clone().enumerate() {
                if done % MAX_LANES == 0 {
                    let row = |weight: usize| &sums[weight * job.step + done..];
                    transpose(
                        simd,
                        row,
                        [count, MAX_LANES.min(task.filters.len() - done)],
                        turned,
                        weights,
                    );
                }
                // SAFETY: no two tasks of a part have the same filter and channel.
                let to =
                    unsafe { target.slice(start + (filter * channels + channel) * taps, count) };
                to.copy_from_slice(&turned[done % MAX_LANES * weights..][..count]);
            }
        }
        Ok(())
    })?;
    if parts > 1 {
        let partial = &*partial.floats();
        cpu.workers.for_each_chunk(out, GRAIN / parts, |start, out| {
            for part in partial.chunks(len) {
                out.iter_mut().zip(&part[start..]).for_each(|(sum, term)| *sum += term);
            }
        });
    }
    Ok(())
}

impl<S: Simd> Job<'_, S> {
    /// Writes the sums over `block`, or adds them, to a row of `sums` for each weight.
    fn add_by_tiles(
        &self,
        task: &Task,
        block: &Block,
        [staged, lanes, sums]: [&mut [f32]; 3],
        accumulate: bool,
    ) -> Result<()> {
        let (step, vectors) = (self.step, task.filters.len().div_ceil(S::LANES));
        let terms = &self.turn(block, task.filters.clone(), lanes)?;
        let (mut row, end) = (0, task.channels.len() * self.taps);
        while row < end {
            let rows = &self.rows[row..][..strip_height::<S>(end - row, vectors)];
            for [vector, vectors] in tiles::<S>(rows.len(), vectors) {
                let column = vector * S::LANES;
                let (b, out) = (&lanes[column..], &mut sums[row * step + column..]);
                Tile { a: staged, rows, b, vectors, terms, accumulate, ahead: (b.as_ptr(), 0) }
                    .write(self.simd, out, step);
            }
            row += rows.len();
        }
        Ok(())
    }

    /// The same, for gradients that are staged like the places.
    fn add_by_dots(
        &self,
        task: &Task,
        block: &Block,
        [staged, lanes, sums]: [&mut [f32]; 3],
        accumulate: bool,
    ) -> Result<()> {
        let Self { simd, g, ref staging, step, .. } = *self;
        let runs = staging.results(block, &Dims::from_elem(0, block.len()))?;
        let len = staging.span(block).next_multiple_of(S::LANES);
        let (is_place, gradients) = lanes[..2 * len].split_at_mut(len);
        simd.run(
            #[inline(always)]
            || {
                is_place.fill(0.0);
                gradients.fill(0.0);
                runs.iter().for_each(|run| is_place[run.staged..][..run.len].fill(1.0));
                for (column, filter) in task.filters.clone().enumerate() {
                    for run in &runs {
                        let from = &g.elements()[g.start(&[0, filter]) + run.stored..];
                        copy_run(
                            from,
                            staging.result_step(),
                            &mut gradients[run.staged..][..run.len],
                        );
                    }
                    let rows = &self.rows[..task.channels.len() * self.taps];
                    for (rows, sums) in rows.chunks(4).zip(sums.chunks_mut(4 * step)) {
                        let inputs = [0, 1, 2, 3].map(|at| &staged[rows[at.min(rows.len() - 1)]..]);
                        let dots = masked_dots(simd, inputs, gradients, is_place);
                        for (sums, dot) in sums.chunks_mut(step).zip(dots).take(rows.len()) {
                            sums[column] = if accumulate { sums[column] + dot } else { dot };
                        }
                    }
                }
            },
        );
        Ok(())
    }

    /// Gives each place of `block` a row of `lanes`, with its gradient for each of `filters`.
    fn turn(&self, block: &Block, filters: Range<usize>, lanes: &mut [f32]) -> Result<Terms> {
        let (g, apart) = (self.g, self.staging.result_step());
        let data: &[f32] = &g.elements()[g.start(&[0, filters.start])..];
        let mut runs = self.staging.results(block, &Dims::from_elem(0, block.len()))?;
        let places = runs.iter().flat_map(|run| run.staged..run.staged + run.len);
        let terms = places.enumerate().map(|(at, staged)| [staged, at * self.step]).collect();
        runs.dedup_by(|next, run| {
            let continues = next.stored == run.stored + run.len * apart;
            run.len += if continues { next.len } else { 0 };
            continues
        });
        let mut done = 0;
        for run in runs {
            let row = |filter: usize| &data[filter * g.layout.strides[1] + run.stored..];
            let to = &mut lanes[done * self.step..];
            if apart == 1 {
                (0..filters.len())
                    .for_each(|filter| prefetch_bytes(row(filter).as_ptr(), 4 * run.len));
                transpose(self.simd, row, [filters.len(), run.len], to, self.step);
            } else {
                for (place, to) in to.chunks_mut(self.step).take(run.len).enumerate() {
                    let last = filters.len() - 1;
                    for (filter, to) in
                        to[..filters.len().next_multiple_of(S::LANES)].iter_mut().enumerate()
                    {
                        *to = row(filter.min(last))[place * apart];
                    }
                }
            }
            done += run.len;
        }
        Ok(Terms::new(terms))
    }
}

/// The product of each of `inputs` with `factors`, over the elements where `mask` is positive. A
/// factor of zero would not hide an infinite input.
#[inline(always)]
fn masked_dots<S: Simd>(simd: S, inputs: [&[f32]; 4], factors: &[f32], mask: &[f32]) -> [f32; 4] {
    let (len, zero) = (factors.len(), simd.zero());
    assert!(len.is_multiple_of(S::LANES) && inputs.iter().all(|input| input.len() >= len));
    let mut sums = [zero; 4];
    let pairs = factors.chunks_exact(S::LANES).zip(mask.chunks_exact(S::LANES));
    for (vector, (factors, mask)) in pairs.enumerate() {
        let (factors, mask) = (simd.read(factors), simd.read(mask));
        for (sum, input) in sums.iter_mut().zip(inputs) {
            // SAFETY: each input is as long as `factors`.
            let values = unsafe { simd.load(input.as_ptr().add(vector * S::LANES)) };
            *sum = simd.fma(factors, simd.if_less(zero, mask, values, zero), *sum);
        }
    }
    simd.sums(sums)
}
