//! Kernels that need no op of their own, as nothing is fused with them and no device has them.
//!
//! Each takes contiguous F32 and I64 inputs, which may be empty, and writes a result that is not.

mod distance;
mod fourier;
mod multinomial;
mod products;
mod scatter_reduce;
mod search;
mod triangular;

pub(crate) use distance::{cdist, cdist_gradient};
pub(crate) use fourier::{irfft, rfft};
pub(crate) use multinomial::multinomial;
pub(crate) use products::{cumprod, cumprod_gradient, integer_cumprod};
pub(crate) use scatter_reduce::{integer_scatter_reduce, scatter_reduce};
pub(crate) use search::searchsorted;
pub(crate) use triangular::solve_triangular;

use super::Cpu;
use super::runs::GRAIN;

/// Runs `task(number, row)` on each row of `out`. A row takes about `cost` steps.
fn for_each_row<T: Send>(
    cpu: Cpu<'_>,
    out: &mut [T],
    (width, cost): (usize, usize),
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    cpu.workers.for_each_chunk(out, width * GRAIN.div_ceil(cost.max(1)), |start, rows| {
        (start / width..).zip(rows.chunks_mut(width)).for_each(|(number, row)| task(number, row));
    });
}
