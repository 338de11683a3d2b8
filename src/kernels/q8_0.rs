//! Writing and reading the rows of a Q8_0 KV cache.

use half::f16;

use super::Isa;
use super::math::ROUND;
use super::simd::tiles::Rows;
use super::simd::{MAX_LANES, Simd, prefetch_far};

/// The values in a block.
pub(super) const LEN: usize = 32;
/// How many bytes ahead rows are fetched.
const AHEAD: usize = 4096;

/// The bits of an F16 scale, and then a signed byte for each value.
pub(super) type Block = [u16; 1 + LEN / 2];

/// Rounds whole blocks. Unlike ggml's quantizer it keeps NaN, as the scale of its block.
pub(super) fn encode(isa: Isa, values: &[f32], blocks: &mut [Block]) {
    isa.vectorize(
        #[inline(always)]
        || {
            for (values, [scale, bytes @ ..]) in values.as_chunks::<LEN>().0.iter().zip(blocks) {
                // As bits, NaN is the largest magnitude.
                let largest = values.iter().fold(0, |most, x| x.abs().to_bits().max(most));
                let rounded = f16::from_f32(f32::from_bits(largest) / 127.0);
                let factor = if rounded == f16::ZERO { 0.0 } else { rounded.to_f32().recip() };
                *scale = rounded.to_bits();
                for (byte, x) in bytemuck::cast_slice_mut::<_, u8>(bytes).iter_mut().zip(values) {
                    *byte = ((x * factor).clamp(-127.0, 127.0) + ROUND).to_bits() as u8;
                }
            }
        },
    );
}

/// Writes `[rows, len]` values to rows of floats that are `step` apart.
pub(super) fn decode<S: Simd>(
    simd: S,
    from: Rows<'_, Block>,
    [rows, len]: [usize; 2],
    to: &mut [f32],
    step: usize,
) {
    simd.run(
        #[inline(always)]
        move || {
            for row in 0..rows {
                let to = to[row * step..][..len].as_chunks_mut::<LEN>().0;
                for (block, to) in from.row(row, len / LEN).iter().zip(to) {
                    prefetch_far(block, AHEAD);
                    let scales = [f16::from_bits(block[0]); MAX_LANES];
                    // SAFETY: there is a scale for each lane.
                    let scale = unsafe { simd.load_f16(scales.as_ptr()) };
                    let bytes: &[i8] = bytemuck::cast_slice(&block[1..]);
                    for at in (0..LEN / S::LANES).map(|vector| vector * S::LANES) {
                        simd.write(&mut to[at..], simd.mul(simd.read_bytes(&bytes[at..]), scale));
                    }
                }
            }
        },
    );
}
