//! Attention for many queries: each lane is a query, so the softmax needs no sums across lanes.
//!
//! A panel is three vectors of queries that share a key head. A task holds several panels, so
//! that a block of keys and values is fetched and converted once for all of them.

use std::ops::Range;

use super::{BLOCK, Job, Query, few};
use crate::Result;
use crate::cpu::Workers;
use crate::kernels::simd::tiles::{PANEL_VECTORS, Product, Rows, transpose};
use crate::kernels::simd::{Disjoint, MAX_LANES, Scratch, Simd, prefetch_bytes, try_for_each};

const MOST_ROWS_OF_TASK: usize = 192;
const WIDEST_PANEL: usize = PANEL_VECTORS * MAX_LANES;

pub(super) fn attend<S: Simd>(
    simd: S,
    workers: &Workers,
    job: &Job<'_>,
    out: Disjoint<'_>,
) -> Result<()> {
    let (rows, heads) = (job.queries * job.group, job.batch * job.key_heads);
    let fair_share = rows.div_ceil((4 * workers.threads()).div_ceil(heads));
    let each = fair_share.next_multiple_of(PANEL_VECTORS * S::LANES).min(MOST_ROWS_OF_TASK);
    let parts = rows.div_ceil(each);
    try_for_each(workers, heads * parts, &|task| {
        // Later queries see more keys under a causal mask, so they go first.
        let (head, start) = (task / parts, (parts - 1 - task % parts) * each);
        let query = |row: usize| Query {
            batch: head / job.key_heads,
            head: head % job.key_heads * job.group + row % job.group,
            position: row / job.group,
        };
        let queries: Vec<Query> = (start..rows.min(start + each)).map(query).collect();
        run_task(simd, job, &queries, out)
    })
}

fn run_task<S: Simd>(simd: S, job: &Job<'_>, queries: &[Query], out: Disjoint<'_>) -> Result<()> {
    let width = PANEL_VECTORS * S::LANES;
    let [k, v] = job.keys_and_values(queries[0]);
    for &query in queries {
        prefetch_bytes(job.query(query).as_ptr(), size_of::<f32>() * job.dim);
    }
    let panel_len = (job.dim + job.value_dim) * width;
    let all_panels = queries.len().div_ceil(width) * panel_len;
    let lens = [all_panels, BLOCK * k.step(), BLOCK * v.step(), BLOCK * width];
    let mut scratch = Scratch::with_parts(&lens)?;
    let [memory, keys, values, scores] = scratch.parts(lens);
    let mut panels: Vec<Panel<'_>> = (queries.chunks(width).zip(memory.chunks_mut(panel_len)))
        .map(|(queries, memory)| Panel::new(simd, job, queries, memory))
        .collect();

    let all = union(panels.iter().map(|panel| panel.seen_by_any.clone()));
    for start in all.clone().step_by(BLOCK) {
        let end = all.end.min(start + BLOCK);
        let block = [k.decode(simd, start..end, keys), v.decode(simd, start..end, values)];
        [k, v].iter().for_each(|head| head.prefetch(end..all.end));
        for panel in &mut panels {
            if end == all.end {
                panel
                    .queries
                    .iter()
                    .for_each(|&at| out.prefetch(job.destination(at), job.value_dim));
            }
            let seen = start.max(panel.seen_by_any.start)..end.min(panel.seen_by_any.end);
            if !seen.is_empty() {
                let rows = block.map(|rows| rows.skip(seen.start - start));
                panel.absorb(simd, job, seen, rows, scores);
            }
        }
    }

    for panel in &mut panels {
        let checks = panel.normalize(simd, job);
        let (sums, sizes) = (Rows::new(panel.sums, width), [job.value_dim, panel.queries.len()]);
        transpose(simd, |row| sums.skip(row).data, sizes, values, v.step());
        for (lane, &query) in panel.queries.iter().enumerate() {
            // SAFETY: each query belongs to one task.
            let out = unsafe { out.slice(job.destination(query), job.value_dim) };
            out.copy_from_slice(&values[lane * v.step()..][..job.value_dim]);
            // A weight of 0 does not hide NaN in a value that only other lanes see.
            if checks[lane].is_nan() && job.visible(query) != panel.seen_by_any {
                let row = query.head % job.group;
                let mut group = Scratch::new(job.group * job.value_dim)?;
                let first = Query { head: query.head - row, ..query };
                few::whole(simd, job, first, group.floats())?;
                out.copy_from_slice(&group.floats()[row * job.value_dim..][..job.value_dim]);
            }
        }
    }
    Ok(())
}

