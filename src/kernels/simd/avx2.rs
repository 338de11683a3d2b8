//! Vectors of 256 bits.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{IntSimd, MAX_LANES, Simd, intrinsics, opaque};
use crate::kernels::{Isa, Level};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn new(isa: Isa) -> Option<Self> {
        (isa.level() >= Level::Avx2).then_some(Self(()))
    }
}

/// Defines functions that add the products of `a` and `b` to `sums`. LLVM may not reorder these,
/// as it does intrinsics until a tile no longer fits the 16 registers.
macro_rules! in_order {
    ($($name:ident($vector:ty) = $($line:literal),+;)*) => {$(
        #[inline]
        #[target_feature(enable = "avx2,fma")]
        fn $name(mut sums: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: the instructions are enabled, and touch only these registers.
            unsafe {
                std::arch::asm!(
                    $($line,)+
                    sums = inout(ymm_reg) sums, a = in(ymm_reg) a, b = in(ymm_reg) b,
                    spare = out(ymm_reg) _,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    )*};
}

in_order! {
    add_bytes(__m256i) = "vpmaddubsw {spare}, {a}, {b}", "vpaddw {sums}, {sums}, {spare}";
    add_words(__m256i) = "vpmaddwd {spare}, {a}, {b}", "vpaddd {sums}, {sums}, {spare}";
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn add_floats(mut sums: __m256, a: __m256, b: __m256) -> __m256 {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "vfmadd231ps {}, {}, {}",
            inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b,
            options(nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    type F = __m256;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { avx2(body) }
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        unsafe fn load_f16(from: *const f16) -> __m256 =
            _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        unsafe fn load_bf16(from: *const bf16) -> __m256 = _mm256_castsi256_ps(
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))));
        unsafe fn store(to: *mut f32, a: __m256) = _mm256_storeu_ps(to, a);
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn fma(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn fma_in_order(a: __m256, b: __m256, c: __m256) -> __m256 = add_floats(c, a, b);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn if_less(a: __m256, b: __m256, yes: __m256, no: __m256) -> __m256 =
            _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        fn low_bits_as_exponent(a: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));

        fn sums(v: [__m256; 4]) -> [f32; 4] = {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1]));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3]));
            let all =
                _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        };

        fn transpose(rows: &mut [__m256; MAX_LANES]) = {
            for four in [0, 4] {
                let [a, b, c, d] = [rows[four], rows[four + 1], rows[four + 2], rows[four + 3]];
                let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                rows[four] = _mm256_shuffle_ps::<0x44>(ab, cd);
                rows[four + 1] = _mm256_shuffle_ps::<0xee>(ab, cd);
                let (ab, cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                rows[four + 2] = _mm256_shuffle_ps::<0x44>(ab, cd);
                rows[four + 3] = _mm256_shuffle_ps::<0xee>(ab, cd);
            }
            for row in 0..4 {
                let (top, bottom) = (rows[row], rows[row + 4]);
                rows[row] = _mm256_permute2f128_ps::<0x20>(top, bottom);
                rows[row + 4] = _mm256_permute2f128_ps::<0x31>(top, bottom);
            }
        };
    }
}

impl IntSimd for Avx2 {
    const WIDE_SUMS: bool = false;
    type I = __m256i;

    fn as_avx2(self) -> Option<Self> {
        Some(self)
    }

    intrinsics! {
        unsafe fn load_columns(from: *const u8, step: usize) -> [__m256i; 4] = {
            let mut rows = [_mm256_setzero_si256(); 4];
            let mut next = opaque(from);
            for pair in &mut rows {
                let low = next;
                next = opaque(next.add(step));
                *pair = _mm256_loadu2_m128i(low.add(4 * step).cast(), low.cast());
            }
            let [a, b, c, d] = rows;
            let (ab, cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
            let (first, second) = (_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
            let (ab, cd) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
            [first, second, _mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd)]
        };
        unsafe fn store_words(to: *mut i16, a: __m256i) = _mm_storeu_si128(
            to.cast(), _mm_packs_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a)));
        unsafe fn store_bytes(to: *mut i8, a: __m256i) = {
            let words = _mm_packs_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            _mm_storel_epi64(to.cast(), _mm_packs_epi16(words, words))
        };
    }

    intrinsics! {
        fn splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn bits(a: __m256) -> __m256i = _mm256_castps_si256(a);
        fn with_bits(a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn mul_int(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        fn shift_left(a: __m256i, bits: i32) -> __m256i =
            _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits));
        fn shift_right(a: __m256i, bits: i32) -> __m256i =
            _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits));
        fn shift_right_signed(a: __m256i, bits: i32) -> __m256i =
            _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits));
        fn float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn round(a: __m256) -> __m256i = _mm256_cvtps_epi32(a);
        fn float_of_half(a: __m256i) -> __m256 = {
            let halves = _mm256_shuffle_epi8(a, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(halves)))
        };
        fn magnitude(values: &[f32; 32]) -> f32 = {
            // Magnitudes order as their bits do, and NaN comes last.
            let mut top = _mm256_setzero_si256();
            for bits in bytemuck::cast::<_, [__m256i; 4]>(*values) {
                top = _mm256_max_epi32(top, _mm256_and_si256(bits, _mm256_set1_epi32(i32::MAX)));
            }
            let top = _mm_max_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256::<1>(top));
            let top = _mm_max_epi32(top, _mm_shuffle_epi32::<0x4e>(top));
            _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(top, _mm_shuffle_epi32::<0xb1>(top))))
        };
        fn dot_add(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i =
            add_bytes(sums, unsigned, signed);
        fn dot_add_words(sums: __m256i, a: __m256i, b: __m256i) -> __m256i = add_words(sums, a, b);
        fn dot_total(sums: __m256i, factor: i16) -> __m256i =
            _mm256_madd_epi16(sums, _mm256_set1_epi16(factor));
    }
}
