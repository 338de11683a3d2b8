//! Ops whose shape depends on values, and which therefore evaluate an input at the call.

use super::promote::common_sizes;
use super::{Int, Tensor, numel_within_limit};
use crate::{DType, Error, Result};

impl Tensor {
    /// The I64 `[count, dim]` coordinates of the elements that are not zero, in row-major order.
    ///
    /// This **evaluates** `self`. For PyTorch's `as_tuple=True`, call `unbind(1)` on the result.
    #[track_caller]
    pub fn nonzero(&self) -> Result<Self> {
        let places = self.true_places()?;
        let mut coordinates = vec![0; places.len() * self.dim()];
        for (row, mut place) in
            coordinates.chunks_mut(self.dim().max(1)).zip(places.iter().copied())
        {
            for (coordinate, &size) in row.iter_mut().zip(self.sizes()).rev() {
                (*coordinate, place) = (place % size as i64, place / size as i64);
            }
        }
        self.context.tensor(&coordinates, (places.len(), self.dim()))
    }

    /// The vector of the elements where the Bool `mask` is true. The two broadcast.
    ///
    /// This **evaluates** `mask`.
    #[track_caller]
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        let dtype = mask.dtype();
        assert!(dtype == DType::Bool, "masked_select: the mask is {dtype}, not bool");
        let sizes = common_sizes("masked_select", self.sizes(), mask.sizes());
        let places = mask.broadcast(&sizes).true_places()?;
        let places = mask.context.tensor(&places, places.len())?;
        Ok(self.broadcast(&sizes).flat().index_select(0, &places))
    }

    /// [`repeat_interleave`](Self::repeat_interleave) with a count for each slice of `dim`.
    ///
    /// This **evaluates** `counts`. A negative count is an error.
    #[track_caller]
    pub fn repeat_interleave_by(&self, counts: &Self, dim: impl Int) -> Result<Self> {
        let axis = self.existing_axis("repeat_interleave_by", dim.int());
        let size = self.sizes()[axis];
        assert!(
            counts.layout().broadcast(&[size]).is_some() && !counts.dtype().is_floating_point(),
            "repeat_interleave_by: {} counts of shape {:?} do not fit dimension {axis} of {:?}",
            counts.dtype(),
            counts.sizes(),
            self.sizes()
        );
        let counts: Vec<i64> = counts.broadcast(&[size]).to_vec()?;
        if let Some(count) = counts.iter().find(|count| **count < 0) {
            return Err(Error::InvalidArgument(format!("cannot repeat a slice {count} times")));
        }
        let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count as usize));
        let mut sources = Vec::<i64>::new();
        (sources.try_reserve_exact(numel_within_limit(&[total])?))
            .map_err(|_| Error::out_of_host_memory(8 * total))?;
        for (source, count) in (0..).zip(counts) {
            sources.extend(std::iter::repeat_n(source, count as usize));
        }
        Ok(self.index_select(axis, &self.context.tensor(&sources, total)?))
    }

    /// The row-major numbers of the elements that are not zero.
    #[track_caller]
    fn true_places(&self) -> Result<Vec<i64>> {
        let flags = self.to(DType::Bool).bytes()?;
        Ok((0..).zip(flags.iter()).filter(|(_, flag)| **flag != 0).map(|(at, _)| at).collect())
    }
}
