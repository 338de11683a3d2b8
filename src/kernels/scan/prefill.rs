//! A scan over many tokens.
//!
//! The state is held transposed, so that each lane is a row and nothing is summed across lanes. One
//! pass over it serves a chunk of tokens: it adds what the chunk before wrote, and multiplies by this
//! chunk's queries and keys. What the chunk's tokens do to each other follows from their products.

use super::{Block, LEAST_DECAY, Recurrence, ScanArgs};
use crate::Result;
use crate::cpu::Workers;
use crate::kernels::simd::tiles::{Dots, Rows, transpose};
use crate::kernels::simd::{Disjoint, Scratch, Simd, prefetch_bytes, try_for_each};

/// Fewer tokens do not repay the transposing.
const FEWEST_TOKENS: usize = 12;
/// The vectors of rows in a strip, which stays in the first-level cache for a run of tokens.
const VECTORS: usize = 2;
/// The tokens whose queries and keys are copied together, since they lie far apart.
const RUN: usize = 16;
const LONGEST_CHUNK: usize = 4;

/// As many tokens as there are registers for.
const fn chunk_len<S: Simd>() -> usize {
    if S::ROOMY { LONGEST_CHUNK } else { 2 }
}

pub(super) fn suits<S: Simd>(args: &ScanArgs<'_>) -> bool {
    args.tokens >= FEWEST_TOKENS
        && args.key_dim.is_multiple_of(S::LANES)
        && args.value_dim.is_multiple_of(VECTORS * S::LANES)
}