/// The smallest range that holds all of `ranges`.
fn union(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let filled = ranges.filter(|range| !range.is_empty());
    filled.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

/// The running softmax of up to three vectors of queries.
struct Panel<'a> {
    queries: &'a [Query],
    /// The scaled queries, `[D, lanes]`.
    columns: &'a [f32],
    /// The weighted sums of values, `[Dv, lanes]`.
    sums: &'a mut [f32],
    /// The highest score of each lane, to which its weights are relative.
    highest: [f32; WIDEST_PANEL],
    totals: [f32; WIDEST_PANEL],
    visible: [Range<usize>; WIDEST_PANEL],
    seen_by_any: Range<usize>,
    seen_by_all: Range<usize>,
}

impl<'a> Panel<'a> {
    fn new<S: Simd>(simd: S, job: &Job<'_>, queries: &'a [Query], memory: &'a mut [f32]) -> Self {
        let width = PANEL_VECTORS * S::LANES;
        let (columns, sums) = memory.split_at_mut(job.dim * width);
        transpose(simd, |lane| job.query(queries[lane]), [queries.len(), job.dim], columns, width);
        simd.run(
            #[inline(always)]
            || {
                let scale = job.args.scale;
                columns.iter_mut().for_each(|value| *value *= scale);
            },
        );
        sums.fill(0.0);
        let mut visible = [const { 0..0 }; WIDEST_PANEL];
        visible.iter_mut().zip(queries).for_each(|(keys, &query)| *keys = job.visible(query));
        let ranges = visible[..queries.len()].iter().cloned();
        let seen_by_any = union(ranges.clone());
        let seen_by_all = ranges.fold(0..job.keys, |a, b| a.start.max(b.start)..a.end.min(b.end));
        let (highest, totals) = ([f32::MIN; WIDEST_PANEL], [0.0; WIDEST_PANEL]);
        Self { queries, columns, sums, highest, totals, visible, seen_by_any, seen_by_all }
    }

