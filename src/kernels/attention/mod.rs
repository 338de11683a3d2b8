//! Scaled dot-product attention, summed in F32, one block of keys at a time.

mod cache;
mod few;
mod many;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::cache::Head;
use super::simd::{Disjoint, Simd, with_simd};
use super::{Cpu, View};
use crate::Result;
use crate::cpu::Workers;

/// The keys that are scored before the running softmax is brought up to date.
const BLOCK: usize = 64;

/// The last dimensions of `q`, `k` and `v` are contiguous, and no dimension is empty.
pub(crate) struct AttentionArgs<'a> {
    /// F32 `[B, H, T, D]`.
    pub q: View<'a>,
    /// F32, F16 or Q8_0 `[B, Hkv, S, D]`. Head `h` uses key head `h / (H / Hkv)`.
    pub k: View<'a>,
    /// `[B, Hkv, S, Dv]`, of the dtype of `k`.
    pub v: View<'a>,
    /// F32 `[B, H, T, S]`, added to the scores.
    pub mask: Option<View<'a>>,
    /// `[H]`: a logit that joins each of the head's softmaxes, and has no value.
    pub sinks: Option<&'a [f32]>,
    pub alibi: Option<Alibi<'a>>,
    /// I32 `[B, T, 2]`: query `(b, t)` sees the keys `start..end`. The others may hold anything.
    pub bounds: Option<View<'a>>,
    pub scale: f32,
    /// Makes a scaled score `cap * tanh(score / cap)`, before the mask.
    pub soft_cap: Option<f32>,
}

/// Adds the distance from the query to the key, times the head's slope, to each score.
#[derive(Clone, Copy)]
pub(crate) struct Alibi<'a> {
    pub slopes: &'a [f32],
    /// I64 `[B]`: the position of the first query among the keys.
    pub origins: View<'a>,
}

/// The negative slope of each head, of which the shallowest is `-2^-max_bias`.
pub(crate) fn alibi_slopes(max_bias: f32, heads: usize) -> Result<Vec<f32>> {
    // Past the largest power of two, heads take the slopes that lie between the earlier ones.
    let whole = 1 << heads.ilog2();
    let step =
        |head: usize| if head < whole { head as f32 + 1.0 } else { (head - whole) as f32 + 0.5 };
    crate::fallible::collect((0..heads).map(|head| -(-max_bias * step(head) / whole as f32).exp2()))
}

/// Writes the dense `[B, T, H, Dv]` result. A query that sees no key gives zeros.
pub(crate) fn attention(cpu: Cpu<'_>, args: &AttentionArgs<'_>, out: &mut [f32]) -> Result<()> {
    with_simd!(cpu.isa, |simd| attend(simd, cpu.workers, args, out))
}

fn attend<S: Simd>(
    simd: S,
    workers: &Workers,
    args: &AttentionArgs<'_>,
    out: &mut [f32],
) -> Result<()> {
    let job = &Job::new(args);
    assert_eq!(out.len(), job.batch * job.queries * job.heads * job.value_dim);
    let many = job.queries > 1 && job.queries * job.group >= S::LANES;
    let run = if many { many::attend::<S> } else { few::attend::<S> };
    run(simd, workers, job, Disjoint::new(out))
}

/// The arguments with their sizes named.
struct Job<'a> {
    args: &'a AttentionArgs<'a>,
    batch: usize,
    heads: usize,
    key_heads: usize,
    /// The query heads that share a key head.
    group: usize,
    queries: usize,
    keys: usize,
    dim: usize,
    value_dim: usize,
}

/// One head of one query.
#[derive(Clone, Copy, Default)]
struct Query {
    batch: usize,
    head: usize,
    position: usize,
}

