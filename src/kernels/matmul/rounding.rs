//! Activations rounded to bytes, in blocks of 32 that share a scale.
//!
//! Language models have a few channels far above the rest, whose blocks cause most of the error.
//! What rounding takes from such a block is rounded again, for kernels to add if they can afford it.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::formats::CHUNK_LEN;
use super::scheme::{LARGEST, Scheme};
use crate::kernels::simd::{IntSimd, NARROW};

/// The blocks in a chunk. Activations are laid out as `[chunk, token]`.
pub(super) const CHUNK: usize = CHUNK_LEN / 32;
/// The floats that one token's chunk takes.
pub(super) const CHUNK_FLOATS: usize = size_of::<Chunk>() / 4;
/// The most spans of a chunk and its remainder.
const SPANS: usize = 2 * (CHUNK + 1);
/// A block stands out if its scale is this many times the mean of the others in its chunk. In
/// SmolLM2 that is one block in twenty, with two thirds of the divergence that rounding causes.
const OUTLIER: f32 = 3.0;

/// One token's blocks, and then the remainder as one more. Spans are those of the weights.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Chunk {
    /// Four to each.
    pub values: [i32; 8 * (CHUNK + 1)],
    /// What a span's integer sum starts from, which cancels the offset of the weights.
    pub starts: [i32; SPANS],
    /// Where scales are shared, each is instead a float whose last bit is worth the span's share of
    /// `scale`. Its bits are part of the start, so subtracting it both converts and scales the sum.
    /// The remainder always has a scale of its own.
    pub scales: [f32; SPANS],
    /// The sum of each span's values, times its scale or its share.
    pub sums: [f32; SPANS],
    /// Where scales are shared, the largest.
    pub scale: f32,
    /// The number of the block that stands out, or else `CHUNK`.
    outlier: u32,
}

// SAFETY: the fields are plain numbers of one size, so there is no padding.
unsafe impl Zeroable for Chunk {}
// SAFETY: as above.
unsafe impl Pod for Chunk {}

impl Chunk {
    /// The number of the block that the remainder was taken from.
    #[inline(always)]
    pub fn outlier(&self) -> Option<usize> {
        Some(self.outlier as usize).filter(|&number| number < CHUNK)
    }
}

/// Rounds up to a chunk of activations. NaN or infinity makes its block's scale NaN.
pub(super) fn round_chunk<S: IntSimd>(simd: S, from: &[f32], scheme: Scheme, to: &mut [f32]) {
    simd.run(
        #[inline(always)]
        move || {
            let (from, to) = (from.as_chunks::<32>().0, &mut cast_slice_mut::<_, Chunk>(to)[0]);
            let limits = Limits::new(scheme);
            // All scales come first, so that no block waits for its own.
            let (mut magnitudes, mut excesses) = ([0.0; CHUNK], [0.0; CHUNK]);
            for (number, from) in from.iter().enumerate().take(CHUNK) {
                magnitudes[number] = simd.magnitude(from);
                excesses[number] = limits.least_scale(simd, from);
            }
            let mut scales: [f32; CHUNK] = from_fn(|at| scale_for(magnitudes[at], excesses[at]));
            let (mut outlier, mut factors) = (CHUNK, [0.0; CHUNK + 1]);
            factors[..CHUNK].copy_from_slice(&scales);
            if scheme.has_remainders {
                // Scales order as their bits do, whose lowest can hold the block's number.
                let numbered =
                    (0..CHUNK).map(|at| scales[at].to_bits() as usize / CHUNK * CHUNK + at);
                let highest = numbered.fold(0, usize::max) % CHUNK;
                let others = scales.iter().sum::<f32>() - scales[highest];
                if scales[highest] * (from.len() - 1) as f32 > OUTLIER * others
                    && highest < from.len()
                {
                    outlier = highest;
                }
                if scheme.shares_scales {
                    let shares;
                    (to.scale, shares) = common_scale(scales, highest, outlier);
                    scales = shares.map(|share| share * to.scale);
                    factors[..CHUNK].copy_from_slice(&shares);
                }
            }
            let (inverses, blocks) = (scales.map(f32::recip), to.values.as_chunks_mut::<8>().0);
            for ((from, to), inverse) in from.iter().zip(&mut *blocks).zip(inverses) {
                round_block(simd, from, inverse, to);
            }
            to.outlier = outlier as u32;
            if outlier < CHUNK {
                let bytes: [i8; 32] = bytemuck::cast(blocks[outlier]);
                let mut lost = from[outlier];
                for (lost, byte) in lost.iter_mut().zip(bytes) {
                    *lost -= scales[outlier] * f32::from(byte);
                }
                factors[CHUNK] = scale_for(simd.magnitude(&lost), limits.least_scale(simd, &lost));
                round_block(simd, &lost, factors[CHUNK].recip(), &mut blocks[CHUNK]);
            }
            match scheme.coding.span {
                16 => describe_spans::<S, 16>(simd, scheme, factors, to),
                _ => describe_spans::<S, 32>(simd, scheme, factors, to),
            }
        },
    );
}

