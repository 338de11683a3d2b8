//! One token times quantized weights, with AVX-512.
//!
//! With a single token, turning rows into lanes costs more than the products do. Here lanes run
//! along a row, and it is the activations that are arranged to meet them. The formats that are
//! missing gain nothing by that, since their scales take as long to decode for one row as for 16.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::{Pod, cast_slice};

use super::Tile;
use super::rounding::{CHUNK, CHUNK_FLOATS, Chunk, Rounded};
use crate::kernels::simd::{Avx512, Scratch, Simd, Stream};
use crate::{DType, Result};

/// The rows that share each load of the activations.
const ROWS: usize = 4;

/// Multiplies as [`quantized::multiply`](super::quantized::multiply) does, if there is a kernel.
pub(super) fn multiply(
    simd: Avx512,
    dtype: DType,
    weights: &[u8],
    step: usize,
    tile: &Tile<'_>,
    out: &mut [f32],
) -> Option<Result<()>> {
    let kernel = match dtype {
        _ if tile.tokens != 1 || tile.depth < 128 => return None,
        DType::Q4_0 => rows::<Simple<4>>,
        DType::Q8_0 => rows::<Simple<8>>,
        DType::Q6_K => rows::<Q6K>,
        _ => return None,
    };
    Some(kernel(simd, weights, step, tile, out))
}

/// How a format is multiplied, some blocks of 32 at a time.
///
/// The methods need AVX-512, and `add_product` a pointer to `BLOCKS` blocks of weights.
trait RowFormat {
    const DTYPE: DType;
    const BLOCKS: usize;
    /// An array of vectors.
    type Arranged;

    /// The first `repeated` blocks were in the step before, and must count for nothing.
    unsafe fn arrange(x: &[&Rounded], repeated: usize) -> Self::Arranged;
    unsafe fn add_product(sum: __m512, weights: *const u8, x: &Self::Arranged) -> __m512;
}

fn rows<F: RowFormat>(
    simd: Avx512,
    weights: &[u8],
    step: usize,
    tile: &Tile<'_>,
    out: &mut [f32],
) -> Result<()> {
    let (blocks, row_bytes) = (tile.depth / 32, F::DTYPE.bytes(tile.depth));
    assert!(blocks >= F::BLOCKS && (tile.columns - 1) * step + row_bytes <= weights.len());
    let chunks: &[Chunk] = cast_slice(&tile.packed[..blocks.div_ceil(CHUNK) * CHUNK_FLOATS]);
    let mut scratch = Scratch::new(blocks.div_ceil(F::BLOCKS) * size_of::<F::Arranged>() / 4)?;
    // SAFETY: vectors have no invalid values.
    let ([], arranged, []) = (unsafe { scratch.floats().align_to_mut::<F::Arranged>() }) else {
        unreachable!("scratch memory starts on a cache line")
    };
    simd.run(
        #[inline(always)]
        // SAFETY: `simd` proves the instructions, and the extent of the weights was checked.
        move || unsafe {
            // The last step overlaps the one before, so that it too is whole.
            for (number, to) in arranged.iter_mut().enumerate() {
                let first = (number * F::BLOCKS).min(blocks - F::BLOCKS);
                let mut x = [&chunks[0].blocks[0]; CHUNK];
                for at in 0..F::BLOCKS {
                    x[at] = &chunks[(first + at) / CHUNK].blocks[(first + at) % CHUNK];
                }
                *to = F::arrange(&x, number * F::BLOCKS - first);
            }
            let pace = F::DTYPE.type_size() * F::BLOCKS * 32 / F::DTYPE.block_size();
            for column in (0..tile.columns).step_by(ROWS) {
                let mut starts = [weights.as_ptr(); ROWS];
                for row in 0..ROWS {
                    starts[row] = starts[row].add((column + row).min(tile.columns - 1) * step);
                }
                let mut stream = Stream::after(starts[0], ROWS * step);
                let mut sums = [simd.zero(); ROWS];
                for (number, x) in arranged.iter().enumerate() {
                    stream.fetch(ROWS * pace);
                    let at = (number * pace).min(row_bytes - pace);
                    for row in 0..ROWS {
                        sums[row] = F::add_product(sums[row], starts[row].add(at), x);
                    }
                }
                out[column..][..ROWS].copy_from_slice(&simd.sums(sums));
            }
        },
    );
    Ok(())
}

