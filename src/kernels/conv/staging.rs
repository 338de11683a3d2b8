//! Cuts the places into blocks, and copies what a block reads to where each tap is one offset.
//!
//! A staged channel is some planes, each of them a box of the input with its padding, without the
//! elements that a stride skips. The places of a block lie in a plane in row-major order, with a gap
//! after each row where taps share the plane.

use std::ops::Range;

use super::axes::{Axis, nest};
use crate::kernels::runs::gather_run;
use crate::kernels::simd::{MAX_LANES, Simd, prefetch_bytes};
use crate::layout::Dims;
use crate::{Result, fallible};

/// What the staged channels should fit, to stay in the second-level cache.
const BUDGET_FLOATS: usize = 100 << 10;
/// Rows are cut at multiples of this, which the width of most tiles divides.
const GRAIN: usize = 48;
const CHANNELS_AHEAD: usize = 2;

/// The planes that the taps of one axis read.
#[derive(Clone)]
struct Planes {
    /// The place of the input that each starts with, for place 0.
    starts: Vec<isize>,
    /// How many more elements than places a plane has.
    halo: usize,
    /// The plane of each tap, and how far into it the tap starts.
    taps: Vec<[usize; 2]>,
}

impl Planes {
    /// With `shared`, taps that lie whole strides apart read one plane.
    fn new(axis: &Axis, shared: bool) -> Result<Self> {
        let lowest = axis.taps.iter().map(|tap| tap.start).min().unwrap_or(0);
        let shift = |start: isize| if shared { start.abs_diff(lowest) / axis.stride } else { 0 };
        let origin = |start: isize| start - (shift(start) * axis.stride) as isize;
        let mut starts = fallible::collect(axis.taps.iter().map(|tap| origin(tap.start)))?;
        starts.sort_unstable();
        starts.dedup();
        let plane = |start: isize| starts.partition_point(|&other| other < origin(start));
        let taps = axis.taps.iter().map(|tap| [plane(tap.start), shift(tap.start)]);
        let taps = fallible::collect(taps)?;
        let halo = taps.iter().map(|[_, shift]| *shift).max().unwrap_or(0);
        Ok(Self { starts, halo, taps })
    }
}

/// How one axis is cut and staged.
struct Cut {
    /// The most places of a block.
    extent: usize,
    planes: Planes,
    /// The distances between staged places, and between planes.
    pitch: usize,
    plane_step: usize,
}

/// What decides the best size of a block.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// Those that are staged together.
    pub channels: usize,
    /// The multiply-adds for each staged place of one channel, the gaps included.
    pub work: usize,
    pub most_places: usize,
}

pub(super) struct Staging<'a> {
    pub axes: &'a [Axis],
    cuts: Vec<Cut>,
    /// The distance between staged channels.
    pub channel_len: usize,
}

/// `len` elements that are neighbours where they are staged, and evenly apart in a tensor.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub staged: usize,
    pub stored: usize,
    pub len: usize,
}

/// The places of a block along each axis.
pub(super) type Block = smallvec::SmallVec<[Range<usize>; 4]>;

/// What a block reads of one channel.
#[derive(Default)]
pub(super) struct Source {
    runs: Vec<Run>,
    /// The distance between the stored elements of a run.
    step: usize,
    has_padding: bool,
}

impl<'a> Staging<'a> {
    /// Tries a few shapes of block, with and without shared planes, and takes the cheapest.
    pub fn new(axes: &'a [Axis], demand: Demand) -> Result<Self> {
        let both = |axis| Ok([Planes::new(axis, false)?, Planes::new(axis, true)?]);
        let choices = axes.iter().map(both).collect::<Result<Vec<_>>>()?;
        let planes = |sharing: usize| {
            choices.iter().enumerate().map(move |(at, both)| &both[sharing >> at & 1])
        };
        let mut best = (f64::INFINITY, Dims::new(), 0);
        let sizes = (0..).map(|doublings| GRAIN << doublings);
        for places in sizes.take_while(|&places| places <= demand.most_places) {
            for width in [places, GRAIN.max(places / 4)] {
                let extents = extents(axes, places, width);
                for sharing in 0..1 << axes.len() {
                    let cost = cost(axes, &extents, planes(sharing), demand);
                    if cost < best.0 {
                        best = (cost, extents.clone(), sharing);
                    }
                }
            }
        }
        let cut = |(&extent, planes): (_, &Planes)| Cut {
            extent,
            planes: planes.clone(),
            pitch: 0,
            plane_step: 0,
        };
        let (mut cuts, mut len) = (Vec::from_iter(best.1.iter().zip(planes(best.2)).map(cut)), 1);
        for cut in cuts.iter_mut().rev() {
            (cut.pitch, len) = (len, len * (cut.extent + cut.planes.halo));
        }
        len = len.next_multiple_of(MAX_LANES);
        for cut in cuts.iter_mut().rev() {
            (cut.plane_step, len) = (len, len * cut.planes.starts.len());
        }
        // An odd number of cache lines, so that the channels do not crowd a few sets of the cache.
        Ok(Self { axes, cuts, channel_len: len | MAX_LANES })
    }