/// The inverses of a scheme's limits.
#[derive(Clone, Copy)]
struct Limits {
    pair: Option<f32>,
    run: Option<f32>,
    in_halves: bool,
}

impl Limits {
    #[inline(always)]
    fn new(scheme: Scheme) -> Self {
        let [pair, run] = [scheme.pair_limit(), scheme.run_limit()];
        let in_halves = scheme.coding.span == 16;
        Self { pair: pair.map(f32::recip), run: run.map(f32::recip), in_halves }
    }

    /// The scale that takes a block just within them.
    #[inline(always)]
    fn least_scale<S: IntSimd>(self, simd: S, block: &[f32; 32]) -> f32 {
        let mut least = 0.0;
        if let Some(inverse) = self.pair {
            let mut pairs = *block;
            for (at, pair) in pairs.iter_mut().enumerate() {
                *pair = *pair * inverse + block[at ^ 1] * inverse;
            }
            least = simd.magnitude(&pairs);
        }
        if let Some(inverse) = self.run {
            let mut sums = [[0.0; 4]; 2];
            for (at, value) in block.iter().enumerate() {
                sums[at / 16][at % 4] += value.abs() * inverse;
            }
            let [[a, b], [c, d]] = sums.map(|sums| [sums[0] + sums[1], sums[2] + sums[3]]);
            let most = if self.in_halves { a.max(b).max(c.max(d)) } else { (a + c).max(b + d) };
            least = least.max(most);
        }
        least
    }
}

/// A scale of at least `least`, of which `magnitude` is a whole multiple and so stays exact.
#[inline(always)]
fn scale_for(magnitude: f32, least: f32) -> f32 {
    let steps = (magnitude / least).floor();
    let steps = if steps < LARGEST as f32 { steps } else { LARGEST as f32 };
    // The addend keeps the inverse finite. It turns infinity to NaN, as its sign would be arbitrary.
    magnitude / steps + (magnitude * 0.0 + f32::MIN_POSITIVE)
}

#[inline(always)]
fn round_block<S: IntSimd>(simd: S, from: &[f32; 32], inverse: f32, to: &mut [i32; 8]) {
    for at in (0..32).step_by(S::LANES) {
        let rounded = simd.round(simd.mul(simd.read(&from[at..]), simd.splat(inverse)));
        // SAFETY: `to` has 32 bytes.
        unsafe { simd.store_bytes(to.as_mut_ptr().cast::<i8>().add(at), rounded) };
    }
}

