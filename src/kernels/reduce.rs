//! Reductions and running sums along the middle dimension of a dense `[outer, len, inner]`.

use bytemuck::{Pod, cast_slice_mut};

use super::elementwise::{maximum, minimum};
use super::runs::{GRAIN, rows_per_task};
use super::{Cpu, Isa, View};
use crate::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

/// Independent accumulators, enough to fill the vector units.
const LANES: usize = 32;
/// Sums are taken in blocks, which keeps the rounding error of a long one small.
const BLOCK: usize = 128;

/// Takes F32, I64 and, for `Max` and `Min` only, Bool.
pub(crate) fn reduce(cpu: Cpu<'_>, op: Reduction, x: View<'_>, out: &mut [u8]) {
    let plain = Cpu { isa: Isa::PORTABLE, ..cpu };
    match (x.dtype, op) {
        (DType::F32, Reduction::Sum) => reduce_with(cpu, x, out, 0.0f32, |a, b| a + b),
        (DType::F32, Reduction::Prod) => reduce_with(cpu, x, out, 1.0f32, |a, b| a * b),
        (DType::F32, Reduction::Max) => reduce_by_rows(
            cpu,
            x,
            out,
            f32::NEG_INFINITY,
            maximum,
            #[inline(always)]
            |row| largest(row, 1.0),
        ),
        (DType::F32, Reduction::Min) => reduce_by_rows(
            cpu,
            x,
            out,
            f32::INFINITY,
            minimum,
            #[inline(always)]
            |row| -largest(row, -1.0),
        ),
        (DType::I64, Reduction::Sum) => reduce_with(plain, x, out, 0, i64::wrapping_add),
        (DType::I64, Reduction::Prod) => reduce_with(plain, x, out, 1, i64::wrapping_mul),
        (DType::I64, Reduction::Max) => reduce_with(plain, x, out, i64::MIN, i64::max),
        (DType::I64, Reduction::Min) => reduce_with(plain, x, out, i64::MAX, i64::min),
        (DType::Bool, Reduction::Max) => reduce_with(plain, x, out, 0u8, |a, b| a | b),
        (DType::Bool, Reduction::Min) => reduce_with(plain, x, out, 1u8, |a, b| a & b),
        (dtype, _) => unreachable!("{op:?} on {dtype}"),
    }
}

#[inline(always)]
fn reduce_with<T: Pod + Send + Sync>(
    cpu: Cpu<'_>,
    x: View<'_>,
    out: &mut [u8],
    start: T,
    combine: impl Fn(T, T) -> T + Copy + Sync,
) {
    reduce_by_rows(
        cpu,
        x,
        out,
        start,
        combine,
        #[inline(always)]
        |row| fold(row, start, |x| x, combine),
    );
}

/// The largest of `sign * x`, or NaN. It compares integers, whose maximum is one instruction.
#[inline(always)]
fn largest(row: &[f32], sign: f32) -> f32 {
    // It is its own inverse.
    let reorder = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let (mut largest, mut magnitude) = (i32::MIN, 0);
    for x in row {
        let bits = (sign * x).to_bits() as i32;
        (largest, magnitude) = (largest.max(reorder(bits)), magnitude.max(bits & i32::MAX));
    }
    // The bits of a NaN are above those of any number.
    if f32::from_bits(magnitude as u32).is_nan() {
        f32::NAN
    } else {
        f32::from_bits(reorder(largest) as u32)
    }
}

/// `of_row` gives what `combine` would over a contiguous row.
#[inline(always)]
fn reduce_by_rows<T: Pod + Send + Sync>(
    cpu: Cpu<'_>,
    x: View<'_>,
    out: &mut [u8],
    start: T,
    combine: impl Fn(T, T) -> T + Copy + Sync,
    of_row: impl Fn(&[T]) -> T + Sync,
) {
    let rows = |rows: &[T], len: usize, out: &mut [T]| {
        cpu.isa.vectorize(
            #[inline(always)]
            || {
                for (out, row) in out.iter_mut().zip(rows.chunks(len)) {
                    *out = of_row(row);
                }
            },
        );
    };
    let accumulate = |totals: &mut [T], rows: &[T], step: usize, count: usize| {
        cpu.isa.vectorize(
            #[inline(always)]
            || {
                let width = totals.len();
                let row = |number: usize| &rows[number * step..][..width];
                // Four at a time, so that the totals are read and written less often.
                for first in (0..count / 4).map(|group| 4 * group) {
                    let (a, b, c, d) = (row(first), row(first + 1), row(first + 2), row(first + 3));
                    for ((total, (&a, &b)), (&c, &d)) in
                        totals.iter_mut().zip(a.iter().zip(b)).zip(c.iter().zip(d))
                    {
                        *total = combine(*total, combine(combine(a, b), combine(c, d)));
                    }
                }
                for number in count / 4 * 4..count {
                    for (total, &x) in totals.iter_mut().zip(row(number)) {
                        *total = combine(*total, x);
                    }
                }
            },
        );
    };
    share_out(cpu, x, cast_slice_mut(out), start, &rows, &accumulate);
}

