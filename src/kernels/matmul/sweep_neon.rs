//! [`sweep`](super::sweep::sweep) for Arm, which multiplies signed bytes and reads a broadcast
//! operand from the lane of a register. The strips' values have had their offset taken off.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use std::arch::aarch64::{float32x4_t, int32x4_t, vzip1q_s32, vzip2q_s32};
use std::mem::MaybeUninit;
use std::ops::Range;

use super::Lookahead;
use super::formats::{CHUNK_LEN, Strip};
use super::pacing::Pace;
use super::rounding::{CHUNK, Chunk};
use super::scheme::Scheme;
use super::sweep::{Panel, STRIPS, height};
use crate::kernels::simd::{IntSimd, Neon, Simd};

/// The tokens that are multiplied at once.
const HEIGHT: usize = height::<Neon>(STRIPS);

/// For each of `T` tokens, a sum for each row of the panel.
type Totals<const T: usize> = [[float32x4_t; STRIPS]; T];

pub(super) fn sweep<S: IntSimd>(
    simd: S,
    scheme: Scheme,
    Panel { strips, len, out, step, accumulates, stream, pace }: Panel<'_, S>,
    tokens: &[Chunk],
    ahead: &mut Lookahead,
) {
    let simd = simd.as_neon().expect("the caller has checked");
    // SAFETY: `S` is `Neon`.
    let strips = unsafe { std::slice::from_raw_parts(strips.as_ptr().cast(), strips.len()) };
    let kernel = match (simd.has_dotprod(), scheme.coding.span, scheme.shares_scales) {
        (true, 32, true) => sweep_with::<true, 8, true>,
        (true, 16, true) => sweep_with::<true, 4, true>,
        (true, 32, false) => sweep_with::<true, 8, false>,
        (true, 16, false) => sweep_with::<true, 4, false>,
        (false, 32, true) => sweep_with::<false, 8, true>,
        (false, 16, true) => sweep_with::<false, 4, true>,
        (false, 32, false) => sweep_with::<false, 8, false>,
        (false, 16, false) => sweep_with::<false, 4, false>,
        _ => unreachable!("no format has such a scheme"),
    };
    let panel = Panel { strips, len, out, step, accumulates, stream, pace };
    kernel(simd, scheme, panel, tokens, ahead);
}

/// For spans of `STEPS` times four values.
fn sweep_with<const DOTPROD: bool, const STEPS: usize, const SHARED: bool>(
    simd: Neon,
    scheme: Scheme,
    panel: Panel<'_, Neon>,
    tokens: &[Chunk],
    ahead: &mut Lookahead,
) {
    assert!((!DOTPROD || simd.has_dotprod()) && panel.len <= CHUNK_LEN);
    assert!(panel.strips.len() == STRIPS);
    assert!((tokens.len() - 1) * panel.step + STRIPS * Neon::LANES <= panel.out.len());
    let (count, mut done) = (panel.len / (4 * STEPS), 0);
    let has_minimums = scheme.coding.has_minimums;
    let mut kernel = Kernel::<DOTPROD, STEPS> { simd, has_minimums, panel };
    // SAFETY: the asserts above.
    unsafe {
        // Scales are shared among many tokens, which also repay the pairing.
        if DOTPROD && SHARED && simd.has_i8mm() {
            let mut paired = [const { MaybeUninit::uninit() }; CHUNK_LEN / 16];
            for (span, to) in paired[..count].iter_mut().enumerate() {
                to.write(Paired::<STEPS>::new(simd, kernel.panel.strips, span));
            }
            let paired = std::slice::from_raw_parts(paired.as_ptr().cast(), count);
            for x in tokens.as_chunks::<HEIGHT>().0 {
                ahead.advance();
                kernel.panel.pace.fetch::<Neon>(kernel.panel.stream, kernel.panel.len, HEIGHT);
                let totals = by_matrices::<STEPS>(simd, paired, x);
                kernel.finish::<HEIGHT, true>(totals, x, done, 0..count, 0);
                done += HEIGHT;
            }
        }
        while done < tokens.len() {
            ahead.advance();
            done += match tokens.len() - done {
                HEIGHT.. => kernel.tile::<HEIGHT, SHARED>(tokens, done, 0..count, 0),
                2.. => kernel.tile::<2, SHARED>(tokens, done, 0..count, 0),
                _ => kernel.tile::<1, SHARED>(tokens, done, 0..count, 0),
            };
        }
        if scheme.has_remainders {
            (kernel.panel.accumulates, kernel.panel.pace) = (true, Pace::default());
            for (token, chunk) in tokens.iter().enumerate() {
                if let Some(block) = chunk.outlier() {
                    let [start, end, own] = [block, block + 1, CHUNK].map(|at| at * 8 / STEPS);
                    kernel.tile::<1, false>(tokens, token, start..end, own - start);
                }
            }
        }
    }
}

