//! Convolutions, as matrix products with overlapping views of the input.

use std::fmt;

use super::args::{Ints, Number};
use super::{Shape, Tensor, must, numel_within_limit};
use crate::DType;
use crate::graph::Op;
use crate::layout::Layout;

/// The options of convolutions. A size is one number for all dimensions, or one for each.
#[derive(Clone, PartialEq)]
#[must_use]
pub struct ConvOptions {
    stride: Ints,
    /// `None` keeps the size.
    padding: Option<Ints>,
    dilation: Ints,
    output_padding: Ints,
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        let [zero, one] = [0, 1].map(|value| Ints::from_slice(&[value]));
        let padding = Some(zero.clone());
        Self { stride: one.clone(), padding, dilation: one, output_padding: zero, groups: 1 }
    }
}

/// Shows what differs from the defaults.
impl fmt::Debug for ConvOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stride={:?}", self.stride)?;
        match &self.padding {
            None => write!(f, ", padding=same")?,
            Some(padding) if padding[..] != [0] => write!(f, ", padding={padding:?}")?,
            Some(_) => {}
        }
        if self.dilation[..] != [1] {
            write!(f, ", dilation={:?}", self.dilation)?;
        }
        if self.output_padding[..] != [0] {
            write!(f, ", output_padding={:?}", self.output_padding)?;
        }
        if self.groups != 1 { write!(f, ", groups={}", self.groups) } else { Ok(()) }
    }
}

impl ConvOptions {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows. The default is 1.
    pub fn stride(self, stride: impl Shape) -> Self {
        Self { stride: stride.ints(), ..self }
    }

    /// The zeros added on both sides. The default is 0.
    pub fn padding(self, padding: impl Shape) -> Self {
        Self { padding: Some(padding.ints()), ..self }
    }

    /// `padding="same"`: the output has the size of the input. The stride must be 1.
    pub fn same_padding(self) -> Self {
        Self { padding: None, ..self }
    }

    /// The distance between the elements of a window. The default is 1.
    pub fn dilation(self, dilation: impl Shape) -> Self {
        Self { dilation: dilation.ints(), ..self }
    }

    /// For a transposed convolution, what is added to the end of the output. The default is 0.
    pub fn output_padding(self, padding: impl Shape) -> Self {
        Self { output_padding: padding.ints(), ..self }
    }

    /// Splits the channels into groups that do not mix. The default is 1.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// `values` for each of `N` dimensions, all of which must be `least` or more.
#[track_caller]
pub(crate) fn each_dim<const N: usize>(
    op: &str,
    name: &str,
    values: &[i64],
    least: i64,
) -> [usize; N] {
    // The upper limit keeps products of two of them from overflowing.
    let in_range = values.iter().all(|value| (least..=i32::MAX.into()).contains(value));
    assert!(
        in_range && (values.len() == 1 || values.len() == N),
        "{op}: {name} is {values:?}, but must be one or {N} numbers from {least} to 2^31"
    );
    std::array::from_fn(|dim| values[dim % values.len()] as usize)
}

impl Tensor {
    /// `F.conv1d` of `[batch, in, length]` or `[in, length]` with `[out, in / groups, kernel]`.
    #[track_caller]
    pub fn conv1d(&self, weight: &Self, bias: Option<&Self>, options: &ConvOptions) -> Self {
        self.convolve::<1>("conv1d", weight, bias, options)
    }

    /// `F.conv2d` of `[batch, in, height, width]`, whose batch may be absent, with
    /// `[out, in / groups, kernel_height, kernel_width]`.
    ///
    /// ```
    /// use ggml_torch::{Context, ConvOptions};
    ///
    /// let ctx = Context::cpu()?;
    /// let (image, weight) = (ctx.randn((1, 3, 32, 32)), ctx.randn((8, 3, 3, 3)));
    /// let features = image.conv2d(&weight, None, &ConvOptions::new().stride(2).padding(1));
    /// assert_eq!(features.sizes(), [1, 8, 16, 16]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn conv2d(&self, weight: &Self, bias: Option<&Self>, options: &ConvOptions) -> Self {
        self.convolve::<2>("conv2d", weight, bias, options)
    }

