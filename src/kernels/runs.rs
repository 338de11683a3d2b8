//! Walking several strided operands in step, a run of the last dimension at a time.

use std::ops::Range;

use bytemuck::{Pod, bytes_of};

use super::Cpu;
use crate::layout::{Dims, Layout, coalesce};

/// The elements of a task of cheap work. Anything smaller stays on one thread.
pub(super) const GRAIN: usize = 1 << 14;

/// The longest run: short enough to stay in the first cache, and whole blocks of any dtype.
const LONGEST: usize = 1 << 10;

/// Layouts of equal sizes, merged to the fewest dimensions.
pub(super) struct Runs<const N: usize> {
    layouts: [Layout; N],
    /// The distance between the elements of a run, for each layout.
    pub strides: [usize; N],
}

impl<const N: usize> Runs<N> {
    pub fn new(layouts: [&Layout; N]) -> Self {
        let layouts = coalesce(layouts);
        Self {
            strides: layouts.each_ref().map(|layout| layout.strides[layout.rank() - 1]),
            layouts,
        }
    }

    /// Calls `body(starts, part)` for the runs that make up the row-major `range`.
    ///
    /// `part` counts from the start of `range`.
    pub fn walk(&self, range: Range<usize>, mut body: impl FnMut([usize; N], Range<usize>)) {
        let sizes = &*self.layouts[0].sizes;
        let steps = self.layouts.each_ref().map(|layout| &*layout.strides);
        let (outer, width) = (sizes.len() - 1, sizes[sizes.len() - 1]);
        let (mut row, mut column) = (range.start / width, range.start % width);
        let mut starts = self.layouts.each_ref().map(|layout| layout.locate_in(outer, row));
        let mut counters = Dims::from_slice(&sizes[..outer]);
        let counters = &mut counters[..];
        for counter in counters.iter_mut().rev() {
            (*counter, row) = (row % *counter, row / *counter);
        }
        let mut done = 0;
        while done < range.len() {
            let len = (width - column).min(range.len() - done).min(LONGEST);
            body(std::array::from_fn(|i| starts[i] + column * self.strides[i]), done..done + len);
            (done, column) = (done + len, column + len);
            if column < width {
                continue;
            }
            column = 0;
            for dim in (0..outer).rev() {
                counters[dim] += 1;
                let wraps = counters[dim] == sizes[dim];
                for (start, steps) in starts.iter_mut().zip(steps) {
                    *start += steps[dim];
                    *start -= if wraps { steps[dim] * sizes[dim] } else { 0 };
                }
                if !wraps {
                    break;
                }
                counters[dim] = 0;
            }
        }
    }

    /// Shares the dense `out` among the threads, each with a `State` to keep between its runs.
    pub fn fill<T: Send, State: Default>(
        &self,
        cpu: Cpu<'_>,
        out: &mut [T],
        body: impl Fn(&mut State, [usize; N], &mut [T]) + Sync,
    ) {
        // Longer tasks keep the prefetcher going, and a few for each thread still share out well.
        let grains = (out.len() / GRAIN / (4 * cpu.workers.threads())).clamp(1, 16);
        cpu.workers.for_each_chunk(out, grains * GRAIN, |start, out| {
            let mut state = State::default();
            self.walk(start..start + out.len(), |starts, part| {
                body(&mut state, starts, &mut out[part])
            });
        });
    }
}

/// Copies the elements of `data` that lie `stride` apart.
#[inline(always)]
pub(super) fn gather_run<T: Copy>(data: &[T], stride: usize, out: &mut [T]) {
    match stride {
        0 => out.fill(data[0]),
        1 => out.copy_from_slice(&data[..out.len()]),
        // A known stride vectorizes. The last element may have no neighbour.
        2 => {
            out.iter_mut().zip(data.as_chunks::<2>().0).for_each(|(out, pair)| *out = pair[0]);
            out[out.len() - 1] = data[2 * (out.len() - 1)];
        }
        _ => out.iter_mut().zip(data.chunks(stride)).for_each(|(out, from)| *out = from[0]),
    }
}

/// The `len` elements of `data` that lie `stride` apart, in `spare` if they are not adjacent.
#[inline]
pub(super) fn run<'a, T: Pod>(
    data: &'a [T],
    stride: usize,
    len: usize,
    spare: &'a mut Vec<T>,
) -> &'a [T] {
    if stride == 1 || len == 1 {
        return &data[..len];
    }
    // A spare serves one operand, so a value that repeats need not be written again.
    if stride == 0 && spare.len() >= len && bytes_of(&spare[0]) == bytes_of(&data[0]) {
        return &spare[..len];
    }
    spare.resize(len, T::zeroed());
    gather_run(data, stride, spare);
    spare
}

/// The elements of a task that takes whole rows of `width`.
pub(super) fn rows_per_task(width: usize) -> usize {
    GRAIN.div_ceil(width)
}