/// The 16 activations from the `step`th four on, which must exist.
#[inline(always)]
unsafe fn sixteen(x: &Chunk, step: usize) -> int32x4_t {
    // SAFETY: the caller's promise.
    unsafe { x.values.as_ptr().add(step).cast::<int32x4_t>().read_unaligned() }
}

struct Kernel<'a, const DOTPROD: bool, const STEPS: usize> {
    simd: Neon,
    has_minimums: bool,
    panel: Panel<'a, Neon>,
}

impl<const DOTPROD: bool, const STEPS: usize> Kernel<'_, DOTPROD, STEPS> {
    /// Multiplies `spans` of the panel by those that are `shift` later in `T` tokens from `first`
    /// on, and returns `T`.
    ///
    /// # Safety
    /// The spans must exist, the output must have room for the tokens, and `DOTPROD` must be available.
    #[inline(always)]
    unsafe fn tile<const T: usize, const SHARED: bool>(
        &mut self,
        tokens: &[Chunk],
        first: usize,
        spans: Range<usize>,
        shift: usize,
    ) -> usize {
        let (simd, strips, x) = (self.simd, &self.panel.strips[..STRIPS], &tokens[first..][..T]);
        let mut totals = [[simd.zero(); STRIPS]; T];
        // SAFETY: the caller's promise.
        unsafe {
            for span in spans.clone() {
                let own = span + shift;
                self.panel.pace.fetch::<Neon>(self.panel.stream, 4 * STEPS, T);
                let (mut x_scales, mut dots) = ([simd.zero(); T], [[simd.splat_int(0); STRIPS]; T]);
                for t in 0..T {
                    x_scales[t] = simd.splat(*x[t].scales.get_unchecked(own));
                    if SHARED {
                        dots[t] = [simd.bits(x_scales[t]); STRIPS];
                    }
                }
                for part in 0..STEPS / 4 {
                    let step = 4 * part;
                    let mut values = [simd.splat_int(0); T];
                    for t in 0..T {
                        values[t] = sixteen(&x[t], own * STEPS + step);
                    }
                    self.add_step::<T, 0>(&mut dots, span * STEPS + step, values);
                    self.add_step::<T, 1>(&mut dots, span * STEPS + step, values);
                    self.add_step::<T, 2>(&mut dots, span * STEPS + step, values);
                    self.add_step::<T, 3>(&mut dots, span * STEPS + step, values);
                }
                for t in 0..T {
                    for v in 0..STRIPS {
                        let scaled = match SHARED {
                            true => simd.sub(simd.with_bits(dots[t][v]), x_scales[t]),
                            false => simd.mul(simd.float(dots[t][v]), x_scales[t]),
                        };
                        let scale = *strips[v].scales.get_unchecked(span);
                        totals[t][v] = simd.fma(scaled, scale, totals[t][v]);
                    }
                }
            }
            self.finish::<T, SHARED>(totals, x, first, spans, shift);
        }
        T
    }

    /// Adds the products of one lane of each token's `values` and the step `LANE` after `first`.
    ///
    /// # Safety
    /// That step must exist, and `DOTPROD` must be available.
    #[inline(always)]
    unsafe fn add_step<const T: usize, const LANE: i32>(
        &self,
        dots: &mut [[int32x4_t; STRIPS]; T],
        first: usize,
        values: [int32x4_t; T],
    ) {
        for v in 0..STRIPS {
            // SAFETY: the caller's promise.
            unsafe {
                let weights =
                    *self.panel.strips.get_unchecked(v).values.get_unchecked(first + LANE as usize);
                for t in 0..T {
                    dots[t][v] =
                        self.simd.dot_by_lane::<DOTPROD, LANE>(dots[t][v], weights, values[t]);
                }
            }
        }
    }

    /// Adds the minimums to the `totals` of the tokens `x`, and writes them from `first` on.
    ///
    /// # Safety
    /// As for [`tile`](Self::tile).
    #[inline(always)]
    unsafe fn finish<const T: usize, const SHARED: bool>(
        &mut self,
        mut totals: Totals<T>,
        x: &[Chunk],
        first: usize,
        spans: Range<usize>,
        shift: usize,
    ) {
        let (simd, Panel { strips, step, accumulates, .. }) = (self.simd, &self.panel);
        let (strips, step, accumulates) = (&strips[..STRIPS], *step, *accumulates);
        // SAFETY: the caller's promise.
        unsafe {
            for span in if self.has_minimums { spans } else { 0..0 } {
                for t in 0..T {
                    let sum = simd.splat(*x[t].sums.get_unchecked(span + shift));
                    for v in 0..STRIPS {
                        let minimum = *strips[v].minimums.get_unchecked(span);
                        totals[t][v] = simd.fma(sum, minimum, totals[t][v]);
                    }
                }
            }
            for t in 0..T {
                for v in 0..STRIPS {
                    let to = self.panel.out.as_mut_ptr().add((first + t) * step + v * Neon::LANES);
                    let old = if accumulates { simd.load(to) } else { simd.zero() };
                    let new = match SHARED {
                        true => simd.fma(totals[t][v], simd.splat(x[t].scale), old),
                        false => simd.add(totals[t][v], old),
                    };
                    simd.store(to, new);
                }
            }
        }
    }
}

