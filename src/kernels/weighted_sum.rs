//! Sums of rows that each have a weight, such as the results of a token's experts.

use super::runs::rows_per_task;
use super::{Cpu, View};

/// Sums `values * weights`, both F32 `[outer, len, width]`, along the middle. The rows of `values`
/// are contiguous, and `weights` repeats along them. `residual` has the size of `out`.
pub(crate) fn weighted_sum(
    cpu: Cpu<'_>,
    [values, weights]: [View<'_>; 2],
    residual: Option<&[f32]>,
    out: &mut [f32],
) {
    let (len, width) = (values.layout.sizes[1], values.layout.sizes[2]);
    let rows = rows_per_task(len * width);
    cpu.workers.for_each_chunk(out, rows * width, |start, out| {
        cpu.isa.vectorize(
            #[inline(always)]
            || {
                for (row, out) in (start / width..).zip(out.chunks_exact_mut(width)) {
                    out.fill(0.0);
                    for term in 0..len {
                        let weight = weights.floats_at(&[row, term], 1)[0];
                        for (sum, value) in
                            out.iter_mut().zip(values.floats_at(&[row, term], width))
                        {
                            *sum += value * weight;
                        }
                    }
                    for (sum, term) in
                        out.iter_mut().zip(residual.map_or(&[][..], |all| &all[row * width..]))
                    {
                        *sum += term;
                    }
                }
            },
        );
    });
}
