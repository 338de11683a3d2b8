//! Attention for few queries, as in decoding: lanes run along a head, and the cache is read in
//! place, once for all the heads of a group.

use std::ops::Range;

use super::{BLOCK, Job, Query};
use crate::Result;
use crate::cpu::Workers;
use crate::kernels::simd::tiles::Rows;
use crate::kernels::simd::{Disjoint, Scratch, Simd, try_for_each};

/// A cache is not split into runs shorter than this.
const SHORTEST_RUN: usize = 2 * BLOCK;
/// Less work than this, in multiply-adds, is not worth another thread.
const SMALL_JOB: usize = 1 << 12;

pub(super) fn attend<S: Simd>(
    simd: S,
    workers: &Workers,
    job: &Job<'_>,
    out: Disjoint<'_>,
) -> Result<()> {
    let groups = job.batch * job.key_heads * job.queries;
    let first_of = |group: usize| Query {
        batch: group / job.queries / job.key_heads,
        head: group / job.queries % job.key_heads * job.group,
        position: group % job.queries,
    };
    let longest = (0..groups).map(|group| job.visible(first_of(group)).len()).max().unwrap_or(0);
    let threads = workers.threads();
    let balanced = (1..threads).find(|runs| (groups * runs).is_multiple_of(threads));
    let wanted = if groups >= 8 * threads { 1 } else { balanced.unwrap_or(threads) };
    let runs = wanted.min(longest / SHORTEST_RUN).max(1);
    // SAFETY: each group is written once, and groups have different heads or positions.
    let result = |first| unsafe { out.slice(job.destination(first), job.group * job.value_dim) };

    if runs == 1 {
        let small = groups * job.group * longest * job.dim < SMALL_JOB;
        let each = if small { groups } else { groups.div_ceil(16 * threads) };
        return try_for_each(workers, groups.div_ceil(each), &|task| {
            let mut mine = (task * each..groups.min((task + 1) * each)).map(first_of);
            mine.try_for_each(|first| whole(simd, job, first, result(first)))
        });
    }
    let len = job.group * state_len::<S>(job);
    let mut scratch = Scratch::new(groups * runs * len)?;
    let states = Disjoint::new(scratch.floats());
    try_for_each(workers, groups * runs, &|task| {
        let first = first_of(task / runs);
        let keys = job.visible(first);
        let edge = |run: usize| keys.start + keys.len() * run / runs;
        // SAFETY: each task has a state of its own.
        let state = unsafe { states.slice(task * len, len) };
        scan(simd, job, first, edge(task % runs)..edge(task % runs + 1), state)
    })?;
    for (group, states) in scratch.floats().chunks_exact(runs * len).enumerate() {
        merge::<S>(job, first_of(group), states, result(first_of(group)));
    }
    Ok(())
}

/// Attends with the group of heads that starts at `first`, to all its keys.
pub(super) fn whole<S: Simd>(simd: S, job: &Job<'_>, first: Query, out: &mut [f32]) -> Result<()> {
    let mut state = Scratch::new(job.group * state_len::<S>(job))?;
    scan(simd, job, first, job.visible(first), state.floats())?;
    merge::<S>(job, first, state.floats(), out);
    Ok(())
}

/// A head's state is its weighted sum in whole vectors, then a vector of partial sums of the
/// weights, then the highest score, to which the weights are relative.
fn state_len<S: Simd>(job: &Job<'_>) -> usize {
    job.value_dim.next_multiple_of(S::LANES) + 2 * S::LANES
}

/// Computes the state of each head of a group for `keys`.
fn scan<S: Simd>(
    simd: S,
    job: &Job<'_>,
    first: Query,
    keys: Range<usize>,
    states: &mut [f32],
) -> Result<()> {
    let [k, v] = job.keys_and_values(first);
    [k, v].iter().for_each(|head| head.prefetch(keys.clone()));
    let (rows, step) = (job.group, state_len::<S>(job));
    let lens = [rows * job.dim, rows * BLOCK, k.scratch_len().max(v.scratch_len())];
    let mut scratch = Scratch::with_parts(&lens)?;
    let [queries, scores, decoded] = scratch.parts(lens);
    let head = |row| Query { head: first.head + row, ..first };
    for (row, scaled) in queries.chunks_exact_mut(job.dim).enumerate() {
        scaled.iter_mut().zip(job.query(head(row))).for_each(|(to, q)| *to = q * job.args.scale);
    }
    states.fill(0.0);
    states.chunks_exact_mut(step).for_each(|state| state[step - 1] = f32::MIN);

    for start in keys.clone().step_by(BLOCK) {
        let block = start..keys.end.min(start + BLOCK);
        k.score(simd, (Rows::new(queries, job.dim), rows), block.clone(), (scores, BLOCK), decoded);
        for (row, state) in states.chunks_exact_mut(step).enumerate() {
            let scores = &mut scores[row * BLOCK..][..block.len().next_multiple_of(S::LANES)];
            weigh(simd, job, head(row), block.clone(), scores, state);
        }
        v.mix(simd, (Rows::new(scores, BLOCK), rows), block, (states, step), decoded);
    }
    Ok(())
}

/// Turns the scores of `keys` into weights, and rescales `state` to match them.
fn weigh<S: Simd>(
    simd: S,
    job: &Job<'_>,
    query: Query,
    keys: Range<usize>,
    scores: &mut [f32],
    state: &mut [f32],
) {
    simd.run(
        #[inline(always)]
        move || {
            job.cap(simd, scores);
            scores[keys.len()..].fill(f32::NEG_INFINITY);
            job.add_alibi(query, keys.clone(), scores, 1);
            job.add_mask(query, keys, scores, 1);
            let (sums, highest) = state.split_at_mut(state.len() - S::LANES);
            let highest = &mut highest[S::LANES - 1];
            let mut top = simd.splat(*highest);
            for scores in scores.chunks_exact(S::LANES) {
                top = simd.max(simd.read(scores), top);
            }
            let top = simd.reduce(top, |a, b| if a > b { a } else { b });
            if top > *highest {
                let shrink = simd.exp(simd.splat(*highest - top));
                for sums in sums.chunks_exact_mut(S::LANES) {
                    simd.write(sums, simd.mul(simd.read(sums), shrink));
                }
                *highest = top;
            }
            let totals = sums.len() - S::LANES;
            let mut total = simd.read(&sums[totals..]);
            for scores in scores.chunks_exact_mut(S::LANES) {
                let weights = simd.exp(simd.sub(simd.read(scores), simd.splat(top)));
                simd.write(scores, weights);
                total = simd.add(total, weights);
            }
            simd.write(&mut sums[totals..], total);
        },
    );
}

/// Combines the states of a group's runs of keys into its result.
fn merge<S: Simd>(job: &Job<'_>, first: Query, states: &[f32], out: &mut [f32]) {
    let step = state_len::<S>(job);
    for (row, out) in out.chunks_exact_mut(job.value_dim).enumerate() {
        let runs = states.chunks_exact(step).skip(row).step_by(job.group);
        let top = runs.clone().map(|state| state[step - 1]).fold(f32::MIN, f32::max);
        let mut total = 0.0;
        out.fill(0.0);
        for state in runs {
            let weight = (state[step - 1] - top).exp();
            total += weight * state[step - 2 * S::LANES..][..S::LANES].iter().sum::<f32>();
            out.iter_mut().zip(state).for_each(|(to, sum)| *to += weight * sum);
        }
        let factor = job.normalizer(first.head + row, top, total);
        out.iter_mut().for_each(|value| *value *= factor);
    }
}
