//! Looking values up among others.

use super::Tensor;
use super::custom::builtin;
use super::promote::promote;
use crate::DType;

impl Tensor {
    /// For each of `values`, the I64 place in this ascending sequence where it would be inserted:
    /// before its equals, or with `right` after them.
    ///
    /// `self` is a vector, or `[.., len]` for values `[.., count]`.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let (sorted, values) = (ctx.tensor(&[1, 3, 5], 3)?, ctx.tensor(&[3, 6], 2)?);
    /// assert_eq!(sorted.searchsorted(&values, false).to_vec::<i64>()?, [1, 3]);
    /// assert_eq!(values.bucketize(&sorted, true).to_vec::<i64>()?, [2, 3]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn searchsorted(&self, values: &Self, right: bool) -> Self {
        let (own, given) = (self.sizes(), values.sizes());
        let fits = own.split_last().filter(|(_, batch)| {
            batch.is_empty() || given.split_last().is_some_and(|(_, theirs)| theirs == *batch)
        });
        let Some((&len, batch)) = fits else {
            panic!("searchsorted: values of shape {given:?} do not fit a sequence of {own:?}");
        };
        let (rows, dtype) =
            (batch.iter().product::<usize>(), promote(self.dtype(), values.dtype()));
        let sorted = self.to(dtype).reshaped(&[rows, len]);
        let wanted = values.to(dtype).reshaped(&[rows, values.numel() / rows.max(1)]);
        let op = match dtype {
            DType::F32 => builtin!(searchsorted::<f32> -> I64),
            _ => builtin!(searchsorted::<i64> -> I64),
        };
        op.apply(&[&sorted, &wanted, &self.context.full((), i64::from(right))], given)
    }

    /// For each element, the number of its bucket between the ascending `boundaries`.
    ///
    /// An element that equals a boundary goes to the lower bucket, or with `right` to the higher.
    #[track_caller]
    pub fn bucketize(&self, boundaries: &Self, right: bool) -> Self {
        let sizes = boundaries.sizes();
        assert!(
            sizes.len() == 1,
            "bucketize: the boundaries have shape {sizes:?}, not one dimension"
        );
        boundaries.searchsorted(self, right)
    }

    /// Where the element is among those of `others`, as Bool.
    #[track_caller]
    pub fn isin(&self, others: &Self) -> Self {
        let Some(last) = others.numel().checked_sub(1) else {
            return self.context.full(self.sizes(), false);
        };
        let (sorted, _) = others.to(promote(self.dtype(), others.dtype())).flat().sort(0, false);
        // NaN comes last, but would mislead the search.
        let comparable = sorted.nan_to_num_with(f32::INFINITY, f32::INFINITY, f32::NEG_INFINITY);
        let places = comparable.searchsorted(&self.flat(), false).clamp_max(last);
        sorted.index_select(0, &places).reshaped(self.sizes()).eq(self)
    }
}
