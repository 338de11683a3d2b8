//! The gradients of a scan, from states that are computed again.
//!
//! One pass notes the state at every `sqrt(tokens)`-th token. Each span between two is then run
//! again, keeping all of its states, and walked backwards.

use std::ops::Range;

use super::{Block, Recurrence, ScanArgs, Token, dots};
use crate::Result;
use crate::kernels::simd::{Disjoint, Scratch, Simd, Soft, try_for_each, with_simd};
use crate::kernels::{Cpu, View};

/// The rows of the state that are walked together, so that a span's states stay in the cache.
const ROWS: usize = 16;

/// The result whose gradient is known. Its rows are contiguous.
#[derive(Clone, Copy)]
pub(crate) enum Known<'a> {
    Results(View<'a>),
    LastState(View<'a>),
}

/// The gradients for one head of one token, of which each block of rows has a share.
struct Shares<'a> {
    q: &'a mut [f32],
    k: &'a mut [f32],
    /// Of the block's own rows.
    v: &'a mut [f32],
    /// Of the logarithm of [`Token::decay`], and of [`Token::rate`].
    gates: &'a mut [f32],
}

/// Writes, one after another and dense, the gradients of:
/// - the queries and the keys, each `[batch, tokens, heads, key_dim]` and so not summed over groups;
/// - the values;
/// - `[batch, tokens, heads, 2]`: the logarithm of the factor of the old state, and the factor of
///   what is written;
/// - the first state.
pub(crate) fn scan_gradients(
    cpu: Cpu<'_>,
    args: &ScanArgs<'_>,
    known: Known<'_>,
    out: &mut [f32],
) -> Result<()> {
    out.fill(0.0);
    let (count, mut rest) = (args.batch * args.tokens * args.heads, out);
    let lens = [count * args.key_dim, count * args.key_dim, count * args.value_dim, count * 2];
    let by_token = lens.map(|len| Disjoint::new(rest.split_off_mut(..len).expect("it has room")));
    let first_state = Disjoint::new(rest);
    try_for_each(cpu.workers, args.batch * args.heads, &|task| {
        let (sequence, head) = (task / args.heads, task % args.heads);
        (0..args.value_dim).step_by(ROWS).try_for_each(|first| {
            let block = Block { sequence, head, first, rows: ROWS.min(args.value_dim - first) };
            // SAFETY: a head of a sequence belongs to one task.
            let of_state =
                unsafe { first_state.slice(args.state_offset(block), block.rows * args.key_dim) };
            with_simd!(cpu.isa, |simd| walk(simd, args, block, known, by_token, of_state))
        })
    })
}

