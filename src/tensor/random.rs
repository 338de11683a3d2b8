//! Random integers, orders and categories. See [`Context::manual_seed`].

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::args::checked_sizes;
use super::custom::builtin;
use super::{Context, Int, Shape, Tensor, must};

impl Context {
    /// I64 values drawn uniformly from `low..high`. See [`manual_seed`](Self::manual_seed).
    #[track_caller]
    pub fn randint(&self, low: impl Int, high: impl Int, shape: impl Shape) -> Tensor {
        let (range, sizes) = (low.int()..high.int(), must(checked_sizes("randint", &shape.ints())));
        assert!(!range.is_empty(), "randint: the range {range:?} is empty");
        let mut random = Pcg64Mcg::seed_from_u64(self.next_seed());
        must(self.written_by::<i64>(&sizes, |values| {
            values.fill_with(|| random.random_range(range.clone()));
        }))
    }

    /// The I64 values `0..len` in a random order.
    #[track_caller]
    pub fn randperm(&self, len: usize) -> Tensor {
        must(self.written_by::<i64>(&[len], |values| {
            (0..).zip(values.iter_mut()).for_each(|(at, value)| *value = at);
            values.shuffle(&mut Pcg64Mcg::seed_from_u64(self.next_seed()));
        }))
    }
}

impl Tensor {
    /// For each row of weights `[rows?, categories]`, `count` I64 categories drawn in proportion.
    ///
    /// Without `replacement` they differ, and those of weight zero come last. The evaluation fails if
    /// a weight is negative or not finite, or if a row's are all zero.
    ///
    /// ```
    /// let weights = ggml_torch::Context::cpu()?.tensor(&[0.0, 3.0, 0.0], 3)?;
    /// assert_eq!(weights.multinomial(2, true).to_vec::<i64>()?, [1, 1]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn multinomial(&self, count: impl Int, replacement: bool) -> Self {
        let (count, sizes) = (count.int(), self.sizes());
        let (&[categories @ (1..)] | &[_, categories @ (1..)]) = sizes else {
            panic!("multinomial: shape {sizes:?} is not [rows?, categories]");
        };
        assert!(
            count > 0 && (replacement || count <= categories as i64),
            "multinomial: cannot draw {count} of {categories} categories"
        );
        let weights =
            self.floats_only("multinomial").reshaped(&[self.numel() / categories, categories]);
        let settings = [self.context.next_seed() as i64, replacement.into()];
        let settings = must(self.context.tensor(&settings, 2));
        let sizes = [&sizes[..self.dim() - 1], &[count as usize]].concat();
        builtin!(multinomial -> I64).apply(&[&weights, &settings], sizes)
    }
}
