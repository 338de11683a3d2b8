//! Resizing signals, images and volumes, one dimension at a time.

use std::fmt;

use smallvec::SmallVec;

use super::args::Ints;
use super::{Shape, Tensor, must, numel_within_limit};
use crate::graph::Op;
use crate::{DType, fallible};

/// How a value between the samples is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InterpolationMode {
    /// The sample at or before the place. In [`Tensor::grid_sample`], the closest.
    Nearest,
    /// The sample with the closest center, as in Pillow.
    NearestExact,
    /// From 2 samples of a signal.
    Linear,
    /// From 2 x 2 samples of an image.
    Bilinear,
    /// From 4 x 4 samples of an image.
    Bicubic,
    /// From 2 x 2 x 2 samples of a volume.
    Trilinear,
    /// Adaptive average pooling.
    Area,
}

/// The arguments of [`Tensor::interpolate`].
#[derive(Clone, PartialEq)]
#[must_use]
pub struct InterpolateOptions {
    target: Target,
    mode: InterpolationMode,
    align_corners: bool,
    antialias: bool,
    recompute_scale_factor: bool,
}

/// One number for all dimensions, or one for each.
#[derive(Clone, PartialEq)]
enum Target {
    Size(Ints),
    Factors(SmallVec<[f64; 3]>),
}

/// Shows the target, the mode, and what differs from the defaults.
impl fmt::Debug for InterpolateOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Size(size) => write!(f, "size={size:?}")?,
            Target::Factors(factors) => write!(f, "scale_factor={factors:?}")?,
        }
        write!(f, ", mode={:?}", self.mode)?;
        let flags = [
            ("align_corners", self.align_corners),
            ("antialias", self.antialias),
            ("recompute_scale_factor", self.recompute_scale_factor),
        ];
        flags.iter().filter(|flag| flag.1).try_for_each(|(name, _)| write!(f, ", {name}=true"))
    }
}

impl InterpolateOptions {
    /// Resizes to `size`: one number for all dimensions after the channels, or one for each.
    pub fn size(size: impl Shape) -> Self {
        Self::with_target(Target::Size(size.ints()))
    }

    /// Multiplies each size after the channels by `factor`, and rounds down.
    pub fn scale_factor(factor: f64) -> Self {
        Self::scale_factors(&[factor])
    }

    /// [`scale_factor`](Self::scale_factor), with one for each dimension.
    pub fn scale_factors(factors: &[f64]) -> Self {
        Self::with_target(Target::Factors(factors.into()))
    }

    fn with_target(target: Target) -> Self {
        Self {
            target,
            mode: InterpolationMode::Nearest,
            align_corners: false,
            antialias: false,
            recompute_scale_factor: false,
        }
    }

    /// The default is [`Nearest`](InterpolationMode::Nearest).
    pub fn mode(self, mode: InterpolationMode) -> Self {
        Self { mode, ..self }
    }

    /// For the linear and cubic modes, whether the centers of the corner samples stay in place,
    /// rather than their outer edges. The default is false.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// For the bilinear and bicubic modes, whether to use Pillow's filters, which widen as the
    /// image shrinks. The default is false.
    pub fn antialias(self, antialias: bool) -> Self {
        Self { antialias, ..self }
    }

    /// Whether a scale factor only gives the size, from which the places then follow. The default
    /// is false.
    pub fn recompute_scale_factor(self, recompute_scale_factor: bool) -> Self {
        Self { recompute_scale_factor, ..self }
    }

    #[track_caller]
    fn check(&self, sizes: &[usize]) {
        use InterpolationMode::*;
        let (ranks, is_weighted) = match self.mode {
            Nearest | NearestExact | Area => (3..=5, false),
            Linear => (3..=3, true),
            Bilinear | Bicubic => (4..=4, true),
            Trilinear => (5..=5, true),
        };
        let count = match &self.target {
            Target::Size(size) => size.len(),
            Target::Factors(factors) => factors.len(),
        };
        assert!(
            ranks.contains(&sizes.len())
                && !sizes[1..].contains(&0)
                && [1, sizes.len() - 2].contains(&count),
            "interpolate: shape {sizes:?} is not a [batch, channels, ..] that fits {self:?}"
        );
        assert!(
            is_weighted || !self.align_corners,
            "interpolate: align_corners is for the linear and cubic modes"
        );
        assert!(
            matches!(self.mode, Bilinear | Bicubic) || !self.antialias,
            "interpolate: antialias is for the bilinear and bicubic modes"
        );
    }

