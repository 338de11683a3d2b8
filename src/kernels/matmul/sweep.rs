//! The inner kernel for quantized weights: an unpacked panel times rounded tokens.
//!
//! Each lane is a row of the weight, and four bytes of an activation are broadcast to all lanes,
//! so nothing is summed across lanes.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::Lookahead;
use super::formats::{CHUNK_LEN, Strip};
use super::pacing::Pace;
use super::rounding::{CHUNK, Chunk};
use super::scheme::Scheme;
use crate::kernels::simd::{IntSimd, NARROW, Stream, Sums, VNNI, WIDENED, prefetch};

/// The strips of a panel.
pub(super) const STRIPS: usize = 2;
/// Those of a wide one, which meets fewer tokens at once and so takes fewer loads. That is a seventh
/// faster for 512-bit VNNI with shared scales, the only kernel that has such panels.
pub(super) const WIDE_STRIPS: usize = 3;

/// One chunk of some strips of the weight, of `LANES` rows each, and where their products go.
pub(super) struct Panel<'a, S: IntSimd> {
    pub strips: &'a [Strip<S>],
    /// The weights in each row.
    pub len: usize,
    pub out: &'a mut [f32],
    /// The distance between the results of two tokens.
    pub step: usize,
    /// Whether the products are added to what is there.
    pub accumulates: bool,
    /// The weights that follow in memory, and how fast to fetch them.
    pub stream: &'a mut Stream,
    pub pace: Pace,
}

/// The tokens that are multiplied at once. Their sums, as integers and as floats, fill the registers.
pub(super) const fn height<S: IntSimd>(strips: usize) -> usize {
    if S::ROOMY && !S::IS_NEON { 12 / strips } else { 4 }
}

/// Multiplies `tokens`, which were rounded for `scheme`, while `ahead` advances once for each
/// [`height`] of them.
pub(super) fn sweep<S: IntSimd>(
    simd: S,
    scheme: Scheme,
    panel: Panel<'_, S>,
    tokens: &[Chunk],
    ahead: &mut Lookahead,
) {
    #[cfg(target_arch = "aarch64")]
    if S::IS_NEON {
        return super::sweep_neon::sweep(simd, scheme, panel, tokens, ahead);
    }
    let is_wide = S::LANES == 16 && panel.strips.len() == WIDE_STRIPS;
    let kernel = match (scheme.sums, scheme.coding.span, scheme.shares_scales) {
        (VNNI, 32, true) if is_wide => sweep_with::<S, WIDE_STRIPS, VNNI, 8, true, false>,
        (VNNI, 16, true) if is_wide => sweep_with::<S, WIDE_STRIPS, VNNI, 4, true, false>,
        (VNNI, 32, true) => sweep_with::<S, STRIPS, VNNI, 8, true, false>,
        (VNNI, 16, true) => sweep_with::<S, STRIPS, VNNI, 4, true, false>,
        (VNNI, 32, false) => sweep_with::<S, STRIPS, VNNI, 8, false, false>,
        (VNNI, 16, false) => sweep_with::<S, STRIPS, VNNI, 4, false, false>,
        (NARROW, 32, false) if scheme.coding.offset == 0 => {
            sweep_with::<S, STRIPS, NARROW, 8, false, true>
        }
        (NARROW, 32, false) => sweep_with::<S, STRIPS, NARROW, 8, false, false>,
        (NARROW, 16, false) => sweep_with::<S, STRIPS, NARROW, 4, false, false>,
        (WIDENED, 32, false) => sweep_with::<S, STRIPS, WIDENED, 8, false, false>,
        _ => unreachable!("no format has such a scheme"),
    };
    kernel(simd, scheme, panel, tokens, ahead);
}

/// For `W` strips and spans of `STEPS` times four values, whose sums may all start `FROM_ZERO`.
fn sweep_with<
    S: IntSimd,
    const W: usize,
    const HOW: Sums,
    const STEPS: usize,
    const SHARED: bool,
    const FROM_ZERO: bool,
>(
    simd: S,
    scheme: Scheme,
    mut panel: Panel<'_, S>,
    tokens: &[Chunk],
    ahead: &mut Lookahead,
) {
    simd.run(
        #[inline(always)]
        move || {
            assert!(HOW != VNNI || simd.has_vnni());
            assert!(panel.len <= CHUNK_LEN && panel.strips.len() == W);
            assert!((tokens.len() - 1) * panel.step + W * S::LANES <= panel.out.len());
            let has_minimums = scheme.coding.has_minimums;
            let mut kernel =
                Kernel::<S, W, HOW, STEPS, FROM_ZERO> { simd, has_minimums, panel: &mut panel };
            let (spans, mut done) = (0..kernel.panel.len / (4 * STEPS), 0);
            while done < tokens.len() {
                ahead.advance();
                let spans = spans.clone();
                // SAFETY: the asserts above.
                let count = unsafe {
                    match tokens.len() - done {
                        6.. if height::<S>(W) == 6 => {
                            kernel.tile::<6, SHARED>(tokens, done, spans, 0)
                        }
                        4.. => kernel.tile::<4, SHARED>(tokens, done, spans, 0),
                        2.. => kernel.tile::<2, SHARED>(tokens, done, spans, 0),
                        _ => kernel.tile::<1, SHARED>(tokens, done, spans, 0),
                    }
                };
                done += count;
            }
            if scheme.has_remainders {
                (kernel.panel.accumulates, kernel.panel.pace) = (true, Pace::default());
                for (token, chunk) in tokens.iter().enumerate() {
                    if let Some(block) = chunk.outlier() {
                        let [start, end, own] = [block, block + 1, CHUNK].map(|at| at * 8 / STEPS);
                        // SAFETY: as above, and the remainder is one block.
                        unsafe { kernel.tile::<1, false>(tokens, token, start..end, own - start) };
                    }
                }
            }
        },
    );
}