    #[track_caller]
    fn convolve<const N: usize>(
        &self,
        op: &str,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions,
    ) -> Self {
        let groups = options.groups;
        let mut x = self.batched(op, N, weight, groups, |w| w[1].saturating_mul(groups));
        let stride = each_dim::<N>(op, "stride", &options.stride, 1);
        let dilation = each_dim::<N>(op, "dilation", &options.dilation, 1);
        assert!(
            options.output_padding[..] == [0],
            "{op}: only a transposed one has output padding"
        );
        let kernel = &weight.sizes()[2..];
        let mut outputs = [0; N];
        for dim in 0..N {
            let reach = (kernel[dim] - 1).saturating_mul(dilation[dim]);
            let amounts = match &options.padding {
                Some(padding) => [each_dim::<N>(op, "padding", padding, 0)[dim]; 2],
                None if stride == [1; N] => [reach / 2, reach.div_ceil(2)],
                None => panic!("{op}: the same padding needs a stride of 1, not {stride:?}"),
            };
            if amounts != [0; 2] {
                x = x.padded(dim + 2, amounts.map(|amount| amount as i64), Number::Int(0));
            }
            let (own, wanted) = (self.sizes(), weight.sizes());
            assert!(reach < x.sizes()[dim + 2], "{op}: a kernel of {wanted:?} exceeds {own:?}");
            outputs[dim] = (x.sizes()[dim + 2] - reach - 1) / stride[dim] + 1;
        }

        // `[batch, channels, kernel.., outputs..]`
        let mut windows = x.layout().clone();
        for dim in 0..N {
            let step = windows.strides[dim + 2];
            (windows.sizes[dim + 2], windows.strides[dim + 2]) =
                (kernel[dim], step * dilation[dim]);
            windows.sizes.push(outputs[dim]);
            windows.strides.push(step * stride[dim]);
        }
        must(numel_within_limit(&windows.sizes));
        let windows = x.with_layout(windows);
        // A product has gradients and runs on any device, but needs a copy of all the windows.
        // That copy is small if they do not overlap.
        let is_plain_product = groups == 1 && (0..N).all(|dim| kernel[dim] <= stride[dim]);
        let operands = || [&x, weight].into_iter().chain(bias);
        let is_direct = !is_plain_product
            && self.context.backends().len() == 1
            && x.numel() > 0
            && operands().all(|each| each.dtype().is_floating_point() && !each.requires_grad());
        if !is_direct {
            return self.like_input(op, windows.filtered(op, weight, groups), bias);
        }
        let sizes = [&[x.sizes()[0], weight.sizes()[0]], &outputs[..]].concat();
        let filters = weight.float().contiguous().reshape((groups, sizes[1] / groups, -1));
        let bias = bias.map(|bias| bias.per_channel(op, &sizes).float().contiguous());
        let inputs = Vec::from_iter([&windows, &filters].into_iter().chain(&bias));
        self.like_input(op, Self::apply(Op::Convolve, DType::F32, &sizes, &inputs), None)
    }

    /// Multiplies windows by the filters, after copying them in the order with the longer runs.
    #[track_caller]
    fn filtered(&self, op: &str, weight: &Self, groups: usize) -> Self {
        let (batch, channels, rank) = (self.sizes()[0], weight.sizes()[0], weight.dim());
        let outputs = &self.sizes()[rank..];
        let (depth, places) = (weight.sizes()[1..].iter().product(), outputs.iter().product());
        let filters = weight.reshaped(&[groups, channels / groups, depth]);
        let product = if groups == 1 && !self.layout().has_contiguous_rows() && weight.size(-1) >= 8
        {
            let order = Vec::from_iter([0].into_iter().chain(rank..self.dim()).chain(1..rank));
            let rows = self.permute(order).reshaped(&[batch, places, depth]);
            must(rows.product(op, &filters.transpose(1, 2))).transpose(1, 2)
        } else {
            must(filters.product(op, &self.reshaped(&[batch, groups, depth, places])))
        };
        product.reshaped(&[&[batch, channels], outputs].concat())
    }

