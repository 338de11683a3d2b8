//! The formats for Arm. Each span is summed in a vector of its own, and four such vectors are then
//! folded into one, with a lane for each span.

use std::arch::aarch64::*;
use std::array::from_fn;

use bytemuck::{Pod, cast};

use super::{Rounded, RowFormat};
use crate::DType;
use crate::kernels::simd::{IntSimd, Neon, Simd};

/// The `T` that is `offset` bytes into a block.
#[inline(always)]
unsafe fn read<T: Pod>(block: *const u8, offset: usize) -> T {
    // SAFETY: the caller vouches for the bytes.
    unsafe { block.add(offset).cast::<T>().read_unaligned() }
}

/// The sums of the products of four spans, each of `N` vectors of signed bytes.
#[inline(always)]
unsafe fn dots<const DOTPROD: bool, const N: usize>(
    simd: Neon,
    weights: [[uint8x16_t; N]; 4],
    x: &[[int32x4_t; N]; 4],
) -> int32x4_t {
    let mut sums = [simd.splat_int(0); 4];
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        for span in 0..4 {
            for at in 0..N {
                sums[span] = simd.dot::<DOTPROD>(sums[span], cast(weights[span][at]), x[span][at]);
            }
        }
        vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]))
    }
}

/// Four blocks of activations, with a lane for each.
pub(super) struct Four {
    values: [[int32x4_t; 2]; 4],
    scales: float32x4_t,
    starts: int32x4_t,
    sums: float32x4_t,
}

impl Four {
    #[inline(always)]
    fn new(x: &[&Rounded], repeated: usize) -> Self {
        let scales: [f32; 4] = from_fn(|at| if at < repeated { 0.0 } else { x[at].scale });
        Self {
            values: from_fn(|at| cast(x[at].values)),
            scales: cast(scales),
            starts: cast(from_fn::<_, 4, _>(|at| x[at].starts[0])),
            sums: cast(from_fn::<_, 4, _>(|at| x[at].sums[0])),
        }
    }
}

/// The low nibbles of `bytes`, and the high ones.
#[inline(always)]
unsafe fn nibbles(bytes: uint8x16_t) -> [uint8x16_t; 2] {
    // SAFETY: the caller vouches for the instructions.
    unsafe { [vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)] }
}

/// The [`nibbles`] as signed bytes, less 16 where their mask in `lowered` is set.
#[inline(always)]
unsafe fn lowered_nibbles(bytes: uint8x16_t, [low, high]: [uint8x16_t; 2]) -> [uint8x16_t; 2] {
    // SAFETY: the caller vouches for the instructions.
    unsafe { [vbslq_u8(vdupq_n_u8(15), bytes, low), vsriq_n_u8::<4>(high, bytes)] }
}

/// Q8_0, Q4_0 or Q5_0, by its `BITS`.
pub(super) struct Simple<const BITS: u8, const DOTPROD: bool>;

impl<const BITS: u8, const DOTPROD: bool> RowFormat for Simple<BITS, DOTPROD> {
    type Simd = Neon;
    const DTYPE: DType = match BITS {
        4 => DType::Q4_0,
        5 => DType::Q5_0,
        _ => DType::Q8_0,
    };
    const BLOCKS: usize = 4;
    type Arranged = Four;

    #[inline(always)]
    unsafe fn arrange(_: Neon, x: &[&Rounded], repeated: usize) -> Four {
        Four::new(x, repeated)
    }

    #[inline(always)]
    unsafe fn add_product(simd: Neon, sum: float32x4_t, from: *const u8, x: &Four) -> float32x4_t {
        // SAFETY: the caller vouches for the instructions and the blocks.
        unsafe {
            let (mut weights, mut scales) = ([[vdupq_n_u8(0); 2]; 4], 0);
            for number in 0..4 {
                let block = from.add(number * Self::BYTES / 4);
                scales |= u64::from(read::<u16>(block, 0)) << (16 * number);
                weights[number] = match BITS {
                    4 => nibbles(read(block, 2)),
                    5 => {
                        let clear: uint8x16_t = cast([!read::<u32>(block, 2); 4]);
                        let bit: uint8x16_t = cast([0x8040_2010_0804_0201_u64; 2]);
                        let spread = |first: u8| {
                            vtstq_u8(vqtbl1q_u8(clear, cast([[first; 8], [first + 1; 8]])), bit)
                        };
                        lowered_nibbles(read(block, 6), [spread(0), spread(2)])
                    }
                    _ => read(block, 2),
                };
            }
            let dots = dots::<DOTPROD, 2>(simd, weights, &x.values);
            let dots = if BITS == 4 { simd.add_int(dots, x.starts) } else { dots };
            simd.fma(simd.float(dots), simd.mul(simd.widen_halves(cast(scales)), x.scales), sum)
        }
    }
}

/// Q4_K, or with `FIFTH` Q5_K.
pub(super) struct AffineK<const FIFTH: bool, const DOTPROD: bool>;

impl<const FIFTH: bool, const DOTPROD: bool> RowFormat for AffineK<FIFTH, DOTPROD> {
    type Simd = Neon;
    const DTYPE: DType = if FIFTH { DType::Q5_K } else { DType::Q4_K };
    const BLOCKS: usize = 8;
    type Arranged = [Four; 2];

