//! Pooling over the last one, two or three dimensions.

use std::fmt;

use super::args::Ints;
use super::conv::each_dim;
use super::promote::working_dtype;
use super::{Shape, Tensor, keepdim, must, numel_within_limit};
use crate::DType;
use crate::graph::{Op, Pooling, Sliding, Windows};

/// The windows of pooling. A size is one number for all dimensions, or one for each.
#[derive(Clone, PartialEq)]
#[must_use]
pub struct PoolOptions {
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: Option<i64>,
}

/// Shows the sizes.
impl fmt::Debug for PoolOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, stride, padding, dilation, ceil_mode, .. } = self;
        write!(f, "kernel_size={kernel:?}, stride={stride:?}, padding={padding:?}, ")?;
        write!(f, "dilation={dilation:?}, ceil_mode={ceil_mode}")
    }
}

impl PoolOptions {
    /// Windows of `kernel_size` that lie side by side.
    pub fn new(kernel_size: impl Shape) -> Self {
        Self {
            kernel: kernel_size.ints(),
            stride: kernel_size.ints(),
            padding: Ints::from_slice(&[0]),
            dilation: Ints::from_slice(&[1]),
            ceil_mode: false,
            count_include_pad: true,
            divisor: None,
        }
    }

    /// The distance between windows. The default is their size.
    pub fn stride(self, stride: impl Shape) -> Self {
        Self { stride: stride.ints(), ..self }
    }

    /// What is added on both sides, up to half the kernel size. The default is 0.
    pub fn padding(self, padding: impl Shape) -> Self {
        Self { padding: padding.ints(), ..self }
    }

    /// For the maximum, the distance between the elements of a window. The default is 1.
    pub fn dilation(self, dilation: impl Shape) -> Self {
        Self { dilation: dilation.ints(), ..self }
    }

    /// Whether a last window that reaches past the end is kept. The default is false.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// For the average, whether padding counts as zeros. The default is true.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    /// For the average, divides each sum by `divisor` in place of the window's size.
    #[track_caller]
    pub fn divisor_override(self, divisor: i64) -> Self {
        assert!(divisor != 0, "the divisor of pooling cannot be zero");
        Self { divisor: Some(divisor), ..self }
    }

    #[track_caller]
    fn all_windows<const N: usize>(&self, op: &str, x: &Tensor) -> [Windows; N] {
        let mut all = [self.windows::<N>(op, x, 0); N];
        for (dim, windows) in all.iter_mut().enumerate().skip(1) {
            *windows = self.windows::<N>(op, x, dim);
        }
        all
    }

    /// The windows along number `dim` of the last `N` dimensions of `x`.
    #[track_caller]
    fn windows<const N: usize>(&self, op: &str, x: &Tensor, dim: usize) -> Windows {
        let size = x.plane::<N>(op)[dim] as i64;
        let kernel = each_dim::<N>(op, "kernel_size", &self.kernel, 1)[dim] as i64;
        let stride = each_dim::<N>(op, "stride", &self.stride, 1)[dim] as i64;
        let padding = each_dim::<N>(op, "padding", &self.padding, 0)[dim] as i64;
        let dilation = each_dim::<N>(op, "dilation", &self.dilation, 1)[dim] as i64;
        assert!(padding <= kernel / 2, "{op}: a padding of {padding} is over half of {kernel}");
        let span = (kernel - 1) * dilation + 1;
        let slack = size + 2 * padding - span + if self.ceil_mode { stride - 1 } else { 0 };
        let mut count = slack.div_euclid(stride) + 1;
        count -= i64::from(self.ceil_mode && (count - 1) * stride >= size + padding);
        let [span, stride, padding, dilation] =
            [span, stride, padding, dilation].map(|x| x as usize);
        let sliding = Some(Sliding { span, stride, padding, dilation });
        let windows = Windows { size: size as usize, count: count.max(0) as usize, sliding };
        // Only a window that starts in the padding can miss every element.
        let mut padded = 0..windows.count.min(padding.div_ceil(stride));
        let fits = count > 0 && padded.all(|number| windows.places(number).len() > 0);
        assert!(fits, "{op}: shape {:?} is too small for {self:?}", x.sizes());
        windows
    }
}

