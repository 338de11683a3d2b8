//! Linear recurrences whose state is a matrix for each head: the gated delta rule and Mamba-2.
//!
//! Each token decays the state, adds an outer product with its key, and reads it with its query. The
//! state has a row for each element of the value, and rows never meet, so a task takes a few of
//! them through all the tokens while they stay in the first-level cache.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

mod backward;
mod prefill;

pub(crate) use backward::{Known, scan_gradients};

use super::simd::{Disjoint, Simd, prefetch_bytes, prefetch_far, share_out, with_simd};
use super::{Cpu, View};
use crate::Result;
use crate::cpu::Workers;

/// The rows of the state that one task takes.
const ROWS: usize = 32;
/// How many bytes ahead a state that comes from memory is fetched.
const AHEAD: usize = 4096;
/// A smaller factor counts as 0, since some processors are very slow with subnormal numbers.
const LEAST_DECAY: f32 = 1e-18;
/// A state of this many elements is gone from the caches before the next token needs it.
const LARGE_STATE: usize = 1 << 17;
/// Less work than this, in elements of the state times tokens, is not worth another thread.
const SMALL_JOB: usize = 1 << 13;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Recurrence {
    /// Writes `rate * (value - state @ key)`, after a decay by `exp(decay)`. Scales the query.
    GatedDelta,
    /// Writes `step * value`, after a decay by `exp(step * decay)`, where `step = softplus(rate)`.
    Selective,
}

/// All are F32, and no dimension is empty.
#[derive(Clone, Copy)]
pub(crate) struct ScanArgs<'a> {
    recurrence: Recurrence,
    /// `[batch, tokens, groups, key_dim]`, with contiguous rows.
    q: View<'a>,
    k: View<'a>,
    /// `[batch, tokens, heads, value_dim]`, with contiguous rows.
    v: View<'a>,
    /// `[batch, tokens, heads]`.
    decay: View<'a>,
    rate: View<'a>,
    /// `[batch, heads, value_dim, key_dim]`.
    state: &'a [f32],
    batch: usize,
    tokens: usize,
    heads: usize,
    key_dim: usize,
    value_dim: usize,
}

/// What one token does to some rows of one head's state.
struct Token<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    /// The factors of the old state and of what is written.
    decay: f32,
    rate: f32,
    /// Whether the new state goes straight to memory, if it is aligned for that.
    streams: bool,
}

/// Some rows of the state of one head of one sequence.
#[derive(Clone, Copy)]
struct Block {
    sequence: usize,
    head: usize,
    first: usize,
    rows: usize,
}

impl<'a> ScanArgs<'a> {
    /// From the queries, the keys, the values, the decays, the rates and the contiguous state.
    pub fn new(recurrence: Recurrence, x: &[View<'a>]) -> Self {
        let [q, k, v, decay, rate] = [0, 1, 2, 3, 4].map(|input| x[input]);
        let [batch, tokens, heads, value_dim] = [0, 1, 2, 3].map(|dim| v.layout.sizes[dim]);
        let (state, key_dim) = (x[5].dense(), k.layout.sizes[3]);
        Self { recurrence, q, k, v, decay, rate, state, batch, tokens, heads, key_dim, value_dim }
    }

    fn query_scale(&self) -> f32 {
        match self.recurrence {
            Recurrence::GatedDelta => (self.key_dim as f32).sqrt().recip(),
            Recurrence::Selective => 1.0,
        }
    }

    fn group_of(&self, head: usize) -> usize {
        head / (self.heads / self.k.layout.sizes[2])
    }

    #[inline(always)]
    fn token(&self, block @ Block { sequence, head, .. }: Block, token: usize) -> Token<'a> {
        let at = [sequence, token, head];
        let (decay, rate) = (self.decay.floats_at(&at, 1)[0], self.rate.floats_at(&at, 1)[0]);
        let (log_decay, rate) = match self.recurrence {
            Recurrence::GatedDelta => (decay, rate),
            Recurrence::Selective => {
                let step = if rate > 20.0 { rate } else { rate.exp().ln_1p() };
                (step * decay, step)
            }
        };
        let decay = if log_decay < LEAST_DECAY.ln() { 0.0 } else { log_decay.exp() };
        let [q, k, v] = self.vectors(block, token);
        Token { q, k, v, decay, rate, streams: self.tokens == 1 && self.state.len() >= LARGE_STATE }
    }

