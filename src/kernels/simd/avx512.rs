//! Vectors of 512 bits.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{IntSimd, MAX_LANES, NARROW, Simd, Sums, VNNI, dot_products, intrinsics, opaque};
use crate::kernels::{Feature, Isa};

#[derive(Clone, Copy)]
pub(crate) struct Avx512 {
    vnni: bool,
}

impl Avx512 {
    pub fn new(isa: Isa) -> Option<Self> {
        isa.has(Feature::Avx512).then_some(Self { vnni: isa.has(Feature::Avx512Vnni) })
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    type F = __m512;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { avx512(body) }
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        unsafe fn load_f16(from: *const f16) -> __m512 =
            _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        unsafe fn load_bf16(from: *const bf16) -> __m512 = _mm512_castsi512_ps(
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
        unsafe fn store(to: *mut f32, a: __m512) = _mm512_storeu_ps(to, a);
        unsafe fn stream(to: *mut f32, a: __m512) = _mm512_stream_ps(to, a);
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn if_less(a: __m512, b: __m512, yes: __m512, no: __m512) -> __m512 =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), no, yes);
        fn low_bits_as_exponent(a: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));

        fn sums(v: [__m512; 4]) -> [f32; 4] = {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
            let all =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let all = _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        };

        fn transpose(rows: &mut [__m512; MAX_LANES]) = {
            for four in [0, 4, 8, 12] {
                let [a, b, c, d] = [rows[four], rows[four + 1], rows[four + 2], rows[four + 3]];
                let (ab, cd) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
                rows[four] = _mm512_shuffle_ps::<0x44>(ab, cd);
                rows[four + 1] = _mm512_shuffle_ps::<0xee>(ab, cd);
                let (ab, cd) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
                rows[four + 2] = _mm512_shuffle_ps::<0x44>(ab, cd);
                rows[four + 3] = _mm512_shuffle_ps::<0xee>(ab, cd);
            }
            for row in 0..4 {
                let [a, b, c, d] = [rows[row], rows[row + 4], rows[row + 8], rows[row + 12]];
                let (ab, cd) = (_mm512_shuffle_f32x4::<0x44>(a, b), _mm512_shuffle_f32x4::<0x44>(c, d));
                rows[row] = _mm512_shuffle_f32x4::<0x88>(ab, cd);
                rows[row + 4] = _mm512_shuffle_f32x4::<0xdd>(ab, cd);
                let (ab, cd) = (_mm512_shuffle_f32x4::<0xee>(a, b), _mm512_shuffle_f32x4::<0xee>(c, d));
                rows[row + 8] = _mm512_shuffle_f32x4::<0x88>(ab, cd);
                rows[row + 12] = _mm512_shuffle_f32x4::<0xdd>(ab, cd);
            }
        };
    }
}

impl IntSimd for Avx512 {
    type I = __m512i;

    fn has_vnni(self) -> bool {
        self.vnni
    }

    fn as_avx512(self) -> Option<Self> {
        Some(self)
    }

    intrinsics! {
        unsafe fn load_columns(from: *const u8, step: usize) -> [__m512i; 4] = {
            let mut rows = [_mm512_setzero_si512(); 4];
            let mut next = opaque(from);
            for four in &mut rows {
                let (low, high) = (next, opaque(next.add(8 * step)));
                next = opaque(next.add(step));
                let low = _mm256_loadu2_m128i(low.add(4 * step).cast(), low.cast());
                let high = _mm256_loadu2_m128i(high.add(4 * step).cast(), high.cast());
                *four = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);
            }
            let [a, b, c, d] = rows;
            let (ab, cd) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
            let (first, second) = (_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
            let (ab, cd) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
            [first, second, _mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd)]
        };
        unsafe fn store_words(to: *mut i16, a: __m512i) =
            _mm256_storeu_si256(to.cast(), _mm512_cvtsepi32_epi16(a));
        unsafe fn store_bytes(to: *mut i8, a: __m512i) =
            _mm_storeu_si128(to.cast(), _mm512_cvtsepi32_epi8(a));
    }

    intrinsics! {
        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn with_bits(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn mul_int(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn shift_left(a: __m512i, bits: i32) -> __m512i =
            _mm512_sllv_epi32(a, _mm512_set1_epi32(bits));
        fn shift_right(a: __m512i, bits: i32) -> __m512i =
            _mm512_srlv_epi32(a, _mm512_set1_epi32(bits));
        fn shift_right_signed(a: __m512i, bits: i32) -> __m512i =
            _mm512_srav_epi32(a, _mm512_set1_epi32(bits));
        fn float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn round(a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
        fn float_of_half(a: __m512i) -> __m512 = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a));
        fn magnitude(values: &[f32; 32]) -> f32 = {
            // Magnitudes order as their bits do, and NaN comes last.
            let [a, b] = bytemuck::cast::<_, [[i32; 16]; 2]>(*values);
            let (a, b) = (_mm512_loadu_epi32(a.as_ptr()), _mm512_loadu_epi32(b.as_ptr()));
            let unsigned = _mm512_set1_epi32(i32::MAX);
            let top = _mm512_max_epi32(_mm512_and_si512(a, unsigned), _mm512_and_si512(b, unsigned));
            f32::from_bits(_mm512_reduce_max_epi32(top) as u32)
        };
        fn dot_pairs(unsigned: __m512i, signed: __m512i) -> __m512i =
            _mm512_maddubs_epi16(unsigned, signed);
        fn add_words(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi16(a, b);
        fn widen_words(a: __m512i) -> __m512i = _mm512_madd_epi16(a, _mm512_set1_epi16(1));
        fn shuffle_bytes(bytes: __m512i, indices: __m512i) -> __m512i =
            _mm512_shuffle_epi8(bytes, indices);
        fn shift_right_each(a: __m512i, bits: __m512i) -> __m512i = _mm512_srlv_epi32(a, bits);
        fn splat_half(bits: u16) -> __m512 = _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16));
    }

    #[inline(always)]
    unsafe fn load_repeated<const BYTES: usize>(self, from: *const u8) -> __m512i {
        // SAFETY: `self` proves the instructions, and the caller vouches for the bytes.
        unsafe {
            match BYTES {
                16 => _mm512_broadcast_i32x4(_mm_loadu_si128(from.cast())),
                _ => _mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast())),
            }
        }
    }

    /// Looks in each 64 entries, and lets the higher bits choose among the answers.
    #[inline(always)]
    fn look_up_words<const N: usize>(self, table: &[u16; N], indices: __m512i) -> __m512i {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let mut found = indices;
            let is_odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
            let upper = _mm512_and_si512(indices, _mm512_set1_epi16(N as i16 - 128));
            for (number, entries) in table.as_chunks::<128>().0.iter().enumerate() {
                let [a, b, c, d] = entries.as_ptr().cast::<[__m512i; 4]>().read_unaligned();
                let even = _mm512_permutex2var_epi16(a, indices, b);
                let odd = _mm512_permutex2var_epi16(c, indices, d);
                let either = _mm512_mask_blend_epi16(is_odd, even, odd);
                let is_here =
                    _mm512_cmpeq_epi16_mask(upper, _mm512_set1_epi16(128 * number as i16));
                found = if number == 0 {
                    either
                } else {
                    _mm512_mask_blend_epi16(is_here, found, either)
                };
            }
            found
        }
    }

    dot_products!(__m512i, zmm_reg, "avx512f,avx512bw", "");
}