/// Adds the shares of `block` to `by_token`, and leaves its first state's gradient in `of_state`.
fn walk<S: Simd>(
    simd: S,
    args: &ScanArgs<'_>,
    block: Block,
    known: Known<'_>,
    by_token: [Disjoint<'_>; 4],
    of_state: &mut [f32],
) -> Result<()> {
    let (width, len, span) = (args.key_dim, of_state.len(), args.tokens.isqrt());
    let spans = args.tokens.div_ceil(span);
    let lens = [spans * len, (span + 1) * len, span * block.rows];
    let mut scratch = Scratch::with_parts(&lens)?;
    let [checkpoints, states, errors] = scratch.parts(lens);
    let tokens_of = |number: usize| number * span..args.tokens.min((number + 1) * span);
    let replay = |number: usize, first: &[f32], states: &mut [f32], errors: &mut [f32]| {
        states[..len].copy_from_slice(first);
        for (step, at) in tokens_of(number).enumerate() {
            let (before, after) = states[step * len..][..2 * len].split_at_mut(len);
            let (token, errors) =
                (args.token(block, at), &mut errors[step * block.rows..][..block.rows]);
            args.prefetch_after(&token);
            token.step(simd, args.recurrence, Some(before), after, errors, &mut [0.0; ROWS]);
        }
    };
    checkpoints[..len].copy_from_slice(&args.state[args.state_offset(block)..][..len]);
    for number in 1..spans {
        replay(number - 1, &checkpoints[(number - 1) * len..][..len], states, errors);
        checkpoints[number * len..][..len].copy_from_slice(&states[span * len..]);
    }

    if let Known::LastState(gradient) = known {
        for (row, to) in (block.first..).zip(of_state.chunks_exact_mut(width)) {
            to.copy_from_slice(gradient.floats_at(&[block.sequence, block.head, row], width));
        }
    }
    for number in (0..spans).rev() {
        replay(number, &checkpoints[number * len..][..len], states, errors);
        for (step, at) in tokens_of(number).enumerate().rev() {
            let (head, token) = (args.head_number(block, at), args.token(block, at));
            // SAFETY: a head of a sequence belongs to one task.
            let mut shares = unsafe {
                Shares {
                    q: by_token[0].slice(head * width, width),
                    k: by_token[1].slice(head * width, width),
                    v: by_token[2].slice(head * args.value_dim + block.first, block.rows),
                    gates: by_token[3].slice(head * 2, 2),
                }
            };
            let (before, after) = states[step * len..][..2 * len].split_at(len);
            if let Known::Results(gradient) = known {
                let index = [block.sequence, at, block.head, block.first];
                let of_y = gradient.floats_at(&index, block.rows);
                token.undo_read(simd, after, of_y, args.query_scale(), of_state, shares.q);
            }
            let errors = &errors[step * block.rows..][..block.rows];
            token.undo_update(simd, args.recurrence, before, errors, of_state, &mut shares);
        }
    }
    Ok(())
}

impl Token<'_> {
    /// For `y = scale * state @ q`.
    fn undo_read<S: Simd>(
        &self,
        simd: S,
        state: &[f32],
        of_y: &[f32],
        scale: f32,
        of_state: &mut [f32],
        of_q: &mut [f32],
    ) {
        let (width, mut scaled) = (self.q.len(), [0.0; ROWS]);
        scaled.iter_mut().zip(of_y).for_each(|(scaled, of_y)| *scaled = scale * of_y);
        let (whole, of_y) = (width - width % S::LANES, &scaled[..of_y.len()]);
        self.undo_read_of(simd, 0..whole, state, of_y, of_state, of_q);
        self.undo_read_of(Soft::<1>, whole..width, state, of_y, of_state, of_q);
    }

    /// `columns` are whole vectors.
    fn undo_read_of<S: Simd>(
        &self,
        simd: S,
        columns: Range<usize>,
        state: &[f32],
        of_y: &[f32],
        of_state: &mut [f32],
        of_q: &mut [f32],
    ) {
        simd.run(
            #[inline(always)]
            move || {
                for column in columns.step_by(S::LANES) {
                    let (q, mut sum) = (simd.read(&self.q[column..]), simd.read(&of_q[column..]));
                    for (row, &of_y) in of_y.iter().enumerate() {
                        let (at, of_y) = (row * self.q.len() + column, simd.splat(of_y));
                        let of_new = simd.fma(of_y, q, simd.read(&of_state[at..]));
                        simd.write(&mut of_state[at..], of_new);
                        sum = simd.fma(of_y, simd.read(&state[at..]), sum);
                    }
                    simd.write(&mut of_q[column..], sum);
                }
            },
        );
    }

    /// Turns the gradient of the state after this token into that of the state `before` it.
    fn undo_update<S: Simd>(
        &self,
        simd: S,
        recurrence: Recurrence,
        before: &[f32],
        errors: &[f32],
        of_state: &mut [f32],
        shares: &mut Shares<'_>,
    ) {
        let (width, mut factors) = (self.k.len(), [[0.0; 2]; ROWS]);
        simd.run(
            #[inline(always)]
            || {
                for (row, of_row) in of_state.chunks_exact(width).enumerate() {
                    // SAFETY: the row is as long as the key.
                    let of_write = unsafe { dots::<S, 1>(simd, of_row.as_ptr(), self.k)[0] };
                    shares.v[row] = self.rate * of_write;
                    shares.gates[1] += errors[row] * of_write;
                    let recalls = recurrence == Recurrence::GatedDelta;
                    factors[row] =
                        [self.rate * errors[row], if recalls { -shares.v[row] } else { 0.0 }];
                }
            },
        );
        let (whole, factors) = (width - width % S::LANES, &factors[..errors.len()]);
        self.undo_update_of(simd, 0..whole, before, factors, of_state, shares);
        self.undo_update_of(Soft::<1>, whole..width, before, factors, of_state, shares);
    }

    /// `columns` are whole vectors. A row's `factors` are what was written to it, and the gradient of
    /// what it recalled.
    fn undo_update_of<S: Simd>(
        &self,
        simd: S,
        columns: Range<usize>,
        before: &[f32],
        factors: &[[f32; 2]],
        of_state: &mut [f32],
        shares: &mut Shares<'_>,
    ) {
        simd.run(
            #[inline(always)]
            move || {
                let (decay, zero) = (simd.splat(self.decay), simd.zero());
                let mut of_decay = zero;
                for column in columns.step_by(S::LANES) {
                    let k = simd.read(&self.k[column..]);
                    let (mut by_writing, mut by_recalling) = (simd.read(&shares.k[column..]), zero);
                    for (row, &[written, of_recalled]) in factors.iter().enumerate() {
                        let (at, of_recalled) =
                            (row * self.k.len() + column, simd.splat(of_recalled));
                        let (old, of_new) = (simd.read(&before[at..]), simd.read(&of_state[at..]));
                        by_writing = simd.fma(simd.splat(written), of_new, by_writing);
                        by_recalling = simd.fma(of_recalled, old, by_recalling);
                        let of_old = simd.mul(simd.fma(of_recalled, k, of_new), decay);
                        // A gradient that only decays would pass through the slow subnormal numbers.
                        let size = simd.max(of_old, simd.sub(zero, of_old));
                        let of_old =
                            simd.if_less(size, simd.splat(f32::MIN_POSITIVE), zero, of_old);
                        simd.write(&mut of_state[at..], of_old);
                        of_decay = simd.fma(of_old, old, of_decay);
                    }
                    simd.write(&mut shares.k[column..], simd.fma(by_recalling, decay, by_writing));
                }
                shares.gates[0] += simd.reduce(of_decay, |a, b| a + b);
            },
        );
    }
}
