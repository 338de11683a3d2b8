//! The distances between all pairs of rows, without memory for their differences.

use bytemuck::cast_slice_mut;

use super::for_each_row;
use crate::Result;
use crate::kernels::elementwise::maximum;
use crate::kernels::{Cpu, View};

/// From `[batch, m, width]`, `[batch, n, width]` and the order `p`, to `[batch, m, n]`.
pub(crate) fn cdist(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let [a, b, p] = [0, 1, 2].map(|at| x[at].dense::<f32>());
    let (m, n, width) = (x[0].layout.sizes[1], x[1].layout.sizes[1], x[0].layout.sizes[2]);
    for_each_row(cpu, cast_slice_mut::<_, f32>(out), (n, n * width), |row, out| {
        let own = &a[row * width..][..width];
        for (other, out) in (row / m * n..).zip(out) {
            let gaps = own.iter().zip(&b[other * width..]).map(|(a, b)| (a - b).abs());
            *out = match p[0] {
                0.0 => gaps.fold(0.0, |sum, gap| sum + if gap > 0.0 { 1.0 } else { gap }),
                1.0 => gaps.fold(0.0, |sum, gap| sum + gap),
                2.0 => gaps.fold(0.0, |sum, gap| sum + gap * gap).sqrt(),
                f32::INFINITY => gaps.fold(0.0, maximum),
                p => gaps.fold(0.0, |sum, gap| sum + gap.powf(p)).powf(p.recip()),
            };
        }
    });
    Ok(())
}

/// The gradient of the first input of [`cdist`], from its inputs, its result and that one's gradient.
pub(crate) fn cdist_gradient(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let [a, b, p, distances, gradient] = [0, 1, 2, 3, 4].map(|at| x[at].dense::<f32>());
    let (m, n, width) = (x[0].layout.sizes[1], x[1].layout.sizes[1], x[0].layout.sizes[2]);
    for_each_row(cpu, cast_slice_mut::<_, f32>(out), (width, n * width), |row, out| {
        out.fill(0.0);
        for (other, pair) in (row / m * n..).zip(row * n..(row + 1) * n) {
            let gaps = a[row * width..].iter().zip(&b[other * width..]).map(|(a, b)| a - b);
            for (out, gap) in out.iter_mut().zip(gaps) {
                *out += gradient[pair] * slope(gap, distances[pair], p[0]);
            }
        }
    });
    Ok(())
}

#[inline(always)]
fn slope(gap: f32, distance: f32, p: f32) -> f32 {
    match p {
        _ if gap == 0.0 || distance == 0.0 => 0.0,
        0.0 => 0.0,
        1.0 => gap.signum(),
        2.0 => gap / distance,
        f32::INFINITY => gap.signum() * f32::from(gap.abs() == distance),
        p => gap.signum() * (gap.abs() / distance).powf(p - 1.0),
    }
}
