//! Binary search.

use bytemuck::{Pod, cast_slice_mut};

use super::for_each_row;
use crate::Result;
use crate::kernels::{Cpu, View};

/// From sorted `[rows, len]`, values `[rows, count]` and whether to go past equal elements.
pub(crate) fn searchsorted<T: Pod + PartialOrd + Sync>(
    cpu: Cpu<'_>,
    x: &[View<'_>],
    out: &mut [u8],
) -> Result<()> {
    let (sorted, values, right) = (x[0].dense::<T>(), x[1].dense::<T>(), x[2].dense::<i64>()[0]);
    let (len, count) = (x[0].layout.sizes[1], x[1].layout.sizes[1]);
    for_each_row(cpu, cast_slice_mut::<_, i64>(out), (1, 8), |at, out| {
        let (row, value) = (&sorted[at / count * len..][..len], values[at]);
        // Unlike `partition_point`, it gives PyTorch's answer for a row that holds NaN.
        let (mut low, mut high) = (0, len);
        while low < high {
            let middle = low.midpoint(high);
            let is_beyond = if right == 0 { row[middle] >= value } else { row[middle] > value };
            (low, high) = if is_beyond { (low, middle) } else { (middle + 1, high) };
        }
        out[0] = low as i64;
    });
    Ok(())
}