#[inline(always)]
unsafe fn load(from: *const u8) -> __m512i {
    // SAFETY: the caller vouches for the instructions and for 64 bytes.
    unsafe { _mm512_loadu_si512(from.cast()) }
}

#[inline(always)]
fn vector<T: Pod>(lanes: T) -> __m512i {
    const { assert!(size_of::<T>() == 64) };
    // SAFETY: the sizes are equal, and a vector has no invalid values.
    unsafe { std::mem::transmute_copy(&lanes) }
}

/// The values of two blocks.
#[inline(always)]
fn values(a: &Rounded, b: &Rounded) -> __m512i {
    vector([a.values, b.values])
}

/// What a sum of products with `x` must start from, for weights that are `offset` too high.
#[inline(always)]
unsafe fn centring(offset: u8, x: &[__m512i]) -> __m512i {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let mut sum = _mm512_setzero_si512();
        for &x in x {
            sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(offset as i8), x);
        }
        _mm512_sub_epi32(_mm512_setzero_si512(), sum)
    }
}

/// Sums each 128 bits of four vectors into one lane. Any two neighbouring lanes must fit 16 bits.
#[inline(always)]
unsafe fn fold([a, b, c, d]: [__m512i; 4]) -> __m512i {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let ones = _mm512_set1_epi16(1);
        let ab = _mm512_madd_epi16(_mm512_packs_epi32(a, b), ones);
        let cd = _mm512_madd_epi16(_mm512_packs_epi32(c, d), ones);
        _mm512_madd_epi16(_mm512_packs_epi32(ab, cd), ones)
    }
}

/// Q4_0 or Q8_0. Each 128 bits of a vector hold half of one of four blocks.
struct Simple<const BITS: usize>;

impl<const BITS: usize> Simple<BITS> {
    const SIZE: usize = 2 + 4 * BITS;

    /// `EACH` words for each block: the `PERIOD` words from its byte `FIRST`, repeated.
    #[inline(always)]
    unsafe fn words<const FIRST: usize, const PERIOD: usize, const EACH: usize>(
        blocks: *const u8,
    ) -> __m512i {
        let ([low, high], indices) = const {
            let end = 4 * Self::SIZE;
            let low = if 3 * Self::SIZE + FIRST + 2 * PERIOD > 128 { end - 128 } else { 0 };
            let high = if low + 64 < end - 64 { low + 64 } else { end - 64 };
            let (mut indices, mut word) = ([0; 32], 0);
            while word < 4 * EACH {
                let byte = word / EACH * Self::SIZE + FIRST + word % PERIOD * 2;
                let at = if byte < low + 64 { byte - low } else { 64 + byte - high };
                indices[word] = at as i16 / 2;
                word += 1;
            }
            ([low, high], indices)
        };
        // SAFETY: both loads are inside the four blocks.
        unsafe {
            _mm512_permutex2var_epi16(
                load(blocks.add(low)),
                vector(indices),
                load(blocks.add(high)),
            )
        }
    }
}

impl<const BITS: usize> RowFormat for Simple<BITS> {
    const DTYPE: DType = if BITS == 4 { DType::Q4_0 } else { DType::Q8_0 };
    const BLOCKS: usize = 4;
    /// The first halves, the second halves, the centring and the scales.
    type Arranged = [__m512i; 4];