/// Sets what a chunk says of each span, from its values and the blocks' scales or shares.
#[inline(always)]
fn describe_spans<S: IntSimd, const SPAN: usize>(
    simd: S,
    scheme: Scheme,
    factors: [f32; CHUNK + 1],
    to: &mut Chunk,
) {
    // Half way between powers of two, so that no sum changes its exponent.
    const LAST_BIT_OF_ONE: f32 = (3 << 22) as f32;
    let (whole, offset) = (CHUNK_LEN / SPAN, scheme.coding.offset);
    let [mut scales, mut bases, mut starts, mut sums] = [[0.0; 32]; 4];
    for span in 0..whole + 32 / SPAN {
        scales[span] = factors[span * SPAN / 32];
    }
    for span in 0..if scheme.shares_scales { whole } else { 0 } {
        bases[span] = scales[span] * LAST_BIT_OF_ONE;
    }
    let (ones, offsets) =
        (simd.splat_int(0x0101_0101), simd.splat_int(i32::from_le_bytes([offset; 4])));
    let count = whole + usize::from(to.outlier().is_some());
    for first in (0..count).step_by(S::LANES) {
        let mut words = [simd.splat_int(0); 2];
        for at in (first * SPAN..).step_by(16).take(SPAN / 16) {
            assert!(at + (S::LANES - 1) * SPAN + 16 <= size_of::<Chunk>());
            // SAFETY: the bytes are in the chunk. Those past the values only reach unused lanes.
            for values in unsafe { simd.load_columns((&raw const *to).cast::<u8>().add(at), SPAN) }
            {
                words[0] = simd.add_words(words[0], simd.dot_pairs(ones, values));
                words[1] = simd.add_words(words[1], simd.dot_pairs(offsets, values));
            }
        }
        let total = simd.widen_words(words[0]);
        let start = if scheme.sums == NARROW {
            simd.add_words(simd.xor(words[1], simd.splat_int(-1)), simd.splat_int(0x0001_0001))
        } else {
            let centring = simd.mul_int(total, simd.splat_int(-i32::from(offset)));
            simd.add_int(simd.bits(simd.read(&bases[first..])), centring)
        };
        simd.write(&mut starts[first..], simd.with_bits(start));
        simd.write(&mut sums[first..], simd.mul(simd.float(total), simd.read(&scales[first..])));
    }
    to.starts.copy_from_slice(bytemuck::cast_slice(&starts[..SPANS]));
    to.sums.copy_from_slice(&sums[..SPANS]);
    to.scales.copy_from_slice(&scales[..SPANS]);
    if scheme.shares_scales {
        to.scales[..whole].copy_from_slice(&bases[..whole]);
    }
}

/// A scale, and for each block a power of two that takes it to at least the block's own.
///
/// It has the mantissa of the block that leaves the least error outside the `outlier`.
#[inline(always)]
fn common_scale(scales: [f32; CHUNK], highest: usize, outlier: usize) -> (f32, [f32; CHUNK]) {
    const MANTISSA: u32 = (1 << 23) - 1;
    // Keeps products with the weights' scales far from underflow.
    const SMALLEST_SHARE: f32 = 1.0 / (1u64 << 60) as f32;
    let raised = |scale: f32, like: f32| {
        let mantissa = like.to_bits() & MANTISSA;
        f32::from_bits((scale.to_bits() + (MANTISSA - mantissa)) & !MANTISSA | mantissa)
    };
    if !scales[highest].is_finite() {
        return (scales[highest], [1.0; CHUNK]);
    }
    let (mut errors, unit) = ([0.0; CHUNK], scales[highest].recip());
    for (number, &scale) in scales.iter().enumerate() {
        let weight = if number == outlier { 0.0 } else { unit };
        for (error, &like) in errors.iter_mut().zip(&scales) {
            *error += (raised(scale, like) * weight).powi(2);
        }
    }
    let numbered = (0..CHUNK).map(|at| errors[at].to_bits() as usize / CHUNK * CHUNK + at);
    let like = scales[numbered.fold(usize::MAX, usize::min) % CHUNK];
    let scales = scales.map(|scale| raised(scale, like));
    let largest = f32::from_bits(scales.map(f32::to_bits).into_iter().fold(0, u32::max));
    (largest, scales.map(|scale| (scale / largest).max(SMALLEST_SHARE)))
}
