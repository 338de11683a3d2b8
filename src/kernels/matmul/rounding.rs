//! Activations rounded to bytes, in blocks of 32 that share a scale.
//!
//! Language models have a few channels far above the rest, whose blocks cause most of the error.
//! What rounding takes from such a block is rounded again, for kernels to add if they can afford it.
//!
//! For panels, the scales of a chunk differ only by powers of two. That costs a block under a bit,
//! and saves one multiplication in ten: see [`Rounded::scale`].

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use crate::kernels::simd::IntSimd;

/// The blocks in a chunk. Activations are laid out as `[chunk, token]`.
pub(super) const CHUNK: usize = 8;
pub(super) const CHUNK_LEN: usize = 32 * CHUNK;
/// The floats that one token's chunk takes.
pub(super) const CHUNK_FLOATS: usize = size_of::<Chunk>() / 4;
/// A block stands out if its scale is this many times the mean of the others in its chunk. In
/// SmolLM2 that is one block in twenty, with two thirds of the divergence that rounding causes.
const OUTLIER: f32 = 3.0;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Rounded {
    pub values: [i32; 8],
    /// For panels it is instead a float whose last bit is worth the block's share of
    /// [`Chunk::scale`]. Integer sums start from its bits, and subtracting it scales them.
    pub scale: f32,
    /// The sum of the values, which for panels is times that share.
    pub sum: f32,
    /// What sums start from for centred weights of 4, 5 and 8 bits.
    pub centring: [i32; 3],
    /// Likewise for each 16 values and weights of 6 bits.
    pub half_centring: [i32; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Chunk {
    /// The number of the block that stands out, or else `CHUNK`.
    outlier: u32,
    /// For panels, the largest scale.
    pub scale: f32,
    pub blocks: [Rounded; CHUNK],
    /// It has a scale of its own.
    remainder: Rounded,
}

// SAFETY: the fields are plain numbers of one size, so there is no padding.
unsafe impl Zeroable for Chunk {}
// SAFETY: as above.
unsafe impl Pod for Chunk {}

impl Chunk {
    /// The number of the block that stands out, and what rounding took from it.
    #[inline(always)]
    pub fn remainder(&self) -> Option<(usize, &Rounded)> {
        Some((self.outlier as usize, &self.remainder)).filter(|&(number, _)| number < CHUNK)
    }
}

/// Rounds up to a chunk of activations. NaN or infinity makes its block's scale NaN.
pub(super) fn round_chunk<S: IntSimd>(simd: S, from: &[f32], for_panels: bool, to: &mut [f32]) {
    simd.run(
        #[inline(always)]
        move || {
            let (from, to) = (from.as_chunks::<32>().0, &mut cast_slice_mut::<_, Chunk>(to)[0]);
            // All scales come first, so that no block waits for its own.
            let mut magnitudes = [0.0; CHUNK];
            for (magnitude, from) in magnitudes.iter_mut().zip(from) {
                *magnitude = simd.magnitude(from);
            }
            let mut scales = magnitudes.map(scale_for);
            let (mut outlier, mut shares) = (CHUNK, [1.0; CHUNK]);
            if for_panels {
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
                (to.scale, shares) = common_scale(scales, highest, outlier);
                scales = shares.map(|share| share * to.scale);
            }
            let inverses = scales.map(f32::recip);
            for (number, (from, to)) in from.iter().zip(&mut to.blocks).enumerate() {
                // Half way between powers of two, so that no sum changes its exponent.
                let start = for_panels.then(|| shares[number] * (3 << 22) as f32);
                round_block(simd, from, inverses[number], start.map_or(0, f32::to_bits), to);
                (to.scale, to.sum) = (start.unwrap_or(scales[number]), to.sum * shares[number]);
            }
            to.outlier = outlier as u32;
            if outlier < CHUNK {
                let bytes: [i8; 32] = bytemuck::cast(to.blocks[outlier].values);
                let mut lost = from[outlier];
                for (lost, byte) in lost.iter_mut().zip(bytes) {
                    *lost -= scales[outlier] * f32::from(byte);
                }
                to.remainder.scale = scale_for(simd.magnitude(&lost));
                round_block(simd, &lost, to.remainder.scale.recip(), 0, &mut to.remainder);
            }
        },
    );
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

#[inline(always)]
fn scale_for(magnitude: f32) -> f32 {
    // The addend keeps the inverse finite. It turns infinity to NaN, as its sign would be arbitrary.
    magnitude * (1.0 / 127.0) + (magnitude * 0.0 + f32::MIN_POSITIVE)
}

/// Sets all but the scale, for sums that begin at `start`.
#[inline(always)]
fn round_block<S: IntSimd>(simd: S, from: &[f32; 32], inverse: f32, start: u32, to: &mut Rounded) {
    let inverse = simd.splat(inverse);
    let mut halves = [simd.zero(); 4];
    for vector in 0..32 / S::LANES {
        let at = vector * S::LANES;
        let rounded = simd.round(simd.mul(simd.read(&from[at..]), inverse));
        // SAFETY: `values` has 32 bytes.
        unsafe { simd.store_bytes(to.values.as_mut_ptr().cast::<i8>().add(at), rounded) };
        halves[at / 16] = simd.add(halves[at / 16], simd.float(rounded));
    }
    let [first, second, ..] = simd.sums(halves);
    to.sum = first + second;
    let halves = [first as i32, second as i32];
    let sum = halves[0].wrapping_add(halves[1]);
    let centring = |sum: i32, middle: i32| (start as i32).wrapping_sub(sum.wrapping_mul(middle));
    to.centring = [centring(sum, 8), centring(sum, 16), centring(sum, 128)];
    to.half_centring = [centring(halves[0], 32), centring(halves[1], 32)];
}
