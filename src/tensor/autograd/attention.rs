//! The gradients of fused attention, from scores that are computed again.
//!
//! The queries are taken in runs, each with only the keys that it sees, so that time and memory
//! follow the window.

use std::ops::Range;

use crate::graph::{Attention, Terms, alibi_slopes};
use crate::{Result, Tensor, fallible, keepdim};

/// The most scores that exist at once, unless a single query has more.
const SCORES: usize = 1 << 22;
/// A run of queries that see different keys is no longer, since it scores the keys of them all.
const STAGGERED_RUN: usize = 128;

/// Some queries, and the keys that any of them sees.
struct Run {
    queries: Range<usize>,
    keys: Range<usize>,
}

/// Of the inputs `x` of [`Op::Attention`](crate::graph::Op::Attention), up to the sinks.
pub(super) fn gradients(
    options: Attention,
    x: &[Tensor],
    g: &Tensor,
) -> Result<Vec<Option<Tensor>>> {
    let (terms, Attention { scale, soft_cap, .. }) = (options.terms(x), options);
    let ([batch, heads, queries, _], [_, kv_heads, keys, _]) = (x[0].dims(), x[1].dims());
    let (k, v) = (x[1].float(), x[2].float());
    // The query heads that share a key head are more rows of one product.
    let grouped = |x: &Tensor| x.reshape((batch, kv_heads, -1, x.size(-1)));
    let by_head = |x: &Tensor| x.reshape((batch, heads, -1, x.size(-1)));
    let (mut of_q, mut of_mask, mut of_sinks) = (Vec::new(), Vec::new(), Vec::new());
    let (mut of_k, mut of_v) = (KeySums::default(), KeySums::default());

    let runs = runs(terms.bounds, [batch, heads, queries, keys])?;
    // No run from this one on sees an earlier key.
    let mut floors = fallible::collect(runs.iter().map(|run| run.keys.start).chain([keys]))?;
    (0..runs.len()).rev().for_each(|at| floors[at] = floors[at].min(floors[at + 1]));
    for (run, &floor) in runs.iter().zip(&floors) {
        let [k, v] = [&k, &v].map(|x| part(x, 2, &run.keys));
        let mut g = part(g, 1, &run.queries).transpose(1, 2);
        let q = grouped(&(part(&x[0], 2, &run.queries) * scale));
        let mut scores = by_head(&q.matmul(&k.transpose(2, 3)));
        let mut slope = None;
        if let Some(cap) = soft_cap {
            let tanh = (scores / cap).tanh();
            (scores, slope) = (&tanh * cap, Some(1.0 - &tanh * &tanh));
        }
        if let Some(bias) = bias(options, &terms, heads, run)? {
            // A query that sees no key gave zeros, whatever the inputs were.
            let is_blind = bias.amax(keepdim(-1)).eq(f32::NEG_INFINITY);
            (scores, g) = (scores + is_blind.if_else(0.0, bias), is_blind.if_else(0.0, g));
        }
        // A sink is one more key, whose value is zero.
        let sinks = terms.sinks.map(|sinks| {
            sinks.reshaped(&[heads, 1, 1]).broadcast(&[batch, heads, run.queries.len(), 1])
        });
        let all = sinks.as_ref().map_or(scores.clone(), |sinks| Tensor::cat(&[&scores, sinks], 3));
        let (all, g) = (all.softmax(-1), grouped(&g));
        let weights = all.sliced(3, 0, run.keys.len());
        of_v.add(floor, run.keys.start, grouped(&weights).transpose(2, 3).matmul(&g));
        let of_weights = by_head(&g.matmul(&v.transpose(2, 3)));
        let mean = (&of_weights * &weights).sum(keepdim(-1));
        let of_sum = weights * (of_weights - &mean);
        let of_scores = grouped(&slope.map_or_else(|| of_sum.clone(), |slope| slope * &of_sum));
        of_k.add(floor, run.keys.start, of_scores.transpose(2, 3).matmul(&q));
        of_q.push(by_head(&of_scores.matmul(&k)));
        of_sinks.extend(sinks.map(|_| -mean * all.sliced(3, run.keys.len(), 1)));
        of_mask.extend(terms.mask.map(|_| padded(&of_sum, 3, run.keys.start, keys)));
    }
    let mut gradients = vec![Tensor::cat(&of_q, 2) * scale, of_k.total(keys), of_v.total(keys)];
    gradients.extend(terms.mask.map(|_| Tensor::cat(&of_mask, 2)));
    gradients.extend(terms.sinks.map(|_| Tensor::cat(&of_sinks, 2).sum([0, 2, 3])));
    Ok(gradients.into_iter().map(Some).collect())
}

