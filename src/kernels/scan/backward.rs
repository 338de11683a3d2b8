//! The gradients of a scan, from states that are computed again.
//!
//! One pass notes the state at every `sqrt(tokens)`-th token. Each span between two is then run
//! again, keeping all of its states, and walked backwards.

use super::{Block, Recurrence, ScanArgs, Token, dots};
use crate::Result;
use crate::kernels::reduce::fold;
use crate::kernels::simd::{Disjoint, Scratch, Simd, try_for_each, with_simd};
use crate::kernels::{Cpu, View};

/// The rows of the state that are walked together, so that a span's states stay in the cache.
const ROWS: usize = 16;
/// The partial sums that are kept along a row.
const CHUNK: usize = 128;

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
            token.errors(simd, args.recurrence, before, errors);
            token.update(simd, Some(before), after, errors, &mut [0.0; ROWS]);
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
        let width = self.q.len();
        simd.run(
            #[inline(always)]
            move || {
                let rows = state.chunks_exact(width).zip(of_state.chunks_exact_mut(width));
                for ((row, of_row), of_y) in rows.zip(of_y) {
                    add_scaled(of_row, scale * of_y, self.q);
                    add_scaled(of_q, scale * of_y, row);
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
        let Self { k, decay, rate, .. } = *self;
        let (width, mut of_writes) = (k.len(), [0.0; ROWS]);
        dots(simd, of_state, k, &mut of_writes[..errors.len()]);
        // The gradient of the decay, before it is summed along the key.
        let mut of_decay = [0.0; CHUNK];
        simd.run(
            #[inline(always)]
            move || {
                let rows = before.chunks_exact(width).zip(of_state.chunks_exact_mut(width));
                for (at, (row, of_row)) in rows.enumerate() {
                    let of_error = rate * of_writes[at];
                    shares.v[at] = of_error;
                    shares.gates[1] += errors[at] * of_writes[at];
                    add_scaled(shares.k, rate * errors[at], of_row);
                    if recurrence == Recurrence::GatedDelta {
                        add_scaled(shares.k, -of_error * decay, row);
                        add_scaled(of_row, -of_error, k);
                    }
                    for (of_row, row) in of_row.chunks_mut(CHUNK).zip(row.chunks(CHUNK)) {
                        for ((of_old, old), sum) in of_row.iter_mut().zip(row).zip(&mut of_decay) {
                            *of_old = flushed(*of_old * decay);
                            *sum += *of_old * old;
                        }
                    }
                }
                shares.gates[0] += fold(&of_decay, 0.0, |x| x, |a, b| a + b);
            },
        );
    }
}

/// A gradient that only decays would pass through the slow subnormal numbers.
#[inline(always)]
fn flushed(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0.0 } else { x }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}
