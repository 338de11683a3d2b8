//! A thin layer over vector instructions, and the building blocks that kernels share.
//!
//! A kernel is written once, generic over [`Simd`]. Its vector code goes inside [`Simd::run`], in
//! plain loops and `#[inline(always)]` functions: whatever is not inlined there is compiled
//! without the instruction set, and is many times slower.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod scratch;
mod sharing;
mod soft;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod tiles;

pub(crate) use {crate::cpu::prefetch::*, scratch::*, sharing::*, soft::Soft};
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

use half::{bf16, f16};

/// The most lanes of any [`Simd`], for sizing arrays.
pub(crate) const MAX_LANES: usize = 16;

/// Evaluates `$body` with `$simd` bound to the [`Simd`] of the instruction set `$isa`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        'chosen: {
            #[cfg(target_arch = "x86_64")]
            if let Some($simd) = $crate::kernels::simd::Avx512::new($isa) {
                break 'chosen $body;
            } else if let Some($simd) = $crate::kernels::simd::Avx2::new($isa) {
                break 'chosen $body;
            }
            let $simd = $crate::kernels::simd::Soft::<4>;
            break 'chosen $body;
        }
    };
}
pub(crate) use with_simd;

/// Vectors of `LANES` floats. A value of the type proves that the processor has the instructions.
///
/// The unsafe methods need a pointer to `LANES` elements, with no further alignment.
pub(crate) trait Simd: Copy + Send + Sync {
    const LANES: usize;
    /// Whether there are 32 vector registers rather than 16.
    const ROOMY: bool = Self::LANES == 16;
    type F: Copy;

    /// Calls `body` as a function of its own, compiled for this instruction set.
    fn run<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    unsafe fn load(self, from: *const f32) -> Self::F;
    unsafe fn load_f16(self, from: *const f16) -> Self::F;
    unsafe fn load_bf16(self, from: *const bf16) -> Self::F;
    unsafe fn store(self, to: *mut f32, a: Self::F);

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// `if a < b { yes } else { no }`.
    fn if_less(self, a: Self::F, b: Self::F, yes: Self::F, no: Self::F) -> Self::F;
    /// Shifts the bits of each lane left by 23, into the exponent.
    fn low_bits_as_exponent(self, a: Self::F) -> Self::F;

    /// The sum of the lanes of each vector.
    fn sums(self, vectors: [Self::F; 4]) -> [f32; 4];
    /// Transposes the first `LANES` vectors.
    fn transpose(self, rows: &mut [Self::F; MAX_LANES]);

    /// [`fma`](Self::fma) for a tile that needs every register, and so its steps in their order.
    #[inline(always)]
    fn fma_in_order(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F {
        self.fma(a, b, c)
    }

    #[inline(always)]
    fn zero(self) -> Self::F {
        self.splat(0.0)
    }

    /// The first `LANES` elements of `from`.
    #[inline(always)]
    fn read(self, from: &[f32]) -> Self::F {
        // SAFETY: the slicing checks the length.
        unsafe { self.load(from[..Self::LANES].as_ptr()) }
    }

    /// Sets the first `LANES` elements of `to`.
    #[inline(always)]
    fn write(self, to: &mut [f32], a: Self::F) {
        // SAFETY: the slicing checks the length.
        unsafe { self.store(to[..Self::LANES].as_mut_ptr(), a) }
    }

    /// Folds the lanes of `a`.
    #[inline(always)]
    fn reduce(self, a: Self::F, fold: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        self.write(&mut lanes, a);
        let mut width = Self::LANES;
        while width > 1 {
            width /= 2;
            for lane in 0..width {
                lanes[lane] = fold(lanes[lane], lanes[lane + width]);
            }
        }
        lanes[0]
    }

    /// Within 3e-7 of `e^x`; 0 below -87.7 and infinite above 88.3. NaN stays NaN.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
        const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

        let x = self.min(self.splat(89.0), self.max(self.splat(-88.0), x));
        let biased = self.fma(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        let power = self.sub(biased, self.splat(ROUNDER));
        let rest = self.fma(power, self.splat(-LN_2_HIGH), x);
        let rest = self.fma(power, self.splat(-LN_2_LOW), rest);
        let mut series = self.splat(1.0 / 720.0);
        for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.fma(series, rest, self.splat(term));
        }
        self.mul(series, self.low_bits_as_exponent(biased))
    }
}

