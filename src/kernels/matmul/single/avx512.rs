//! The formats in vectors of 512 bits, which have four parts of 128.

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::Pod;

use super::{Rounded, RowFormat};
use crate::DType;
use crate::kernels::simd::{Avx512, IntSimd, Sums, VNNI};

#[inline(always)]
unsafe fn load(from: *const u8) -> __m512i {
    // SAFETY: the caller vouches for the instructions and for 64 bytes.
    unsafe { _mm512_loadu_si512(from.cast()) }
}

/// The same 16 bytes in each part.
#[inline(always)]
unsafe fn load_to_parts(from: *const u8) -> __m512i {
    // SAFETY: the caller vouches for the instructions and for 16 bytes.
    unsafe { _mm512_broadcast_i32x4(_mm_loadu_si128(from.cast())) }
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

/// The first halves of the four runs of 32 bytes in two vectors, then their second halves.
#[inline(always)]
unsafe fn halves(ab: __m512i, cd: __m512i) -> [__m512i; 2] {
    // SAFETY: the caller vouches for the instructions.
    unsafe { [_mm512_shuffle_i32x4::<0x88>(ab, cd), _mm512_shuffle_i32x4::<0xdd>(ab, cd)] }
}

/// What a sum of products with `x` must start from, for weights that are `offset` too high.
#[inline(always)]
unsafe fn centring<const HOW: Sums>(simd: Avx512, offset: u8, x: &[__m512i]) -> __m512i {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let mut sum = _mm512_setzero_si512();
        for &x in x {
            sum = simd.dot_add::<HOW>(sum, _mm512_set1_epi8(offset as i8), x);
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

/// Adds 16 to the nibbles where `bytes` have one of `bits`.
#[inline(always)]
unsafe fn with_fifth_bits(nibbles: __m512i, bytes: __m512i, bits: [u8; 64]) -> __m512i {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let is_set = _mm512_test_epi8_mask(bytes, vector(bits));
        _mm512_mask_add_epi8(nibbles, is_set, nibbles, _mm512_set1_epi8(16))
    }
}

/// Q4_0, Q5_0 or Q8_0. Each 128 bits of a vector hold half of one of four blocks.
pub(super) struct Simple<const BITS: usize, const HOW: Sums>;

impl<const BITS: usize, const HOW: Sums> Simple<BITS, HOW> {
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

impl<const BITS: usize, const HOW: Sums> RowFormat for Simple<BITS, HOW> {
    type Simd = Avx512;
    const DTYPE: DType = match BITS {
        4 => DType::Q4_0,
        5 => DType::Q5_0,
        _ => DType::Q8_0,
    };
    const BLOCKS: usize = 4;
    /// The first halves, the second halves, the centring and the scales.
    type Arranged = [__m512i; 4];

    #[inline(always)]
    unsafe fn arrange(simd: Avx512, x: &[&Rounded], repeated: usize) -> Self::Arranged {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let halves = halves(values(x[0], x[1]), values(x[2], x[3]));
            let scales =
                _mm512_castps128_ps512(_mm_setr_ps(x[0].scale, x[1].scale, x[2].scale, x[3].scale));
            let lanes: [i32; 16] = from_fn(|lane| lane as i32 / 4);
            let scales =
                _mm512_maskz_permutexvar_ps(0xffff << (4 * repeated), vector(lanes), scales);
            [
                halves[0],
                halves[1],
                centring::<HOW>(simd, 1 << (BITS - 1), &halves),
                _mm512_castps_si512(scales),
            ]
        }
    }

    #[inline(always)]
    unsafe fn add_product(
        simd: Avx512,
        sum: __m512,
        blocks: *const u8,
        x: &Self::Arranged,
    ) -> __m512 {
        // SAFETY: the caller vouches for the instructions and the blocks.
        unsafe {
            let first = if BITS == 5 {
                Self::words::<6, 8, 8>(blocks)
            } else {
                Self::words::<2, 8, 8>(blocks)
            };
            let mut halves = if BITS == 8 {
                let (second, top) = (Self::words::<18, 8, 8>(blocks), _mm512_set1_epi8(i8::MIN));
                [_mm512_xor_si512(first, top), _mm512_xor_si512(second, top)]
            } else {
                let (second, mask) = (_mm512_srli_epi16::<4>(first), _mm512_set1_epi8(15));
                [_mm512_and_si512(first, mask), _mm512_and_si512(second, mask)]
            };
            for i in 0..if BITS == 5 { 2 } else { 0 } {
                let source: [u8; 64] = from_fn(|byte| (2 * i + byte % 16 / 8) as u8);
                let bytes = _mm512_shuffle_epi8(Self::words::<2, 2, 8>(blocks), vector(source));
                halves[i] = with_fifth_bits(halves[i], bytes, from_fn(|byte| 1 << (byte % 8)));
            }
            let dots =
                simd.dot_add::<HOW>(simd.dot_add::<HOW>(x[2], halves[0], x[0]), halves[1], x[1]);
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
pub(super) struct Q6K<const HOW: Sums>;

impl<const HOW: Sums> RowFormat for Q6K<HOW> {
    type Simd = Avx512;
    const DTYPE: DType = DType::Q6_K;
    const BLOCKS: usize = 8;
    /// The values, their centring, then the scales.
    type Arranged = [__m512i; 9];

    #[inline(always)]
    unsafe fn arrange(simd: Avx512, x: &[&Rounded], _: usize) -> Self::Arranged {
        let scales: [f32; 16] = from_fn(|lane| x[lane % 4 * 2 + lane / 8].scale);
        let mut arranged = [vector(scales); 9];
        for i in 0..4 {
            arranged[i] = values(x[2 * i], x[2 * i + 1]);
            // SAFETY: the caller vouches for the instructions.
            arranged[4 + i] = unsafe { centring::<HOW>(simd, 32, &[arranged[i]]) };
        }
        arranged
    }

    #[inline(always)]
    unsafe fn add_product(
        simd: Avx512,
        sum: __m512,
        block: *const u8,
        x: &Self::Arranged,
    ) -> __m512 {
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
                dots[i] = simd.dot_add::<HOW>(x[4 + i], weights, x[i]);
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

/// Q4_K, or with `FIFTH` Q5_K. Each part serves two blocks, and ends as their sums and offsets.
pub(super) struct AffineK<const FIFTH: bool, const HOW: Sums>;

impl<const FIFTH: bool, const HOW: Sums> AffineK<FIFTH, HOW> {
    /// For each word of those four lanes: the number of its block, and whether it is an offset's.
    #[inline(always)]
    fn each_word(value: impl Fn(usize, bool) -> u16) -> __m512i {
        vector(from_fn::<_, 32, _>(|word| value(word / 8 * 2 + word / 2 % 2, word % 8 >= 4)))
    }

    /// The scale or the minimum for each word, from the block's first 16 bytes in each part.
    #[inline(always)]
    unsafe fn scales_and_minimums(head: __m512i) -> __m512i {
        // The last four blocks have a nibble of their own, and borrow two bits from the first four.
        let sources = Self::each_word(|block, is_offset| {
            let first = (4 + 4 * usize::from(is_offset) + block % 4) as u8;
            u16::from_le_bytes(if block < 4 { [first, 0x80] } else { [8 + block as u8, first] })
        });
        let shifts = Self::each_word(|block, is_offset| 4 * u16::from(block >= 4 && is_offset));
        let own = Self::each_word(|block, _| if block < 4 { 63 } else { 15 });
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let words = _mm512_shuffle_epi8(head, sources);
            let (low, high) = (_mm512_srlv_epi16(words, shifts), _mm512_srli_epi16::<10>(words));
            _mm512_ternarylogic_epi32::<0xca>(own, low, high)
        }
    }
}

impl<const FIFTH: bool, const HOW: Sums> RowFormat for AffineK<FIFTH, HOW> {
    type Simd = Avx512;
    const DTYPE: DType = if FIFTH { DType::Q5_K } else { DType::Q4_K };
    const BLOCKS: usize = 8;
    /// The halves of the even blocks and of the odd ones, the negated sums, and the scales.
    type Arranged = [__m512i; 6];

    #[inline(always)]
    unsafe fn arrange(_: Avx512, x: &[&Rounded], _: usize) -> Self::Arranged {
        // SAFETY: the caller vouches for the instructions.
        let ([a, b], [c, d]) = unsafe {
            (
                halves(values(x[0], x[2]), values(x[4], x[6])),
                halves(values(x[1], x[3]), values(x[5], x[7])),
            )
        };
        let sums: [[i32; 2]; 8] =
            from_fn(|block| [-(x[block].sums[0] / x[block].scale).round_ties_even() as i32, 0]);
        let scales: [f32; 16] = from_fn(|lane| x[lane / 4 * 2 + lane % 2].scale);
        [a, b, c, d, vector(sums), vector(scales)]
    }

    #[inline(always)]
    unsafe fn add_product(
        simd: Avx512,
        sum: __m512,
        block: *const u8,
        x: &Self::Arranged,
    ) -> __m512 {
        let start = const { Self::DTYPE.type_size() - 128 };
        // High nibbles stay in place where they cannot saturate, and their sums are shifted instead.
        let in_place = HOW == VNNI && !FIFTH;
        // SAFETY: the caller vouches for the instructions and the block.
        unsafe {
            let bytes = halves(load(block.add(start)), load(block.add(start + 64)));
            let mut dots = [_mm512_setzero_si512(); 2];
            for i in 0..4 {
                let (odd, half) = (i / 2, i % 2);
                let mut weights = if in_place {
                    _mm512_and_si512(bytes[half], _mm512_set1_epi8(15 << (4 * odd)))
                } else {
                    let moved = _mm512_srl_epi16(bytes[half], _mm_cvtsi32_si128(4 * odd as i32));
                    _mm512_and_si512(moved, _mm512_set1_epi8(15))
                };
                if FIFTH {
                    let fifths = load_to_parts(block.add(16 + 16 * half));
                    let bits = from_fn(|byte| 1 << (byte / 16 * 2 + odd));
                    weights = with_fifth_bits(weights, fifths, bits);
                }
                dots[odd] = simd.dot_add::<HOW>(dots[odd], weights, x[i]);
            }
            let odd = if in_place { _mm512_srai_epi32::<4>(dots[1]) } else { dots[1] };
            let pairs = _mm512_madd_epi16(_mm512_packs_epi32(dots[0], odd), _mm512_set1_epi16(1));
            let head = load_to_parts(block);
            let words = Self::scales_and_minimums(head);
            // 16 bits hold 16 products of a nibble and a byte, and only 8 with a fifth bit.
            let terms = if FIFTH {
                let (a, b) = (_mm512_castsi512_ps(pairs), _mm512_castsi512_ps(x[4]));
                let even = _mm512_castps_si512(_mm512_shuffle_ps::<0x88>(a, b));
                let odd = _mm512_castps_si512(_mm512_shuffle_ps::<0xdd>(a, b));
                _mm512_mullo_epi32(_mm512_add_epi32(even, odd), _mm512_srli_epi32::<16>(words))
            } else {
                _mm512_madd_epi16(_mm512_packs_epi32(pairs, x[4]), words)
            };
            let order = _mm256_set1_epi64x(0x0302_0302_0100_0100);
            let factors = _mm512_cvtph_ps(_mm256_shuffle_epi8(_mm512_castsi512_si256(head), order));
            let scales = _mm512_mul_ps(factors, _mm512_castsi512_ps(x[5]));
            _mm512_fmadd_ps(_mm512_cvtepi32_ps(terms), scales, sum)
        }
    }
}
