//! Convolutions: in a kernel of their own, or as matrix products with overlapping views of the input.

use std::fmt;

use super::args::{Ints, Number};
use super::unfold::Geometry;
use super::{Shape, Tensor, must};
use crate::DType;
use crate::graph::{Convolution, Op};

/// What a convolution finds outside its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PaddingMode {
    /// Zeros.
    Zeros,
    /// See [`Tensor::pad_reflect`].
    Reflect,
    /// See [`Tensor::pad_replicate`].
    Replicate,
    /// See [`Tensor::pad_circular`].
    Circular,
}

/// The options of convolutions. A size is one number for all dimensions, or one for each.
#[derive(Clone, PartialEq)]
#[must_use]
pub struct ConvOptions {
    pub(super) stride: Ints,
    /// `None` keeps the size.
    pub(super) padding: Option<Ints>,
    pub(super) padding_mode: PaddingMode,
    pub(super) dilation: Ints,
    pub(super) output_padding: Ints,
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        let [zero, one] = [0, 1].map(|value| Ints::from_slice(&[value]));
        let padding = Some(zero.clone());
        Self {
            stride: one.clone(),
            padding,
            padding_mode: PaddingMode::Zeros,
            dilation: one,
            output_padding: zero,
            groups: 1,
        }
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
        if self.padding_mode != PaddingMode::Zeros {
            write!(f, ", padding_mode={:?}", self.padding_mode)?;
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

    /// What the padding holds. The default is zeros, and a transposed convolution has no other.
    pub fn padding_mode(self, padding_mode: PaddingMode) -> Self {
        Self { padding_mode, ..self }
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

    /// `F.conv3d`: [`conv2d`](Self::conv2d) with a depth before the height.
    #[track_caller]
    pub fn conv3d(&self, weight: &Self, bias: Option<&Self>, options: &ConvOptions) -> Self {
        self.convolve::<3>("conv3d", weight, bias, options)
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
        let geometry = Geometry::<N>::new(op, &weight.sizes()[2..], options);
        if options.padding_mode != PaddingMode::Zeros {
            let plain = options.clone().padding(0).padding_mode(PaddingMode::Zeros);
            let padded = geometry.padded(self, options.padding_mode);
            return padded.convolve::<N>(op, weight, bias, &plain);
        }
        assert!(
            options.output_padding[..] == [0],
            "{op}: only a transposed one has output padding"
        );
        let (Geometry { kernel, stride, padding, .. }, mut outputs) = (&geometry, [0; N]);
        for dim in 0..N {
            let padded = x.sizes()[dim + 2].saturating_add(padding[dim][0] + padding[dim][1]);
            let (span, own, wanted) = (geometry.span(dim), self.sizes(), weight.sizes());
            assert!(span <= padded, "{op}: a kernel of {wanted:?} exceeds {own:?}");
            outputs[dim] = (padded - span) / stride[dim] + 1;
        }
        let sizes = [&[x.sizes()[0], weight.sizes()[0]], &outputs[..]].concat();

        // Windows that do not overlap are cheap to copy, and a product takes its operands as they are.
        let prefers_product = groups == 1
            && (0..N).all(|dim| kernel[dim] <= stride[dim])
            && (weight.dtype() != DType::F32 || x.is_transposed());
        if !prefers_product && x.can_slide(weight, bias) {
            let convolution = geometry.convolution(groups, false);
            return self.like_input(op, x.slid(op, weight, bias, convolution, &sizes), None);
        }

        for (dim, amounts) in padding.iter().enumerate().filter(|(_, pair)| **pair != [0; 2]) {
            x = x.padded(dim + 2, amounts.map(|amount| amount as i64), Number::Int(0));
        }
        // `[batch, channels, kernel.., outputs..]`
        let windows = geometry.windows(x.layout(), &outputs);
        self.like_input(op, x.with_layout(windows).filtered(op, weight, groups), bias)
    }

    /// Whether our kernel can convolve these. It runs only on the CPU, and a product anywhere.
    pub(super) fn can_slide(&self, weight: &Self, bias: Option<&Self>) -> bool {
        self.context.backends().len() == 1
            && self.numel() > 0
            && [self, weight].into_iter().chain(bias).all(|each| each.dtype().is_floating_point())
    }

    /// Convolves a batch of F32 values in our kernel, to a result of `sizes`.
    #[track_caller]
    pub(super) fn slid(
        &self,
        op: &str,
        weight: &Self,
        bias: Option<&Self>,
        convolution: Convolution,
        sizes: &[usize],
    ) -> Self {
        let x = if self.is_transposed() { self.contiguous() } else { self.clone() };
        let filters = weight.float();
        let bias = bias.map(|bias| bias.per_channel(op, sizes).float().contiguous());
        let inputs = Vec::from_iter([&x, &filters].into_iter().chain(&bias));
        Self::apply(Op::Convolve(Box::new(convolution)), DType::F32, sizes, &inputs)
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

    /// The input with a batch dimension, once it is known to have `channels(weight.sizes())`.
    #[track_caller]
    pub(super) fn batched(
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
    pub(super) fn like_input(&self, op: &str, mut result: Self, bias: Option<&Self>) -> Self {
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
