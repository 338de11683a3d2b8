//! Changing a tensor's dtype or memory layout, and reading its value.

use std::ops::Range;

use std::any::type_name;

use super::create::check_blocks;
use super::{Element, Tensor, must};
use crate::backend::HostData;
use crate::graph::{Op, Request};
use crate::layout::Layout;
use crate::{DType, Error, Result, fallible};

impl Tensor {
    /// The values as `dtype`. This also quantizes and dequantizes.
    ///
    /// Floats are truncated to integers. Quantizing needs a last size that is a multiple of the
    /// block size, and its evaluation fails on NaN or infinity.
    ///
    /// ```
    /// use ggml_torch::{Context, DType};
    ///
    /// let weight = Context::cpu()?.randn((8, 64));
    /// let error = (weight.to(DType::Q8_0) - &weight).abs().amax(..);
    /// assert!(error.item::<f32>()? < 0.05);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn to(&self, dtype: DType) -> Self {
        let from = self.dtype();
        if from == dtype {
            return self.clone();
        }
        if dtype.is_quantized() {
            assert!(
                dtype.is_writable(),
                "to: {dtype} can be read, but quantizing to it needs calibration data"
            );
            must(check_blocks(dtype, self.sizes()));
            return self.float().contiguous().copy_as(dtype);
        }
        if !self.has_whole_blocks() {
            return self.decode_split_blocks().to(dtype);
        }
        let is_storage_type = |dtype: DType| dtype.is_floating_point() && dtype != DType::F32;
        if is_storage_type(from) && dtype != DType::F32
            || is_storage_type(dtype) && from != DType::F32
        {
            return self.float().to(dtype);
        }
        self.with_layout(self.layout().without_repeats()).copy_as(dtype).broadcast(self.sizes())
    }

    /// The values as F32.
    #[track_caller]
    pub(crate) fn float(&self) -> Self {
        self.to(DType::F32)
    }

    /// The same values, row-major in memory. No op needs this: every op takes every view.
    ///
    /// A quantized view that splits blocks, such as a transposed one, becomes F32.
    #[track_caller]
    pub fn contiguous(&self) -> Self {
        let x = self.whole_blocks();
        if x.layout().is_contiguous() { x } else { x.copy_as(x.dtype()) }
    }

    /// A copy with memory of its own, like PyTorch's `clone`. [`Clone`] only copies the handle.
    ///
    /// It lets a small view outlive a large tensor, and unties a tied weight.
    #[track_caller]
    pub fn deep_clone(&self) -> Self {
        let x = self.whole_blocks();
        x.copy_as(x.dtype())
    }

    #[track_caller]
    fn copy_as(&self, dtype: DType) -> Self {
        Self::apply(Op::Copy, dtype, self.sizes(), &[self])
    }

    /// The same values with a contiguous last dimension.
    #[track_caller]
    pub(super) fn contiguous_rows(&self) -> Self {
        if self.layout().has_contiguous_rows() { self.clone() } else { self.contiguous() }
    }

    pub(super) fn has_whole_blocks(&self) -> bool {
        self.layout().has_whole_blocks(self.dtype().block_size())
    }

    /// `self` if ops can take it as it is, and otherwise its values as F32.
    #[track_caller]
    pub(super) fn whole_blocks(&self) -> Self {
        if self.has_whole_blocks() { self.clone() } else { self.decode_split_blocks() }
    }

    /// `self`, or its values as F32 if it is quantized.
    #[track_caller]
    pub(super) fn unquantized(&self) -> Self {
        if self.dtype().is_quantized() { self.float() } else { self.clone() }
    }

    /// Decodes the blocks from this view's first to its last, and takes the same view of them.
    #[track_caller]
    fn decode_split_blocks(&self) -> Self {
        if self.numel() == 0 {
            return self.context.zeros_of(DType::F32, self.sizes());
        }
        let (layout, block) = (self.layout(), self.dtype().block_size());
        let (start, end) = (layout.offset / block * block, layout.end().next_multiple_of(block));
        let blocks = Layout { offset: start, ..Layout::dense(&[(end - start) / block, block]) };
        let decoded = self.with_layout(blocks).copy_as(DType::F32);
        decoded.with_layout(Layout { offset: layout.offset - start, ..layout.clone() })
    }

    /// Computes the value now, and lets go of the tensors that it was computed from.
    pub fn eval(&self) -> Result<()> {
        self.context.eval([self])
    }

    /// The values in row-major order, converted as by [`to`](Self::to) if `T` is another type.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let bytes = self.to(T::DTYPE).bytes()?;
        let stored: &[T::Stored] = bytemuck::cast_slice(&bytes);
        if !stored.iter().all(|&value| T::load(value).is_some()) {
            return Err(Error::InvalidArgument(format!(
                "a value does not fit in {}",
                type_name::<T>()
            )));
        }
        fallible::collect(stored.iter().map(|&value| T::load(value).expect("it was checked")))
    }

    /// The value of a tensor that has one element.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        assert!(
            self.numel() == 1,
            "item: expected one element, but the shape is {:?}",
            self.sizes()
        );
        Ok(self.to_vec()?[0])
    }

    /// The dense row-major bytes of the value, in its own dtype.
    #[track_caller]
    pub(crate) fn bytes(&self) -> Result<HostData> {
        let all = std::iter::once(0..self.dtype().bytes(self.numel()));
        Ok(self.read_bytes(all, true)?.remove(0))
    }

    /// Some ranges of [`bytes`](Self::bytes). No more than those leave a device.
    #[track_caller]
    pub(crate) fn bytes_at(
        &self,
        ranges: impl Iterator<Item = Range<usize>>,
    ) -> Result<Vec<HostData>> {
        self.read_bytes(ranges, false)
    }

    #[track_caller]
    fn read_bytes(
        &self,
        ranges: impl Iterator<Item = Range<usize>>,
        to_host: bool,
    ) -> Result<Vec<HostData>> {
        let (dense, dtype) = (self.contiguous(), self.dtype());
        if dense.dtype() != dtype {
            let sizes = self.sizes();
            return Err(Error::Shape(format!(
                "a {dtype} view of shape {sizes:?} splits blocks: convert it to f32"
            )));
        }
        self.context.evaluate(&[&dense], Request { to_host, ..Request::default() })?;
        let storage = dense.view.node.value().expect("it was just evaluated");
        let start = if dense.numel() == 0 { 0 } else { dtype.bytes(dense.layout().offset) };
        ranges.map(|range| storage.read(start + range.start..start + range.end)).collect()
    }
}
