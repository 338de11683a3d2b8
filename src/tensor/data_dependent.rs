//! Ops whose shape depends on values, and which therefore evaluate an input at the call.

use super::promote::common_sizes;
use super::{Int, Tensor};
use crate::{DType, Error, Result};

impl Tensor {
    /// The I64 `[count, dim]` coordinates of the elements that are not zero, in row-major order.
    ///
    /// This **evaluates** `self`. For PyTorch's `as_tuple=True`, call `unbind(1)` on the result.
    #[track_caller]
    pub fn nonzero(&self) -> Result<Self> {
        let flags = self.to(DType::Bool).bytes()?;
        let count = flags.iter().filter(|&&flag| flag != 0).count();
        self.context.written_by::<i64>(&[count, self.dim()], |coordinates| {
            let places = (0..).zip(flags.iter()).filter(|(_, flag)| **flag != 0);
            for (row, (mut place, _)) in coordinates.chunks_mut(self.dim().max(1)).zip(places) {
                for (coordinate, &size) in row.iter_mut().zip(self.sizes()).rev() {
                    (*coordinate, place) = (place % size as i64, place / size as i64);
                }
            }
        })
    }

    /// The vector of the elements where the Bool `mask` is true. The two broadcast.
    ///
    /// This **evaluates** `mask`.
    #[track_caller]
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        let dtype = mask.dtype();
        assert!(dtype == DType::Bool, "masked_select: the mask is {dtype}, not bool");
        let sizes = common_sizes("masked_select", self.sizes(), mask.sizes());
        let places = mask.broadcast(&sizes).flat().nonzero()?.flat();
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
        let sources = self.context.written_by::<i64>(&[total], |slots| {
            let repeated = |(source, count)| std::iter::repeat_n(source, count as usize);
            let sources = (0..).zip(counts).flat_map(repeated);
            slots.iter_mut().zip(sources).for_each(|(slot, source)| *slot = source);
        })?;
        Ok(self.index_select(axis, &sources))
    }
}