    /// The floats that `channels` take. The last vector of a block may reach past its plane.
    pub fn len(&self, channels: usize) -> usize {
        channels.saturating_mul(self.channel_len).saturating_add(MAX_LANES)
    }

    pub fn blocks(&self) -> usize {
        self.cut_axes().map(|(axis, cut)| axis.count.div_ceil(cut.extent)).product()
    }

    /// None is larger than the first.
    pub fn block(&self, mut number: usize) -> Block {
        let mut block = Block::new();
        for (axis, cut) in self.cut_axes().rev() {
            let blocks = axis.count.div_ceil(cut.extent);
            let first = number % blocks * cut.extent;
            block.insert(0, first..axis.count.min(first + cut.extent));
            number /= blocks;
        }
        block
    }

    /// From the first staged place of `block` to its last.
    pub fn span(&self, block: &Block) -> usize {
        let reaches =
            block.iter().zip(&self.cuts).map(|(places, cut)| (places.len() - 1) * cut.pitch);
        1 + reaches.sum::<usize>()
    }

    /// The offsets of each tap of `phase`: within a filter, and within a staged channel.
    pub fn taps(&self, phase: &[usize]) -> Result<Vec<[usize; 2]>> {
        self.cut_axes().zip(phase).try_fold(vec![[0; 2]], |outer, ((axis, cut), &phase)| {
            let own = axis.taps.iter().zip(&cut.planes.taps).filter(|(tap, _)| tap.phase == phase);
            let staged = |&[plane, shift]: &[usize; 2]| plane * cut.plane_step + shift * cut.pitch;
            nest(&outer, own.map(|(tap, place)| [tap.weight, staged(place)]))
        })
    }

    /// The distance between the elements of a run of [`results`](Self::results).
    pub fn result_step(&self) -> usize {
        self.axes.last().map_or(1, |axis| axis.phases * axis.output.step)
    }

    /// Where the places of `block` go in one channel of the output, for one `phase`.
    pub fn results(&self, block: &Block, phase: &[usize]) -> Result<Vec<Run>> {
        let (mut starts, mut len) = (vec![[0; 2]], 0);
        for (at, (axis, cut)) in self.cut_axes().enumerate() {
            let (first, count) =
                (block[at].start, (axis.output.size - phase[at]).div_ceil(axis.phases));
            len = block[at].end.min(count).saturating_sub(first);
            let stored = |place| ((first + place) * axis.phases + phase[at]) * axis.output.step;
            let rows = if at + 1 == block.len() { len.min(1) } else { len };
            starts = nest(&starts, (0..rows).map(|place| [place * cut.pitch, stored(place)]))?;
        }
        let runs = starts.into_iter().map(|[staged, stored]| Run { staged, stored, len });
        joined(runs, self.result_step())
    }

    pub fn source(&self, block: &Block) -> Result<Source> {
        let (mut starts, mut has_padding, mut runs) = (vec![[0; 2]], false, Vec::new());
        for (at, (axis, cut)) in self.cut_axes().enumerate() {
            let (whole, step) = (block[at].len() + cut.planes.halo, axis.stride * axis.input.step);
            // Of each plane, the part that is not padding.
            let part = |(plane, start): (usize, &isize)| {
                let start = start + (block[at].start * axis.stride) as isize;
                let reaching = |place: usize| {
                    ((place as isize - start).max(0) as usize).div_ceil(axis.stride).min(whole)
                };
                let (first, end) = (reaching(0), reaching(axis.input.size));
                let stored = (start + (first * axis.stride) as isize).max(0) as usize;
                let staged = plane * cut.plane_step + first * cut.pitch;
                (end > first).then(|| Run {
                    staged,
                    stored: stored * axis.input.step,
                    len: end - first,
                })
            };
            let parts = cut.planes.starts.iter().enumerate().map(part);
            has_padding |= parts.clone().any(|part| part.is_none_or(|part| part.len < whole));
            let parts = fallible::collect(parts.flatten().take(cut.planes.starts.len()))?;
            if at + 1 < block.len() {
                let rows = |&Run { staged, stored, len }: &Run| {
                    (0..len).map(move |row| [staged + row * cut.pitch, stored + row * step])
                };
                starts = nest(&starts, parts.iter().flat_map(rows))?;
                continue;
            }
            runs = fallible::with_capacity(parts.len().saturating_mul(starts.len()))?;
            for &Run { staged, stored, len } in &parts {
                let run = |[a, b]: &[usize; 2]| Run { staged: a + staged, stored: b + stored, len };
                runs.extend(starts.iter().map(run));
            }
        }
        let step = self.axes.last().map_or(1, |axis| axis.stride * axis.input.step);
        Ok(Source { runs: joined(runs.into_iter(), step)?, step, has_padding })
    }

