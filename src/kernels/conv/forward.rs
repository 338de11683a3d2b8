//! A convolution or its transpose. Each lane is a place, and each row of a tile a filter.

use super::axes::{axes, indices, nest};
use super::product::{TALLEST, Terms, Tile, strip_height, tiles};
use super::staging::{Demand, Run, Source, Staging, copy_run};
use super::{ConvolveArgs, threads_for};
use crate::kernels::Cpu;
use crate::kernels::simd::{Disjoint, MAX_LANES, Scratch, Simd, prefetch_bytes, share_out};
use crate::layout::{Dims, Layout};
use crate::{Result, fallible};

const MOST_PLACES: usize = 768;
/// The filters of a task: whole strips of every height.
const TASK_FILTERS: usize = 24;
/// About how many terms are summed in registers. Longer sums would lose precision.
const CHUNK_TERMS: usize = 288;

/// The elements of the output that the same taps reach.
struct Phase {
    index: Dims,
    /// For a whole chunk of channels, and for the last.
    terms: [Terms; 2],
    chunk: usize,
}

/// The block that a thread is at.
#[derive(Default)]
struct Places {
    source: Source,
    /// Those of each phase.
    results: Vec<Vec<Run>>,
    vectors: usize,
}

struct Job<'a, S> {
    simd: S,
    cpu: Cpu<'a>,
    args: &'a ConvolveArgs<'a>,
    staging: Staging<'a>,
    phases: Vec<Phase>,
    /// Of one group.
    channels: usize,
    filters: usize,
    /// The distances between the weights of groups, of filters and of channels.
    weight_steps: [usize; 3],
    out: Disjoint<'a>,
    /// The distance between channels of the output.
    out_step: usize,
}

pub(super) fn convolve<S: Simd>(
    simd: S,
    cpu: Cpu<'_>,
    args: &ConvolveArgs<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (x, w, output) = (args.x.layout, args.filters.layout, Layout::dense(args.sizes));
    assert_eq!(out.len(), output.numel());
    let groups = args.convolution.groups;
    let (channels, filters) = (x.sizes[1] / groups, args.sizes[1] / groups);
    let weight_steps = match args.convolution.transposed {
        true => [channels * w.strides[0], w.strides[1], w.strides[0]],
        false => [filters * w.strides[0], w.strides[0], w.strides[1]],
    };
    let (axes, taps) =
        (axes(args.convolution, [x, w, &output])?, w.sizes[2..].iter().product::<usize>());
    let demand = Demand { channels, work: filters * taps, most_places: MOST_PLACES };
    let staging = Staging::new(&axes, demand)?;
    let phases = phases(&staging, channels, weight_steps[2])?;
    let threads = threads_for(cpu, out.len(), channels * taps);
    let (out, out_step) = (Disjoint::new(out), output.strides[1]);
    let job =
        Job { simd, cpu, args, staging, phases, channels, filters, weight_steps, out, out_step };
    let tasks = job.staging.blocks() * groups * filters.div_ceil(TASK_FILTERS);
    share_out(cpu.workers, threads, tasks, &|tasks| job.run(tasks))
}

fn phases(staging: &Staging<'_>, channels: usize, weight_step: usize) -> Result<Vec<Phase>> {
    let counts = Dims::from_iter(staging.axes.iter().map(|axis| axis.phases));
    let all = Layout::dense(&counts);
    let mut phases = fallible::with_capacity(all.numel())?;
    for index in indices(&all) {
        let taps = staging.taps(&index)?;
        let chunks = channels.div_ceil((CHUNK_TERMS / taps.len().max(1)).max(1));
        let chunk = channels.div_ceil(chunks);
        let terms = |channels: usize| {
            let starts = (0..channels).map(|at| [at * weight_step, at * staging.channel_len]);
            nest(&Vec::from_iter(starts), taps.iter().copied()).map(Terms::new)
        };
        phases.push(Phase {
            index,
            terms: [terms(chunk)?, terms((channels - 1) % chunk + 1)?],
            chunk,
        });
    }
    Ok(phases)
}

