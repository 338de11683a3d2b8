//! Sorts the rows of `x` into groups that meet the same weights, and packs them.

use super::formats::CHUNK_LEN;
use super::{MatmulArgs, dim, int16, quantized, rounding};
use crate::cpu::Workers;
use crate::kernels::View;
use crate::kernels::simd::tiles::transpose;
use crate::kernels::simd::{Disjoint, IntSimd, MAX_LANES, Scratch, prefetch_bytes, share_out};
use crate::{DType, Error, Result};

/// The tokens that are packed in one step.
const SLAB: usize = MAX_LANES;
/// Fewer elements than this are packed by one thread.
const SMALL_JOB: usize = 1 << 15;
/// Groups are cut at multiples of this, which the height of every kernel's tile divides.
const GRAIN: usize = 24;

/// Consecutive tokens, in the order of [`Rows`].
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub first: usize,
    pub len: usize,
    /// The number of the batch, or of the expert, whose weights they meet.
    pub matrix: usize,
    /// Where they start in the packed floats.
    pub packed_at: usize,
}

/// How a token is packed: in chunks of `chunk_len` values, which take `chunk_floats` each.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Packing {
    depth: usize,
    chunk_len: usize,
    pub chunk_floats: usize,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Floats,
    Int16,
    /// For weights of this type.
    Bytes(DType),
}

impl Packing {
    pub fn bytes(depth: usize, dtype: DType) -> Self {
        let chunk_floats = rounding::CHUNK_FLOATS;
        Self { depth, chunk_len: CHUNK_LEN, chunk_floats, form: Form::Bytes(dtype) }
    }

    pub fn int16(depth: usize) -> Self {
        let (chunk_len, chunk_floats) = (int16::CHUNK_LEN, int16::PACKED_FLOATS);
        Self { depth, chunk_len, chunk_floats, form: Form::Int16 }
    }

    pub fn floats(depth: usize, chunk_len: usize) -> Self {
        let chunk_len = chunk_len.min(depth);
        Self {
            depth,
            chunk_len,
            chunk_floats: chunk_len.next_multiple_of(MAX_LANES),
            form: Form::Floats,
        }
    }

    pub fn token_floats(self) -> usize {
        self.depth.div_ceil(self.chunk_len) * self.chunk_floats
    }
}

/// The rows of `x`, ordered so that those which meet the same weights are consecutive.
pub(super) struct Rows<'a> {
    x: View<'a>,
    len: usize,
    order: Order,
}

enum Order {
    /// As they are, in runs of this many.
    Batches { run: usize },
    /// Each row's expert and number, sorted.
    Experts(Vec<(usize, usize)>),
}