    /// Copies the `channels` of `data`, which are `step` apart. Memory that `is_new` is cleared, since
    /// what lies in the gaps is multiplied too, and could be slow to multiply.
    pub fn stage<S: Simd>(
        &self,
        simd: S,
        source: &Source,
        (data, [channels, step]): (&[f32], [usize; 2]),
        (to, is_new): (&mut [f32], bool),
    ) {
        simd.run(
            #[inline(always)]
            || {
                if is_new {
                    to[channels * self.channel_len..].fill(0.0);
                }
                for (channel, to) in to.chunks_mut(self.channel_len).take(channels).enumerate() {
                    if is_new || source.has_padding {
                        to.chunks_exact_mut(S::LANES).for_each(|to| simd.write(to, simd.zero()));
                    }
                    for run in &source.runs {
                        let from = &data[channel * step + run.stored..];
                        if source.step <= 2 {
                            let later = from.as_ptr().wrapping_add(CHANNELS_AHEAD * step);
                            prefetch_bytes(later, 4 * run.len * source.step);
                        }
                        copy_run(from, source.step, &mut to[run.staged..][..run.len]);
                    }
                }
            },
        );
    }

    fn cut_axes(&self) -> impl DoubleEndedIterator<Item = (&Axis, &Cut)> {
        self.axes.iter().zip(&self.cuts)
    }
}

/// A block of about `places`, whose rows have about `width`. Up to a third more saves a cut.
fn extents(axes: &[Axis], places: usize, width: usize) -> Dims {
    let (mut extents, mut room) = (Dims::new(), places * 4 / 3);
    for axis in axes.iter().rev() {
        let evenly = |most: usize| axis.count.div_ceil(axis.count.div_ceil(most));
        let extent = match extents.is_empty() {
            true if axis.count > width * 4 / 3 => evenly(width).next_multiple_of(GRAIN),
            true => axis.count,
            false => evenly(room.max(1)),
        };
        extents.insert(0, extent);
        room /= extent;
    }
    extents
}

/// Roughly the cycles that one channel takes.
fn cost<'a>(
    axes: &[Axis],
    extents: &[usize],
    planes: impl Iterator<Item = &'a Planes>,
    demand: Demand,
) -> f64 {
    let (mut blocks, mut staged, mut span, mut width) = (1.0, 1.0, 0.0, 1.0);
    for ((axis, &extent), planes) in axes.iter().zip(extents).zip(planes) {
        width = (extent + planes.halo) as f64;
        blocks *= axis.count.div_ceil(extent) as f64;
        staged *= width * planes.starts.len() as f64;
        span = span * width + (extent - 1) as f64;
    }
    // Each block also reads all of the filters, which costs about as much as half a vector.
    let product = ((span / MAX_LANES as f64).floor() + 1.5) * demand.work as f64 / 2.0;
    let copying = staged * (0.25 + 8.0 / width) + 16.0;
    let crowding = (staged * demand.channels as f64 / BUDGET_FLOATS as f64).max(1.0);
    blocks * (product + copying) * crowding
}

/// Joins each run to the one before it, if it continues that on both sides.
fn joined(runs: impl Iterator<Item = Run>, step: usize) -> Result<Vec<Run>> {
    let mut runs = fallible::collect(runs)?;
    runs.dedup_by(|next, run| {
        let continues =
            (next.staged, next.stored) == (run.staged + run.len, run.stored + run.len * step);
        run.len += if continues { next.len } else { 0 };
        continues
    });
    Ok(runs)
}

/// [`gather_run`] without a call or a loop over what is left: the last vector overlaps.
#[inline(always)]
pub(super) fn copy_run(from: &[f32], step: usize, to: &mut [f32]) {
    #[inline(always)]
    fn in_pieces<const N: usize, const STEP: usize>(from: &[f32], to: &mut [f32]) {
        let (last, mut at) = (to.len() - N, 0);
        loop {
            let from = &from[at * STEP..][..N * STEP];
            to[at..][..N].copy_from_slice(&std::array::from_fn::<_, N, _>(|i| from[i * STEP]));
            if at == last {
                return;
            }
            at = last.min(at + N);
        }
    }
    match (step, to.len()) {
        (1, 16..) => in_pieces::<16, 1>(from, to),
        (1, 8..) => in_pieces::<8, 1>(from, to),
        (1, 4..) => in_pieces::<4, 1>(from, to),
        (2, len @ 16..) if from.len() >= 2 * len => in_pieces::<16, 2>(from, to),
        (2, len @ 4..) if from.len() >= 2 * len => in_pieces::<4, 2>(from, to),
        _ => gather_run(from, step, to),
    }
}
