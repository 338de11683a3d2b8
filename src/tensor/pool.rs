//! Pooling over the last two dimensions.

use std::fmt;
use std::ops::Range;

use super::args::{Ints, Number};
use super::conv::each_dim;
use super::{Shape, Tensor, keepdim, must, numel_within_limit};
use crate::DType;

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

/// Where one window lies along one dimension.
struct Window {
    /// The part inside the input, of which every `dilation`-th element counts.
    inside: Range<usize>,
    dilation: usize,
    /// What its sum is divided by.
    count: usize,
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

    /// The windows along the rows (0) or the columns (1) of `x`.
    #[track_caller]
    fn windows(&self, op: &str, x: &Tensor, dim: usize) -> Vec<Window> {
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
        let window = |number: i64| {
            let start = number * stride - padding;
            let first = if start < 0 { start.rem_euclid(dilation) } else { start };
            let inside = first as usize..(start + span).min(size) as usize;
            let padded = span.min(size + padding - start) as usize;
            let count = if self.count_include_pad { padded } else { inside.len() };
            Window { inside, dilation: dilation as usize, count }
        };
        let windows = Vec::from_iter((0..count).map(window));
        let fits = count > 0 && windows.iter().all(|window| !window.inside.is_empty());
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
        self.pooling_windows(options).0.max(-1).0
    }

    /// [`max_pool2d`](Self::max_pool2d), and the I64 place of each maximum in its flattened plane.
    #[track_caller]
    pub fn max_pool2d_with_indices(&self, options: &PoolOptions) -> (Self, Self) {
        let (values, places) = self.pooling_windows(options);
        let (largest, which) = values.max(-1);
        let first = places.broadcast(values.sizes()).gather(-1, &which.unsqueeze(-1)).select(-1, 0);
        // Of several NaNs, PyTorch's pooling takes the last.
        (largest, first.maximum(values.isnan().if_else(places, 0).amax(-1)))
    }

    /// The elements `[.., rows, columns, window]` and their places. Padding repeats an element.
    #[track_caller]
    fn pooling_windows(&self, options: &PoolOptions) -> (Self, Self) {
        let rows = self.places(&options.windows("max_pool2d", self, 0), None);
        let columns = self.places(&options.windows("max_pool2d", self, 1), None);
        let places = rows.unsqueeze(1).unsqueeze(3) * self.size(-1) + columns.unsqueeze(1);
        let places = places.flatten(2, 3);
        let values = self.flatten(-2, -1).index_select(-1, &places.flat());
        (values.unflatten(-1, places.sizes()), places)
    }

    /// `F.avg_pool2d` of `[batch, channels, height, width]`, whose batch may be absent.
    #[track_caller]
    pub fn avg_pool2d(&self, options: &PoolOptions) -> Self {
        let op = "avg_pool2d";
        assert!(options.dilation.iter().all(|&step| step == 1), "{op}: it has no dilation");
        self.averages([options.windows(op, self, 0), options.windows(op, self, 1)], options.divisor)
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
        let windows = |size: usize, count: usize| {
            let inside = (0..count).map(|at| at * size / count..((at + 1) * size).div_ceil(count));
            inside.map(|inside| Window { count: inside.len(), inside, dilation: 1 }).collect()
        };
        x.averages([windows(height, rows), windows(width, columns)], None)
    }

    #[track_caller]
    fn averages(&self, windows: [Vec<Window>; 2], divisor: Option<i64>) -> Self {
        let (mut sums, mut divisors) = (self.unquantized(), self.context.full((), 1));
        for (axis, windows) in (self.dim() - 2..).zip(&windows) {
            // Short windows are filled up from one added zero.
            let places = self.places(windows, Some(self.sizes()[axis])).t();
            let terms =
                sums.padded(axis, [0, 1], Number::Int(0)).index_select(axis, &places.flat());
            sums = terms.unflatten(axis, places.sizes()).sum(axis);
            let counts = Vec::from_iter(windows.iter().map(|window| window.count as i64));
            divisors = divisors.unsqueeze(-1) * must(self.context.tensor(&counts, counts.len()));
        }
        if let Some(divisor) = divisor {
            divisors = self.context.full((), divisor);
        }
        match sums.dtype() {
            DType::F32 => sums / divisors,
            _ => sums.abs().floor_divide(divisors.abs()) * sums.sign() * divisors.sign(),
        }
    }

    /// I64 `[windows, longest]`. Short windows end in `filler`, or else in their first place.
    #[track_caller]
    fn places(&self, windows: &[Window], filler: Option<usize>) -> Self {
        let inside = |window: &Window| window.inside.clone().step_by(window.dilation);
        let longest = windows.iter().map(|window| inside(window).len()).max().unwrap_or(1);
        let row = |window: &Window| {
            let filler = std::iter::repeat(filler.unwrap_or(window.inside.start));
            inside(window).chain(filler).take(longest).map(|place| place as i64)
        };
        let places = Vec::from_iter(windows.iter().flat_map(row));
        must(self.context.tensor(&places, (windows.len(), longest)))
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
