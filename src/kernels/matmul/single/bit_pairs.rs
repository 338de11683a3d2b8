//! Q2_K and Q3_K, in vectors of any width. Each lane sums one of a block's 16 spans.
//!
//! Every 16 bytes of bit pairs hold four spans, one in each pair. Four of those bytes at a time are
//! copied to the four lanes of their part, and each lane shifts out its own.

use std::array::from_fn;
use std::marker::PhantomData;

use super::{Rounded, RowFormat};
use crate::DType;
use crate::kernels::simd::{IntSimd, NARROW, Sums};

/// Q2_K, or with `THIRD` Q3_K.
pub(super) struct BitPairs<S, const THIRD: bool, const HOW: Sums>(PhantomData<S>);

/// An array with `$value` for each lane, and for the span that the lane sums.
macro_rules! by_lane {
    (|$lane:ident, $span:ident| $value:expr) => {
        &const {
            let (mut all, mut $lane) = ([0_u32; 16], 0);
            while $lane < 16 {
                let $span = span_of($lane as usize) as u32;
                all[$lane as usize] = $value;
                $lane += 1;
            }
            all
        }
    };
}

const fn span_of(lane: usize) -> usize {
    lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2
}

/// With one index of a shuffle, it clears the other bytes of the lane.
const ALONE: u32 = 0x8080_8000;

impl<S: IntSimd, const THIRD: bool, const HOW: Sums> RowFormat for BitPairs<S, THIRD, HOW> {
    type Simd = S;
    const DTYPE: DType = if THIRD { DType::Q3_K } else { DType::Q2_K };
    const BLOCKS: usize = 8;
    /// Four values of each span, four times. Then the scales, and the starts or else the sums.
    type Arranged = [[u32; 16]; 6];

    #[inline(always)]
    unsafe fn arrange(_: S, x: &[&Rounded], _: usize) -> Self::Arranged {
        let mut arranged = [[0; 16]; 6];
        for lane in 0..16 {
            let (x, half) = (x[span_of(lane) / 2], span_of(lane) % 2);
            for step in 0..4 {
                arranged[step][lane] = x.values[4 * half + step] as u32;
            }
            arranged[4][lane] = x.scale.to_bits();
            arranged[5][lane] = if THIRD { x.starts[half] as u32 } else { x.sums[half].to_bits() };
        }
        arranged
    }

    #[inline(always)]
    unsafe fn add_product(simd: S, mut sum: S::F, block: *const u8, x: &Self::Arranged) -> S::F {
        // SAFETY: the caller vouches for the instructions and the block.
        unsafe {
            for first in (0..16).step_by(S::LANES) {
                macro_rules! own {
                    ($lanes:expr) => {
                        simd.bits(simd.read(&bytemuck::cast_slice($lanes)[first..]))
                    };
                }
                let pairs =
                    simd.bits(simd.load(block.add(if THIRD { 32 } else { 16 } + 4 * first).cast()));
                let thirds = simd.load_repeated::<32>(block);
                let mut dots = if THIRD { own!(&x[5]) } else { simd.splat_int(0) };
                for step in 0..4 {
                    let four =
                        simd.splat_int(i32::from_le_bytes(from_fn(|at| (4 * step + at) as u8)));
                    let shifts = own!(by_lane!(|lane, _span| lane % 4 * 2));
                    let mut weights =
                        field(simd, simd.shuffle_bytes(pairs, four), shifts, 0x0303_0303);
                    if THIRD {
                        let shifts = own!(by_lane!(|lane, span| span / 2));
                        let third =
                            field(simd, simd.shuffle_bytes(thirds, four), shifts, 0x0101_0101);
                        weights = simd.or(weights, simd.shift_left(third, 2));
                    }
                    dots = simd.dot_add::<HOW>(dots, weights, own!(&x[step]));
                }
                let dots = if HOW == NARROW { simd.widen_words(dots) } else { dots };

                // Both types have their factors at the end.
                let tail = block.add(Self::BYTES - 4).cast::<u16>();
                let (scales, factor) = if THIRD {
                    let bytes = simd.load_repeated::<16>(block.add(94));
                    let low = simd
                        .shuffle_bytes(bytes, own!(by_lane!(|lane, span| ALONE + 2 + span % 8)));
                    let high = simd
                        .shuffle_bytes(bytes, own!(by_lane!(|lane, span| ALONE + 10 + span % 4)));
                    let low = field(simd, low, own!(by_lane!(|lane, span| span / 8 * 4)), 15);
                    let high = field(simd, high, own!(by_lane!(|lane, span| span / 4 * 2)), 3);
                    let raised = simd.or(low, simd.shift_left(high, 4));
                    (simd.add_int(raised, simd.splat_int(-32)), tail.add(1))
                } else {
                    let order = own!(by_lane!(|lane, span| ALONE + span));
                    let both = simd.shuffle_bytes(simd.load_repeated::<16>(block), order);
                    let minimums = simd
                        .mul(simd.float(simd.shift_right(both, 4)), simd.with_bits(own!(&x[5])));
                    let factor = simd.splat_half(tail.add(1).read_unaligned());
                    sum = simd.sub(sum, simd.mul(minimums, factor));
                    (simd.and(both, simd.splat_int(15)), tail)
                };
                let factors =
                    simd.mul(simd.splat_half(factor.read_unaligned()), simd.with_bits(own!(&x[4])));
                sum = simd.fma(simd.mul(simd.float(dots), simd.float(scales)), factors, sum);
            }
            sum
        }
    }
}

#[inline(always)]
fn field<S: IntSimd>(simd: S, lanes: S::I, shifts: S::I, mask: i32) -> S::I {
    simd.and(simd.shift_right_each(lanes, shifts), simd.splat_int(mask))
}
