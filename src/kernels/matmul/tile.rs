//! What the float and the quantized kernels are told of their task.

use crate::kernels::simd::prefetch_bytes;

/// A product of packed activations `[tokens, depth]` and weights `[columns, depth]`.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    /// `[chunk, token, chunk_floats]`.
    pub packed: &'a [f32],
    pub chunk_floats: usize,
    pub tokens: usize,
    pub columns: usize,
    pub depth: usize,
    /// The distance between rows of the result, which has room for whole panels.
    pub step: usize,
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub fn chunk(&self, number: usize) -> &'a [f32] {
        let len = self.tokens * self.chunk_floats;
        &self.packed[number * len..][..len]
    }

    /// The column and the chunk of the panel after one that ends at `column`. After the last, it
    /// is the first of the task that usually follows.
    pub fn next_panel(&self, column: usize, chunk: usize, chunk_len: usize) -> [usize; 2] {
        if column < self.columns {
            [column, chunk]
        } else if (chunk + 1) * chunk_len < self.depth {
            [0, chunk + 1]
        } else {
            [self.columns, 0]
        }
    }
}

/// Prefetches the weights of the next panel little by little, while this one is multiplied.
pub(super) struct Lookahead {
    next: *const u8,
    runs_left: usize,
    runs_at_once: usize,
    run_bytes: usize,
    step: usize,
}

impl Lookahead {
    /// Spreads `runs` of `run_bytes` each, `step` apart, over `calls` of `advance`.
    pub fn new(next: *const u8, [runs, run_bytes]: [usize; 2], step: usize, calls: usize) -> Self {
        Self { next, runs_left: runs, runs_at_once: runs.div_ceil(calls.max(1)), run_bytes, step }
    }

    #[inline]
    pub fn advance(&mut self) {
        for _ in 0..self.runs_at_once.min(self.runs_left) {
            prefetch_bytes(self.next, self.next.addr() % 64 + self.run_bytes);
            self.next = self.next.wrapping_add(self.step);
            self.runs_left -= 1;
        }
    }
}