impl<'a> Rows<'a> {
    pub fn new(args: &MatmulArgs<'a>) -> Result<Self> {
        let (x, sizes) = (args.x, &args.x.layout.sizes);
        let len = sizes[..sizes.len() - 1].iter().product();
        let Some(ids) = args.experts else {
            let shared = |&dim: &usize| {
                sizes[dim] == 1 || args.projections.iter().all(|p| p.w.layout.strides[dim] == 0)
            };
            let batches = (0..sizes.len() - 2).rev().take_while(shared).map(|dim| sizes[dim]);
            let run = batches.product::<usize>() * dim(x, 1).0;
            return Ok(Self { x, len, order: Order::Batches { run } });
        };
        let size = args.projections[0].w.layout.sizes[0];
        let mut sorted = Vec::new();
        sorted
            .try_reserve_exact(len)
            .map_err(|_| Error::out_of_host_memory(len.saturating_mul(16)))?;
        for row in 0..len {
            let index = i64::from(ids.elements::<i32>()[ids.layout.locate(row)]);
            let expert = usize::try_from(index).ok().filter(|&expert| expert < size);
            sorted.push((expert.ok_or(Error::IndexOutOfRange { index, size })?, row));
        }
        sorted.sort_unstable();
        Ok(Self { x, len, order: Order::Experts(sorted) })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// How many rows meet the same weights, on average.
    pub fn usual_run(&self) -> usize {
        match &self.order {
            Order::Batches { run } => *run,
            Order::Experts(sorted) => self.len / sorted.chunk_by(|a, b| a.0 == b.0).count(),
        }
    }

    /// Cuts each run evenly into groups of about `most` tokens or fewer.
    pub fn groups(&self, most: usize) -> impl Iterator<Item = Group> {
        let mut first = 0;
        std::iter::from_fn(move || {
            let (matrix, left) = match &self.order {
                _ if first == self.len => return None,
                Order::Batches { run } => (first / dim(self.x, 1).0, run - first % run),
                Order::Experts(sorted) => {
                    let expert = sorted[first].0;
                    (expert, sorted[first..].partition_point(|row| row.0 == expert))
                }
            };
            let len = left.div_ceil(left.div_ceil(most)).next_multiple_of(GRAIN).min(left);
            first += len;
            Some(Group { first: first - len, len, matrix, packed_at: 0 })
        })
    }

    /// The row of `x`, and of the output, of a group's token.
    #[inline]
    pub fn row(&self, group: &Group, token: usize) -> usize {
        match &self.order {
            Order::Batches { .. } => group.first + token,
            Order::Experts(sorted) => sorted[group.first + token].1,
        }
    }

    pub fn pack<S: IntSimd>(
        &self,
        simd: S,
        workers: &Workers,
        groups: &[Group],
        packing: Packing,
        packed: &mut [f32],
    ) -> Result<()> {
        let Packing { depth, chunk_len, chunk_floats, form } = packing;
        let (values, stride) = (self.x.elements::<f32>(), dim(self.x, 0).1);
        let slabs = groups.iter().map(|group| group.len.div_ceil(SLAB)).max().unwrap_or(0);
        let threads = if packed.len() < SMALL_JOB { 1 } else { workers.threads() };
        let packed = Disjoint::new(packed);
        share_out(workers, threads, groups.len() * slabs, &|tasks| {
            let mut scratch =
                Scratch::new(if stride == 1 { 0 } else { SLAB * chunk_floats.max(chunk_len) })?;
            let (gathered, step) = (scratch.floats(), chunk_floats.max(chunk_len));
            for task in tasks {
                let (group, first) = (&groups[task / slabs], task % slabs * SLAB);
                let mut starts = [0; SLAB];
                let starts = &mut starts[..SLAB.min(group.len.saturating_sub(first))];
                for (token, start) in (first..).zip(starts.iter_mut()) {
                    *start =
                        self.x.layout.locate_in(self.x.layout.rank() - 1, self.row(group, token));
                }
                for (chunk, done) in (0..depth).step_by(chunk_len).enumerate() {
                    let len = chunk_len.min(depth - done);
                    if stride != 1 && !starts.is_empty() {
                        gather(
                            simd,
                            &values[done * stride..],
                            starts,
                            [len, stride],
                            gathered,
                            step,
                        );
                    }
                    for (token, start) in starts.iter().enumerate() {
                        let from = if stride == 1 {
                            prefetch_bytes(
                                values.as_ptr().wrapping_add(start + done + len),
                                4 * len,
                            );
                            &values[start + done..]
                        } else {
                            &gathered[token * step..]
                        };
                        let (chunk_at, token) =
                            (group.packed_at + chunk * group.len * chunk_floats, first + token);
                        // SAFETY: each token of a group belongs to one task.
                        let own =
                            |at: usize, len: usize| unsafe { packed.slice(at + token * len, len) };
                        match form {
                            Form::Floats => {
                                own(chunk_at, chunk_floats)[..len].copy_from_slice(&from[..len])
                            }
                            Form::Int16 => {
                                let exact =
                                    own(chunk_at + group.len * int16::CHUNK_FLOATS, chunk_len);
                                int16::pack(
                                    simd,
                                    &from[..len],
                                    own(chunk_at, int16::CHUNK_FLOATS),
                                    exact,
                                );
                            }
                            Form::Bytes(dtype) => {
                                let scheme = quantized::prepare(simd, dtype, group.len).1;
                                let to = own(chunk_at, chunk_floats);
                                rounding::round_chunk(simd, &from[..len], scheme, to);
                            }
                        }
                    }
                }
            }
            Ok(())
        })
    }
}

/// Copies `len` values, `stride` apart, from each of `starts` to rows that are `step` apart.
fn gather<S: IntSimd>(
    simd: S,
    values: &[f32],
    starts: &[usize],
    [len, stride]: [usize; 2],
    to: &mut [f32],
    step: usize,
) {
    if starts.is_sorted_by(|a, b| a + 1 == *b) {
        return transpose(
            simd,
            |at| &values[starts[0] + at * stride..],
            [len, starts.len()],
            to,
            step,
        );
    }
    for (start, row) in starts.iter().zip(to.chunks_mut(step)) {
        row[..len].iter_mut().enumerate().for_each(|(at, to)| *to = values[start + at * stride]);
    }
}