impl<S: Simd> Job<'_, S> {
    /// Tasks that follow each other mostly share what is staged.
    fn run(&self, tasks: &mut dyn Iterator<Item = usize>) -> Result<()> {
        let Self { simd, args, ref staging, channels, filters, .. } = *self;
        let (groups, parts) = (args.convolution.groups, filters.div_ceil(TASK_FILTERS));
        let step = staging.span(&staging.block(0)).next_multiple_of(MAX_LANES) | MAX_LANES;
        let lens = [staging.len(channels), TALLEST * step];
        let mut scratch = Scratch::with_parts(&lens)?;
        let [staged, sums] = scratch.parts(lens);
        let (mut places, mut before) = (Places::default(), None);
        for task in tasks {
            let (block, group) = (task / parts / groups, task / parts % groups);
            if before.is_none_or(|(other, _)| other != block) {
                places = self.places(block)?;
            }
            if before != Some((block, group)) {
                let x = (
                    &args.x.elements()[args.x.start(&[0, group * channels])..],
                    [channels, args.x.layout.strides[1]],
                );
                staging.stage(simd, &places.source, x, (staged, before.is_none()));
            }
            before = Some((block, group));
            let mut filter = task % parts * TASK_FILTERS;
            let end = filters.min(filter + TASK_FILTERS);
            while filter < end {
                let height = strip_height::<S>(end - filter, places.vectors);
                for (phase, runs) in self.phases.iter().zip(&places.results) {
                    let strip = Strip { group, filter, height, vectors: places.vectors, runs };
                    self.multiply(&strip, phase, staged, sums, step);
                    self.store(&strip, sums, step);
                }
                filter += height;
            }
        }
        Ok(())
    }

    fn places(&self, block: usize) -> Result<Places> {
        let block = self.staging.block(block);
        let mut results = fallible::with_capacity(self.phases.len())?;
        for phase in &self.phases {
            results.push(self.staging.results(&block, &phase.index)?);
        }
        let vectors = self.staging.span(&block).div_ceil(S::LANES);
        Ok(Places { source: self.staging.source(&block)?, results, vectors })
    }

    fn multiply(
        &self,
        strip: &Strip<'_>,
        phase: &Phase,
        staged: &[f32],
        sums: &mut [f32],
        step: usize,
    ) {
        let &Strip { group, filter, height, vectors, .. } = strip;
        let ([group_step, filter_step, channel_step], w) = (self.weight_steps, self.args.filters);
        let weights =
            &w.elements::<f32>()[w.layout.offset + group * group_step + filter * filter_step..];
        let rows: [usize; TALLEST] = std::array::from_fn(|row| row * filter_step);
        // The next strip's weights arrive while this one is multiplied, if they lie together.
        let passes = vectors.div_ceil(if height == TALLEST { 3 } else { 4 });
        let pace = if filter_step > channel_step { (4 * height).div_ceil(passes) } else { 0 };
        let mut ahead = weights.as_ptr().wrapping_add(height * filter_step);
        for first in (0..self.channels).step_by(phase.chunk) {
            let is_last = first + phase.chunk >= self.channels;
            let (a, terms) = (&weights[first * channel_step..], &phase.terms[usize::from(is_last)]);
            for [vector, vectors] in tiles::<S>(height, vectors) {
                let column = vector * S::LANES;
                if is_last {
                    self.prefetch_results(strip, column, vectors * S::LANES);
                }
                let b = &staged[first * self.staging.channel_len + column..];
                let (rows, accumulate) = (&rows[..height], first > 0);
                Tile { a, rows, b, vectors, terms, accumulate, ahead: (ahead, pace) }.write(
                    self.simd,
                    &mut sums[column..],
                    step,
                );
                ahead = ahead.wrapping_byte_add(terms.len() * pace);
            }
        }
    }

    /// Asks for about `len` elements of the output and the residual, from a staged place on.
    fn prefetch_results(&self, strip: &Strip<'_>, staged: usize, len: usize) {
        let before = strip.runs.partition_point(|run| run.staged <= staged);
        let Some(run) = strip.runs[..before].last() else { return };
        let step = self.staging.result_step();
        if step > 2 {
            return;
        }
        for channel in self.channels_of(strip) {
            let at = channel * self.out_step + run.stored + (staged - run.staged) * step;
            self.out.prefetch(at, len * step);
            if let Some(residual) = self.args.residual {
                prefetch_bytes(residual.as_ptr().wrapping_add(at), 4 * len * step);
            }
        }
    }

    fn channels_of(&self, strip: &Strip<'_>) -> std::ops::Range<usize> {
        let first = strip.group * self.filters + strip.filter;
        first..first + strip.height
    }

    /// Applies what follows the product, and writes the result.
    fn store(&self, strip: &Strip<'_>, sums: &mut [f32], step: usize) {
        let (simd, out_step) = (self.simd, self.staging.result_step());
        let ConvolveArgs { bias, scale, shift, residual, activation, .. } = *self.args;
        simd.run(
            #[inline(always)]
            || {
                for (channel, sums) in self.channels_of(strip).zip(sums.chunks_mut(step)) {
                    let (sums, start) =
                        (&mut sums[..strip.vectors * S::LANES], channel * self.out_step);
                    if bias.or(scale).or(shift).is_some() {
                        let own = |all: Option<&[f32]>, none| all.map_or(none, |all| all[channel]);
                        let (bias, scale) =
                            (simd.splat(own(bias, 0.0)), simd.splat(own(scale, 1.0)));
                        let shift = simd.splat(own(shift, 0.0));
                        for sums in sums.chunks_exact_mut(S::LANES) {
                            simd.write(
                                sums,
                                simd.fma(simd.add(simd.read(sums), bias), scale, shift),
                            );
                        }
                    }
                    if let Some(residual) = residual {
                        for run in strip.runs {
                            let sums = &mut sums[run.staged..][..run.len];
                            add_run(simd, sums, &residual[start + run.stored..], out_step);
                        }
                    }
                    if let Some(activation) = activation {
                        activation(self.cpu.isa, sums);
                    }
                    for run in strip.runs {
                        let (sums, at) = (&sums[run.staged..][..run.len], start + run.stored);
                        // SAFETY: no two tasks have the same channel and place.
                        let own = |at: usize, len: usize| unsafe { self.out.slice(at, len) };
                        if out_step == 1 {
                            copy_run(sums, 1, own(at, run.len));
                        } else {
                            for (place, &sum) in sums.iter().enumerate() {
                                own(at + place * out_step, 1)[0] = sum;
                            }
                        }
                    }
                }
            },
        );
    }
}

/// A few filters at the places of one block and phase.
struct Strip<'a> {
    group: usize,
    filter: usize,
    height: usize,
    vectors: usize,
    runs: &'a [Run],
}

/// Adds the `terms` that are `step` apart.
#[inline(always)]
fn add_run<S: Simd>(simd: S, sums: &mut [f32], terms: &[f32], step: usize) {
    let whole = if step == 1 { sums.len() / S::LANES * S::LANES } else { 0 };
    for (sums, terms) in sums[..whole].chunks_exact_mut(S::LANES).zip(terms.chunks_exact(S::LANES))
    {
        simd.write(sums, simd.add(simd.read(sums), simd.read(terms)));
    }
    for (at, sum) in sums.iter_mut().enumerate().skip(whole) {
        *sum += terms[at * step];
    }
}
