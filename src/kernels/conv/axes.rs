//! Both directions of a convolution as one kind of problem, with the batch as a dimension like any.

use super::{Convolution, Slide};
use crate::layout::{Dims, Layout};
use crate::{Result, fallible};

/// One element of the kernel along one dimension.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    /// The place of the input that it reads for place 0.
    pub start: isize,
    pub phase: usize,
    /// Its offset within a filter.
    pub weight: usize,
}

/// For place `p` of `count`, a tap reads element `start + p * stride` of the input, and adds to
/// element `p * phases + phase` of the output. Only a transposed convolution has several phases.
pub(super) struct Axis {
    pub input: Dim,
    pub output: Dim,
    pub count: usize,
    pub stride: usize,
    pub phases: usize,
    pub taps: Vec<Tap>,
}

#[derive(Clone, Copy)]
pub(super) struct Dim {
    pub size: usize,
    pub step: usize,
}

impl Dim {
    fn of(layout: &Layout, dim: usize) -> Self {
        Self { size: layout.sizes[dim], step: layout.strides[dim] }
    }
}

impl Axis {
    fn new(slide: Slide, transposed: bool, [input, kernel, output]: [Dim; 3]) -> Result<Self> {
        let (stride, phases) = if transposed { (1, slide.stride) } else { (slide.stride, 1) };
        let tap = |at: usize| {
            let reach = (at * slide.dilation) as isize - slide.padding as isize;
            let start = if transposed { -reach.div_euclid(phases as isize) } else { reach };
            Tap {
                start,
                phase: reach.rem_euclid(phases as isize) as usize,
                weight: at * kernel.step,
            }
        };
        let taps = fallible::collect((0..kernel.size).map(tap))?;
        let (count, phases) = (output.size.div_ceil(phases), phases.min(output.size));
        Ok(Self { input, output, count, stride, phases, taps })
    }

    /// Whether each place reads just itself.
    fn is_pointwise(&self) -> bool {
        matches!(self.taps[..], [Tap { start: 0, phase: 0, .. }])
            && (self.stride, self.phases) == (1, 1)
            && [self.input.size, self.output.size] == [self.count; 2]
    }

    /// Takes in the next dimension, if the two are one run of places.
    fn absorb(&mut self, inner: &Self) -> bool {
        let follows = |outer: Dim, inner: Dim| outer.step == inner.size * inner.step;
        let is_one_run = self.is_pointwise()
            && inner.is_pointwise()
            && follows(self.input, inner.input)
            && follows(self.output, inner.output);
        if is_one_run {
            self.count *= inner.count;
            self.input = Dim { size: self.count, ..inner.input };
            self.output = Dim { size: self.count, ..inner.output };
        }
        is_one_run
    }
}

/// As few as will do, outermost first. The layouts are `[batch or filters, channels, ..]`.
pub(super) fn axes(
    convolution: &Convolution,
    [input, filters, output]: [&Layout; 3],
) -> Result<Vec<Axis>> {
    let batch = [Dim::of(input, 0), Dim { size: 1, step: 0 }, Dim::of(output, 0)];
    let mut axes = vec![Axis::new(Slide { stride: 1, dilation: 1, padding: 0 }, false, batch)?];
    for (dim, &slide) in (2..).zip(&convolution.slides) {
        let dims = [input, filters, output].map(|layout| Dim::of(layout, dim));
        let axis = Axis::new(slide, convolution.transposed, dims)?;
        let is_trivial = |axis: &Axis| axis.count == 1 && axis.is_pointwise();
        let last = axes.last_mut().expect("the batch is one");
        if is_trivial(last) {
            *last = axis;
        } else if !is_trivial(&axis) && !last.absorb(&axis) {
            axes.push(axis);
        }
    }
    Ok(axes)
}

/// The index of each element, in order.
pub(super) fn indices(dense: &Layout) -> impl Iterator<Item = Dims> {
    (0..dense.numel()).map(|number| dense.dims().map(|(size, step)| number / step % size).collect())
}

/// Replaces each of the `outer` pairs of offsets by its sums with all of `inner`.
pub(super) fn nest(
    outer: &[[usize; 2]],
    inner: impl Iterator<Item = [usize; 2]> + Clone,
) -> Result<Vec<[usize; 2]>> {
    let mut sums = fallible::with_capacity(outer.len().saturating_mul(inner.clone().count()))?;
    for [a, b] in outer {
        sums.extend(inner.clone().map(|[c, d]| [a + c, b + d]));
    }
    Ok(sums)
}
