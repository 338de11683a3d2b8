//! Triangular systems of equations.

use super::custom::builtin;
use super::promote::common_sizes;
use super::{Tensor, must};

/// The options of [`Tensor::solve_triangular`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct TriangularOptions {
    upper: bool,
    left: bool,
    unitriangular: bool,
}

impl TriangularOptions {
    /// Only the diagonal and what lies below it are read.
    pub fn lower() -> Self {
        Self { upper: false, left: true, unitriangular: false }
    }

    /// Only the diagonal and what lies above it are read.
    pub fn upper() -> Self {
        Self { upper: true, ..Self::lower() }
    }

    /// Whether the equation is `A X = B`, which is the default, or else `X A = B`.
    pub fn left(self, left: bool) -> Self {
        Self { left, ..self }
    }

    /// Whether the diagonal is taken to be ones, and is not read. The default is false.
    pub fn unitriangular(self, unitriangular: bool) -> Self {
        Self { unitriangular, ..self }
    }

    fn transposed(self) -> Self {
        Self { upper: !self.upper, ..self }
    }
}

impl Tensor {
    /// `torch.linalg.solve_triangular`: the `X` for which `self.matmul(X)` is `b`.
    ///
    /// `self` is `[.., n, n]` and `b` is `[.., n, k]`. Their batches broadcast.
    ///
    /// ```
    /// use ggml_torch::{Context, TriangularOptions};
    ///
    /// let ctx = Context::cpu()?;
    /// let (a, b) = (ctx.tensor(&[2.0, 0.0, 1.0, 1.0], (2, 2))?, ctx.tensor(&[4.0, 5.0], (2, 1))?);
    /// assert_eq!(a.solve_triangular(&b, &TriangularOptions::lower()).to_vec::<f32>()?, [2.0, 3.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn solve_triangular(&self, b: &Self, options: &TriangularOptions) -> Self {
        const OP: &str = "solve_triangular";
        let (own, given) = (self.sizes(), b.sizes());
        let fits = matches!((own, given), (&[.., m, n], &[.., rows, columns])
            if m == n && n == if options.left { rows } else { columns });
        assert!(fits, "{OP}: shapes {own:?} and {given:?} are not a system of equations");
        let batch = common_sizes(OP, &own[..own.len() - 2], &given[..given.len() - 2]);
        let [a, b] = [self, b].map(|x| (x, [&batch, &x.sizes()[x.dim() - 2..]].concat()));
        let (a, b) = (a.0.floats_only(OP).broadcast(&a.1), b.0.floats_only(OP).broadcast(&b.1));
        match options.left {
            true => a.substituted(&b, *options),
            false => a.mt().substituted(&b.mt(), options.transposed()).mt(),
        }
    }

    /// Solves `A X = B` for equal batches.
    #[track_caller]
    fn substituted(&self, b: &Self, options: TriangularOptions) -> Self {
        let TriangularOptions { upper, unitriangular, .. } = options;
        let (batch, &[n, k]) = b.sizes().split_last_chunk().expect("they are matrices");
        let count = batch.iter().product();
        let flags = must(self.context.tensor(&[upper, unitriangular].map(i64::from), 2));
        let inputs = [&self.reshaped(&[count, n, n]), &b.reshaped(&[count, n, k]), &flags];
        let solution = builtin!(solve_triangular -> F32).apply(&inputs, b.sizes());
        solution.derived_by([self, b], move |g, x, [a, _]| {
            let of_b = a.mt().substituted(g, options.transposed());
            let (of_a, skipped) = (-of_b.matmul(&x.mt()), i64::from(unitriangular));
            [if upper { of_a.triu(skipped) } else { of_a.tril(-skipped) }, of_b]
        })
    }

    /// Each matrix transposed.
    #[track_caller]
    pub(super) fn mt(&self) -> Self {
        self.transpose(-2, -1)
    }
}
