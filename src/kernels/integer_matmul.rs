//! The exact matrix product of I64 tensors.

use super::runs::{rows_per_task, run};
use super::{Cpu, View};

/// `x` is `[batch.., m, k]`, `w` is `[batch.., n, k]` and `out` is `[batch.., m, n]`.
pub(crate) fn integer_matmul(cpu: Cpu<'_>, [x, w]: [View<'_>; 2], out: &mut [i64]) {
    let last = x.layout.rank() - 1;
    let (m, n, k) = (x.layout.sizes[last - 1], w.layout.sizes[last - 1], x.layout.sizes[last]);
    cpu.workers.for_each_chunk(out, rows_per_task(k), |start, out| {
        let (mut x_spare, mut w_spare) = (Vec::new(), Vec::new());
        for (at, out) in (start..).zip(out) {
            let x_row = &x.elements::<i64>()[x.layout.locate_in(last, at / n)..];
            let w_row = &w.elements::<i64>()[w.layout.locate_in(last, at / n / m * n + at % n)..];
            let x_row = run(x_row, x.layout.strides[last], k, &mut x_spare);
            let w_row = run(w_row, w.layout.strides[last], k, &mut w_spare);
            *out =
                x_row.iter().zip(w_row).fold(0, |sum, (x, w)| sum.wrapping_add(x.wrapping_mul(*w)));
        }
    });
}