fn runs(bounds: Option<&Tensor>, [batch, heads, queries, keys]: [usize; 4]) -> Result<Vec<Run>> {
    let bounds = bounds.map(|bounds| bounds.distinct().to_vec::<i64>()).transpose()?;
    let seen_by = |run: Range<usize>| {
        let Some(bounds) = &bounds else { return 0..keys };
        let rows = bounds.as_chunks::<2>().0.chunks(queries);
        let seen = rows.flat_map(|row| &row[run.clone()]).filter(|[start, end]| start < end);
        let all = seen.copied().reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
        all.map_or(0..1, |[start, end]| start as usize..end as usize)
    };
    let longest = if bounds.is_some() { STAGGERED_RUN } else { queries };
    let (mut runs, mut start) = (Vec::new(), 0);
    while start < queries {
        let most = longest.min(queries - start);
        let len = (SCORES / (batch * heads * seen_by(start..start + most).len())).clamp(1, most);
        fallible::reserve(&mut runs, 1)?;
        runs.push(Run { queries: start..start + len, keys: seen_by(start..start + len) });
        start += len;
    }
    Ok(runs)
}

/// What is added to the scores of `run`, with -inf for the keys that a query does not see.
fn bias(
    options: Attention,
    terms: &Terms<'_, Tensor>,
    heads: usize,
    run: &Run,
) -> Result<Option<Tensor>> {
    let numbers = |like: &Tensor, range: &Range<usize>| like.context.arange(range.clone());
    let mut bias =
        terms.mask.map(|mask| part(&part(mask, 2, &run.queries), 3, &run.keys).distinct());
    if let Some((max_bias, origins)) = options.alibi.zip(terms.origins) {
        let slopes = origins.context.tensor(&alibi_slopes(max_bias, heads)?, (heads, 1, 1))?;
        let positions =
            origins.distinct().reshape((-1, 1, 1, 1)) + numbers(origins, &run.queries).unsqueeze(1);
        let alibi = (positions - numbers(origins, &run.keys)).abs() * slopes;
        bias = Some(bias.map_or(alibi.clone(), |mask| mask + alibi));
    }
    let Some(bounds) = terms.bounds else { return Ok(bias) };
    let bounds = part(bounds, 1, &run.queries).distinct().unsqueeze(1);
    let keys = numbers(&bounds, &run.keys);
    let is_seen = keys.ge(bounds.sliced(3, 0, 1)) * keys.lt(bounds.sliced(3, 1, 1));
    let bias = bias.unwrap_or_else(|| bounds.context.new_f32(0.0));
    Ok(Some(is_seen.if_else(bias, f32::NEG_INFINITY)))
}

/// Sums gradients of overlapping ranges of keys, without ever adding to the finished ones.
#[derive(Default)]
struct KeySums {
    finished: Vec<Tensor>,
    /// The sum so far for the keys from `floor` on.
    open: Option<Tensor>,
    floor: usize,
}

impl KeySums {
    /// Adds `term` to the keys from `start` on. No key before `floor` gets any more.
    fn add(&mut self, floor: usize, start: usize, term: Tensor) {
        let open = self.open.take().unwrap_or_else(|| term.sliced(2, 0, 0));
        let (passed, end) = (floor - self.floor, start + term.size(2));
        let len = open.size(2).max(end - self.floor);
        let open = padded(&open, 2, 0, len);
        if passed > 0 {
            // A copy, so that the rest of the sum is not kept with it.
            self.finished.push(open.sliced(2, 0, passed).deep_clone());
        }
        let sum =
            open.sliced(2, passed, len - passed) + padded(&term, 2, start - floor, len - passed);
        (self.open, self.floor) = (Some(sum), floor);
    }

    fn total(mut self, keys: usize) -> Tensor {
        self.finished.extend(self.open.map(|open| padded(&open, 2, 0, keys - self.floor)));
        Tensor::cat(&self.finished, 2)
    }
}

fn part(x: &Tensor, dim: usize, range: &Range<usize>) -> Tensor {
    x.sliced(dim, range.start, range.len())
}

/// `x` at `start` among `len` zeros along `dim`.
fn padded(x: &Tensor, dim: usize, start: usize, len: usize) -> Tensor {
    if x.size(dim) == len {
        return x.clone();
    }
    let zeros = |count: usize| {
        let mut sizes = x.sizes().to_vec();
        sizes[dim] = count;
        x.context.repeated_zero(&sizes)
    };
    Tensor::cat(&[zeros(start), x.clone(), zeros(len - start - x.size(dim))], dim)
}