type ReduceRows<'a, T> = dyn Fn(&[T], usize, &mut [T]) + Sync + 'a;
/// Takes the totals, the rows, the distance between them and their number.
type Accumulate<'a, T> = dyn Fn(&mut [T], &[T], usize, usize) + Sync + 'a;

fn share_out<T: Pod + Send + Sync>(
    cpu: Cpu<'_>,
    x: View<'_>,
    out: &mut [T],
    start: T,
    rows: &ReduceRows<'_, T>,
    accumulate: &Accumulate<'_, T>,
) {
    let (data, len, inner) = (x.dense::<T>(), x.layout.sizes[1], x.layout.sizes[2]);
    if inner == 1 && len > 4 * GRAIN {
        let mut partial = vec![start; len.div_ceil(GRAIN)];
        for (row, out) in data.chunks(len).zip(out.chunks_mut(1)) {
            cpu.workers
                .for_each_chunk(&mut partial, 4, |at, out| rows(&row[at * GRAIN..], GRAIN, out));
            rows(&partial, partial.len(), out);
        }
    } else if inner == 1 {
        cpu.workers
            .for_each_chunk(out, rows_per_task(len), |at, out| rows(&data[at * len..], len, out));
    } else {
        let columns =
            out.len().div_ceil(cpu.workers.threads()).clamp(64, 2048).max(rows_per_task(len));
        cpu.workers.for_each_chunk(out, columns, |mut at, mut out| {
            let mut partial = Vec::new();
            while !out.is_empty() {
                let totals;
                (totals, out) = out.split_at_mut(out.len().min(inner - at % inner));
                let first = at / inner * len * inner + at % inner;
                totals.fill(start);
                for block in (0..len).step_by(BLOCK) {
                    partial.clear();
                    partial.resize(totals.len(), start);
                    accumulate(
                        &mut partial,
                        &data[first + block * inner..],
                        inner,
                        BLOCK.min(len - block),
                    );
                    accumulate(totals, &partial, 0, 1);
                }
                at += totals.len();
            }
        });
    }
}

/// Combines `term(x)` over `row`, in an order that vectorizes.
#[inline(always)]
pub(super) fn fold<T: Copy>(
    row: &[T],
    start: T,
    term: impl Fn(T) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let (groups, rest) = row.as_chunks::<LANES>();
    let mut total = start;
    for block in groups.chunks(BLOCK) {
        let mut lanes = [start; LANES];
        for group in block {
            for (lane, &x) in lanes.iter_mut().zip(group) {
                *lane = combine(*lane, term(x));
            }
        }
        // Keeps the compiler from letting the scalar steps below decide how the loop is vectorized.
        let lanes = std::hint::black_box(lanes);
        let mut eighths = [start; 8];
        for group in lanes.as_chunks::<8>().0 {
            for (lane, &x) in eighths.iter_mut().zip(group) {
                *lane = combine(*lane, x);
            }
        }
        let [a, b, c, d, e, f, g, h] = eighths;
        let halves = [combine(combine(a, e), combine(c, g)), combine(combine(b, f), combine(d, h))];
        total = combine(total, combine(halves[0], halves[1]));
    }
    for &x in rest {
        total = combine(total, term(x));
    }
    total
}

/// Takes F32, which it adds up in f64 as PyTorch does, or I64.
pub(crate) fn cumsum(cpu: Cpu<'_>, x: View<'_>, out: &mut [u8]) {
    match x.dtype {
        DType::F32 => scan(cpu, x, out, |sum: &mut f64, x: f32| {
            *sum += f64::from(x);
            *sum as f32
        }),
        _ => scan(cpu, x, out, |sum: &mut i64, x: i64| {
            *sum = sum.wrapping_add(x);
            *sum
        }),
    }
}

fn scan<T: Pod + Send + Sync, Sum: Copy + Default>(
    cpu: Cpu<'_>,
    x: View<'_>,
    out: &mut [u8],
    step: impl Fn(&mut Sum, T) -> T + Sync,
) {
    let (data, inner) = (x.dense::<T>(), x.layout.sizes[2]);
    let slab = x.layout.sizes[1] * inner;
    cpu.workers.for_each_chunk(
        cast_slice_mut::<_, T>(out),
        rows_per_task(slab) * slab,
        |at, out| {
            let mut sums = vec![Sum::default(); inner.min(GRAIN)];
            for (out, data) in out.chunks_mut(slab).zip(data[at..].chunks(slab)) {
                if inner == 1 {
                    let mut sum = Sum::default();
                    out.iter_mut().zip(data).for_each(|(out, &x)| *out = step(&mut sum, x));
                    continue;
                }
                for first in (0..inner).step_by(GRAIN) {
                    sums.fill(Sum::default());
                    for (out, row) in out.chunks_mut(inner).zip(data.chunks(inner)) {
                        (out[first..].iter_mut().zip(&row[first..]).zip(&mut sums))
                            .for_each(|((out, &x), sum)| *out = step(sum, x));
                    }
                }
            }
        },
    );
}
