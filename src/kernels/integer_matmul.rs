//! The exact matrix product of I64 tensors.

use super::runs::rows_per_task;
use super::{Cpu, View};

/// `x` is `[batch.., m, k]`, `w` is `[batch.., n, k]` and `out` is `[batch.., m, n]`.
pub(crate) fn integer_matmul(cpu: Cpu<'_>, [x, w]: [View<'_>; 2], out: &mut [i64]) {
    let last = x.layout.rank() - 1;
    let (m, n, k) = (x.layout.sizes[last - 1], w.layout.sizes[last - 1], x.layout.sizes[last]);
    cpu.workers.for_each_chunk(out, rows_per_task(k), |start, out| {
        let (x_stride, w_stride) = (x.layout.strides[last], w.layout.strides[last]);
        for (at, out) in (start..).zip(out) {
            let x_row = &x.elements::<i64>()[x.layout.locate_in(last, at / n)..];
            let w_row = &w.elements::<i64>()[w.layout.locate_in(last, at / n / m * n + at % n)..];
            let terms = (0..k).map(|i| x_row[i * x_stride].wrapping_mul(w_row[i * w_stride]));
            *out = terms.fold(0, i64::wrapping_add);
        }
    });
}
