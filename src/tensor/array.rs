//! Conversion to and from the `ndarray` crate's arrays.

use ndarray::{ArrayD, ArrayRef, Dimension};

use super::{Context, Element, Tensor};
use crate::{Error, Result, fallible};

impl Context {
    /// A tensor with a copy of the values of `array`, whatever their order in memory.
    ///
    /// This needs the `ndarray` feature.
    ///
    /// ```
    /// let array = ndarray::arr2(&[[1, 2, 3], [4, 5, 6]]);
    /// let x = ggml_torch::Context::cpu()?.from_ndarray(&array.t())?;
    /// assert_eq!(x.t().to_ndarray::<i32>()?, array.into_dyn());
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn from_ndarray<T: Element, D: Dimension>(&self, array: &ArrayRef<T, D>) -> Result<Tensor> {
        match array.as_slice() {
            Some(values) => self.tensor(values, array.shape()),
            None => self.tensor(&fallible::collect(array.iter().copied())?, array.shape()),
        }
    }
}

impl Tensor {
    /// The values as an array, converted as by [`to_vec`](Self::to_vec).
    ///
    /// This needs the `ndarray` feature.
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.sizes(), self.to_vec()?)
            .map_err(|error| Error::Shape(format!("shape {:?}: {error}", self.sizes())))
    }
}