/// One span of a panel as `smmla` takes it: each vector is for two rows.
struct Paired<const STEPS: usize> {
    /// Eight values of each row. Of each two entries, the first is for the first two rows of each
    /// strip, and the second for the others.
    values: [[int32x4_t; STRIPS]; STEPS],
    /// Those of the two rows, twice.
    scales: [[float32x4_t; STRIPS]; 2],
}

impl<const STEPS: usize> Paired<STEPS> {
    #[inline(always)]
    fn new(simd: Neon, strips: &[Strip<Neon>], span: usize) -> Self {
        let mut values = [[simd.splat_int(0); STRIPS]; STEPS];
        let mut scales = [[simd.zero(); STRIPS]; 2];
        for v in 0..STRIPS {
            let (from, both) = (&strips[v].values[span * STEPS..][..STEPS], strips[v].scales[span]);
            for step in (0..STEPS).step_by(2) {
                // SAFETY: `simd` proves that the processor has the instructions.
                unsafe {
                    values[step][v] = vzip1q_s32(from[step], from[step + 1]);
                    values[step + 1][v] = vzip2q_s32(from[step], from[step + 1]);
                }
            }
            let [low, high] = simd.pair_halves(simd.bits(both), simd.bits(both));
            (scales[0][v], scales[1][v]) = (simd.with_bits(low), simd.with_bits(high));
        }
        Self { values, scales }
    }
}

/// The products of the `spans` of a panel, for tokens with shared scales.
///
/// # Safety
/// It needs `i8mm`, and no more spans than a chunk has.
#[inline(always)]
unsafe fn by_matrices<const STEPS: usize>(
    simd: Neon,
    spans: &[Paired<STEPS>],
    x: &[Chunk; HEIGHT],
) -> Totals<HEIGHT> {
    const PAIRS: usize = HEIGHT / 2;
    // Each is two tokens by two rows.
    let mut sums = [[[simd.zero(); STRIPS]; 2]; PAIRS];
    // SAFETY: the caller's promise.
    unsafe {
        for (span, Paired { values, scales }) in spans.iter().enumerate() {
            let mut bases = [simd.splat_int(0); PAIRS];
            let mut dots = [[[simd.splat_int(0); STRIPS]; 2]; PAIRS];
            for p in 0..PAIRS {
                let base = |t: usize| simd.bits(simd.splat(*x[t].scales.get_unchecked(span)));
                bases[p] = simd.pair_halves(base(2 * p), base(2 * p + 1))[0];
                dots[p] = [[bases[p]; STRIPS]; 2];
            }
            for eight in 0..STEPS / 2 {
                for p in 0..PAIRS {
                    let of = |t: usize| sixteen(&x[t], span * STEPS + eight / 2 * 4);
                    let tokens = simd.pair_halves(of(2 * p), of(2 * p + 1))[eight % 2];
                    for half in 0..2 {
                        for v in 0..STRIPS {
                            let (dot, rows) = (dots[p][half][v], values[2 * eight + half][v]);
                            dots[p][half][v] = simd.matrix_product(dot, tokens, rows);
                        }
                    }
                }
            }
            for p in 0..PAIRS {
                for half in 0..2 {
                    for v in 0..STRIPS {
                        let dot = simd.with_bits(dots[p][half][v]);
                        let scaled = simd.sub(dot, simd.with_bits(bases[p]));
                        sums[p][half][v] = simd.fma(scaled, scales[half][v], sums[p][half][v]);
                    }
                }
            }
        }
    }
    let mut totals = [[simd.zero(); STRIPS]; HEIGHT];
    for t in 0..HEIGHT {
        for v in 0..STRIPS {
            let [low, high] = [simd.bits(sums[t / 2][0][v]), simd.bits(sums[t / 2][1][v])];
            totals[t][v] = simd.with_bits(simd.pair_halves(low, high)[t % 2]);
        }
    }
    totals
}
