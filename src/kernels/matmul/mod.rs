//! `x @ w.T` for float and quantized weights, with the steps that usually follow it.
//!
//! Rows of `x` that meet the same weights form groups. A group is packed once, and each task then
//! computes one tile of a group's result. Weights are only ever read in place.

mod activation;
mod float;
mod formats;
mod groups;
mod int16;
mod pacing;
mod quantized;
mod repair;
mod rounding;
mod scheme;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod single;
mod sweep;
#[cfg(target_arch = "aarch64")]
mod sweep_neon;
#[cfg(test)]
mod tests;
mod tile;

use half::{bf16, f16};
use smallvec::SmallVec;

pub(crate) use self::activation::{Activation, activation};
use self::groups::{Group, Packing, Rows};
pub(crate) use self::repair::{needs_repair, repair};
use self::tile::{Lookahead, Tile};
use super::simd::tiles::Matrix;
use super::simd::{Disjoint, Element, IntSimd, Scratch, prefetch_bytes, share_out_runs};
use super::{Cpu, Feature, Isa, View};
use crate::cpu::Reads;
use crate::{DType, Result};

/// The columns of a task: whole panels of every kernel.
const TASK_COLUMNS: usize = 96;
/// The most tokens of a group, whose tile and packed chunk then stay in the second-level cache.
const GROUP_TOKENS: usize = 288;
/// Groups are packed until they take this many floats, and are multiplied before the next.
const ROUND_FLOATS: usize = 1 << 20;
/// How far the storing of a tile fetches ahead.
const ROWS_AHEAD: usize = 8;
/// Less work than this, in multiply-adds, is not worth another thread.
const SMALL_JOB: usize = 1 << 16;

/// A weight, with the `[N]` floats to add to its product, or the `[E, N]` of each expert.
#[derive(Clone, Copy)]
pub(crate) struct Projection<'a> {
    /// `[batch.., N, K]`, or `[E, N, K]` for experts. Quantized rows are whole blocks.
    pub w: View<'a>,
    pub bias: Option<&'a [f32]>,
}

/// No dimension is empty. Batch sizes are equal, and broadcast by a stride of 0.
#[derive(Clone, Copy)]
pub(crate) struct MatmulArgs<'a> {
    /// F32 `[batch.., M, K]`, or `[T, U, K]` for experts.
    pub x: View<'a>,
    /// All quantized or all float. Their results follow each other in the output.
    pub projections: &'a [Projection<'a>],
    /// I32 `[T, U]`: the expert for each row of `x`.
    pub experts: Option<View<'a>>,
    /// Applied to the first projection's result.
    pub activation: Option<Activation>,
    /// Whether the output is instead the product of the results of two projections.
    pub gated: bool,
    /// Of the output's size, and added last.
    pub residual: Option<&'a [f32]>,
}

/// Whether [`matmul`] is the kernel for weights of `dtype` and this many tokens.
pub(crate) fn suits(isa: Isa, dtype: DType, tokens: usize) -> bool {
    // Only AVX-512 reads a codebook fast enough for a single token to repay the unpacking.
    let needed = if dtype.has_codebook() && tokens == 1 { Feature::Avx512 } else { Feature::Avx2 };
    let on_arm = isa.has(Feature::Neon) && tokens >= fewest_tokens_on_arm(dtype);
    (isa.has(needed) || on_arm) && dtype.is_floating_point()
}

/// With fewer tokens, unpacking costs more than ggml's kernel does.
fn fewest_tokens_on_arm(dtype: DType) -> usize {
    use DType::*;
    match dtype {
        F32 | F16 | BF16 | Q8_0 | Q4_0 | Q5_0 | Q4_K | Q5_K | Q6_K => 1,
        TQ1_0 | TQ2_0 => 4,
        _ if dtype.has_codebook() => 4,
        _ => 2,
    }
}