/// Vectors of `LANES` 32-bit integers, or of four bytes each, for quantized weights.
pub(crate) trait IntSimd: Simd {
    /// Whether [`dot_add`](Self::dot_add) sums in 32 bits. If not, it sums in two 16-bit halves.
    const WIDE_SUMS: bool;
    type I: Copy;

    /// For the kernels that are written for AVX-512 alone.
    #[cfg(target_arch = "x86_64")]
    fn as_avx512(self) -> Option<Avx512> {
        None
    }

    /// Likewise for AVX2.
    #[cfg(target_arch = "x86_64")]
    fn as_avx2(self) -> Option<Avx2> {
        None
    }

    fn splat_int(self, value: i32) -> Self::I;
    /// Reads 16 bytes from each of `LANES` rows that are `step` apart. Lane `i` of vector `j` is
    /// the `j`th four bytes of row `i`.
    unsafe fn load_columns(self, from: *const u8, step: usize) -> [Self::I; 4];
    /// Writes each lane as one byte, saturating.
    unsafe fn store_bytes(self, to: *mut i8, a: Self::I);
    /// Writes each lane as 16 bits, saturating.
    unsafe fn store_words(self, to: *mut i16, a: Self::I);

    fn bits(self, a: Self::F) -> Self::I;
    fn with_bits(self, a: Self::I) -> Self::F;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: i32) -> Self::I;
    fn shift_right(self, a: Self::I, bits: i32) -> Self::I;
    fn shift_right_signed(self, a: Self::I, bits: i32) -> Self::I;

    fn float(self, a: Self::I) -> Self::F;
    /// The F16 in the low half of each lane.
    fn float_of_half(self, a: Self::I) -> Self::F;
    /// The nearest integer, or the even one of two.
    fn round(self, a: Self::F) -> Self::I;
    /// The largest magnitude among 32 floats, or NaN if there is one.
    fn magnitude(self, values: &[f32; 32]) -> f32;

    /// Adds the products of each lane's unsigned and signed bytes to `sums`.
    fn dot_add(self, sums: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I;
    /// Adds the products of each lane's two signed 16-bit halves to `sums`, in 32 bits.
    fn dot_add_words(self, sums: Self::I, a: Self::I, b: Self::I) -> Self::I;
    /// What [`dot_add`](Self::dot_add) has summed, times `factor`, in 32 bits.
    fn dot_total(self, sums: Self::I, factor: i16) -> Self::I;
}

/// A float type that kernels read in place.
pub(crate) trait Element: bytemuck::Pod + Into<f32> + Sync {
    /// Reads `S::LANES` elements.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::F;
}

macro_rules! elements {
    ($($element:ty: $load:ident),*) => {$(
        impl Element for $element {
            #[inline(always)]
            unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::F {
                // SAFETY: the caller's promise is the same.
                unsafe { simd.$load(from) }
            }
        }
    )*};
}
elements!(f32: load, f16: load_f16, bf16: load_bf16);

/// `pointer`, of which the compiler then knows nothing. It would otherwise keep a pointer for each
/// of many rows, most of them on the stack.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[allow(clippy::pointers_in_nomem_asm_block)]
fn opaque(mut pointer: *const u8) -> *const u8 {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(nomem, nostack, preserves_flags))
    };
    pointer
}

/// Implements methods of a vector trait, each as one expression of intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { $body }
        }
    )*};
    ($(unsafe fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` proves the instructions, and the caller vouches for the pointer.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