    /// For the dimension of `sizes` that is `number` places after the channels.
    #[track_caller]
    fn resizing(&self, sizes: &[usize], number: usize) -> Resizing {
        let (axis, input) = (number + 2, sizes[number + 2]);
        let (output, factor) = match &self.target {
            Target::Size(size) => (size[number % size.len()], None),
            Target::Factors(factors) => {
                let factor = factors[number % factors.len()];
                ((input as f64 * factor) as i64, Some(factor))
            }
        };
        assert!(output > 0, "interpolate: {self:?} leaves nothing of shape {sizes:?}");
        let output = output as usize;
        // In F32, as in PyTorch, since rounding decides which sample is nearest.
        let step = match factor.filter(|_| !self.recompute_scale_factor) {
            _ if self.align_corners && output == 1 => 0.0,
            _ if self.align_corners => (input - 1) as f32 / (output - 1) as f32,
            Some(factor) => factor.recip() as f32,
            None => input as f32 / output as f32,
        };
        Resizing { axis, input, output, step }
    }
}

/// How one dimension changes.
#[derive(Clone, Copy)]
struct Resizing {
    axis: usize,
    input: usize,
    output: usize,
    /// The distance between two results, in samples.
    step: f32,
}

/// Each result of a [`Resizing`] is a weighted sum of a few samples, its taps.
struct Taps {
    /// I64 `[output, taps]`, with -1 past the end of a shorter window.
    places: Tensor,
    /// F32 `[output, taps]`.
    weights: Tensor,
}

impl Resizing {
    #[track_caller]
    fn nearest(self, x: &Tensor, is_exact: bool) -> Tensor {
        let Self { axis, input, output, step } = self;
        let place = |at: usize| match is_exact {
            true => ((at as f32 + 0.5) * step) as usize,
            // PyTorch ignores the scale factor at these two sizes.
            false if output == input || output == 2 * input => at / (output / input),
            false => (at as f32 * step) as usize,
        };
        let place = |at| place(at).min(input - 1);
        if output == input && (0..output).all(|at| place(at) == at) {
            return x.clone();
        }
        let places = x.context.written_by::<i64>(&[output], |places| {
            places.iter_mut().enumerate().for_each(|(at, slot)| *slot = place(at) as i64);
        });
        x.index_select(axis, &must(places))
    }

    #[track_caller]
    fn weighted(self, x: &Tensor, options: &InterpolateOptions) -> Tensor {
        let is_cubic = options.mode == InterpolationMode::Bicubic;
        if self.output == self.input && (!is_cubic || options.antialias || self.step == 1.0) {
            return x.clone();
        }
        let place = |at: usize| match options.align_corners {
            true => self.step * at as f32,
            false => self.step.mul_add(at as f32 + 0.5, -0.5),
        };
        let split = |place: f32| {
            let before = (place.floor() as i64).min(self.input as i64 - 1);
            (before, (place - before as f32).clamp(0.0, 1.0))
        };
        let taps = match (options.antialias, is_cubic) {
            (true, true) => self.antialiased(x, 2.0, |distance| cubic(distance, -0.5)),
            (true, false) => self.antialiased(x, 1.0, |distance| (1.0 - distance).max(0.0)),
            (false, true) => self.taps(x, 4, |at, weights| {
                let (before, t) = split(place(at));
                weights.extend([t + 1.0, t, 1.0 - t, 2.0 - t].map(|far| cubic(far, CUBIC_SLOPE)));
                before - 1
            }),
            (false, false) => self.taps(x, 2, |at, weights| {
                let (before, t) = split(place(at).max(0.0));
                weights.extend([1.0 - t, t]);
                before
            }),
        };
        taps.sums(x, self.axis)
    }

    /// A `filter` of the distance, which is zero from `radius` on, stretched over a step.
    #[track_caller]
    fn antialiased(self, x: &Tensor, radius: f32, filter: fn(f32) -> f32) -> Taps {
        let stretch = self.step.max(1.0);
        let reach = radius * stretch;
        let window = |at: usize| {
            let center = self.step * (at as f32 + 0.5);
            let [start, end] = [center - reach, center + reach].map(|edge| (edge + 0.5) as usize);
            (center, start..end.min(self.input))
        };
        // A table that cannot be held is refused before this walk along it.
        must(fallible::probe(self.output * size_of::<i64>()));
        let count = (0..self.output).map(|at| window(at).1.len()).fold(1, usize::max);
        self.taps(x, count, |at, weights| {
            let (center, places) = window(at);
            let weight = |place: usize| filter(((place as f32 - center + 0.5) / stretch).abs());
            weights.extend(places.clone().map(weight));
            let total: f32 = weights.iter().sum();
            if total != 0.0 {
                weights.iter_mut().for_each(|weight| *weight /= total);
            }
            places.start as i64
        })
    }

