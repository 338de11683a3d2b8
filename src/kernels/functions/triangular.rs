//! Triangular systems of equations.

use bytemuck::cast_slice_mut;

use super::for_each_row;
use crate::Result;
use crate::kernels::{Cpu, View};

/// Substitution, from matrices `[batch, n, n]`, right-hand sides `[batch, n, k]`, and the two flags
/// `[upper, unitriangular]`.
pub(crate) fn solve_triangular(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let (matrices, sides) = (x[0].dense::<f32>(), x[1].dense::<f32>());
    let (n, k) = (x[1].layout.sizes[1], x[1].layout.sizes[2]);
    let [upper, unitriangular] = [0, 1].map(|at| x[2].dense::<i64>()[at] != 0);
    for_each_row(cpu, cast_slice_mut::<_, f32>(out), (n * k, n * n * k), |batch, solution| {
        solution.copy_from_slice(&sides[batch * n * k..][..n * k]);
        for i in (0..n).map(|step| if upper { n - 1 - step } else { step }) {
            let equation = &matrices[(batch * n + i) * n..][..n];
            let (before, rest) = solution.split_at_mut(i * k);
            let (row, after) = rest.split_at_mut(k);
            let (factors, known) =
                if upper { (&equation[i + 1..], &*after) } else { (&equation[..i], &*before) };
            cpu.isa.vectorize(
                #[inline(always)]
                || {
                    for (factor, known) in factors.iter().zip(known.chunks_exact(k)) {
                        row.iter_mut().zip(known).for_each(|(x, known)| *x -= factor * known);
                    }
                },
            );
            if !unitriangular {
                row.iter_mut().for_each(|x| *x /= equation[i]);
            }
        }
    });
    Ok(())
}
