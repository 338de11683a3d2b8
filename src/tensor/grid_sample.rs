//! Sampling images and volumes at given places.

use super::args::checked_sizes;
use super::interpolate::CUBIC_SLOPE;
use super::{InterpolationMode, Shape, Tensor, must};
use crate::DType;

/// What [`Tensor::grid_sample`] finds outside the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    Zeros,
    /// The closest value on the border.
    Border,
    /// The input, mirrored about its border.
    Reflection,
}

/// The options of [`Tensor::grid_sample`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct GridSampleOptions {
    mode: InterpolationMode,
    padding_mode: GridPadding,
    align_corners: bool,
}

impl Default for GridSampleOptions {
    fn default() -> Self {
        let (mode, padding_mode) = (InterpolationMode::Bilinear, GridPadding::Zeros);
        Self { mode, padding_mode, align_corners: false }
    }
}

/// The samples on one side of each place along a dimension, all `[batch, 1, places]`.
struct Tap {
    /// I64, and 0 where the sample is outside.
    index: Tensor,
    is_inside: Tensor,
    weight: Tensor,
}

impl GridSampleOptions {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// `Bilinear`, which is the default and serves volumes too, `Nearest`, or for images `Bicubic`.
    pub fn mode(self, mode: InterpolationMode) -> Self {
        Self { mode, ..self }
    }

    /// The default is [`Zeros`](GridPadding::Zeros).
    pub fn padding_mode(self, padding_mode: GridPadding) -> Self {
        Self { padding_mode, ..self }
    }

    /// Whether -1 and 1 are the centers of the corner samples, rather than their outer edges. The
    /// default is false.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// The taps at `coordinate` of a dimension of `size`.
    #[track_caller]
    fn taps(&self, coordinate: &Tensor, size: usize) -> Vec<Tap> {
        let place = match self.align_corners {
            true => (coordinate + 1.0) * ((size - 1) as f32 / 2.0),
            false => (coordinate + 1.0) * (size as f32 / 2.0) - 0.5,
        };
        let tap = |place: Tensor, weight| {
            let is_inside = place.ge(0.0) & place.lt(size);
            Tap { index: is_inside.if_else(place, 0.0).to(DType::I64), is_inside, weight }
        };
        if self.mode == InterpolationMode::Bicubic {
            let before = place.detach().floor();
            let t = place - &before;
            let near = |d: &Tensor| (d * (CUBIC_SLOPE + 2.0) - (CUBIC_SLOPE + 3.0)) * d * d + 1.0;
            let far = |d: &Tensor| (((d - 5.0) * d + 8.0) * d - 4.0) * CUBIC_SLOPE;
            let weights = [far(&(&t + 1.0)), near(&t), near(&(1.0 - &t)), far(&(2.0 - &t))];
            let taps = (-1..3).zip(weights);
            return taps.map(|(by, weight)| tap(self.padded(&before + by, size), weight)).collect();
        }
        let place = self.padded(place, size);
        if self.mode == InterpolationMode::Nearest {
            // The weight is 1. Through it the grid gets its gradient, which is zero.
            let closest = place.round();
            return vec![tap(closest.detach(), closest.pow(0))];
        }
        let before = place.detach().floor();
        let t = place - &before;
        vec![tap(before.clone(), 1.0 - &t), tap(before + 1.0, t)]
    }

    /// Moves the places outside a dimension of `size` to those whose values they have.
    #[track_caller]
    fn padded(&self, place: Tensor, size: usize) -> Tensor {
        let last = (size - 1) as f32;
        let (edge, span) = if self.align_corners { (0.0, last) } else { (-0.5, last + 1.0) };
        let place = match self.padding_mode {
            GridPadding::Zeros => return place,
            GridPadding::Reflection if span > 0.0 => {
                let turned = (place - edge).abs().remainder(2.0 * span);
                turned.gt(span).if_else(2.0 * span - &turned, &turned) + edge
            }
            GridPadding::Border | GridPadding::Reflection => place,
        };
        // Unlike `clamp`, it has no gradient on the border itself.
        place.gt(0.0).if_else(place.lt(last).if_else(&place, last), 0.0)
    }
}

