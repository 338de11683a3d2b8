//! The formats in vectors of 256 bits, whose two parts of 128 are written `[low | high]`.

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::cast;

use super::{Rounded, RowFormat};
use crate::DType;
use crate::kernels::simd::Avx2;

/// Defines helpers whose callers vouch for the instructions, and for the bytes that are read.
macro_rules! helpers {
    ($($(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        unsafe fn $name($($arg: $type),*) -> $result {
            // SAFETY: the caller's promise.
            unsafe { $body }
        }
    )*};
}

helpers! {
    fn load(from: *const u8) -> __m256i = _mm256_loadu_si256(from.cast());
    /// `[from | from + step]`.
    fn load_parts(from: *const u8, step: usize) -> __m256i =
        _mm256_loadu2_m128i(from.add(step).cast(), from.cast());
    fn mask(bytes: __m256i, bits: u8) -> __m256i =
        _mm256_and_si256(bytes, _mm256_set1_epi8(bits as i8));
    /// The low or the high nibbles.
    fn nibbles(bytes: __m256i, high: bool) -> __m256i =
        mask(if high { _mm256_srli_epi16::<4>(bytes) } else { bytes }, 15);
    /// Moves bit `from` of each byte, and those above it, to bit 4.
    fn to_bit_four(bytes: __m256i, from: usize) -> __m256i = match from as i32 {
        from @ ..4 => _mm256_sll_epi16(bytes, _mm_cvtsi32_si128(4 - from)),
        from => _mm256_srl_epi16(bytes, _mm_cvtsi32_si128(from - 4)),
    };
    /// 16-bit sums of four products each.
    fn dots(weights: [__m256i; 2], x: &[__m256i]) -> __m256i = _mm256_add_epi16(
        _mm256_maddubs_epi16(weights[0], x[0]),
        _mm256_maddubs_epi16(weights[1], x[1]),
    );
    /// Halves the 16-bit sums of each part, into `[a, b | a, b]`.
    fn fold(a: __m256i, b: __m256i) -> __m256i =
        _mm256_add_epi16(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    /// The even lanes of each part, as `[a, b | a, b]`, and likewise the odd ones.
    fn unzip(a: __m256i, b: __m256i) -> [__m256i; 2] = {
        let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
        cast([_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b)])
    };
    fn widen(sums: __m256i) -> __m256i = _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
    /// `sum + dots * scales * x_scales`.
    fn add_scaled(sum: __m256, dots: __m256i, scales: __m256, x_scales: __m256i) -> __m256 = {
        let scales = _mm256_mul_ps(scales, _mm256_castsi256_ps(x_scales));
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scales, sum)
    };
    /// The scales of four blocks of `size` bytes. Lane `i` has that of block `owners[i]`.
    fn four_scales(blocks: *const u8, size: usize, owners: [usize; 8]) -> __m256 = {
        // Each load has its block's scale in the word of the same number.
        let mut words = [_mm_setzero_si128(); 4];
        for i in 0..4 {
            words[i] = _mm_loadu_si128(blocks.add(i * (size - 2)).cast());
        }
        let [a, b, c, d] = words;
        let all = _mm_blend_epi32::<2>(_mm_blend_epi16::<2>(a, b), _mm_blend_epi16::<8>(c, d));
        let order = owners.map(|owner| [2 * owner as u8, 2 * owner as u8 + 1]);
        _mm256_cvtph_ps(_mm_shuffle_epi8(all, cast(order)))
    };
}

/// `[a | b]` for the first halves of two blocks, then for their second halves.
#[inline(always)]
fn halves(a: &Rounded, b: &Rounded) -> [__m256i; 2] {
    let [a, b]: [[__m128i; 2]; 2] = [cast(a.values), cast(b.values)];
    [cast([a[0], b[0]]), cast([a[1], b[1]])]
}

/// Lane `i` has the scale of block `owners[i]`, or 0 for one of the first `repeated`.
#[inline(always)]
fn x_scales(x: &[&Rounded], owners: [usize; 8], repeated: usize) -> __m256i {
    cast(owners.map(|owner| if owner < repeated { 0.0 } else { x[owner].scale }))
}

