//! Linear recurrences whose state is a matrix for each head: the gated delta rule and Mamba-2.
//!
//! Each token decays the state, adds an outer product with its key, and reads it with its query. The
//! state has a row for each element of the value, and rows never meet, so a task takes a few of
//! them through all the tokens while they stay in the first-level cache.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

mod backward;

pub(crate) use backward::{Known, scan_gradients};

use super::simd::tiles::{Dots, Rows};
use super::simd::{Disjoint, Simd, share_out, with_simd};
use super::{Cpu, View};
use crate::Result;
use crate::cpu::Workers;

/// The rows of the state that one task takes.
const ROWS: usize = 32;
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

    fn token(&self, Block { sequence, head, first, rows }: Block, token: usize) -> Token<'a> {
        let [decay, rate] =
            [self.decay, self.rate].map(|x| x.floats_at(&[sequence, token, head], 1)[0]);
        let (log_decay, rate) = match self.recurrence {
            Recurrence::GatedDelta => (decay, rate),
            Recurrence::Selective => {
                let step = if rate > 20.0 { rate } else { rate.exp().ln_1p() };
                (step * decay, step)
            }
        };
        // Some processors take a hundred times as long to multiply by a subnormal number.
        let decay = if log_decay < -80.0 { 0.0 } else { log_decay.exp() };
        let group = [sequence, token, self.group_of(head)];
        let [q, k] = [self.q, self.k].map(|x| x.floats_at(&group, self.key_dim));
        Token { q, k, v: self.v.floats_at(&[sequence, token, head, first], rows), decay, rate }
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

/// Writes the state after the last token, and the dense `[batch, tokens, heads, value_dim]` result
/// unless `y` is empty.
pub(crate) fn scan(
    cpu: Cpu<'_>,
    args: &ScanArgs<'_>,
    y: &mut [f32],
    state: &mut [f32],
) -> Result<()> {
    with_simd!(cpu.isa, |simd| forward(simd, cpu.workers, args, y, state))
}

/// The result for a single token, from the state `after` it.
pub(crate) fn read_state(
    cpu: Cpu<'_>,
    args: &ScanArgs<'_>,
    after: &[f32],
    y: &mut [f32],
) -> Result<()> {
    let (y, scale) = (Disjoint::new(y), args.query_scale());
    args.for_each_block(cpu.workers, &|block| {
        let at = args.head_number(block, 0) * args.value_dim + block.first;
        // SAFETY: blocks have different rows.
        let y = unsafe { y.slice(at, block.rows) };
        let q = args.q.floats_at(&[block.sequence, 0, args.group_of(block.head)], args.key_dim);
        with_simd!(cpu.isa, |simd| dots(simd, &after[args.state_offset(block)..], q, y));
        y.iter_mut().for_each(|y| *y *= scale);
    })
}

fn forward<S: Simd>(
    simd: S,
    workers: &Workers,
    args: &ScanArgs<'_>,
    y: &mut [f32],
    after: &mut [f32],
) -> Result<()> {
    let (wants_y, scale) = (!y.is_empty(), args.query_scale());
    let (y, after) = (Disjoint::new(y), Disjoint::new(after));
    args.for_each_block(workers, &|block| {
        let (offset, len) = (args.state_offset(block), block.rows * args.key_dim);
        // SAFETY: blocks have different rows.
        let state = unsafe { after.slice(offset, len) };
        let (mut errors, mut read) = ([0.0; ROWS], [0.0; ROWS]);
        for at in 0..args.tokens {
            let token = args.token(block, at);
            let before = (at == 0).then(|| &args.state[offset..][..len]);
            let errors = &mut errors[..block.rows];
            token.errors(simd, args.recurrence, before.unwrap_or(state), errors);
            token.update(simd, before, state, errors, &mut read);
            if wants_y {
                let at = args.head_number(block, at) * args.value_dim + block.first;
                // SAFETY: as above.
                let y = unsafe { y.slice(at, block.rows) };
                y.iter_mut().zip(&read).for_each(|(y, read)| *y = read * scale);
            }
        }
    })
}

/// The product of `vector` with as many rows of `state` as `out` has elements.
fn dots<S: Simd>(simd: S, state: &[f32], vector: &[f32], out: &mut [f32]) {
    let depth = vector.len();
    let (a, b) = (Rows::new(vector, depth), Rows::new(state, depth));
    Dots { a, b, rows: 1, columns: out.len(), depth, ahead: 0 }.write(simd, out, 0);
}

impl Token<'_> {
    /// What is written to each row, before the rate: the value, less what the state recalls of it.
    fn errors<S: Simd>(&self, simd: S, recurrence: Recurrence, state: &[f32], out: &mut [f32]) {
        match recurrence {
            Recurrence::GatedDelta => {
                dots(simd, state, self.k, out);
                out.iter_mut().zip(self.v).for_each(|(out, v)| *out = v - self.decay * *out);
            }
            Recurrence::Selective => out.copy_from_slice(self.v),
        }
    }

    /// Steps `state` on from `before`, or from itself, and multiplies each new row by the query.
    fn update<S: Simd>(
        &self,
        simd: S,
        before: Option<&[f32]>,
        state: &mut [f32],
        errors: &[f32],
        read: &mut [f32],
    ) {
        let (rows, width) = (errors.len(), self.k.len());
        assert!(state.len() == rows * width && before.is_none_or(|old| old.len() == state.len()));
        assert!(self.q.len() == width);
        let to = state.as_mut_ptr();
        let from = before.map_or(to.cast_const(), <[f32]>::as_ptr);
        simd.run(
            #[inline(always)]
            // SAFETY: both states have `rows` rows of `width`, as was checked above.
            move || unsafe {
                let whole = rows - rows % 4;
                for row in (0..whole).step_by(4) {
                    let (from, to) = (from.add(row * width), to.add(row * width));
                    let sums = self.update_rows::<S, 4>(simd, from, to, &errors[row..]);
                    read[row..][..4].copy_from_slice(&sums);
                }
                for row in whole..rows {
                    let (from, to) = (from.add(row * width), to.add(row * width));
                    read[row] = self.update_rows::<S, 1>(simd, from, to, &errors[row..])[0];
                }
            },
        );
    }

    /// # Safety
    /// `from` and `to` must hold `H` rows as long as the key, and the query must be as long.
    #[inline(always)]
    unsafe fn update_rows<S: Simd, const H: usize>(
        &self,
        simd: S,
        from: *const f32,
        to: *mut f32,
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
                    simd.store(to.add(row * width + at), new);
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