    #[inline(always)]
    unsafe fn arrange(x: &[&Rounded], repeated: usize) -> Self::Arranged {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let (ab, cd) = (values(x[0], x[1]), values(x[2], x[3]));
            let halves =
                [_mm512_shuffle_i32x4::<0x88>(ab, cd), _mm512_shuffle_i32x4::<0xdd>(ab, cd)];
            let scales =
                _mm512_castps128_ps512(_mm_setr_ps(x[0].scale, x[1].scale, x[2].scale, x[3].scale));
            let lanes: [i32; 16] = from_fn(|lane| lane as i32 / 4);
            let scales =
                _mm512_maskz_permutexvar_ps(0xffff << (4 * repeated), vector(lanes), scales);
            [halves[0], halves[1], centring(1 << (BITS - 1), &halves), _mm512_castps_si512(scales)]
        }
    }

    #[inline(always)]
    unsafe fn add_product(sum: __m512, blocks: *const u8, x: &Self::Arranged) -> __m512 {
        // SAFETY: the caller vouches for the instructions and the blocks.
        unsafe {
            let first = Self::words::<2, 8, 8>(blocks);
            let halves = if BITS == 8 {
                let (second, top) = (Self::words::<18, 8, 8>(blocks), _mm512_set1_epi8(i8::MIN));
                [_mm512_xor_si512(first, top), _mm512_xor_si512(second, top)]
            } else {
                let (second, mask) = (_mm512_srli_epi16::<4>(first), _mm512_set1_epi8(15));
                [_mm512_and_si512(first, mask), _mm512_and_si512(second, mask)]
            };
            let dots =
                _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(x[2], halves[0], x[0]), halves[1], x[1]);
            let scales = _mm512_cvtph_ps(_mm512_castsi512_si256(Self::words::<0, 1, 4>(blocks)));
            _mm512_fmadd_ps(
                _mm512_cvtepi32_ps(dots),
                _mm512_mul_ps(scales, _mm512_castsi512_ps(x[3])),
                sum,
            )
        }
    }
}

/// After [`fold`], lane `4 * i + j` has the sum for scale number `4 * j + i`.
struct Q6K;

impl RowFormat for Q6K {
    const DTYPE: DType = DType::Q6_K;
    const BLOCKS: usize = 8;
    /// The values, their centring, then the scales.
    type Arranged = [__m512i; 9];

    #[inline(always)]
    unsafe fn arrange(x: &[&Rounded], _: usize) -> Self::Arranged {
        let scales: [f32; 16] = from_fn(|lane| x[lane % 4 * 2 + lane / 8].scale);
        let mut arranged = [vector(scales); 9];
        for i in 0..4 {
            arranged[i] = values(x[2 * i], x[2 * i + 1]);
            // SAFETY: the caller vouches for the instructions.
            arranged[4 + i] = unsafe { centring(32, &[arranged[i]]) };
        }
        arranged
    }

    #[inline(always)]
    unsafe fn add_product(sum: __m512, block: *const u8, x: &Self::Arranged) -> __m512 {
        // SAFETY: the caller vouches for the instructions and the block's 210 bytes.
        unsafe {
            let mut dots = [_mm512_setzero_si512(); 4];
            for i in 0..4 {
                let bytes = load(block.add(i / 2 * 64));
                let low = if i % 2 == 0 { bytes } else { _mm512_srli_epi16::<4>(bytes) };
                let pairs =
                    _mm512_broadcast_i64x4(_mm256_loadu_si256(block.add(128 + i / 2 * 32).cast()));
                let turns: [i32; 16] = from_fn(|lane| 4 - 2 * (i % 2 * 2 + lane / 8) as i32);
                let high = _mm512_and_si512(
                    _mm512_rolv_epi32(pairs, vector(turns)),
                    _mm512_set1_epi8(0x30),
                );
                let weights = _mm512_ternarylogic_epi32::<0xca>(_mm512_set1_epi8(15), low, high);
                dots[i] = _mm512_dpbusd_epi32(x[4 + i], weights, x[i]);
            }
            let order: [u8; 16] = from_fn(|lane| (lane % 4 * 4 + lane / 4) as u8);
            let scales =
                _mm_shuffle_epi8(_mm_loadu_si128(block.add(192).cast()), bytemuck::cast(order));
            let factor =
                _mm512_cvtph_ps(_mm256_set1_epi16(block.add(208).cast::<i16>().read_unaligned()));
            let scales = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(scales));
            let scales = _mm512_mul_ps(scales, _mm512_mul_ps(factor, _mm512_castsi512_ps(x[8])));
            _mm512_fmadd_ps(_mm512_cvtepi32_ps(fold(dots)), scales, sum)
        }
    }
}
