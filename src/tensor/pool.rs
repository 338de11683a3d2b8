//! Pooling over the last two dimensions.

use std::fmt;

use super::args::Ints;
use super::conv::each_dim;
use super::promote::working_dtype;
use super::{Shape, Tensor, keepdim, must, numel_within_limit};
use crate::DType;
use crate::graph::{Op, Pooling, Sliding, Windows};

/// The windows of pooling. A size is one number for both dimensions, or a pair.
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
    fn all_windows(&self, op: &str, x: &Tensor) -> [Windows; 2] {
        [self.windows(op, x, 0), self.windows(op, x, 1)]
    }

    /// The windows along the rows (0) or the columns (1) of `x`.
    #[track_caller]
    fn windows(&self, op: &str, x: &Tensor, dim: usize) -> Windows {
        let size = x.plane(op)[dim] as i64;
        let kernel = each_dim::<2>(op, "kernel_size", &self.kernel, 1)[dim] as i64;
        let stride = each_dim::<2>(op, "stride", &self.stride, 1)[dim] as i64;
        let padding = each_dim::<2>(op, "padding", &self.padding, 0)[dim] as i64;
        let dilation = each_dim::<2>(op, "dilation", &self.dilation, 1)[dim] as i64;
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
        if self.requires_grad() {
            return self.max_pool2d_with_indices(options).0;
        }
        let [rows, columns] = options.all_windows("max_pool2d", self);
        let (x, last) = (self.to(working_dtype(self.dtype())), self.dim() - 1);
        let largest = x.pooled(Pooling::Max, last - 1, rows).pooled(Pooling::Max, last, columns);
        if self.dtype().is_quantized() { largest } else { largest.to(self.dtype()) }
    }

    /// [`max_pool2d`](Self::max_pool2d), and the I64 place of each maximum in its flattened plane.
    #[track_caller]
    pub fn max_pool2d_with_indices(&self, options: &PoolOptions) -> (Self, Self) {
        let [rows, columns] = options.all_windows("max_pool2d", self);
        let (x, last) = (self.detach().to(working_dtype(self.dtype())), self.dim() - 1);
        // Within each row first, so that ties go by the order of the flattened plane.
        let column_in_row = x.pooled(Pooling::ArgMax, last, columns);
        let row = x.pooled(Pooling::Max, last, columns).pooled(Pooling::ArgMax, last - 1, rows);
        let places = column_in_row.gather(-2, &row) + row * self.size(-1);
        let largest = self.unquantized().flatten(-2, -1).gather(-1, &places.flatten(-2, -1));
        (largest.reshaped(places.sizes()), places)
    }

    /// `F.avg_pool2d` of `[batch, channels, height, width]`, whose batch may be absent.
    #[track_caller]
    pub fn avg_pool2d(&self, options: &PoolOptions) -> Self {
        let op = "avg_pool2d";
        assert!(options.dilation.iter().all(|&step| step == 1), "{op}: it has no dilation");
        let windows = options.all_windows(op, self);
        let divisors = match options.divisor {
            Some(divisor) => self.context.full((), divisor),
            None => self.window_sizes(windows, options.count_include_pad),
        };
        self.averages(windows, divisors)
    }

    /// `F.adaptive_avg_pool2d`: averages the last two dimensions down to `output_size`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, output_size: impl Shape) -> Self {
        let op = "adaptive_avg_pool2d";
        let ([height, width], x) = (self.plane(op), self.floats_only(op));
        let [rows, columns] = each_dim(op, "output_size", &output_size.ints(), 0);
        must(numel_within_limit(&[rows, columns]));
        if [rows, columns] == [1, 1] {
            return x.mean(keepdim((-2, -1)));
        }
        let windows = [(height, rows), (width, columns)].map(|(size, count)| Windows {
            size,
            count,
            sliding: None,
        });
        x.averages(windows, self.window_sizes(windows, false))
    }

    #[track_caller]
    fn averages(&self, [rows, columns]: [Windows; 2], divisors: Self) -> Self {
        let (x, last) = (self.to(working_dtype(self.dtype())), self.dim() - 1);
        let sums = x.pooled(Pooling::Sum, last - 1, rows).pooled(Pooling::Sum, last, columns);
        match sums.dtype() {
            DType::F32 => sums / divisors,
            _ => sums.abs().floor_divide(divisors.abs()) * sums.sign() * divisors.sign(),
        }
    }

    /// I64 `[rows, columns]`: the elements of each window.
    #[track_caller]
    fn window_sizes(&self, windows: [Windows; 2], with_padding: bool) -> Self {
        let [rows, columns] = windows.map(|mut windows| {
            if let Some(sliding) = windows.sliding.as_mut().filter(|_| with_padding) {
                windows.size += 2 * std::mem::take(&mut sliding.padding);
            }
            self.context.full(windows.size, 1i64).pooled(Pooling::Sum, 0, windows)
        });
        rows.unsqueeze(1) * columns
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

    /// The height and width of an image or of a batch of them.
    #[track_caller]
    fn plane(&self, op: &str) -> [usize; 2] {
        match *self.sizes() {
            [channels, height, width] | [_, channels, height, width]
                if channels.min(height).min(width) > 0 =>
            {
                [height, width]
            }
            _ => panic!("{op}: shape {:?} is not [batch, channels, height, width]", self.sizes()),
        }
    }
}
