//! Arm's vectors of 128 bits.
//!
//! What Rust has no stable intrinsic for is assembly. That also lets the kernels with and without
//! `dotprod` and `i8mm` share all that is compiled around those instructions.

use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::{IntSimd, MAX_LANES, NARROW, Simd, Sums, VNNI, intrinsics};
use crate::kernels::{Feature, Isa};

#[derive(Clone, Copy)]
pub(crate) struct Neon {
    dotprod: bool,
    i8mm: bool,
}

/// Adds to `$sums` with an instruction of an extension, whose last operand is written `$last`.
macro_rules! accumulate {
    ($extension:literal, $name:literal, $last:literal, $sums:ident, $a:ident, $b:ident $(, $lane:ident)?) => {
        asm!(
            concat!(".arch_extension ", $extension),
            concat!($name, " {0:v}.4s, {1:v}.16b, {2:v}.", $last),
            inout(vreg) $sums, in(vreg) $a, in(vreg) $b, $(const $lane,)?
            options(pure, nomem, nostack, preserves_flags),
        )
    };
}

impl Neon {
    pub fn new(isa: Isa) -> Option<Self> {
        let (dotprod, i8mm) = (isa.has(Feature::Dotprod), isa.has(Feature::I8mm));
        isa.has(Feature::Neon).then_some(Self { dotprod, i8mm })
    }

    pub fn has_dotprod(self) -> bool {
        self.dotprod
    }

    pub fn has_i8mm(self) -> bool {
        self.i8mm
    }