pub(super) struct Q8_0;

impl Q8_0 {
    /// The block of each lane.
    const OWNERS: [usize; 8] = [0, 1, 2, 3, 0, 1, 2, 3];
}

impl RowFormat for Q8_0 {
    type Simd = Avx2;
    const DTYPE: DType = DType::Q8_0;
    const BLOCKS: usize = 4;
    /// The values, then the scales.
    type Arranged = [__m256i; 5];

    #[inline(always)]
    unsafe fn arrange(_: Avx2, x: &[&Rounded], repeated: usize) -> Self::Arranged {
        from_fn(|i| if i < 4 { cast(x[i].values) } else { x_scales(x, Self::OWNERS, repeated) })
    }

    #[inline(always)]
    unsafe fn add_product(_: Avx2, sum: __m256, blocks: *const u8, x: &Self::Arranged) -> __m256 {
        // SAFETY: the caller vouches for the instructions and the blocks.
        unsafe {
            let mut sums = [_mm256_setzero_si256(); 4];
            for i in 0..4 {
                let weights = load(blocks.add(34 * i + 2));
                let signed = _mm256_sign_epi8(x[i], weights);
                sums[i] = widen(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), signed));
            }
            let ([a, b], [c, d]) = (unzip(sums[0], sums[1]), unzip(sums[2], sums[3]));
            let [even, odd] = unzip(_mm256_add_epi32(a, b), _mm256_add_epi32(c, d));
            let scales = four_scales(blocks, 34, Self::OWNERS);
            add_scaled(sum, _mm256_add_epi32(even, odd), scales, x[4])
        }
    }
}

/// Q4_0, or with `FIFTH` Q5_0. Each part of a vector holds half of a block.
pub(super) struct Nibbles<const FIFTH: bool>;

impl<const FIFTH: bool> Nibbles<FIFTH> {
    /// The block of each lane.
    const OWNERS: [usize; 8] = [0, 0, 2, 2, 1, 1, 3, 3];
}

impl<const FIFTH: bool> RowFormat for Nibbles<FIFTH> {
    type Simd = Avx2;
    const DTYPE: DType = if FIFTH { DType::Q5_0 } else { DType::Q4_0 };
    const BLOCKS: usize = 4;
    /// The halves of blocks `[0 | 1]` and `[2 | 3]`, the sums for weights of zero, and the scales.
    type Arranged = [__m256i; 6];

    #[inline(always)]
    unsafe fn arrange(_: Avx2, x: &[&Rounded], repeated: usize) -> Self::Arranged {
        let (first, second) = (halves(x[0], x[1]), halves(x[2], x[3]));
        // SAFETY: the caller vouches for the instructions.
        let sums = unsafe {
            let zero = [_mm256_set1_epi8(if FIFTH { 16 } else { 8 }); 2];
            fold(dots(zero, &first), dots(zero, &second))
        };
        [first[0], first[1], second[0], second[1], sums, x_scales(x, Self::OWNERS, repeated)]
    }

    #[inline(always)]
    unsafe fn add_product(_: Avx2, sum: __m256, blocks: *const u8, x: &Self::Arranged) -> __m256 {
        let size = const { Self::DTYPE.type_size() };
        // SAFETY: the caller vouches for the instructions and the blocks.
        unsafe {
            let mut sums = [_mm256_setzero_si256(); 2];
            for pair in 0..2 {
                let start = blocks.add(2 * pair * size);
                let bytes = load_parts(start.add(size - 16), size);
                let mut weights = [nibbles(bytes, false), nibbles(bytes, true)];
                for i in 0..if FIFTH { 2 } else { 0 } {
                    let source: [u8; 32] = from_fn(|byte| (2 + 2 * i + byte % 16 / 8) as u8);
                    let bit: __m256i = cast(from_fn::<u8, 32, _>(|byte| 1 << (byte % 8)));
                    let spread = _mm256_shuffle_epi8(load_parts(start, size), cast(source));
                    let is_set = _mm256_cmpeq_epi8(_mm256_and_si256(spread, bit), bit);
                    weights[i] = _mm256_or_si256(weights[i], mask(is_set, 0x10));
                }
                sums[pair] = dots(weights, &x[2 * pair..]);
            }
            let dots = widen(_mm256_sub_epi16(fold(sums[0], sums[1]), x[4]));
            add_scaled(sum, dots, four_scales(blocks, size, Self::OWNERS), x[5])
        }
    }
}

