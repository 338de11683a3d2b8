//! Trading channels for resolution.

use super::{Tensor, must, numel_within_limit};

impl Tensor {
    /// `F.pixel_shuffle`: `[.., channels * factor * factor, height, width]` becomes
    /// `[.., channels, height * factor, width * factor]`.
    ///
    /// ```
    /// let x = ggml_torch::Context::cpu()?.arange(8).reshape((4, 1, 2));
    /// assert_eq!(x.pixel_shuffle(2).to_vec::<i64>()?, [0, 2, 1, 3, 4, 6, 5, 7]);
    /// assert_eq!(x.pixel_shuffle(2).pixel_unshuffle(2), x);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn pixel_shuffle(&self, factor: usize) -> Self {
        let (sizes, area) = (self.sizes(), factor.saturating_mul(factor));
        match *sizes {
            [ref outer @ .., channels, height, width] if area > 0 && channels % area == 0 => {
                let split = [channels / area, factor, factor, height, width];
                must(numel_within_limit(&[outer, &split].concat()));
                let joined = [channels / area, height * factor, width * factor];
                self.regrouped(split, [0, 3, 1, 4, 2], joined)
            }
            _ => panic!("pixel_shuffle: shape {sizes:?} has no channels for a factor of {factor}"),
        }
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    #[track_caller]
    pub fn pixel_unshuffle(&self, factor: usize) -> Self {
        let (sizes, divides) = (self.sizes(), |size: usize| size.checked_rem(factor) == Some(0));
        match *sizes {
            [ref outer @ .., channels, height, width] if divides(height) && divides(width) => {
                let split = [channels, height / factor, factor, width / factor, factor];
                must(numel_within_limit(&[outer, &split].concat()));
                let joined = [channels * factor * factor, height / factor, width / factor];
                self.regrouped(split, [0, 2, 4, 1, 3], joined)
            }
            _ => panic!("pixel_unshuffle: {factor} does not divide the images of shape {sizes:?}"),
        }
    }

    /// Splits the last three dimensions, puts the parts in `order`, and joins them again.
    #[track_caller]
    fn regrouped(&self, split: [usize; 5], order: [usize; 5], joined: [usize; 3]) -> Self {
        let outer = &self.sizes()[..self.dim() - 3];
        let order = Vec::from_iter((0..outer.len()).chain(order.map(|dim| outer.len() + dim)));
        self.reshaped(&[outer, &split].concat()).permute(order).reshaped(&[outer, &joined].concat())
    }
}