    /// `F.conv_transpose1d` of `[batch, in, length]` or `[in, length]` with
    /// `[in, out / groups, kernel]`.
    #[track_caller]
    pub fn conv_transpose1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvOptions,
    ) -> Self {
        let (op, groups) = ("conv_transpose1d", options.groups);
        let x = self.batched(op, 1, weight, groups, |w| w[0]);
        let Some(padding) = &options.padding else {
            panic!("{op}: the same padding is not defined for it");
        };
        let [padding] = each_dim(op, "padding", padding, 0);
        let [stride] = each_dim(op, "stride", &options.stride, 1);
        let [dilation] = each_dim(op, "dilation", &options.dilation, 1);
        let [extra] = each_dim(op, "output_padding", &options.output_padding, 0);
        assert!(
            extra < stride.max(dilation),
            "{op}: output_padding must be below the stride or dilation"
        );
        let ([batch, inputs, len], [_, outputs, kernel]) = (x.dims(), weight.dims());
        let full = len.saturating_sub(1) * stride + (kernel - 1) * dilation + 1 + extra;
        assert!(len > 0 && full > 2 * padding, "{op}: shape {:?} gives no output", self.sizes());

        let filters = weight.reshaped(&[groups, inputs / groups, outputs * kernel]).transpose(1, 2);
        let spread = must(filters.product(op, &x.reshaped(&[batch, groups, inputs / groups, len])));
        let spread = spread.reshaped(&[batch, groups * outputs, kernel * len]);
        let layout =
            Layout { strides: [dilation, stride][..].into(), ..Layout::dense(&[kernel, len]) };
        let places = self.context.arange(full).with_layout(layout).flat();
        let zeros = self.context.zeros_of(spread.dtype(), &[batch, groups * outputs, full]);
        let sums = zeros.index_add(2, &places, &spread);
        self.like_input(op, sums.sliced(2, padding, full - 2 * padding), bias)
    }

    /// The input with a batch dimension, once it is known to have `channels(weight.sizes())`.
    #[track_caller]
    fn batched(
        &self,
        op: &str,
        dims: usize,
        weight: &Self,
        groups: usize,
        channels: impl Fn(&[usize]) -> usize,
    ) -> Self {
        let x = if self.dim() == dims + 1 { self.unsqueeze(0) } else { self.clone() };
        let w = weight.sizes();
        let fits = x.dim() == dims + 2
            && w.len() == dims + 2
            && !w.contains(&0)
            && w[0].is_multiple_of(groups)
            && x.sizes()[1] == channels(w);
        assert!(
            fits,
            "{op}: an input of {:?} does not fit a weight of {w:?} in {groups} groups",
            self.sizes()
        );
        if x.dtype().is_floating_point() { x.float() } else { x }
    }

    /// Adds the bias to a batch of results, and drops the batch dimension if `self` has none.
    #[track_caller]
    fn like_input(&self, op: &str, mut result: Self, bias: Option<&Self>) -> Self {
        if let Some(bias) = bias {
            result += bias.per_channel(op, result.sizes());
        }
        if self.dim() < result.dim() { result.select(0, 0) } else { result }
    }

    /// A vector with one value for each channel, shaped to broadcast to `[batch, channels, ..]`.
    #[track_caller]
    pub(super) fn per_channel(&self, op: &str, sizes: &[usize]) -> Self {
        let (own, channels) = (self.sizes(), sizes[1]);
        assert!(own == [channels], "{op}: a parameter of shape {own:?} for {channels} channels");
        self.with_layout(
            (2..sizes.len()).fold(self.layout().clone(), |layout, _| layout.insert(1, 1)),
        )
    }
}