/// Writes a dense row of each result for each row of `x`. It needs an instruction set that [`suits`].
pub(crate) fn matmul(cpu: Cpu<'_>, args: &MatmulArgs<'_>, out: &mut [f32]) -> Result<()> {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = super::simd::Avx512::new(cpu.isa) {
        return multiply(simd, cpu, args, out);
    } else if let Some(simd) = super::simd::Avx2::new(cpu.isa) {
        return multiply(simd, cpu, args, out);
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(simd) = super::simd::Neon::new(cpu.isa) {
        return multiply(simd, cpu, args, out);
    }
    unreachable!("no matmul kernel for {:?}", cpu.isa)
}

/// Which kernel multiplies, and so how `x` is packed.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Rounded,
    Int16,
    Dots,
    Columns,
    Panels,
}

impl Method {
    fn packing(self, depth: usize, dtype: DType) -> Packing {
        match self {
            Self::Rounded => Packing::bytes(depth, dtype),
            Self::Int16 => Packing::int16(depth),
            Self::Panels => Packing::floats(depth, float::CHUNK_LEN),
            Self::Dots | Self::Columns => Packing::floats(depth, depth),
        }
    }
}

/// Some columns of one projection.
#[derive(Clone, Copy)]
struct Span {
    projection: usize,
    first: usize,
    len: usize,
    /// The distance between their rows while they are computed.
    step: usize,
    /// Where they start in the output, and how far apart their rows are there.
    destination: usize,
    width: usize,
}

struct Job<'a, S> {
    simd: S,
    cpu: Cpu<'a>,
    args: &'a MatmulArgs<'a>,
    rows: Rows<'a>,
    method: Method,
    /// Those that differ. All take the same room.
    packings: SmallVec<[Packing; 2]>,
    /// The most columns of a task.
    span_len: usize,
    /// The most tasks that a thread takes as one.
    joined_spans: usize,
    out: Disjoint<'a>,
}

/// What a thread keeps from one task to the next.
#[derive(Default)]
struct Thread {
    reads: Reads,
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    token: single::Token,
}

/// The size and the stride of the dimension `back` places before the last.
fn dim(view: View<'_>, back: usize) -> (usize, usize) {
    let dim = view.layout.rank() - 1 - back;
    let size = view.layout.sizes[dim];
    (size, if size == 1 { 1 } else { view.layout.strides[dim] })
}

