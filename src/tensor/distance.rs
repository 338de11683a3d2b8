//! Distances between all pairs of vectors.

use super::custom::builtin;
use super::promote::common_sizes;
use super::{Scalar, Tensor, keepdim};

/// From this many rows on, PyTorch too takes Euclid's distance from a matrix product.
const ROWS_FOR_A_PRODUCT: usize = 26;

impl Tensor {
    /// The distance, by the [`norm`](Self::norm) of order `p`, of each row of `[.., m, width]` from
    /// each row of `[.., n, width]`. The batches broadcast, and the result is `[.., m, n]`.
    ///
    /// As in PyTorch, `p = 2` with over 25 rows uses a matrix product, which is fast but leaves an
    /// error of about a thousandth of the rows' length in distances near zero.
    #[track_caller]
    pub fn cdist(&self, other: &Self, p: impl Scalar) -> Self {
        let (own, given, p) = (self.sizes(), other.sizes(), p.number().to_f64());
        let (m, n, width) = match (own, given) {
            (&[.., m, width], &[.., n, theirs]) if width == theirs => (m, n, width),
            _ => panic!("cdist: shapes {own:?} and {given:?} do not have rows of one length"),
        };
        assert!(p >= 0.0, "cdist: the order is {p}, but must be 0 or more");
        let batch = common_sizes("cdist", &own[..own.len() - 2], &given[..given.len() - 2]);
        let sizes = [&batch, &[m, n][..]].concat();
        let (a, b) = (self.floats_only("cdist"), other.floats_only("cdist"));
        if p == 2.0 && m.max(n) >= ROWS_FOR_A_PRODUCT {
            return a.distances_by_product(&b);
        }
        let count = batch.iter().product();
        let a = a.broadcast(&[&batch, &[m, width][..]].concat()).reshaped(&[count, m, width]);
        let b = b.broadcast(&[&batch, &[n, width][..]].concat()).reshaped(&[count, n, width]);
        let order = self.context.full((), p);
        let distances = builtin!(cdist -> F32).apply(&[&a, &b, &order], [count, m, n]);
        let distances = distances.derived_by([&a, &b], move |g, y, [a, b]| {
            let gradient = builtin!(cdist_gradient -> F32);
            [
                gradient.apply(&[a, b, &order, y, g], a.sizes()),
                gradient.apply(&[b, a, &order, &y.mt(), &g.mt()], b.sizes()),
            ]
        });
        distances.reshaped(&sizes)
    }

    #[track_caller]
    fn distances_by_product(&self, other: &Self) -> Self {
        let lengths = self.square().sum(keepdim(-1)) + other.square().sum(keepdim(-1)).mt();
        let distances = (lengths - self.matmul(&other.mt()) * 2.0).clamp_min(0.0).sqrt();
        distances.derived_by([self, other], |g, y, [a, b]| {
            let pull = y.eq(0.0).if_else(0.0, g / y);
            [(a, b, pull.clone()), (b, a, pull.mt())]
                .map(|(own, other, pull)| own * pull.sum(keepdim(-1)) - pull.matmul(other))
        })
    }
}