    #[inline(always)]
    unsafe fn arrange(_: Neon, x: &[&Rounded], _: usize) -> [Four; 2] {
        [Four::new(x, 0), Four::new(&x[4..], 0)]
    }

    #[inline(always)]
    unsafe fn add_product(
        simd: Neon,
        sum: float32x4_t,
        block: *const u8,
        x: &[Four; 2],
    ) -> float32x4_t {
        // SAFETY: the caller vouches for the instructions and the block.
        unsafe {
            // Scalar units decode the eight scales and minimums, as they have nothing else to do.
            let [a, b, c]: [u32; 3] = read(block, 4);
            let six_bits = |own: u32, low: u32| {
                let later = low & 0x0f0f_0f0f | (own >> 2) & 0x3030_3030;
                let words = vmovl_u8(cast(u64::from(own & 0x3f3f_3f3f) | u64::from(later) << 32));
                cast::<_, [int32x4_t; 2]>([vmovl_u16(vget_low_u16(words)), vmovl_high_u16(words)])
            };
            let (scales, minimums) = (six_bits(a, c), six_bits(b, c >> 4));
            // Adding to -0 changes nothing, so the first sums compile to plain products.
            let (mut scaled, mut lowered) = (simd.splat(-0.0), simd.splat(-0.0));
            for half in 0..2 {
                let mut weights = [[vdupq_n_u8(0); 2]; 4];
                for pair in 0..2 {
                    for at in 0..2 {
                        let number = 2 * half + pair;
                        let bytes = read(block, Self::BYTES - 128 + 32 * number + 16 * at);
                        let both = if FIFTH {
                            let clear = vmvnq_u8(read(block, 16 + 16 * at));
                            let test = |bit: u8| vtstq_u8(clear, vdupq_n_u8(bit << (2 * number)));
                            lowered_nibbles(bytes, [test(1), test(2)])
                        } else {
                            nibbles(bytes)
                        };
                        [weights[2 * pair][at], weights[2 * pair + 1][at]] = both;
                    }
                }
                let x = &x[half];
                let dots = dots::<DOTPROD, 2>(simd, weights, &x.values);
                let dots = if FIFTH { vsubq_s32(dots, x.starts) } else { dots };
                scaled = simd.fma(simd.float(simd.mul_int(dots, scales[half])), x.scales, scaled);
                lowered = simd.fma(simd.float(minimums[half]), x.sums, lowered);
            }
            let factors = simd.widen_halves(read(block, 0));
            let product =
                vfmsq_laneq_f32::<1>(vmulq_laneq_f32::<0>(scaled, factors), lowered, factors);
            simd.add(sum, product)
        }
    }
}

pub(super) struct Q6K<const DOTPROD: bool>;

/// Four spans of 16 activations, with a lane for each.
pub(super) struct FourHalves {
    values: [[int32x4_t; 1]; 4],
    scales: float32x4_t,
    starts: int32x4_t,
}

impl<const DOTPROD: bool> RowFormat for Q6K<DOTPROD> {
    type Simd = Neon;
    const DTYPE: DType = DType::Q6_K;
    const BLOCKS: usize = 8;
    type Arranged = [FourHalves; 4];

    #[inline(always)]
    unsafe fn arrange(_: Neon, x: &[&Rounded], _: usize) -> Self::Arranged {
        from_fn(|number| {
            let (a, b) = (x[2 * number], x[2 * number + 1]);
            FourHalves {
                values: cast([a.values, b.values]),
                scales: cast([a.scale, a.scale, b.scale, b.scale]),
                starts: cast([a.starts, b.starts]),
            }
        })
    }

    #[inline(always)]
    unsafe fn add_product(
        simd: Neon,
        sum: float32x4_t,
        block: *const u8,
        x: &Self::Arranged,
    ) -> float32x4_t {
        // SAFETY: the caller vouches for the instructions and the block.
        unsafe {
            let mut scaled = simd.splat(-0.0);
            for half in 0..2 {
                let mut weights = [[[vdupq_n_u8(0)]; 4]; 2];
                for span in 0..4 {
                    let low = read(block, 64 * half + 16 * span);
                    let high = read(block, 128 + 32 * half + span % 2 * 16);
                    let high = if span < 2 { high } else { vshrq_n_u8::<2>(high) };
                    let pairs = vandq_u8(high, vdupq_n_u8(0x33));
                    weights[0][span] = [vsliq_n_u8::<4>(low, pairs)];
                    weights[1][span] = [vsriq_n_u8::<4>(pairs, low)];
                }
                let scales = vmovl_s8(read(block, 192 + 8 * half));
                let scales = [vmovl_s16(vget_low_s16(scales)), vmovl_high_s16(scales)];
                for upper in 0..2 {
                    let x = &x[2 * half + upper];
                    let dots = dots::<DOTPROD, 1>(simd, weights[upper], &x.values);
                    let dots = simd.mul_int(simd.add_int(dots, x.starts), scales[upper]);
                    scaled = simd.fma(simd.float(dots), x.scales, scaled);
                }
            }
            simd.fma(scaled, simd.splat_half(read(block, 208)), sum)
        }
    }
}