/// Q4_K, or with `FIFTH` Q5_K. The sums of its eight blocks are folded into a lane each.
pub(super) struct AffineK<const FIFTH: bool>;

impl<const FIFTH: bool> AffineK<FIFTH> {
    /// The block of each lane.
    const OWNERS: [usize; 8] = [0, 1, 4, 5, 2, 3, 6, 7];

    /// The eight scales and the eight minimums as bytes, in both parts.
    #[inline(always)]
    unsafe fn scales_and_minimums(block: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the instructions and the block.
        unsafe {
            let head = _mm256_broadcastsi128_si256(_mm_loadu_si128(block.cast()));
            let low = _mm256_shuffle_epi32::<0b11_10_11_01>(head);
            let low = _mm256_srlv_epi32(low, cast([[0, 0, 0, 4]; 2]));
            let high = _mm256_srli_epi32::<2>(_mm256_shuffle_epi32::<0b10_10_01_01>(head));
            _mm256_or_si256(
                _mm256_and_si256(low, cast([[[63u8; 4], [15; 4]]; 4])),
                _mm256_and_si256(high, cast([[[0u8; 4], [0x30; 4]]; 4])),
            )
        }
    }
}

impl<const FIFTH: bool> RowFormat for AffineK<FIFTH> {
    type Simd = Avx2;
    const DTYPE: DType = if FIFTH { DType::Q5_K } else { DType::Q4_K };
    const BLOCKS: usize = 8;
    /// The halves of blocks `[0 | 2]`, `[1 | 3]`, `[4 | 6]` and `[5 | 7]`, the scales and the sums.
    type Arranged = [__m256i; 10];

    #[inline(always)]
    unsafe fn arrange(_: Avx2, x: &[&Rounded], _: usize) -> Self::Arranged {
        let mut arranged = [x_scales(x, Self::OWNERS, 0); 10];
        for (i, first) in [0, 1, 4, 5].into_iter().enumerate() {
            [arranged[2 * i], arranged[2 * i + 1]] = halves(x[first], x[first + 2]);
        }
        arranged[9] = cast(Self::OWNERS.map(|owner| x[owner].sums[0]));
        arranged
    }

    #[inline(always)]
    unsafe fn add_product(_: Avx2, sum: __m256, block: *const u8, x: &Self::Arranged) -> __m256 {
        // As an index of a shuffle, this gives 0.
        const NONE: u8 = 0x80;
        let start = const { Self::DTYPE.type_size() - 128 };
        // SAFETY: the caller vouches for the instructions and the block.
        unsafe {
            let mut sums = [_mm256_setzero_si256(); 4];
            for i in 0..4 {
                let mut weights = [sums[i]; 2];
                for half in 0..2 {
                    let bytes = load_parts(block.add(start + i / 2 * 64 + 16 * half), 32);
                    weights[half] = nibbles(bytes, i % 2 == 1);
                    if FIFTH {
                        let fifths = load_parts(block.add(16 + 16 * half), 0);
                        let fifths = _mm256_srlv_epi32(fifths, cast([[0; 4], [2; 4]]));
                        let fifth = mask(to_bit_four(fifths, i / 2 * 4 + i % 2), 0x10);
                        weights[half] = _mm256_or_si256(weights[half], fifth);
                    }
                }
                sums[i] = dots(weights, &x[2 * i..]);
            }
            let mut folded = [fold(sums[0], sums[1]), fold(sums[2], sums[3])];
            if FIFTH {
                // 16 bits hold 16 products of a nibble and a byte, and only 8 with a fifth bit.
                folded = [widen(folded[0]), widen(folded[1])];
            }
            let [even, odd] = unzip(folded[0], folded[1]);

            let (bytes, owners) =
                (Self::scales_and_minimums(block), Self::OWNERS.map(|at| at as u8));
            let dots = if FIFTH {
                let scales =
                    _mm256_shuffle_epi8(bytes, cast(owners.map(|at| [at, NONE, NONE, NONE])));
                _mm256_mullo_epi32(_mm256_add_epi32(even, odd), scales)
            } else {
                let scales =
                    _mm256_shuffle_epi8(bytes, cast(owners.map(|at| [at, NONE, at, NONE])));
                _mm256_madd_epi16(_mm256_add_epi16(even, odd), scales)
            };
            let minimums =
                _mm256_shuffle_epi8(bytes, cast(owners.map(|at| [8 + at, NONE, NONE, NONE])));
            let factors = _mm256_cvtph_ps(_mm_set1_epi32(block.cast::<i32>().read_unaligned()));
            let offsets = _mm256_mul_ps(_mm256_cvtepi32_ps(minimums), _mm256_castsi256_ps(x[9]));
            let sum = _mm256_fnmadd_ps(offsets, _mm256_movehdup_ps(factors), sum);
            add_scaled(sum, dots, _mm256_moveldup_ps(factors), x[8])
        }
    }
}