    /// Adds the products of each lane's signed bytes to `sums`. No byte of `b` may be -128.
    ///
    /// # Safety
    /// `DOTPROD` needs [`has_dotprod`](Self::has_dotprod).
    #[inline(always)]
    pub unsafe fn dot<const DOTPROD: bool>(
        self,
        mut sums: int32x4_t,
        a: int32x4_t,
        b: int32x4_t,
    ) -> int32x4_t {
        // SAFETY: the caller vouches for the instruction, which touches only these registers.
        unsafe {
            if DOTPROD {
                accumulate!("dotprod", "sdot", "16b", sums, a, b);
                return sums;
            }
            let (a, b) = (vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b));
            let low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
            vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(a, b)))
        }
    }

    /// [`dot`](Self::dot) with one lane of `b` for all of `a`.
    ///
    /// # Safety
    /// As for `dot`.
    #[inline(always)]
    pub unsafe fn dot_by_lane<const DOTPROD: bool, const LANE: i32>(
        self,
        mut sums: int32x4_t,
        a: int32x4_t,
        b: int32x4_t,
    ) -> int32x4_t {
        // SAFETY: the caller vouches for the instruction, which touches only these registers.
        unsafe {
            if !DOTPROD {
                return self.dot::<false>(sums, a, vdupq_laneq_s32::<LANE>(b));
            }
            accumulate!("dotprod", "sdot", "4b[{3}]", sums, a, b, LANE);
        }
        sums
    }

    /// Adds `a @ b.T` to the 2 x 2 `sums`, where `a` and `b` are two rows of eight signed bytes.
    ///
    /// # Safety
    /// It needs [`has_i8mm`](Self::has_i8mm).
    #[inline(always)]
    pub unsafe fn matrix_product(
        self,
        mut sums: int32x4_t,
        a: int32x4_t,
        b: int32x4_t,
    ) -> int32x4_t {
        // SAFETY: the caller vouches for the instruction, which touches only these registers.
        unsafe { accumulate!("i8mm", "smmla", "16b", sums, a, b) };
        sums
    }

    /// The first halves of `a` and `b`, and their second halves.
    #[inline(always)]
    pub fn pair_halves(self, a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            let (a, b) = (vreinterpretq_s64_s32(a), vreinterpretq_s64_s32(b));
            [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
        }
    }

    /// The four F16 that have these bits.
    #[inline(always)]
    pub fn widen_halves(self, bits: uint16x4_t) -> float32x4_t {
        let floats;
        // SAFETY: the instruction is part of NEON, and touches only these registers.
        unsafe {
            asm!(
                "fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) bits,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        floats
    }

    #[inline(always)]
    fn transposed(self, [a, b, c, d]: [int32x4_t; 4]) -> [int32x4_t; 4] {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            let [first, third] = self.pair_halves(vtrn1q_s32(a, b), vtrn1q_s32(c, d));
            let [second, fourth] = self.pair_halves(vtrn2q_s32(a, b), vtrn2q_s32(c, d));
            [first, second, third, fourth]
        }
    }

    /// The products of unsigned and signed bytes in 16 bits: of the even ones, and of the odd ones.
    #[inline(always)]
    fn mixed_products(self, unsigned: int32x4_t, signed: int32x4_t) -> [int16x8_t; 2] {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            let (a, b) = (vreinterpretq_u16_s32(unsigned), vreinterpretq_s16_s32(signed));
            let even = vreinterpretq_s16_u16(vandq_u16(a, vdupq_n_u16(0xff)));
            let odd = vreinterpretq_s16_u16(vshrq_n_u16::<8>(a));
            [
                vmulq_s16(even, vshrq_n_s16::<8>(vshlq_n_s16::<8>(b))),
                vmulq_s16(odd, vshrq_n_s16::<8>(b)),
            ]
        }
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const ROOMY: bool = true;
    type F = float32x4_t;

    #[inline(never)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> float32x4_t = from.cast::<float32x4_t>().read_unaligned();
        unsafe fn load_bf16(from: *const bf16) -> float32x4_t =
            vreinterpretq_f32_u32(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned()));
        unsafe fn store(to: *mut f32, a: float32x4_t) = to.cast::<float32x4_t>().write_unaligned(a);
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> float32x4_t {
        // SAFETY: the caller vouches for the pointer.
        self.widen_halves(unsafe { from.cast::<uint16x4_t>().read_unaligned() })
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn fma(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vbslq_f32(vcgtq_f32(a, b), a, b);
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vbslq_f32(vcltq_f32(a, b), a, b);
        fn if_less(a: float32x4_t, b: float32x4_t, yes: float32x4_t, no: float32x4_t) -> float32x4_t =
            vbslq_f32(vcltq_f32(a, b), yes, no);
        fn low_bits_as_exponent(a: float32x4_t) -> float32x4_t =
            vreinterpretq_f32_s32(vshlq_n_s32::<23>(vreinterpretq_s32_f32(a)));
        fn sums(v: [float32x4_t; 4]) -> [f32; 4] =
            bytemuck::cast(vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
    }

    /// The compiler would load the factor to all lanes, which takes a turn of a vector unit.
    #[inline(always)]
    fn fma_scalar(self, a: f32, b: float32x4_t, mut c: float32x4_t) -> float32x4_t {
        // SAFETY: the instruction is part of NEON, and touches only these registers.
        unsafe {
            asm!(
                "fmla {0:v}.4s, {1:v}.4s, {2:v}.s[0]", inout(vreg) c, in(vreg) b, in(vreg) a,
                options(nomem, nostack, preserves_flags),
            );
        }
        c
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [float32x4_t; MAX_LANES]) {
        let square = bytemuck::cast([rows[0], rows[1], rows[2], rows[3]]);
        rows[..4].copy_from_slice(bytemuck::cast_slice(&self.transposed(square)));
    }
}

impl IntSimd for Neon {
    const IS_NEON: bool = true;
    type I = int32x4_t;

    /// Without `dotprod` it takes several instructions, but the sums have 32 bits all the same.
    fn has_vnni(self) -> bool {
        true
    }

    fn as_neon(self) -> Option<Self> {
        Some(self)
    }

    #[inline(always)]
    unsafe fn load_columns(self, from: *const u8, step: usize) -> [int32x4_t; 4] {
        // SAFETY: the caller vouches for 16 bytes of each row.
        let row = |row: usize| unsafe { from.add(row * step).cast::<int32x4_t>().read_unaligned() };
        self.transposed([row(0), row(1), row(2), row(3)])
    }

    #[inline(always)]
    unsafe fn load_repeated<const BYTES: usize>(self, from: *const u8) -> int32x4_t {
        const { assert!(BYTES == 16) };
        // SAFETY: the caller vouches for the bytes.
        unsafe { from.cast::<int32x4_t>().read_unaligned() }
    }

    intrinsics! {
        unsafe fn store_words(to: *mut i16, a: int32x4_t) =
            to.cast::<int16x4_t>().write_unaligned(vqmovn_s32(a));
        unsafe fn store_bytes(to: *mut i8, a: int32x4_t) = {
            let bytes = vqmovn_s16(vcombine_s16(vqmovn_s32(a), vdup_n_s16(0)));
            to.cast::<i32>().write_unaligned(vget_lane_s32::<0>(vreinterpret_s32_s8(bytes)))
        };
    }

    intrinsics! {
        fn splat_int(value: i32) -> int32x4_t = vdupq_n_s32(value);
        fn bits(a: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(a);
        fn with_bits(a: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(a);
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t = vorrq_s32(a, b);
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t = veorq_s32(a, b);
        fn add_int(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        fn mul_int(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmulq_s32(a, b);
        fn shift_left(a: int32x4_t, bits: i32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(bits));
        fn shift_right(a: int32x4_t, bits: i32) -> int32x4_t =
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-bits)));
        fn shift_right_each(a: int32x4_t, bits: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vnegq_s32(bits)));
        fn shift_right_signed(a: int32x4_t, bits: i32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(-bits));
        fn float(a: int32x4_t) -> float32x4_t = vcvtq_f32_s32(a);
        fn round(a: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(a);
        fn magnitude(values: &[f32; 32]) -> f32 = {
            // Magnitudes order as their bits do, and NaN comes last.
            let mut top = vdupq_n_u32(0);
            for four in bytemuck::cast::<_, [float32x4_t; 8]>(*values) {
                top = vmaxq_u32(top, vreinterpretq_u32_f32(vabsq_f32(four)));
            }
            f32::from_bits(vmaxvq_u32(top))
        };
        fn add_words(a: int32x4_t, b: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_s16(vaddq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)));
        fn widen_words(a: int32x4_t) -> int32x4_t = vpaddlq_s16(vreinterpretq_s16_s32(a));
        fn shuffle_bytes(bytes: int32x4_t, indices: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(bytes), vreinterpretq_u8_s32(indices)));
        fn as_multiplied(bytes: int32x4_t, offset: u8) -> int32x4_t =
            vreinterpretq_s32_u8(vsubq_u8(vreinterpretq_u8_s32(bytes), vdupq_n_u8(offset)));
    }

    #[inline(always)]
    fn splat_half(self, bits: u16) -> float32x4_t {
        self.widen_halves(bytemuck::cast([bits; 4]))
    }

    #[inline(always)]
    fn float_of_half(self, a: int32x4_t) -> float32x4_t {
        // SAFETY: `self` proves that the processor has the instruction.
        self.widen_halves(unsafe { vmovn_u32(vreinterpretq_u32_s32(a)) })
    }

    #[inline(always)]
    fn look_up_words<const N: usize>(self, table: &[u16; N], indices: int32x4_t) -> int32x4_t {
        let mut words: [u16; 8] = bytemuck::cast(indices);
        for word in &mut words {
            *word = table[usize::from(*word) % N];
        }
        bytemuck::cast(words)
    }

    #[inline(always)]
    fn dot_pairs(self, unsigned: int32x4_t, signed: int32x4_t) -> int32x4_t {
        let [even, odd] = self.mixed_products(unsigned, signed);
        // SAFETY: `self` proves that the processor has the instruction.
        unsafe { vreinterpretq_s32_s16(vqaddq_s16(even, odd)) }
    }

    #[inline(always)]
    unsafe fn dot_add<const HOW: Sums>(
        self,
        sums: int32x4_t,
        unsigned: int32x4_t,
        signed: int32x4_t,
    ) -> int32x4_t {
        let [even, odd] = self.mixed_products(unsigned, signed);
        match HOW {
            // SAFETY: `self` proves that the processor has the instruction.
            VNNI => unsafe { vpadalq_s16(vpadalq_s16(sums, even), odd) },
            NARROW => self.add_words(sums, self.dot_pairs(unsigned, signed)),
            _ => self.add_int(sums, self.widen_words(self.dot_pairs(unsigned, signed))),
        }
    }

    #[inline(always)]
    unsafe fn dot_add_words<const FUSED: bool>(
        self,
        sums: int32x4_t,
        a: int32x4_t,
        b: int32x4_t,
    ) -> int32x4_t {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
            let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
            vaddq_s32(sums, vpaddq_s32(low, vmull_high_s16(a, b)))
        }
    }
}
