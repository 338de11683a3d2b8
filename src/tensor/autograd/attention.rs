//! The gradients of fused attention, from scores that are computed again.

use super::rules::softmax;
use crate::{Tensor, keepdim};

/// The most scores that exist at once, unless a single query has more.
const SCORES: usize = 1 << 22;

/// The inputs of [`Op::Attention`](crate::graph::Op::Attention).
pub(super) struct Inputs<'a> {
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
    pub mask: Option<&'a Tensor>,
    pub bounds: Option<&'a Tensor>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

impl Inputs<'_> {
    /// Of the queries, the keys, the values and the mask.
    pub fn gradients(&self, g: &Tensor) -> Vec<Option<Tensor>> {
        let ([batch, heads, queries, _], [_, kv_heads, keys, _]) = (self.q.dims(), self.k.dims());
        let (k, v) = (self.k.float(), self.v.float());
        // The query heads that share a key head are more rows of one product.
        let grouped = |x: &Tensor| x.reshape((batch, kv_heads, -1, x.size(-1)));
        let by_head = |x: &Tensor| x.reshape((batch, heads, -1, x.size(-1)));
        let (mut of_q, mut of_mask, mut of_k, mut of_v) = (Vec::new(), Vec::new(), None, None);
        let add = |sum: &mut Option<Tensor>, term: Tensor| {
            *sum = Some(sum.take().map_or_else(|| term.clone(), |sum| sum + &term));
        };

        let step = (SCORES / (batch * heads * keys)).max(1);
        for start in (0..queries).step_by(step) {
            let len = step.min(queries - start);
            let mut g = g.sliced(1, start, len).transpose(1, 2);
            let q = grouped(&(self.q.sliced(2, start, len) * self.scale));
            let mut scores = by_head(&q.matmul(&k.transpose(2, 3)));
            let mut slope = None;
            if let Some(cap) = self.soft_cap {
                let tanh = (scores / cap).tanh();
                (scores, slope) = (&tanh * cap, Some(1.0 - &tanh * &tanh));
            }
            if let Some(bias) = self.bias(start, len) {
                // A query that sees no key gave zeros, whatever the inputs were.
                let is_blind = bias.amax(keepdim(-1)).eq(f32::NEG_INFINITY);
                (scores, g) = (scores + is_blind.if_else(0.0, bias), is_blind.if_else(0.0, g));
            }
            let (weights, g) = (scores.softmax(-1), grouped(&g));
            add(&mut of_v, grouped(&weights).transpose(2, 3).matmul(&g));
            let of_sum = softmax(&weights, &by_head(&g.matmul(&v.transpose(2, 3))));
            let of_scores = grouped(&slope.map_or_else(|| of_sum.clone(), |slope| slope * &of_sum));
            add(&mut of_k, of_scores.transpose(2, 3).matmul(&q));
            of_q.push(by_head(&of_scores.matmul(&k)));
            of_mask.push(of_sum);
        }
        let of_mask = self.mask.map(|_| Tensor::cat(&of_mask, 2));
        vec![Some(Tensor::cat(&of_q, 2) * self.scale), of_k, of_v, of_mask]
    }

    /// What is added to the scores of `len` queries, with -inf for the keys that they do not see.
    fn bias(&self, start: usize, len: usize) -> Option<Tensor> {
        let mask = self.mask.map(|mask| mask.sliced(2, start, len).distinct());
        let Some(bounds) = self.bounds else { return mask };
        let bounds = bounds.sliced(1, start, len).distinct().unsqueeze(1);
        let keys = bounds.context.arange(self.k.size(2));
        let is_seen = keys.ge(bounds.sliced(3, 0, 1)) * keys.lt(bounds.sliced(3, 1, 1));
        let mask = mask.unwrap_or_else(|| bounds.context.new_f32(0.0));
        Some(is_seen.if_else(mask, f32::NEG_INFINITY))
    }
}