/// Each part of a vector holds the 16 weights of one scale.
pub(super) struct Q6K;

impl RowFormat for Q6K {
    type Simd = Avx2;
    const DTYPE: DType = DType::Q6_K;
    const BLOCKS: usize = 8;
    /// For each two blocks: their values, the sums for weights of zero, and the scales.
    type Arranged = [[__m256i; 4]; 4];

    #[inline(always)]
    unsafe fn arrange(_: Avx2, x: &[&Rounded], _: usize) -> Self::Arranged {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let zero = _mm256_set1_epi8(32);
            let mut arranged = [[zero; 4]; 4];
            for pair in 0..4 {
                let x = &x[2 * pair..];
                let (a, b) = (cast(x[0].values), cast(x[1].values));
                let sums = fold(_mm256_maddubs_epi16(zero, a), _mm256_maddubs_epi16(zero, b));
                arranged[pair] = [a, b, sums, x_scales(x, [0, 0, 1, 1, 0, 0, 1, 1], 0)];
            }
            arranged
        }
    }

    #[inline(always)]
    unsafe fn add_product(_: Avx2, sum: __m256, block: *const u8, x: &Self::Arranged) -> __m256 {
        // SAFETY: the caller vouches for the instructions and the block's 210 bytes.
        unsafe {
            let even_then_odd: [u8; 16] = from_fn(|at| (at % 8 * 2 + at / 8) as u8);
            let scales =
                _mm_shuffle_epi8(_mm_loadu_si128(block.add(192).cast()), cast(even_then_odd));
            let (scales, mut total) = (_mm256_cvtepi8_epi16(scales), _mm256_setzero_ps());
            for pair in 0..4 {
                let (half, upper, x) = (pair / 2, pair % 2, &x[pair]);
                let mut sums = [x[0], x[1]];
                for i in 0..2 {
                    let low = nibbles(load(block.add(64 * half + 32 * i)), upper == 1);
                    let high = to_bit_four(load(block.add(128 + 32 * half)), 4 * upper + 2 * i);
                    sums[i] = _mm256_maddubs_epi16(_mm256_or_si256(low, mask(high, 0x30)), x[i]);
                }
                let order: [u8; 32] = from_fn(|at| (4 * pair + at % 16 / 8 * 2 + at % 2) as u8);
                let sums = _mm256_sub_epi16(fold(sums[0], sums[1]), x[2]);
                let dots = _mm256_madd_epi16(sums, _mm256_shuffle_epi8(scales, cast(order)));
                total = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), _mm256_castsi256_ps(x[3]), total);
            }
            let factor = _mm_set1_epi16(block.add(208).cast::<i16>().read_unaligned());
            _mm256_fmadd_ps(total, _mm256_cvtph_ps(factor), sum)
        }
    }
}
