//! Activations rounded to bytes, in blocks of 32 that share a scale.
//!
//! Language models have a few channels far above the rest, whose blocks cause most of the error.
//! What rounding takes from such a block is rounded again, for kernels to add if they can afford it.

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
    pub scale: f32,
    /// The sum of the values.
    pub sum: f32,
    /// The sum times -8 and times -128, which centre weights of 4 and of 8 bits.
    pub centring: [i32; 2],
    /// The sum of each 16 values times -32, which centres weights of 6 bits.
    pub half_centring: [i32; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Chunk {
    /// The number of the block that stands out, or else `CHUNK`.
    outlier: u32,
    pub blocks: [Rounded; CHUNK],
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

/// Rounds up to a chunk of activations. NaN or infinity makes its block's scale the same.
pub(super) fn round_chunk<S: IntSimd>(simd: S, from: &[f32], to: &mut [f32]) {
    simd.run(
        #[inline(always)]
        move || {
            let (from, to) = (from.as_chunks::<32>().0, &mut cast_slice_mut::<_, Chunk>(to)[0]);
            // Scales order as their bits do, whose lowest can hold the block's number.
            let (mut total, mut highest) = (0.0, 0);
            for (number, (from, to)) in from.iter().zip(&mut to.blocks).enumerate() {
                round_block(simd, from, to);
                total += to.scale;
                highest = highest.max(to.scale.to_bits() as usize / CHUNK * CHUNK + number);
            }
            let (number, block) = (highest % CHUNK, &to.blocks[highest % CHUNK]);
            let stands_out =
                block.scale * (from.len() - 1) as f32 > OUTLIER * (total - block.scale);
            to.outlier = if stands_out { number } else { CHUNK } as u32;
            if stands_out {
                let (mut lost, bytes) = (from[number], bytemuck::cast::<_, [i8; 32]>(block.values));
                for (lost, byte) in lost.iter_mut().zip(bytes) {
                    *lost -= block.scale * f32::from(byte);
                }
                round_block(simd, &lost, &mut to.remainder);
            }
        },
    );
}

#[inline(always)]
fn round_block<S: IntSimd>(simd: S, from: &[f32; 32], to: &mut Rounded) {
    // The addend keeps the inverse finite.
    to.scale = simd.magnitude(from) * (1.0 / 127.0) + f32::MIN_POSITIVE;
    let inverse = simd.splat(to.scale.recip());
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
    to.centring = [sum.wrapping_mul(-8), sum.wrapping_mul(-128)];
    to.half_centring = [halves[0].wrapping_mul(-32), halves[1].wrapping_mul(-32)];
}
