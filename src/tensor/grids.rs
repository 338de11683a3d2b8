//! Evenly spaced coordinates.

use std::borrow::Borrow;

use super::{Context, Scalar, Tensor, must, numel_within_limit};

impl Context {
    /// `steps` evenly spaced F32 values from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(&self, start: impl Scalar, end: impl Scalar, steps: usize) -> Tensor {
        let [start, end] = [start.number(), end.number()].map(|number| number.to_f64() as f32);
        if steps <= 1 {
            return self.full(steps, start);
        }
        let step = (end - start) / (steps - 1) as f32;
        must(self.written_by::<f32>(&[steps], |values| {
            // Each half is counted from its own end, so that both ends are exact.
            for (at, value) in values.iter_mut().enumerate() {
                *value = match at < steps / 2 {
                    true => step.mul_add(at as f32, start),
                    false => (-step).mul_add((steps - 1 - at) as f32, end),
                };
            }
        }))
    }
}

impl Tensor {
    /// Each of some vectors, repeated over the grid that they span, without copying.
    ///
    /// With the `indexing` `"ij"` vector `n` runs along dimension `n`. `"xy"` swaps the first two.
    ///
    /// ```
    /// use ggml_torch::{Context, Tensor};
    ///
    /// let ctx = Context::cpu()?;
    /// let grids = Tensor::meshgrid(&[ctx.arange(2), ctx.arange(3)], "ij");
    /// assert_eq!(grids[0].to_vec::<i64>()?, [0, 0, 0, 1, 1, 1]);
    /// assert_eq!(grids[1].to_vec::<i64>()?, [0, 1, 2, 0, 1, 2]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn meshgrid(vectors: &[impl Borrow<Self>], indexing: &str) -> Vec<Self> {
        assert!(matches!(indexing, "ij" | "xy"), "meshgrid: {indexing:?} is not \"ij\" or \"xy\"");
        assert!(!vectors.is_empty(), "meshgrid: no tensors were given");
        let vectors = Vec::from_iter(vectors.iter().map(Borrow::borrow));
        if let Some(other) = vectors.iter().find(|vector: &&&Self| vector.dim() > 1) {
            panic!("meshgrid: shape {:?} is not a vector", other.sizes());
        }
        let is_swapped = indexing == "xy" && vectors.len() > 1;
        let axis = |at: usize| if is_swapped && at < 2 { 1 - at } else { at };
        let sizes = Vec::from_iter((0..vectors.len()).map(|at| vectors[axis(at)].numel()));
        must(numel_within_limit(&sizes));
        (0..vectors.len()).map(|at| vectors[at].along(axis(at), &sizes)).collect()
    }
}
