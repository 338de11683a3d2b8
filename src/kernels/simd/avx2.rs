//! Vectors of 256 bits.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{IntSimd, MAX_LANES, NARROW, Simd, Sums, VNNI, dot_products, intrinsics, opaque};
use crate::kernels::{Feature, Isa};

#[derive(Clone, Copy)]
pub(crate) struct Avx2 {
    vnni: bool,
}

impl Avx2 {
    pub fn new(isa: Isa) -> Option<Self> {
        isa.has(Feature::Avx2).then_some(Self { vnni: isa.has(Feature::AvxVnni) })
    }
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
        unsafe fn stream(to: *mut f32, a: __m256) = _mm256_stream_ps(to, a);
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
    type I = __m256i;

    fn has_vnni(self) -> bool {
        self.vnni
    }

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
            _mm256_sllv_epi32(a, _mm256_set1_epi32(bits));
        fn shift_right(a: __m256i, bits: i32) -> __m256i =
            _mm256_srlv_epi32(a, _mm256_set1_epi32(bits));
        fn shift_right_signed(a: __m256i, bits: i32) -> __m256i =
            _mm256_srav_epi32(a, _mm256_set1_epi32(bits));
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
        fn dot_pairs(unsigned: __m256i, signed: __m256i) -> __m256i =
            _mm256_maddubs_epi16(unsigned, signed);
        fn add_words(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
        fn widen_words(a: __m256i) -> __m256i = _mm256_madd_epi16(a, _mm256_set1_epi16(1));
        fn shuffle_bytes(bytes: __m256i, indices: __m256i) -> __m256i =
            _mm256_shuffle_epi8(bytes, indices);
        fn shift_right_each(a: __m256i, bits: __m256i) -> __m256i = _mm256_srlv_epi32(a, bits);
        fn splat_half(bits: u16) -> __m256 = _mm256_cvtph_ps(_mm_set1_epi16(bits as i16));
    }

    #[inline(always)]
    unsafe fn load_repeated<const BYTES: usize>(self, from: *const u8) -> __m256i {
        // SAFETY: `self` proves the instructions, and the caller vouches for the bytes.
        unsafe {
            match BYTES {
                16 => _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())),
                _ => _mm256_loadu_si256(from.cast()),
            }
        }
    }

    /// Gathers are slower than this on AMD, and on Intel with the microcode against Downfall.
    #[inline(always)]
    fn look_up_words<const N: usize>(self, table: &[u16; N], indices: __m256i) -> __m256i {
        let indices = self.and(indices, self.splat_int((N as i32 - 1) * 0x0001_0001));
        // SAFETY: `self` proves the instructions, and the indices are below `N`.
        unsafe {
            // Loads are cheaper than moves out of a vector, which the compiler would choose.
            let (stored, mut halves) = ([indices], [_mm_setzero_si128(); 2]);
            for (half, to) in halves.iter_mut().enumerate() {
                let index = |at| stored.as_ptr().cast::<u16>().add(8 * half + at).read_volatile();
                let entry = |at| *table.get_unchecked(usize::from(index(at))) as i16;
                let [a, b, c, d] = [entry(0), entry(1), entry(2), entry(3)];
                *to = _mm_setr_epi16(a, b, c, d, entry(4), entry(5), entry(6), entry(7));
            }
            bytemuck::cast(halves)
        }
    }

    dot_products!(__m256i, ymm_reg, "avx2", "{{vex}} ");
}
