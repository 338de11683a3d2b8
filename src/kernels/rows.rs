//! Softmax and normalization over the contiguous rows of an F32 view.

use super::reduce::fold;
use super::runs::rows_per_task;
use super::{Cpu, View, math};

/// Calls `body(number, row, out)` for every row, in vectorized code.
#[inline(always)]
pub(super) fn for_each_row(
    cpu: Cpu<'_>,
    x: View<'_>,
    out: &mut [f32],
    body: impl Fn(usize, &[f32], &mut [f32]) + Sync,
) {
    let outer = x.layout.rank() - 1;
    let (data, width) = (x.elements::<f32>(), x.layout.sizes[outer]);
    cpu.workers.for_each_chunk(out, rows_per_task(width) * width, |start, out| {
        cpu.isa.vectorize(
            #[inline(always)]
            || {
                for (number, out) in (start / width..).zip(out.chunks_mut(width)) {
                    body(number, &data[x.layout.locate_in(outer, number)..][..width], out);
                }
            },
        );
    });
}

pub(crate) fn softmax(cpu: Cpu<'_>, x: View<'_>, log: bool, out: &mut [f32]) {
    for_each_row(
        cpu,
        x,
        out,
        #[inline(always)]
        |_, row, out| {
            // A NaN that this misses still spoils the sum.
            let max = fold(row, f32::NEG_INFINITY, |x| x, |a, b| if a > b { a } else { b });
            for (out, x) in out.iter_mut().zip(row) {
                *out = math::normal_exp(x - max);
            }
            let sum = fold(out, 0.0, |x| x, |a, b| a + b);
            if log {
                let shift = sum.ln();
                out.iter_mut().zip(row).for_each(|(out, x)| *out = x - max - shift);
            } else {
                let scale = 1.0 / sum;
                out.iter_mut().for_each(|out| *out = math::flushed(*out * scale));
            }
        },
    );
}

/// Divides each row by its root mean square, after taking off its mean if `centered`. Then
/// applies the weight and the bias of `affine`.
pub(crate) fn normalize(
    cpu: Cpu<'_>,
    x: View<'_>,
    centered: bool,
    eps: f32,
    affine: Option<(&[f32], Option<&[f32]>)>,
    out: &mut [f32],
) {
    for_each_row(
        cpu,
        x,
        out,
        #[inline(always)]
        |_, row, out| {
            let width = row.len() as f32;
            let mean = if centered { fold(row, 0.0, |x| x, |a, b| a + b) / width } else { 0.0 };
            let squares = fold(row, 0.0, |x| (x - mean) * (x - mean), |a, b| a + b);
            let scale = 1.0 / (squares / width + eps).sqrt();
            let Some((weight, bias)) = affine else {
                return out.iter_mut().zip(row).for_each(|(out, x)| *out = (x - mean) * scale);
            };
            for ((out, x), weight) in out.iter_mut().zip(row).zip(weight) {
                *out = (x - mean) * scale * weight;
            }
            out.iter_mut().zip(bias.unwrap_or_default()).for_each(|(out, bias)| *out += bias);
        },
    );
}