    /// A token's query, its key, and the block's part of its value.
    #[inline(always)]
    fn vectors(
        &self,
        Block { sequence, head, first, rows }: Block,
        token: usize,
    ) -> [&'a [f32]; 3] {
        let (group, dim) = ([sequence, token, self.group_of(head)], self.key_dim);
        let (q, k) = (self.q.floats_at(&group, dim), self.k.floats_at(&group, dim));
        [q, k, self.v.floats_at(&[sequence, token, head, first], rows)]
    }

    /// Fetches the vectors of the next token, which are too far away for the processor to foresee.
    #[inline(always)]
    fn prefetch_after(&self, token: &Token<'_>) {
        for (x, row) in [(self.q, token.q), (self.k, token.k), (self.v, token.v)] {
            prefetch_bytes(row.as_ptr().wrapping_add(x.layout.strides[1]), size_of_val(row));
        }
    }

    /// Where `block` starts in the state.
    fn state_offset(&self, block: Block) -> usize {
        ((block.sequence * self.heads + block.head) * self.value_dim + block.first) * self.key_dim
    }

    /// The number of a token's head among `[batch, tokens, heads]`.
    fn head_number(&self, block: Block, token: usize) -> usize {
        (block.sequence * self.tokens + token) * self.heads + block.head
    }

    /// A thread gets the same blocks each time, and so finds what it has just written in its cache.
    fn for_each_block(&self, workers: &Workers, work: &(dyn Fn(Block) + Sync)) -> Result<()> {
        let blocks = self.value_dim.div_ceil(ROWS);
        let is_small = self.state.len().saturating_mul(self.tokens) < SMALL_JOB;
        let threads = if is_small { 1 } else { workers.threads() };
        share_out(workers, threads, self.batch * self.heads * blocks, &|tasks| {
            for task in tasks {
                let (head, first) = (task / blocks, task % blocks * ROWS);
                let (sequence, head) = (head / self.heads, head % self.heads);
                work(Block { sequence, head, first, rows: ROWS.min(self.value_dim - first) });
            }
            Ok(())
        })
    }
}

/// Writes the state after the last token, and the dense `[batch, tokens, heads, value_dim]` result.
pub(crate) fn scan(
    cpu: Cpu<'_>,
    args: &ScanArgs<'_>,
    y: &mut [f32],
    state: &mut [f32],
) -> Result<()> {
    with_simd!(cpu.isa, |simd| forward(simd, cpu.workers, args, y, state))
}

fn forward<S: Simd>(
    simd: S,
    workers: &Workers,
    args: &ScanArgs<'_>,
    y: &mut [f32],
    after: &mut [f32],
) -> Result<()> {
    let (y, after, scale) = (Disjoint::new(y), Disjoint::new(after), args.query_scale());
    if prefill::suits::<S>(args) {
        return prefill::forward(simd, workers, args, [y, after]);
    }
    args.for_each_block(workers, &|block| {
        let (offset, len) = (args.state_offset(block), block.rows * args.key_dim);
        // SAFETY: blocks have different rows.
        let state = unsafe { after.slice(offset, len) };
        let errors = &mut [0.0; ROWS][..block.rows];
        for at in 0..args.tokens {
            let token = args.token(block, at);
            args.prefetch_after(&token);
            let before = (at == 0).then(|| &args.state[offset..][..len]);
            let start = args.head_number(block, at) * args.value_dim + block.first;
            // SAFETY: as above.
            let y = unsafe { y.slice(start, block.rows) };
            token.step(simd, args.recurrence, before, state, errors, y);
            y.iter_mut().for_each(|y| *y *= scale);
        }
    })
}

/// The products of `vector` with the `H` rows that start at `rows`.
///
/// # Safety
/// `rows` must hold `H` rows as long as `vector`.
#[inline(always)]
unsafe fn dots<S: Simd, const H: usize>(simd: S, rows: *const f32, vector: &[f32]) -> [f32; 4] {
    let (width, mut sums) = (vector.len(), [simd.zero(); 4]);
    // SAFETY: the caller vouches for the extent.
    unsafe {
        for at in (0..width / S::LANES).map(|number| number * S::LANES) {
            let factors = simd.load(vector.as_ptr().add(at));
            for row in 0..H {
                sums[row] = simd.fma(simd.load(rows.add(row * width + at)), factors, sums[row]);
            }
        }
        let mut sums = simd.sums(sums);
        for at in width - width % S::LANES..width {
            for row in 0..H {
                sums[row] += *rows.add(row * width + at) * vector[at];
            }
        }
        sums
    }
}

