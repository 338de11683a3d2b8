//! Transposed convolutions: in our kernel, or as a product that gives each input's window, and a sum
//! of the windows.

use super::conv::each_dim;
use super::unfold::Geometry;
use super::{ConvOptions, PaddingMode, Tensor, must};

impl Tensor {
    /// `F.conv_transpose1d` of `[batch, in, length]` or `[in, length]` with
    /// `[in, out / groups, kernel]`.
    #[track_caller]
    pub fn conv_transpose1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions,
    ) -> Self {
        self.convolve_transposed::<1>("conv_transpose1d", weight, bias, options)
    }

    /// `F.conv_transpose2d` of `[batch, in, height, width]`, whose batch may be absent, with
    /// `[in, out / groups, kernel_height, kernel_width]`.
    ///
    /// ```
    /// use ggml_torch::{Context, ConvOptions};
    ///
    /// let ctx = Context::cpu()?;
    /// let (features, weight) = (ctx.randn((1, 8, 16, 16)), ctx.randn((8, 3, 4, 4)));
    /// let image = features.conv_transpose2d(&weight, None, &ConvOptions::new().stride(2).padding(1));
    /// assert_eq!(image.sizes(), [1, 3, 32, 32]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn conv_transpose2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions,
    ) -> Self {
        self.convolve_transposed::<2>("conv_transpose2d", weight, bias, options)
    }

    /// `F.conv_transpose3d`: [`conv_transpose2d`](Self::conv_transpose2d) with a depth before the
    /// height.
    #[track_caller]
    pub fn conv_transpose3d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions,
    ) -> Self {
        self.convolve_transposed::<3>("conv_transpose3d", weight, bias, options)
    }

    #[track_caller]
    fn convolve_transposed<const N: usize>(
        &self,
        op: &str,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions,
    ) -> Self {
        let groups = options.groups;
        let x = self.batched(op, N, weight, groups, |w| w[0]);
        assert!(options.padding.is_some(), "{op}: the same padding is not defined for it");
        assert!(options.padding_mode == PaddingMode::Zeros, "{op}: it has no padding mode");
        let (places, kernel) = (&x.sizes()[2..], &weight.sizes()[2..]);
        let geometry = Geometry::<N>::new(op, kernel, options);
        let mut sizes = each_dim::<N>(op, "output_padding", &options.output_padding, 0);
        for (dim, size) in sizes.iter_mut().enumerate() {
            let (stride, padding) = (geometry.stride[dim], 2 * geometry.padding[dim][0]);
            assert!(
                *size < stride.max(geometry.dilation[dim]),
                "{op}: output_padding must be below the stride or dilation"
            );
            let last_start = places[dim].saturating_sub(1).saturating_mul(stride);
            let full = last_start.saturating_add(geometry.span(dim) + *size);
            assert!(
                places[dim] > 0 && full > padding,
                "{op}: shape {:?} gives no output",
                self.sizes()
            );
            *size = full - padding;
        }

        self.like_input(op, x.spread(op, weight, bias, groups, &geometry, sizes), None)
    }

    /// The transposed convolution of a batch, whose planes come to `sizes`.
    #[track_caller]
    pub(super) fn spread<const N: usize>(
        &self,
        op: &str,
        weight: &Self,
        bias: Option<&Self>,
        groups: usize,
        geometry: &Geometry<N>,
        sizes: [usize; N],
    ) -> Self {
        let (batch, inputs, outputs) = (self.size(0), self.size(1) / groups, weight.size(1));
        let (places, kernel) = (&self.sizes()[2..], &weight.sizes()[2..]);
        // The kernel passes over the input once for each place within a stride, which a few output
        // channels do not repay.
        let passes = geometry.stride.into_iter().fold(1, usize::saturating_mul);
        let prefers_product = outputs < 8 && inputs.min(passes) >= 16;
        if !prefers_product && self.can_slide(weight, bias) {
            let sizes = [&[batch, groups * outputs], &sizes[..]].concat();
            return self.slid(op, weight, bias, geometry.convolution(groups, true), &sizes);
        }
        let filters = weight.reshape((groups, inputs, -1)).transpose(1, 2);
        let columns = self.reshaped(&[batch, groups, inputs, places.iter().product()]);
        let windows = must(filters.product(op, &columns))
            .reshaped(&[&[batch, groups * outputs], kernel, places].concat());
        self.like_input(op, geometry.overlap_add(&windows, sizes), bias)
    }
}
