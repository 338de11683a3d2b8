//! A transposed convolution term by term, for filters that hold NaN or infinity.
//!
//! The fast kernel multiplies the zeros around its input too, and would spread NaN to the border.

use std::iter::repeat;

use super::ConvolveArgs;
use super::axes::indices;
use crate::kernels::Cpu;
use crate::layout::Layout;

pub(super) fn is_needed(args: &ConvolveArgs<'_>) -> bool {
    let layout = args.filters.layout;
    let weights = &args.filters.elements::<f32>()[layout.offset..layout.end()];
    args.convolution.transposed && !weights.iter().fold(true, |all, x| all & x.is_finite())
}

pub(super) fn convolve(cpu: Cpu<'_>, args: &ConvolveArgs<'_>, out: &mut [f32]) {
    let ConvolveArgs { convolution, x, filters, sizes, .. } = *args;
    let (channels, outputs) = (x.layout.sizes[1] / convolution.groups, filters.layout.sizes[1]);
    let [places, taps] = [x, filters].map(|view| Layout::dense(&view.layout.sizes[2..]));
    let plane = Layout::dense(&sizes[2..]);
    cpu.workers.for_each_chunk(out, plane.numel(), |start, sums| {
        let number = start / plane.numel();
        let (sample, channel) = (number / sizes[1], number % sizes[1]);
        sums.fill(0.0);
        for (tap, place) in indices(&places).flat_map(|at| indices(&taps).zip(repeat(at))) {
            let mut steps = plane.dims().enumerate().map(|(dim, (size, step))| {
                let slide = convolution.slides[dim];
                let reach = place[dim] * slide.stride + tap[dim] * slide.dilation;
                reach.checked_sub(slide.padding).filter(|&at| at < size).map(|at| at * step)
            });
            let Some(target) = steps.try_fold(0, |sum, step| Some(sum + step?)) else { continue };
            for input in (0..channels).map(|at| channel / outputs * channels + at) {
                let value = x.floats_at(&[&[sample, input], &place[..]].concat(), 1)[0];
                let weight =
                    filters.floats_at(&[&[input, channel % outputs], &tap[..]].concat(), 1);
                sums[target] += value * weight[0];
            }
        }
        let own = |all: Option<&[f32]>, none| all.map_or(none, |all| all[channel]);
        for (at, sum) in sums.iter_mut().enumerate() {
            *sum = (*sum + own(args.bias, 0.0)) * own(args.scale, 1.0) + own(args.shift, 0.0);
            *sum += args.residual.map_or(0.0, |residual| residual[start + at]);
        }
        args.activation.inspect(|activation| activation(cpu.isa, sums));
    });
}