struct Kernel<
    'a,
    'b,
    S: IntSimd,
    const W: usize,
    const HOW: Sums,
    const STEPS: usize,
    const FROM_ZERO: bool,
> {
    simd: S,
    has_minimums: bool,
    panel: &'a mut Panel<'b, S>,
}

impl<S: IntSimd, const W: usize, const HOW: Sums, const STEPS: usize, const FROM_ZERO: bool>
    Kernel<'_, '_, S, W, HOW, STEPS, FROM_ZERO>
{
    /// Multiplies `spans` of the panel by those that are `shift` later in `T` tokens from `first`
    /// on, and returns `T`.
    ///
    /// # Safety
    /// The spans must exist, the output must have room for the tokens, and `HOW` must be available.
    #[inline(always)]
    unsafe fn tile<const T: usize, const SHARED: bool>(
        &mut self,
        tokens: &[Chunk],
        first: usize,
        spans: Range<usize>,
        shift: usize,
    ) -> usize {
        let (simd, strips, x) = (self.simd, &self.panel.strips[..W], &tokens[first..][..T]);
        let mut sums = [[simd.zero(); W]; T];
        let (mut stream, pace) = (*self.panel.stream, self.panel.pace);
        // SAFETY: the caller's promise.
        unsafe {
            for span in spans.clone() {
                let own = span + shift;
                pace.fetch::<S>(&mut stream, 4 * STEPS, T);
                if T == height::<S>(W) {
                    // This span's share of the next tokens.
                    let share = T * size_of::<Chunk>() * STEPS / (CHUNK_LEN / 4);
                    for line in 0..share / 64 {
                        prefetch(x.as_ptr_range().end, span * share + 64 * line);
                    }
                }
                let mut dots = [[simd.splat_int(0); W]; T];
                for step in 0..STEPS {
                    for t in 0..T {
                        let four = simd.splat_int(*x[t].values.get_unchecked(own * STEPS + step));
                        let start = simd.splat_int(*x[t].starts.get_unchecked(own));
                        for v in 0..W {
                            let weights = *strips[v].values.get_unchecked(span * STEPS + step);
                            dots[t][v] = match step {
                                0 if FROM_ZERO => simd.dot_pairs(weights, four),
                                // This order spares a copy of the start.
                                0 if HOW == NARROW => {
                                    simd.add_words(simd.dot_pairs(weights, four), start)
                                }
                                0 => simd.dot_add::<HOW>(start, weights, four),
                                _ => simd.dot_add::<HOW>(dots[t][v], weights, four),
                            };
                        }
                    }
                }
                for t in 0..T {
                    let x_scale = simd.splat(*x[t].scales.get_unchecked(own));
                    for v in 0..W {
                        let dot =
                            if HOW == NARROW { simd.widen_words(dots[t][v]) } else { dots[t][v] };
                        let scaled = match SHARED {
                            true => simd.sub(simd.with_bits(dot), x_scale),
                            false => simd.mul(simd.float(dot), x_scale),
                        };
                        let scale = *strips[v].scales.get_unchecked(span);
                        sums[t][v] = simd.fma_in_order(scaled, scale, sums[t][v]);
                    }
                }
            }
            *self.panel.stream = stream;
            for span in if self.has_minimums { spans } else { 0..0 } {
                for t in 0..T {
                    let sum = simd.splat(*x[t].sums.get_unchecked(span + shift));
                    for v in 0..W {
                        sums[t][v] =
                            simd.fma(sum, *strips[v].minimums.get_unchecked(span), sums[t][v]);
                    }
                }
            }
            for t in 0..T {
                for v in 0..W {
                    let to = self
                        .panel
                        .out
                        .as_mut_ptr()
                        .add((first + t) * self.panel.step + v * S::LANES);
                    let old = if self.panel.accumulates { simd.load(to) } else { simd.zero() };
                    let new = match SHARED {
                        true => simd.fma(sums[t][v], simd.splat(x[t].scale), old),
                        false => simd.add(sums[t][v], old),
                    };
                    simd.store(to, new);
                }
            }
        }
        T
    }
}