    /// `window` pushes up to `count` weights for a result, and gives the place of the first. The
    /// samples at the edges stand for those beyond.
    #[track_caller]
    fn taps(self, x: &Tensor, count: usize, window: impl Fn(usize, &mut Vec<f32>) -> i64) -> Taps {
        let (sizes, context) = ([self.output, count], &x.context);
        let (mut own, mut weights) = (must(fallible::with_capacity(count)), None);
        let places = context.written_by::<i64>(&sizes, |places| {
            weights = Some(context.written_by::<f32>(&sizes, |weights| {
                let rows = places.chunks_mut(count).zip(weights.chunks_mut(count));
                for (at, (places, weights)) in rows.enumerate() {
                    own.clear();
                    let first = window(at, &mut own);
                    weights[..own.len()].copy_from_slice(&own);
                    places.fill(-1);
                    for (place, slot) in (first..).zip(&mut places[..own.len()]) {
                        *slot = place.clamp(0, self.input as i64 - 1);
                    }
                }
            }));
        });
        Taps { places: must(places), weights: must(weights.expect("the places were written")) }
    }
}

impl Taps {
    #[track_caller]
    fn sums(&self, x: &Tensor, axis: usize) -> Tensor {
        let mut sizes = x.sizes().to_vec();
        let [outer, inner] = [&sizes[..axis], &sizes[axis + 1..]].map(|part| part.iter().product());
        let samples = x.contiguous().reshaped(&[outer, sizes[axis], inner]);
        sizes[axis] = self.places.size(0);
        let (op, inputs) =
            (Op::Resample { adjoint: false }, [&samples, &self.places, &self.weights]);
        Tensor::apply(op, DType::F32, &[outer, sizes[axis], inner], &inputs).reshaped(&sizes)
    }
}

/// PyTorch's choice for the cubic filter without antialiasing.
pub(super) const CUBIC_SLOPE: f32 = -0.75;

/// Keys's cubic filter, whose slope at a distance of 1 is `slope`.
fn cubic(distance: f32, slope: f32) -> f32 {
    match distance {
        ..1.0 => ((slope + 2.0) * distance - (slope + 3.0)) * distance * distance + 1.0,
        1.0..2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * slope,
        _ => 0.0,
    }
}

impl Tensor {
    /// `F.interpolate`: resizes the one, two or three dimensions after `[batch, channels]`.
    ///
    /// ```
    /// use ggml_torch::{Context, InterpolateOptions, InterpolationMode};
    ///
    /// let x = Context::cpu()?.tensor(&[0.0, 4.0], (1, 1, 2))?;
    /// let twice = InterpolateOptions::scale_factor(2.0);
    /// assert_eq!(x.interpolate(&twice).to_vec::<f32>()?, [0.0, 0.0, 4.0, 4.0]);
    /// let smooth = x.interpolate(&twice.mode(InterpolationMode::Linear));
    /// assert_eq!(smooth.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn interpolate(&self, options: &InterpolateOptions) -> Self {
        use InterpolationMode::*;
        const OP: &str = "interpolate";
        options.check(self.sizes());
        let (mut resizings, mut sizes) = (Vec::new(), self.sizes()[..2].to_vec());
        for number in 0..self.dim() - 2 {
            resizings.push(options.resizing(self.sizes(), number));
            sizes.push(resizings[number].output);
        }
        must(numel_within_limit(&sizes));
        let mut x = match options.mode {
            Nearest | NearestExact => self.unquantized(),
            Linear | Bilinear | Bicubic | Trilinear => self.floats_only(OP),
            Area if self.dim() == 3 => return self.adaptive_averages::<1>(OP, &sizes[2..]),
            Area if self.dim() == 4 => return self.adaptive_averages::<2>(OP, &sizes[2..]),
            Area => return self.adaptive_averages::<3>(OP, &sizes[2..]),
        };
        // The last dimension costs most for each element, so it goes when there are fewest rows.
        let last = self.dim() - 1;
        resizings.sort_by_key(|each| (each.axis < last && each.output > each.input, each.axis));
        for resizing in resizings {
            x = match options.mode {
                Nearest | NearestExact => resizing.nearest(&x, options.mode == NearestExact),
                _ => resizing.weighted(&x, options),
            };
        }
        x
    }
}