    /// Takes in the keys `seen`, which are the first rows of `keys` and `values`.
    fn absorb<S: Simd>(
        &mut self,
        simd: S,
        job: &Job<'_>,
        seen: Range<usize>,
        [keys, values]: [Rows<'_, f32>; 2],
        scores: &mut [f32],
    ) {
        let (width, vectors) = (PANEL_VECTORS * S::LANES, self.queries.len().div_ceil(S::LANES));
        let (count, scores) = (seen.len(), &mut scores[..seen.len() * width]);
        let (a, b) = (keys.matrix(), Rows::new(self.columns, width));
        Product { a, b, rows: count, depth: job.dim, vectors, accumulate: false, ahead: 0 }
            .write(simd, scores, width);
        simd.run(
            #[inline(always)]
            || {
                job.cap(simd, scores);
                self.mask(simd, job, seen, scores);
                self.weigh(simd, scores);
            },
        );
        let (a, b) = (values.transposed(), Rows::new(scores, width));
        Product { a, b, rows: job.value_dim, depth: count, vectors, accumulate: true, ahead: 0 }
            .write(simd, self.sums, width);
    }

    /// Turns the sums into means. Gives a value for each lane that is NaN if one of its means is.
    fn normalize<S: Simd>(&mut self, simd: S, job: &Job<'_>) -> [f32; WIDEST_PANEL] {
        let (mut factors, mut checks) = ([0.0; WIDEST_PANEL], [0.0; WIDEST_PANEL]);
        for (lane, query) in self.queries.iter().enumerate() {
            factors[lane] = job.normalizer(query.head, self.highest[lane], self.totals[lane]);
        }
        simd.run(
            #[inline(always)]
            || {
                for lane in (0..self.queries.len()).step_by(S::LANES) {
                    let (factor, mut check) = (simd.read(&factors[lane..]), simd.zero());
                    for sums in self.sums.chunks_exact_mut(PANEL_VECTORS * S::LANES) {
                        let means = simd.mul(simd.read(&sums[lane..]), factor);
                        simd.write(&mut sums[lane..], means);
                        check = simd.add(check, means);
                    }
                    simd.write(&mut checks[lane..], check);
                }
            },
        );
        checks
    }

    #[inline(always)]
    fn mask<S: Simd>(&self, simd: S, job: &Job<'_>, seen: Range<usize>, scores: &mut [f32]) {
        let width = PANEL_VECTORS * S::LANES;
        match job.args.mask.map(|mask| &mask.layout.strides) {
            Some(strides) if (job.group == 1 || strides[1] == 0) && strides[2] == 0 => {
                let mut terms = [0.0; BLOCK];
                job.add_mask(self.queries[0], seen.clone(), &mut terms, 1);
                for (scores, term) in scores.chunks_exact_mut(width).zip(terms) {
                    scores.iter_mut().for_each(|score| *score += term);
                }
            }
            Some(_) => {
                for (lane, &query) in self.queries.iter().enumerate() {
                    job.add_mask(query, seen.clone(), &mut scores[lane..], width);
                }
            }
            None => {}
        }
        if job.args.alibi.is_some() {
            for (lane, &query) in self.queries.iter().enumerate() {
                job.add_alibi(query, seen.clone(), &mut scores[lane..], width);
            }
        }
        if self.seen_by_all.start <= seen.start && seen.end <= self.seen_by_all.end {
            return;
        }
        let (mut starts, mut ends) = ([0.0; WIDEST_PANEL], [0.0; WIDEST_PANEL]);
        let relative = |key: usize| key.saturating_sub(seen.start).min(BLOCK) as u8 as f32;
        for (lane, keys) in self.visible[..width].iter().enumerate() {
            (starts[lane], ends[lane]) = (relative(keys.start), relative(keys.end));
        }
        let (hidden, mut key) = (simd.splat(f32::NEG_INFINITY), simd.zero());
        for scores in scores.chunks_exact_mut(width) {
            for lane in [0, S::LANES, 2 * S::LANES] {
                let score = simd.read(&scores[lane..]);
                let score = simd.if_less(key, simd.read(&starts[lane..]), hidden, score);
                let score = simd.if_less(key, simd.read(&ends[lane..]), score, hidden);
                simd.write(&mut scores[lane..], score);
            }
            key = simd.add(key, simd.splat(1.0));
        }
    }

    /// Turns scores into weights, and rescales the sums to match them.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, scores: &mut [f32]) {
        let width = PANEL_VECTORS * S::LANES;
        let mut tops = [simd.zero(); PANEL_VECTORS];
        for (vector, top) in tops.iter_mut().enumerate() {
            *top = simd.read(&self.highest[vector * S::LANES..]);
        }
        for scores in scores.chunks_exact(width) {
            for (vector, top) in tops.iter_mut().enumerate() {
                *top = simd.max(simd.read(&scores[vector * S::LANES..]), *top);
            }
        }
        for (lane, top) in (0..self.queries.len().min(width)).step_by(S::LANES).zip(tops) {
            let shrink = simd.exp(simd.sub(simd.read(&self.highest[lane..]), top));
            simd.write(&mut self.highest[lane..], top);
            let mut total = simd.zero();
            for scores in scores.chunks_exact_mut(width) {
                let weights = simd.exp(simd.sub(simd.read(&scores[lane..]), top));
                simd.write(&mut scores[lane..], weights);
                total = simd.add(total, weights);
            }
            let total = simd.fma(simd.read(&self.totals[lane..]), shrink, total);
            simd.write(&mut self.totals[lane..], total);
            for sums in self.sums.chunks_exact_mut(width) {
                let shrunk = simd.mul(simd.read(&sums[lane..]), shrink);
                simd.write(&mut sums[lane..], shrunk);
            }
        }
    }
}
