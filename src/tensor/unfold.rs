//! Sliding windows: taking them out of a tensor, and adding them back up.

use super::conv::each_dim;
use super::{ConvOptions, Int, PaddingMode, Shape, Tensor, must, numel_within_limit};
use crate::DType;
use crate::graph::{Convolution, Op, Slide};
use crate::layout::Layout;

/// Where the windows of a convolution lie in the last `N` dimensions.
pub(super) struct Geometry<const N: usize> {
    pub kernel: [usize; N],
    pub stride: [usize; N],
    pub dilation: [usize; N],
    /// Before and after.
    pub padding: [[usize; 2]; N],
}

impl<const N: usize> Geometry<N> {
    #[track_caller]
    pub fn new(op: &str, kernel: impl Shape, options: &ConvOptions) -> Self {
        let kernel = each_dim::<N>(op, "kernel_size", &kernel.ints(), 1);
        let stride = each_dim::<N>(op, "stride", &options.stride, 1);
        let dilation = each_dim::<N>(op, "dilation", &options.dilation, 1);
        let reaches = std::array::from_fn(|dim| (kernel[dim] - 1) * dilation[dim]);
        let padding = match &options.padding {
            Some(padding) => each_dim::<N>(op, "padding", padding, 0).map(|amount| [amount; 2]),
            None if stride == [1; N] => reaches.map(|reach: usize| [reach / 2, reach.div_ceil(2)]),
            None => panic!("{op}: the same padding needs a stride of 1, not {stride:?}"),
        };
        Self { kernel, stride, dilation, padding }
    }

    /// As our kernel takes it.
    pub fn convolution(&self, groups: usize, transposed: bool) -> Convolution {
        let slide = |dim: usize| Slide {
            stride: self.stride[dim],
            dilation: self.dilation[dim],
            padding: self.padding[dim][0],
        };
        Convolution { slides: (0..N).map(slide).collect(), groups, transposed }
    }

    /// From a window's first element to its last.
    pub fn span(&self, dim: usize) -> usize {
        (self.kernel[dim] - 1) * self.dilation[dim] + 1
    }

    /// `sizes` with the padding.
    fn padded_sizes(&self, sizes: [usize; N]) -> [usize; N] {
        std::array::from_fn(|dim| sizes[dim] + self.padding[dim][0] + self.padding[dim][1])
    }

    /// The number of windows along each of `sizes`.
    #[track_caller]
    fn counts(&self, op: &str, sizes: [usize; N]) -> [usize; N] {
        let (padded, kernel) = (self.padded_sizes(sizes), self.kernel);
        let fits = (0..N).all(|dim| self.span(dim) <= padded[dim]);
        assert!(fits, "{op}: a kernel of {kernel:?} exceeds {sizes:?}");
        std::array::from_fn(|dim| (padded[dim] - self.span(dim)) / self.stride[dim] + 1)
    }

    /// `x` with the padding.
    #[track_caller]
    pub fn padded(&self, x: &Tensor, mode: PaddingMode) -> Tensor {
        let amounts = Vec::from_iter(self.padding.iter().rev().flatten().copied());
        x.pad_as(mode, &amounts)
    }

    /// The view `[.., kernel.., counts..]` of `padded`.
    #[track_caller]
    pub fn windows(&self, padded: &Layout, counts: &[usize]) -> Layout {
        let (mut windows, outer) = (padded.clone(), padded.rank() - N);
        for (dim, &count) in counts.iter().enumerate() {
            let step = padded.strides[outer + dim];
            // A step that is never taken may be too large to compute.
            let stride = |size: usize, by: usize| if size > 1 { step * by } else { step };
            windows.sizes[outer + dim] = self.kernel[dim];
            windows.strides[outer + dim] = stride(self.kernel[dim], self.dilation[dim]);
            windows.sizes.push(count);
            windows.strides.push(stride(count, self.stride[dim]));
        }
        must(numel_within_limit(&windows.sizes));
        windows
    }

    /// Adds the `values` of `[batch, channels, kernel.., counts..]` up, each at its place in
    /// `[batch, channels, sizes..]`. Those in the padding are dropped.
    #[track_caller]
    pub fn overlap_add(&self, values: &Tensor, sizes: [usize; N]) -> Tensor {
        let (context, (outer, inner)) = (&values.context, values.sizes().split_at(2));
        let plane = self.padded_sizes(sizes);
        let padded = [outer, &plane].concat();
        must(numel_within_limit(&padded));
        let sums = if values.dtype().is_floating_point() {
            let windows = self.windows(&Layout::dense(&padded), &inner[N..]);
            Tensor::apply(Op::Unview(Box::new(windows)), DType::F32, &padded, &[&values.float()])
        } else {
            let windows = self.windows(&Layout::dense(&plane), &inner[N..]);
            let places = context.arange(plane.iter().product::<usize>()).with_layout(windows);
            let zeros = context.zeros_of(values.dtype(), &padded).flatten(2, -1);
            zeros.index_add(2, &places.flat(), &values.flatten(2, -1)).reshaped(&padded)
        };
        (0..N).fold(sums, |sums, dim| sums.sliced(2 + dim, self.padding[dim][0], sizes[dim]))
    }
}