impl Tensor {
    /// `F.grid_sample`: the values of `[batch, channels, height, width]` at the places in `grid`.
    ///
    /// `grid` is `[batch, rows, columns, 2]`, and holds `x` and then `y`, both from -1 to 1 across the
    /// image. The result is `[batch, channels, rows, columns]`. A volume has one more of each.
    ///
    /// ```
    /// use ggml_torch::{Context, GridSampleOptions};
    ///
    /// let ctx = Context::cpu()?;
    /// let image = ctx.tensor(&[1.0, 2.0, 3.0, 4.0], (1, 1, 2, 2))?;
    /// let mirror = ctx.tensor(&[-1.0, 0.0, 0.0, 0.0, 1.0, 0.0], (1, 2, 3))?;
    /// let grid = mirror.affine_grid(image.sizes(), false);
    /// let mirrored = image.grid_sample(&grid, &GridSampleOptions::new());
    /// assert_eq!(mirrored.to_vec::<f32>()?, [2.0, 1.0, 4.0, 3.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn grid_sample(&self, grid: &Self, options: &GridSampleOptions) -> Self {
        use InterpolationMode::{Bicubic, Bilinear, Nearest};
        let (op, own, wanted) = ("grid_sample", self.sizes(), grid.sizes());
        let fits = matches!(own.len(), 4 | 5)
            && wanted.len() == own.len()
            && [wanted[0], wanted[own.len() - 1]] == [own[0], own.len() - 2]
            && !own[2..].contains(&0);
        assert!(fits, "{op}: a grid of {wanted:?} does not fit shape {own:?}");
        let (dims, mode) = (own.len() - 2, options.mode);
        assert!(
            matches!((mode, dims), (Bilinear | Nearest, _) | (Bicubic, 2)),
            "{op}: shape {own:?} has no mode {mode:?}"
        );
        must(grid.check_context(&self.context));
        let x = self.floats_only(op).flatten(2, -1);
        let grid = grid.floats_only(op).flatten(1, -2).unsqueeze(1);
        let taps = |dim: usize| options.taps(&grid.select(-1, dims - 1 - dim), own[2 + dim]);
        let corners = (1..dims).fold(taps(0), |corners, dim| {
            let taps = taps(dim);
            let pairs = corners.iter().flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
            Vec::from_iter(pairs.map(|(corner, tap)| Tap {
                index: &corner.index * own[2 + dim] + &tap.index,
                is_inside: &corner.is_inside & &tap.is_inside,
                weight: &corner.weight * &tap.weight,
            }))
        });
        let sizes = [own[0], own[1], grid.size(2)];
        let terms = corners.iter().map(|Tap { index, is_inside, weight }| {
            is_inside.if_else(x.gather(2, &index.broadcast(&sizes)), 0.0) * weight
        });
        let sum = terms.reduce(|sum, term| sum + term).expect("every mode has taps");
        sum.reshaped(&[&own[..2], &wanted[1..=dims]].concat())
    }

    /// `F.affine_grid`: the grid with which [`grid_sample`](Self::grid_sample) gives a result of
    /// `size`, from the matrices `[batch, 2, 3]`, or `[batch, 3, 4]` for volumes.
    #[track_caller]
    pub fn affine_grid(&self, size: impl Shape, align_corners: bool) -> Self {
        let (op, own) = ("affine_grid", self.sizes());
        let sizes = must(checked_sizes(op, &size.ints()));
        let fits = matches!(sizes.len(), 4 | 5)
            && own == [sizes[0], sizes.len() - 2, sizes.len() - 1]
            && !sizes.contains(&0);
        assert!(fits, "{op}: matrices of shape {own:?} do not fit a size of {sizes:?}");
        let (plane, mut coordinates) = (&sizes[2..], Vec::new());
        for (dim, &len) in plane.iter().enumerate().rev() {
            let span = if align_corners { (len - 1).max(1) } else { len };
            let centers = (self.context.arange(len) * 2 - (len - 1)) / span;
            coordinates.push(centers.along(dim, plane));
        }
        coordinates.push(self.context.ones(plane));
        let places = Self::stack(&coordinates, -1).flatten(0, -2);
        places.matmul(&self.floats_only(op).transpose(1, 2)).unflatten(1, plane)
    }
}