impl Tensor {
    /// `F.max_pool2d` of `[batch, channels, height, width]`, whose batch may be absent.
    ///
    /// ```
    /// use ggml_torch::{Context, PoolOptions};
    ///
    /// let x = Context::cpu()?.arange(16).reshape((1, 4, 4));
    /// assert_eq!(x.max_pool2d(&PoolOptions::new(2)).to_vec::<i64>()?, [5, 7, 13, 15]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool2d(&self, options: &PoolOptions) -> Self {
        self.maxima::<2>(options.all_windows("max_pool2d", self))
    }

    /// [`max_pool2d`](Self::max_pool2d), and the I64 place of each maximum in its flattened plane.
    #[track_caller]
    pub fn max_pool2d_with_indices(&self, options: &PoolOptions) -> (Self, Self) {
        self.maxima_with_places::<2>(options.all_windows("max_pool2d", self))
    }

    /// `F.max_pool1d` of `[batch, channels, length]`, whose batch may be absent.
    #[track_caller]
    pub fn max_pool1d(&self, options: &PoolOptions) -> Self {
        self.maxima::<1>(options.all_windows("max_pool1d", self))
    }

    /// [`max_pool1d`](Self::max_pool1d), and the I64 place of each maximum.
    #[track_caller]
    pub fn max_pool1d_with_indices(&self, options: &PoolOptions) -> (Self, Self) {
        self.maxima_with_places::<1>(options.all_windows("max_pool1d", self))
    }

    /// `F.max_pool3d` of `[batch, channels, depth, height, width]`, whose batch may be absent.
    #[track_caller]
    pub fn max_pool3d(&self, options: &PoolOptions) -> Self {
        self.maxima::<3>(options.all_windows("max_pool3d", self))
    }

    /// [`max_pool3d`](Self::max_pool3d), and the I64 place of each maximum in its flattened volume.
    #[track_caller]
    pub fn max_pool3d_with_indices(&self, options: &PoolOptions) -> (Self, Self) {
        self.maxima_with_places::<3>(options.all_windows("max_pool3d", self))
    }

    /// `F.avg_pool1d` of `[batch, channels, length]`, whose batch may be absent.
    #[track_caller]
    pub fn avg_pool1d(&self, options: &PoolOptions) -> Self {
        self.sliding_averages::<1>("avg_pool1d", options)
    }

    /// `F.avg_pool2d` of `[batch, channels, height, width]`, whose batch may be absent.
    #[track_caller]
    pub fn avg_pool2d(&self, options: &PoolOptions) -> Self {
        self.sliding_averages::<2>("avg_pool2d", options)
    }

    /// `F.avg_pool3d` of `[batch, channels, depth, height, width]`, whose batch may be absent.
    #[track_caller]
    pub fn avg_pool3d(&self, options: &PoolOptions) -> Self {
        self.sliding_averages::<3>("avg_pool3d", options)
    }

    /// `F.adaptive_avg_pool1d`: averages the last dimension down to `output_size`.
    #[track_caller]
    pub fn adaptive_avg_pool1d(&self, output_size: impl Shape) -> Self {
        self.adaptive_averages::<1>("adaptive_avg_pool1d", output_size)
    }

    /// `F.adaptive_avg_pool2d`: averages the last two dimensions down to `output_size`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, output_size: impl Shape) -> Self {
        self.adaptive_averages::<2>("adaptive_avg_pool2d", output_size)
    }

    /// `F.adaptive_avg_pool3d`: averages the last three dimensions down to `output_size`.
    #[track_caller]
    pub fn adaptive_avg_pool3d(&self, output_size: impl Shape) -> Self {
        self.adaptive_averages::<3>("adaptive_avg_pool3d", output_size)
    }

    /// `F.adaptive_max_pool1d`: the maxima of `output_size` windows that share the last dimension.
    #[track_caller]
    pub fn adaptive_max_pool1d(&self, output_size: impl Shape) -> Self {
        self.maxima::<1>(self.even_windows("adaptive_max_pool1d", output_size))
    }

    /// [`adaptive_max_pool1d`](Self::adaptive_max_pool1d), and the I64 place of each maximum.
    #[track_caller]
    pub fn adaptive_max_pool1d_with_indices(&self, output_size: impl Shape) -> (Self, Self) {
        self.maxima_with_places::<1>(self.even_windows("adaptive_max_pool1d", output_size))
    }

    /// `F.adaptive_max_pool2d`: the maxima of `output_size` windows that share the last two
    /// dimensions.
    #[track_caller]
    pub fn adaptive_max_pool2d(&self, output_size: impl Shape) -> Self {
        self.maxima::<2>(self.even_windows("adaptive_max_pool2d", output_size))
    }

    /// [`adaptive_max_pool2d`](Self::adaptive_max_pool2d), and the I64 place of each maximum in its
    /// flattened plane.
    #[track_caller]
    pub fn adaptive_max_pool2d_with_indices(&self, output_size: impl Shape) -> (Self, Self) {
        self.maxima_with_places::<2>(self.even_windows("adaptive_max_pool2d", output_size))
    }

    #[track_caller]
    fn maxima<const N: usize>(&self, windows: [Windows; N]) -> Self {
        if self.requires_grad() {
            return self.maxima_with_places(windows).0;
        }
        let largest = self.pooled_in_turn(Pooling::Max, windows);
        if self.dtype().is_quantized() { largest } else { largest.to(self.dtype()) }
    }

    #[track_caller]
    fn maxima_with_places<const N: usize>(&self, windows: [Windows; N]) -> (Self, Self) {
        let (mut x, first) = (self.detach().to(working_dtype(self.dtype())), self.dim() - N);
        // Within each row first, so that ties go by the order of the flattened plane.
        let mut places = x.pooled(Pooling::ArgMax, self.dim() - 1, windows[N - 1]);
        for dim in (first..self.dim() - 1).rev() {
            x = x.pooled(Pooling::Max, dim + 1, windows[dim + 1 - first]);
            let slice = x.pooled(Pooling::ArgMax, dim, windows[dim - first]);
            let slice_len: usize = self.sizes()[dim + 1..].iter().product();
            places = places.gather(dim, &slice) + slice * slice_len;
        }
        let largest = self.unquantized().flatten(first, -1).gather(-1, &places.flatten(first, -1));
        (largest.reshaped(places.sizes()), places)
    }

    #[track_caller]
    fn sliding_averages<const N: usize>(&self, op: &str, options: &PoolOptions) -> Self {
        assert!(options.dilation.iter().all(|&step| step == 1), "{op}: it has no dilation");
        let windows = options.all_windows::<N>(op, self);
        let divisors = match options.divisor {
            Some(divisor) => self.context.full((), divisor),
            None => self.window_sizes(windows, options.count_include_pad),
        };
        self.averages(windows, divisors)
    }

    #[track_caller]
    pub(super) fn adaptive_averages<const N: usize>(&self, op: &str, counts: impl Shape) -> Self {
        let (windows, x) = (self.even_windows::<N>(op, counts), self.floats_only(op));
        if windows.iter().all(|windows| windows.count == 1) {
            return x.mean(keepdim(Vec::from_iter(self.dim() - N..self.dim())));
        }
        x.averages(windows, self.window_sizes(windows, false))
    }

    /// The windows of adaptive pooling.
    #[track_caller]
    fn even_windows<const N: usize>(&self, op: &str, counts: impl Shape) -> [Windows; N] {
        let sizes = self.plane::<N>(op);
        let counts = each_dim::<N>(op, "output_size", &counts.ints(), 0);
        must(numel_within_limit(&counts));
        std::array::from_fn(|dim| Windows { size: sizes[dim], count: counts[dim], sliding: None })
    }

    #[track_caller]
    fn averages<const N: usize>(&self, windows: [Windows; N], divisors: Self) -> Self {
        let sums = self.pooled_in_turn(Pooling::Sum, windows);
        match sums.dtype() {
            DType::F32 => sums / divisors,
            _ => sums.abs().floor_divide(divisors.abs()) * sums.sign() * divisors.sign(),
        }
    }

    /// The I64 number of elements in each window.
    #[track_caller]
    fn window_sizes<const N: usize>(&self, windows: [Windows; N], with_padding: bool) -> Self {
        let lens = windows.into_iter().map(|mut windows| {
            if let Some(sliding) = windows.sliding.as_mut().filter(|_| with_padding) {
                windows.size += 2 * std::mem::take(&mut sliding.padding);
            }
            self.context.full(windows.size, 1i64).pooled(Pooling::Sum, 0, windows)
        });
        lens.reduce(|outer, inner| outer.unsqueeze(-1) * inner).expect("there is a dimension")
    }

    /// Pools along each of the last `N` dimensions, as F32 or I64.
    #[track_caller]
    fn pooled_in_turn<const N: usize>(&self, pooling: Pooling, windows: [Windows; N]) -> Self {
        let mut x = self.to(working_dtype(self.dtype()));
        for (dim, windows) in (self.dim() - N..).zip(windows) {
            x = x.pooled(pooling, dim, windows);
        }
        x
    }

    /// Pools F32 or I64 values along `dim`.
    #[track_caller]
    pub(super) fn pooled(&self, pooling: Pooling, dim: usize, windows: Windows) -> Self {
        let mut sizes = self.sizes().to_vec();
        let [outer, inner] = [&sizes[..dim], &sizes[dim + 1..]].map(|sizes| sizes.iter().product());
        let x = self.reshaped(&[outer, sizes[dim], inner]).contiguous();
        sizes[dim] = if pooling == Pooling::Spread { windows.size } else { windows.count };
        let dtype = if pooling == Pooling::ArgMax { DType::I64 } else { self.dtype() };
        let op = Op::Pool(pooling, Box::new(windows));
        Self::apply(op, dtype, &[outer, sizes[dim], inner], &[&x]).reshaped(&sizes)
    }

    /// The last `N` sizes of a signal, an image or a volume, or of a batch of them.
    #[track_caller]
    pub(super) fn plane<const N: usize>(&self, op: &str) -> [usize; N] {
        match self.sizes().split_last_chunk() {
            Some(([(1..)] | [_, (1..)], &plane)) if !plane.contains(&0) => plane,
            _ => {
                let names = ["length", "height, width", "depth, height, width"][N - 1];
                panic!("{op}: shape {:?} is not [batch, channels, {names}]", self.sizes())
            }
        }
    }
}