impl Tensor {
    /// `Tensor.unfold`: a view of the windows of `size` elements that start `step` apart along
    /// `dim`. That dimension then counts the windows, and a new last one runs along each.
    ///
    /// ```
    /// let windows = ggml_torch::Context::cpu()?.arange(5).unfold(0, 3, 2);
    /// assert_eq!(windows.sizes(), [2, 3]);
    /// assert_eq!(windows.to_vec::<i64>()?, [0, 1, 2, 2, 3, 4]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn unfold(&self, dim: impl Int, size: impl Int, step: impl Int) -> Self {
        let (axis, x) = (self.axis("unfold", dim.int()), self.at_least_1d());
        let (size, step, len) = (size.int(), step.int(), x.sizes()[axis]);
        assert!(
            (0..=len as i64).contains(&size) && step > 0,
            "unfold: windows of {size} in steps of {step} do not fit dimension {axis} of {:?}",
            self.sizes()
        );
        let (size, step) = (size as usize, step as usize);
        let mut windows = x.layout().slice(axis, 0, (len - size) / step + 1, step);
        windows.sizes.push(size);
        windows.strides.push(x.layout().strides[axis]);
        must(numel_within_limit(&windows.sizes));
        x.with_layout(if self.dim() == 0 { windows.select(0, 0) } else { windows })
    }

    /// `F.unfold`: the windows of `[batch, channels, height, width]`, whose batch may be absent, as
    /// the columns of `[batch, channels * kernel_height * kernel_width, windows]`.
    ///
    /// `options` has the stride, the padding and the dilation.
    ///
    /// ```
    /// use ggml_torch::{Context, ConvOptions};
    ///
    /// let (image, options) = (Context::cpu()?.randn((1, 3, 8, 8)), ConvOptions::new().stride(4));
    /// let patches = image.im2col(4, &options);
    /// assert_eq!(patches.sizes(), [1, 48, 4]);
    /// assert_eq!(patches.fold((8, 8), 4, &options), image);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn im2col(&self, kernel_size: impl Shape, options: &ConvOptions) -> Self {
        let op = "im2col";
        let geometry = Geometry::<2>::new(op, kernel_size, options);
        options.check_only_windows(op);
        let counts = geometry.counts(op, self.plane(op));
        let padded = geometry.padded(self, options.padding_mode);
        let windows = padded.with_layout(geometry.windows(padded.layout(), &counts));
        let (batch, rest) = windows.sizes().split_at(self.dim() - 3);
        let matrix = [rest[..3].iter().product(), counts.iter().product()];
        windows.reshaped(&[batch, &matrix].concat())
    }

    /// `F.fold`: adds the columns that [`im2col`](Self::im2col) gives up to images of `output_size`.
    #[doc(alias = "col2im")]
    #[track_caller]
    pub fn fold(
        &self,
        output_size: impl Shape,
        kernel_size: impl Shape,
        options: &ConvOptions,
    ) -> Self {
        let op = "fold";
        let geometry = Geometry::<2>::new(op, kernel_size, options);
        options.check_only_windows(op);
        assert!(options.padding_mode == PaddingMode::Zeros, "{op}: it has no padding mode");
        let sizes = each_dim(op, "output_size", &output_size.ints(), 0);
        let (counts, kernel) = (geometry.counts(op, sizes), geometry.kernel);
        let (places, depth) = (counts[0].saturating_mul(counts[1]), kernel[0] * kernel[1]);
        let x = if self.dim() == 2 { self.unsqueeze(0) } else { self.clone() };
        let outer = match *x.sizes() {
            [batch, rows @ (1..), columns] if rows.is_multiple_of(depth) && columns == places => {
                [batch, rows / depth]
            }
            _ => panic!("{op}: shape {:?} is not {counts:?} windows of {kernel:?}", self.sizes()),
        };
        let images = geometry.overlap_add(&x.reshaped(&[outer, kernel, counts].concat()), sizes);
        if self.dim() == 2 { images.select(0, 0) } else { images }
    }
}

impl ConvOptions {
    #[track_caller]
    fn check_only_windows(&self, op: &str) {
        let is_plain = self.groups == 1 && self.output_padding[..] == [0];
        assert!(is_plain, "{op}: it has neither groups nor output padding");
    }
}