pub(super) fn forward<S: Simd>(
    simd: S,
    workers: &Workers,
    args: &ScanArgs<'_>,
    [y, after]: [Disjoint<'_>; 2],
) -> Result<()> {
    let (heads, width) = (args.batch * args.heads, VECTORS * S::LANES);
    let parts = (4 * workers.threads()).div_ceil(heads);
    let each = args.value_dim.div_ceil(parts).next_multiple_of(width);
    let parts = args.value_dim.div_ceil(each);
    try_for_each(workers, heads * parts, &|task| {
        let (head, first) = (task / parts, task % parts * each);
        let (sequence, head) = (head / args.heads, head % args.heads);
        let block = Block { sequence, head, first, rows: each.min(args.value_dim - first) };
        run_task(simd, args, block, [y, after])
    })
}

fn run_task<S: Simd>(
    simd: S,
    args: &ScanArgs<'_>,
    block: Block,
    [y, after]: [Disjoint<'_>; 2],
) -> Result<()> {
    let (dim, rows, width, len) = (args.key_dim, block.rows, VECTORS * S::LANES, chunk_len::<S>());
    let lens = [rows * dim, len * rows, RUN * dim, (len + RUN) * dim, RUN * rows];
    let mut scratch = Scratch::with_parts(&lens)?;
    // The keys start with those of the chunk before the run, whose writes are still to be added.
    let [state, writes, queries, keys, values] = scratch.parts(lens);
    let offset = args.state_offset(block);
    let before = &args.state[offset..][..rows * dim];
    for (strip, before) in state.chunks_exact_mut(width * dim).zip(before.chunks(width * dim)) {
        transpose(simd, |row| &before[row * dim..], [width, dim], strip, width);
    }
    writes.fill(0.0);
    keys[RUN * dim..].fill(0.0);
    let place = |token| args.head_number(block, token) * args.value_dim + block.first;
    let (mut chunks, mut decay) = ([Chunk::default(); RUN / 2], 1.0);

    // Tokens that change nothing fill the last chunk, and one more, which adds the last writes.
    let padded = args.tokens.next_multiple_of(len) + len;
    for start in (0..padded).step_by(RUN) {
        let count = RUN.min(args.tokens.saturating_sub(start));
        let mut factors = [[1.0, 0.0]; RUN];
        keys.copy_within(RUN * dim.., 0);
        for at in 0..count {
            let token = args.token(block, start + at);
            queries[at * dim..][..dim].copy_from_slice(token.q);
            keys[(len + at) * dim..][..dim].copy_from_slice(token.k);
            values[at * rows..][..rows].copy_from_slice(token.v);
            factors[at] = [token.decay, token.rate];
        }
        queries[count * dim..].fill(0.0);
        keys[(len + count) * dim..].fill(0.0);
        values[count * rows..].fill(0.0);
        let chunks = &mut chunks[..RUN.min(padded - start) / len];
        for (at, chunk) in (0..).step_by(len).zip(&mut *chunks) {
            let vectors = [&queries[at * dim..], &keys[(len + at) * dim..]];
            (*chunk, decay) = Chunk::new(simd, args, vectors, &factors[at..][..len], decay);
        }

        // Each pass asks for its share of the next run, so that memory is seldom waited for.
        let (mut coming, share) = (start..start + count, (len * width).div_ceil(rows));
        for (first, strip) in (0..).step_by(width).zip(state.chunks_exact_mut(width * dim)) {
            for (at, chunk) in (0..).step_by(len).zip(&*chunks) {
                for token in coming.by_ref().take(share) {
                    y.prefetch(place(token), rows);
                    for row in args.vectors(block, (token + RUN).min(args.tokens - 1)) {
                        prefetch_bytes(row.as_ptr(), size_of_val(row));
                    }
                }
                let pass = match args.recurrence {
                    Recurrence::GatedDelta => Chunk::pass::<S, true>,
                    Recurrence::Selective => Chunk::pass::<S, false>,
                };
                let vectors = [&queries[at * dim..], &keys[at * dim..]];
                let by_token = [&mut writes[first..], &mut values[at * rows + first..]];
                pass(chunk, simd, strip, vectors, by_token, rows);
            }
        }
        for (token, results) in (start..start + count).zip(values.chunks_exact(rows)) {
            // SAFETY: blocks have different rows.
            unsafe { y.slice(place(token), rows) }.copy_from_slice(results);
        }
    }

    // SAFETY: as above.
    let after = unsafe { after.slice(offset, rows * dim) };
    for (strip, after) in state.chunks_exact(width * dim).zip(after.chunks_mut(width * dim)) {
        transpose(simd, |column| &strip[column * width..], [dim, width], after, dim);
    }
    Ok(())
}

type ByToken<T> = [T; LONGEST_CHUNK];

/// The factors that a few consecutive tokens have for every row. All include the decays between.
#[derive(Clone, Copy, Default)]
struct Chunk {
    /// Of the state, for all of the chunk before.
    earlier_decay: f32,
    /// Of the state at the chunk's start, when each token has decayed it.
    decays: ByToken<f32>,
    /// Of each token's write, at the chunk's end.
    remains: ByToken<f32>,
    rates: ByToken<f32>,
    /// `[i][j]` is how much of token `j`'s write the query of token `i` reads.
    reads: ByToken<ByToken<f32>>,
    /// Likewise, what its key recalls.
    recalls: ByToken<ByToken<f32>>,
    query_scale: f32,
}

impl Chunk {
    /// From each token's decay and rate. Also gives the decay of the whole chunk.
    fn new<S: Simd>(
        simd: S,
        args: &ScanArgs<'_>,
        [queries, keys]: [&[f32]; 2],
        factors: &[[f32; 2]],
        earlier_decay: f32,
    ) -> (Self, f32) {
        let mut chunk = Self { earlier_decay, query_scale: args.query_scale(), ..Self::default() };
        let (len, depth) = (factors.len(), args.key_dim);
        let products = |vectors: &[f32], out: &mut ByToken<ByToken<f32>>| {
            let (a, b) = (Rows::new(vectors, depth), Rows::new(keys, depth));
            let dots = Dots { a, b, rows: len, columns: len, depth, ahead: 0 };
            dots.write(simd, out.as_flattened_mut(), LONGEST_CHUNK);
        };
        products(queries, &mut chunk.reads);
        if args.recurrence == Recurrence::GatedDelta {
            products(keys, &mut chunk.recalls);
        }
        let mut so_far = 1.0;
        for (i, &[decay, rate]) in factors.iter().enumerate() {
            let decayed = |x: f32| if x * decay < LEAST_DECAY { 0.0 } else { x * decay };
            (so_far, chunk.remains) = (decayed(so_far), chunk.remains.map(decayed));
            (chunk.decays[i], chunk.remains[i], chunk.rates[i]) = (so_far, 1.0, rate);
            for j in 0..=i {
                chunk.reads[i][j] *= chunk.remains[j];
                chunk.recalls[i][j] *= chunk.remains[j];
            }
        }
        (chunk, so_far)
    }

    /// Adds `writes` to `strip`, and replaces them by this chunk's, and its `values` by its results.
    /// Both have a row for each token, `step` apart. `keys` start with those of the chunk before.
    fn pass<S: Simd, const RECALLS: bool>(
        &self,
        simd: S,
        strip: &mut [f32],
        [queries, keys]: [&[f32]; 2],
        [writes, values]: [&mut [f32]; 2],
        step: usize,
    ) {
        simd.run(
            #[inline(always)]
            move || {
                let (len, width) = (chunk_len::<S>(), VECTORS * S::LANES);
                let dim = strip.len() / width;
                assert!(queries.len() >= len * dim && keys.len() >= 2 * len * dim);
                let mut reads = [[simd.zero(); VECTORS]; LONGEST_CHUNK];
                let (mut recalls, mut written) = (reads, reads);
                for t in 0..len {
                    for i in 0..VECTORS {
                        written[t][i] = simd.read(&writes[t * step + i * S::LANES..]);
                    }
                }
                let decay = simd.splat(self.earlier_decay);
                for (at, column) in strip.chunks_exact_mut(width).enumerate() {
                    // SAFETY: the lengths were checked above.
                    let of =
                        |x: &[f32], token: usize| unsafe { *x.get_unchecked(token * dim + at) };
                    let mut new = [simd.zero(); VECTORS];
                    for i in 0..VECTORS {
                        new[i] = simd.mul(simd.read(&column[i * S::LANES..]), decay);
                    }
                    for t in 0..len {
                        for i in 0..VECTORS {
                            new[i] = simd.fma(written[t][i], simd.splat(of(keys, t)), new[i]);
                        }
                    }
                    for i in 0..VECTORS {
                        simd.write(&mut column[i * S::LANES..], new[i]);
                    }
                    for t in 0..len {
                        let (q, k) = (simd.splat(of(queries, t)), simd.splat(of(keys, len + t)));
                        for i in 0..VECTORS {
                            reads[t][i] = simd.fma(new[i], q, reads[t][i]);
                            if RECALLS {
                                recalls[t][i] = simd.fma(new[i], k, recalls[t][i]);
                            }
                        }
                    }
                }

                for t in 0..len {
                    for i in 0..VECTORS {
                        let (at, decay) = (t * step + i * S::LANES, simd.splat(self.decays[t]));
                        let mut error = simd.read(&values[at..]);
                        if RECALLS {
                            error = simd.sub(error, simd.mul(recalls[t][i], decay));
                            for j in 0..t {
                                let factor = simd.splat(-self.recalls[t][j]);
                                error = simd.fma(written[j][i], factor, error);
                            }
                        }
                        written[t][i] = simd.mul(error, simd.splat(self.rates[t]));
                        let mut read = simd.mul(reads[t][i], decay);
                        for j in 0..t + 1 {
                            read = simd.fma(written[j][i], simd.splat(self.reads[t][j]), read);
                        }
                        simd.write(&mut values[at..], simd.mul(read, simd.splat(self.query_scale)));
                        let remains = simd.mul(written[t][i], simd.splat(self.remains[t]));
                        simd.write(&mut writes[at..], remains);
                    }
                }
            },
        );
    }
}