impl<'a> Job<'a> {
    fn new(args: &'a AttentionArgs<'a>) -> Self {
        let (q, v) = (&args.q.layout.sizes, &args.v.layout.sizes);
        let (batch, heads, queries, dim) = (q[0], q[1], q[2], q[3]);
        let (key_heads, keys, value_dim) = (v[1], v[2], v[3]);
        let group = heads / key_heads;
        Self { args, batch, heads, key_heads, group, queries, keys, dim, value_dim }
    }

    fn query(&self, query: Query) -> &'a [f32] {
        self.args.q.floats_at(&[query.batch, query.head, query.position], self.dim)
    }

    fn keys_and_values(&self, query: Query) -> [Head<'a>; 2] {
        [self.args.k, self.args.v].map(|view| Head::new(view, query.batch, query.head / self.group))
    }

    /// The keys that `query` sees.
    fn visible(&self, query: Query) -> Range<usize> {
        let Some(bounds) = self.args.bounds else { return 0..self.keys };
        let pair = &bounds.elements::<i32>()[bounds.start(&[query.batch, query.position])..];
        let within = |bound: i32| (bound.max(0) as usize).min(self.keys);
        let (first, end) = (within(pair[0]), within(pair[bounds.layout.strides[2]]));
        first..end.max(first)
    }

    /// Adds the mask of `query` for `keys` to scores that are `step` apart.
    #[inline(always)]
    fn add_mask(&self, query: Query, keys: Range<usize>, scores: &mut [f32], step: usize) {
        let Some(mask) = self.args.mask else { return };
        let first = mask.start(&[query.batch, query.head, query.position, keys.start]);
        let (terms, stride) = (&mask.elements::<f32>()[first..], mask.layout.strides[3]);
        for key in 0..keys.len() {
            scores[key * step] += terms[key * stride];
        }
    }

    /// Adds ALiBi's bias of `query` for `keys` to scores that are `step` apart.
    #[inline(always)]
    fn add_alibi(&self, query: Query, keys: Range<usize>, scores: &mut [f32], step: usize) {
        let Some(Alibi { slopes, origins }) = self.args.alibi else { return };
        let origin: i64 = origins.elements()[origins.start(&[query.batch])];
        let first = (origin + query.position as i64 - keys.start as i64) as f32;
        for key in 0..keys.len() {
            scores[key * step] += slopes[query.head] * (first - key as i32 as f32).abs();
        }
    }

    /// What turns a head's weighted sums into means, if its weights are relative to the score `top`.
    /// No visible key gives a total of 0, and zeros.
    fn normalizer(&self, head: usize, top: f32, total: f32) -> f32 {
        let total = self.args.sinks.map_or(total, |sinks| total + (sinks[head] - top).exp());
        if total == 0.0 { 0.0 } else { total.recip() }
    }

    /// Applies the soft cap to whole vectors of scores.
    #[inline(always)]
    fn cap<S: Simd>(&self, simd: S, scores: &mut [f32]) {
        let Some(cap) = self.args.soft_cap else { return };
        let (one, gain) = (simd.splat(1.0), simd.splat(2.0 / cap));
        for scores in scores.chunks_exact_mut(S::LANES) {
            // tanh(x) = 1 - 2 / (e^2x + 1) cancels near 0, where its series takes over.
            let score = simd.read(scores);
            let double = simd.mul(score, gain);
            let far = simd.div(simd.splat(2.0 * cap), simd.add(simd.exp(double), one));
            let square = simd.mul(double, double);
            let mut series = simd.splat(-17.0 / 20160.0);
            for term in [1.0 / 120.0, -1.0 / 12.0, 1.0] {
                series = simd.fma(series, square, simd.splat(term));
            }
            let (near, far) = (simd.mul(score, series), simd.sub(simd.splat(cap), far));
            simd.write(scores, simd.if_less(square, simd.splat(0.16), near, far));
        }
    }

    /// Where the result for `query` starts.
    fn destination(&self, query: Query) -> usize {
        ((query.batch * self.queries + query.position) * self.heads + query.head) * self.value_dim
    }
}