impl Token<'_> {
    /// Steps `state` on from `before`, or from itself, and writes each new row times the query to
    /// `read`. A row's error is its value, less what the state recalls of it under the delta rule.
    fn step<S: Simd>(
        &self,
        simd: S,
        recurrence: Recurrence,
        before: Option<&[f32]>,
        state: &mut [f32],
        errors: &mut [f32],
        read: &mut [f32],
    ) {
        let (rows, width) = (self.v.len(), self.k.len());
        assert!(state.len() == rows * width && before.is_none_or(|old| old.len() == state.len()));
        assert!(self.q.len() == width && errors.len() == rows && read.len() >= rows);
        let to = state.as_mut_ptr();
        let from = before.map_or(to.cast_const(), <[f32]>::as_ptr);
        let streams = self.streams && width.is_multiple_of(16) && to.addr().is_multiple_of(64);
        simd.run(
            #[inline(always)]
            // SAFETY: both states have `rows` rows of `width`, as was checked above.
            move || unsafe {
                let whole = rows - rows % 4;
                // What an error waits for is computed a step early, beside the update before.
                let mut recalled = [0.0; 4];
                let recalls = recurrence == Recurrence::GatedDelta;
                if recalls && whole > 0 {
                    recalled = dots::<S, 4>(simd, from, self.k);
                }
                for row in (0..whole).step_by(4) {
                    let (from, to) = (from.add(row * width), to.add(row * width));
                    if before.is_some() {
                        // The processor does not follow four rows that are read side by side.
                        for line in (0..4 * width).step_by(16) {
                            prefetch_far(from.wrapping_add(line), AHEAD);
                            if !streams {
                                prefetch_far(to.wrapping_add(line).cast_const(), AHEAD);
                            }
                        }
                    }
                    let (errors, v) = (&mut errors[row..][..4], &self.v[row..][..4]);
                    for at in 0..4 {
                        errors[at] = v[at] - if recalls { self.decay * recalled[at] } else { 0.0 };
                    }
                    if recalls && row + 4 < whole {
                        recalled = dots::<S, 4>(simd, from.add(4 * width), self.k);
                    }
                    let sums = self.update_rows::<S, 4>(simd, from, (to, streams), errors);
                    read[row..][..4].copy_from_slice(&sums);
                }
                for row in whole..rows {
                    let (from, to) = (from.add(row * width), to.add(row * width));
                    let recalled = if recalls {
                        self.decay * dots::<S, 1>(simd, from, self.k)[0]
                    } else {
                        0.0
                    };
                    errors[row] = self.v[row] - recalled;
                    read[row] =
                        self.update_rows::<S, 1>(simd, from, (to, false), &errors[row..])[0];
                }
                if streams {
                    simd.end_streaming();
                }
            },
        );
    }

    /// # Safety
    /// `from` and `to` must hold `H` rows as long as the key, and the query must be as long. To be
    /// streamed to, the rows of `to` must be aligned.
    #[inline(always)]
    unsafe fn update_rows<S: Simd, const H: usize>(
        &self,
        simd: S,
        from: *const f32,
        (to, streams): (*mut f32, bool),
        errors: &[f32],
    ) -> [f32; 4] {
        let Self { q, k, decay, rate, .. } = *self;
        let (width, decays) = (k.len(), simd.splat(decay));
        let (mut writes, mut sums) = ([simd.zero(); H], [simd.zero(); 4]);
        for row in 0..H {
            writes[row] = simd.splat(rate * errors[row]);
        }
        // SAFETY: the caller vouches for the extents.
        unsafe {
            for vector in 0..width / S::LANES {
                let at = vector * S::LANES;
                let (k, q) = (simd.load(k.as_ptr().add(at)), simd.load(q.as_ptr().add(at)));
                for row in 0..H {
                    let old = simd.mul(simd.load(from.add(row * width + at)), decays);
                    let new = simd.fma(writes[row], k, old);
                    let to = to.add(row * width + at);
                    if streams {
                        simd.stream(to, new)
                    } else {
                        simd.store(to, new)
                    };
                    sums[row] = simd.fma(new, q, sums[row]);
                }
            }
            let mut sums = simd.sums(sums);
            for at in width - width % S::LANES..width {
                for row in 0..H {
                    let new = *from.add(row * width + at) * decay + rate * errors[row] * k[at];
                    *to.add(row * width + at) = new;
                    sums[row] += new * q[at];
                }
            }
            sums
        }
    }
}