fn multiply<S: IntSimd>(
    simd: S,
    cpu: Cpu<'_>,
    args: &MatmulArgs<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (workers, rows) = (cpu.workers, Rows::new(args)?);
    let (depth, usual) = (dim(args.x, 0).0, rows.usual_run());
    let outputs = if args.gated { &args.projections[..1] } else { args.projections };
    let width: usize = outputs.iter().map(|projection| dim(projection.w, 1).0).sum();
    assert_eq!(out.len(), rows.len() * width);

    let all = |test: &dyn Fn(View<'_>) -> bool| args.projections.iter().all(|each| test(each.w));
    let few = usual <= float::FEW_TOKENS;
    let whole_columns = |w| matches!(dim(w, 1), (len, 1) if len.is_multiple_of(S::LANES));
    let method = if all(&|w| w.dtype.is_quantized()) {
        Method::Rounded
    } else if int16::suits(simd, usual, depth)
        && width > 4
        && all(&|w| w.dtype != DType::F32 && dim(w, 0).1 == 1)
    {
        Method::Int16
    } else if (few || width <= 4) && depth >= S::LANES && all(&|w| dim(w, 0).1 == 1) {
        Method::Dots
    } else if few && args.projections.iter().all(|p| p.w.dtype == DType::F32 && whole_columns(p.w))
    {
        Method::Columns
    } else {
        Method::Panels
    };
    let mut packings = SmallVec::new();
    for Projection { w, .. } in args.projections {
        let packing = method.packing(depth, w.dtype);
        if !packings.contains(&packing) {
            packings.push(packing);
        }
    }

    let threads = if out.len().saturating_mul(depth) < SMALL_JOB { 1 } else { workers.threads() };
    let tasks_of_width = (rows.len() / usual) * width.div_ceil(TASK_COLUMNS);
    let (span_len, joined_spans) = match method {
        Method::Columns => (width.div_ceil(threads).next_multiple_of(TASK_COLUMNS).min(1536), 1),
        // Such tasks take microseconds, so they must be both few and even.
        _ if usual <= scheme::FEW_TOKENS => (32, 8),
        _ => (TASK_COLUMNS, 1),
    };
    // Narrow results are shared out by tokens instead.
    let cuts = if threads == 1 { 1 } else { (4 * threads).div_ceil(tasks_of_width) };
    let most_tokens = usual.div_ceil(cuts).clamp(48, GROUP_TOKENS);
    // Each group unpacks the weights anew. Processors with AVX-512 have the cache for larger ones.
    let unpacks_slowly = S::LANES == 16 && all(&|w| w.dtype.has_codebook());
    let most_tokens =
        if cuts == 1 { GROUP_TOKENS << u8::from(unpacks_slowly) } else { most_tokens };

    let out = Disjoint::new(out);
    let job = Job { simd, cpu, args, rows, method, packings, span_len, joined_spans, out };
    let mut groups = job.rows.groups(most_tokens).peekable();
    while groups.peek().is_some() {
        let (mut round, mut floats) = (SmallVec::<[Group; 8]>::new(), 0);
        let has_room = |round: usize, floats| floats < ROUND_FLOATS || round < threads.min(2);
        while has_room(round.len(), floats)
            && let Some(group) = groups.next()
        {
            let len = group.len * job.packings[0].token_floats();
            round.push(Group { packed_at: floats, ..group });
            floats += len;
        }
        let mut packed = Scratch::new(floats * job.packings.len())?;
        for (&packing, to) in job.packings.iter().zip(packed.floats().chunks_exact_mut(floats)) {
            job.rows.pack(simd, workers, &round, packing, to)?;
        }
        job.run(threads, &round, packed.floats())?;
    }
    Ok(())
}

impl<S: IntSimd> Job<'_, S> {
    fn run(&self, threads: usize, groups: &[Group], packed: &[f32]) -> Result<()> {
        let spans = self.spans().map(|(_, count)| count).sum::<usize>();
        let most_tokens = groups.iter().map(|group| group.len).max().unwrap_or(0);
        let tasks = [groups.len() * spans, self.joined_spans];
        share_out_runs(self.cpu.workers, threads, tasks, &|runs| {
            let len = most_tokens * self.span_len * self.joined_spans;
            let lens = [len, if self.args.gated { len } else { 0 }];
            let mut scratch = Scratch::with_parts(&lens)?;
            let [first, second] = scratch.parts(lens);
            let mut thread = Thread::default();
            for mut run in runs {
                while !run.is_empty() {
                    let (group, span) =
                        (&groups[run.start / spans], self.span(run.start % spans, run.len()));
                    run.start += span.step / self.span_len;
                    let first = &mut first[..group.len * span.step];
                    self.compute(&mut thread, group, span, packed, first)?;
                    if let (Some(activation), 0) = (self.args.activation, span.projection) {
                        activation(self.cpu.isa, first);
                    }
                    if self.args.gated {
                        let span = Span { projection: 1, ..span };
                        self.compute(&mut thread, group, span, packed, second)?;
                    }
                    self.store(group, span, first, second);
                }
            }
            thread.reads.remember(self.args.projections[0].w.data.as_ptr());
            Ok(())
        })
    }

    /// The columns and the number of spans of each projection that has a place in the output.
    fn spans(&self) -> impl Iterator<Item = (usize, usize)> {
        let outputs = self.args.projections.len() - usize::from(self.args.gated);
        let lens = self.args.projections[..outputs].iter().map(|projection| dim(projection.w, 1).0);
        lens.map(|len| (len, len.div_ceil(self.span_len)))
    }

    /// Joins up to `most` spans of one projection, from the one of this `number` on.
    fn span(&self, mut number: usize, most: usize) -> Span {
        let mut start = 0;
        for (projection, (columns, count)) in self.spans().enumerate() {
            if number < count {
                let first = number * self.span_len;
                let len = (most * self.span_len).min(columns - first);
                return Span {
                    projection,
                    first,
                    len,
                    step: len.next_multiple_of(self.span_len),
                    destination: start * self.rows.len() + first,
                    width: columns,
                };
            }
            (number, start) = (number - count, start + columns);
        }
        unreachable!("tasks are numbered by their spans")
    }

    /// Writes the product and the bias to rows of `out` that are `span.step` apart.
    fn compute(
        &self,
        thread: &mut Thread,
        group: &Group,
        span: Span,
        packed: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        let Projection { w, bias } = self.args.projections[span.projection];
        let ((depth, _), (_, row_step)) = (dim(w, 0), dim(w, 1));
        let start = w.layout.locate_in(w.layout.rank() - 2, group.matrix) + span.first * row_step;
        let packing = self.method.packing(depth, w.dtype);
        let earlier = self.packings.iter().take_while(|&&other| other != packing).count();
        let tile = &Tile {
            packed: &packed[packed.len() / self.packings.len() * earlier + group.packed_at..],
            chunk_floats: packing.chunk_floats,
            tokens: group.len,
            columns: span.len,
            depth,
            step: span.step,
        };
        if group.len <= scheme::FEW_TOKENS && row_step == depth {
            thread
                .reads
                .note(w.data[w.dtype.bytes(start)..].as_ptr(), w.dtype.bytes(span.len * depth));
        }
        match w.dtype {
            DType::F32 if self.method == Method::Columns => {
                float::by_columns(self.simd, matrix(w, start), tile, out);
            }
            DType::F32 => self.compute_floats::<f32>(matrix(w, start), tile, out)?,
            DType::F16 => self.compute_floats::<f16>(matrix(w, start), tile, out)?,
            DType::BF16 => self.compute_floats::<bf16>(matrix(w, start), tile, out)?,
            dtype => {
                assert!(self.method == Method::Rounded, "float and quantized siblings");
                let (weights, step) = (&w.data[dtype.bytes(start)..], dtype.bytes(row_step));
                let general = |out| quantized::multiply(self.simd, dtype, weights, step, tile, out);
                #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
                if !thread.token.multiply(self.simd, dtype, weights, step, tile, out)? {
                    general(out)?;
                }
                #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
                general(out)?;
            }
        }
        if let Some(bias) = bias {
            let columns = dim(w, 1).0;
            let bias = if bias.len() > columns { &bias[group.matrix * columns..] } else { bias };
            self.simd.run(
                #[inline(always)]
                || {
                    for row in out.chunks_mut(span.step).take(group.len) {
                        add(&mut row[..span.len], &bias[span.first..]);
                    }
                },
            );
        }
        Ok(())
    }

    fn compute_floats<E: Element>(
        &self,
        w: Matrix<'_, E>,
        tile: &Tile<'_>,
        out: &mut [f32],
    ) -> Result<()> {
        if self.method == Method::Int16 && size_of::<E>() == 2 {
            return int16::multiply(self.simd, w, tile, out);
        } else if self.method == Method::Panels {
            return float::by_panels(self.simd, w, tile, out);
        }
        float::by_dots(self.simd, w, tile, out);
        Ok(())
    }

    fn store(&self, group: &Group, span: Span, first: &[f32], second: &[f32]) {
        self.simd.run(
            #[inline(always)]
            || {
                let place = |token| self.rows.row(group, token) * span.width + span.destination;
                for token in 0..group.len {
                    // The rows are too far apart for the processor to see them coming.
                    if let Some(later) =
                        (token + ROWS_AHEAD < group.len).then(|| place(token + ROWS_AHEAD))
                    {
                        self.out.prefetch(later, span.len);
                        if let Some(residual) = self.args.residual {
                            prefetch_bytes(residual[later..].as_ptr(), 4 * span.len);
                        }
                    }
                    let at = place(token);
                    // SAFETY: a row is in one group, and a group's spans do not overlap.
                    let out = unsafe { self.out.slice(at, span.len) };
                    let values = &first[token * span.step..][..span.len];
                    if self.args.gated {
                        let factors = &second[token * span.step..];
                        for ((to, value), factor) in out.iter_mut().zip(values).zip(factors) {
                            *to = value * factor;
                        }
                    } else {
                        out.copy_from_slice(values);
                    }
                    if let Some(residual) = self.args.residual {
                        add(out, &residual[at..]);
                    }
                }
            },
        );
    }
}

fn matrix<E: Element>(w: View<'_>, start: usize) -> Matrix<'_, E> {
    Matrix { data: &w.elements()[start..], row_step: dim(w, 1).1, column_step: dim(w, 0).1 }
}

#[inline(always)]
fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}
