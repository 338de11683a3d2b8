//! A thin layer over vector instructions, and the building blocks that kernels share.
//!
//! A kernel is written once, generic over [`Simd`]. Its vector code goes inside [`Simd::run`], in
//! plain loops and `#[inline(always)]` functions: whatever is not inlined there is compiled
//! without the instruction set, and is many times slower.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(test)]
mod model;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scratch;
mod sharing;
mod soft;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod tiles;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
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
            #[cfg(target_arch = "aarch64")]
            if let Some($simd) = $crate::kernels::simd::Neon::new($isa) {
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

    /// [`store`](Self::store) to an aligned vector, past the caches, so that what it replaces is not
    /// read first. Nothing may use that memory before [`end_streaming`](Self::end_streaming).
    #[inline(always)]
    unsafe fn stream(self, to: *mut f32, a: Self::F) {
        // SAFETY: the caller promises more than this needs.
        unsafe { self.store(to, a) }
    }

    #[inline(always)]
    fn end_streaming(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instruction.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }

    /// [`fma`](Self::fma) for a tile that needs every register, and so its steps in their order.
    #[inline(always)]
    fn fma_in_order(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F {
        self.fma(a, b, c)
    }

    /// [`fma_in_order`](Self::fma_in_order) with one factor for all lanes.
    #[inline(always)]
    fn fma_scalar(self, a: f32, b: Self::F, c: Self::F) -> Self::F {
        self.fma_in_order(self.splat(a), b, c)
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

    /// The first `LANES` elements of `from`, as floats.
    #[inline(always)]
    fn read_bytes(self, from: &[i8]) -> Self::F {
        let (from, mut lanes) = (&from[..Self::LANES], [0.0; MAX_LANES]);
        lanes.iter_mut().zip(from).for_each(|(lane, &byte)| *lane = byte.into());
        self.read(&lanes)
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

    /// Within 4e-7 of `e^x`, and infinite above 88.3. NaN stays NaN. It is 0 below -64, so that
    /// neither it nor its product with an ordinary value is subnormal.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
        const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

        let x =
            self.if_less(x, self.splat(-64.0), self.splat(-88.0), self.min(self.splat(89.0), x));
        let biased = self.fma(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        let power = self.sub(biased, self.splat(ROUNDER));
        let rest = self.fma(power, self.splat(-std::f32::consts::LN_2), x);
        let [highest, terms @ ..] = super::math::EXP_TERMS;
        let mut series = self.splat(highest);
        for term in terms {
            series = self.fma(series, rest, self.splat(term));
        }
        self.mul(series, self.low_bits_as_exponent(biased))
    }
}

/// Vectors of `LANES` 32-bit integers, or of four bytes each, for quantized weights.
pub(crate) trait IntSimd: Simd {
    /// Whether this is Arm's, which has inner kernels of its own.
    const IS_NEON: bool = false;
    type I: Copy;

    /// Whether one instruction multiplies integers and adds them to 32-bit sums.
    fn has_vnni(self) -> bool;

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

    /// Likewise for NEON.
    #[cfg(target_arch = "aarch64")]
    fn as_neon(self) -> Option<Neon> {
        None
    }

    /// Unpacked weights as the inner kernel takes them: unsigned, or on Arm less their `offset`.
    #[inline(always)]
    fn as_multiplied(self, bytes: Self::I, _offset: u8) -> Self::I {
        bytes
    }

    fn splat_int(self, value: i32) -> Self::I;
    /// Reads 16 bytes from each of `LANES` rows that are `step` apart. Lane `i` of vector `j` is
    /// the `j`th four bytes of row `i`.
    unsafe fn load_columns(self, from: *const u8, step: usize) -> [Self::I; 4];
    /// Writes each lane as one byte, saturating.
    unsafe fn store_bytes(self, to: *mut i8, a: Self::I);
    /// Writes each lane as 16 bits, saturating.
    unsafe fn store_words(self, to: *mut i16, a: Self::I);
    /// Repeats the `BYTES` bytes at `from`, which are 16 or 32.
    unsafe fn load_repeated<const BYTES: usize>(self, from: *const u8) -> Self::I;
    /// Replaces each index by that one of the 16 `bytes` in its own part, or by 0 if it is 128.
    fn shuffle_bytes(self, bytes: Self::I, indices: Self::I) -> Self::I;
    /// Replaces each byte, which must be below 16, by that entry of `table`.
    #[inline(always)]
    fn look_up_bytes(self, table: [u8; 16], indices: Self::I) -> Self::I {
        // SAFETY: the table has 16 bytes.
        self.shuffle_bytes(unsafe { self.load_repeated::<16>(table.as_ptr()) }, indices)
    }
    /// Replaces each 16 bits, modulo `N`, by that entry of `table`. `N` is a power of two from 128.
    fn look_up_words<const N: usize>(self, table: &[u16; N], indices: Self::I) -> Self::I;

    fn bits(self, a: Self::F) -> Self::I;
    fn with_bits(self, a: Self::I) -> Self::F;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: i32) -> Self::I;
    fn shift_right(self, a: Self::I, bits: i32) -> Self::I;
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    fn shift_right_each(self, a: Self::I, bits: Self::I) -> Self::I;
    fn shift_right_signed(self, a: Self::I, bits: i32) -> Self::I;

    fn float(self, a: Self::I) -> Self::F;
    /// The F16 that has these bits, in each lane.
    fn splat_half(self, bits: u16) -> Self::F;
    /// The F16 in the low half of each lane.
    fn float_of_half(self, a: Self::I) -> Self::F;
    /// The nearest integer, or the even one of two.
    fn round(self, a: Self::F) -> Self::I;
    /// The largest magnitude among 32 floats, or NaN if there is one.
    fn magnitude(self, values: &[f32; 32]) -> f32;

    /// The products of unsigned and signed bytes, summed in pairs. They saturate at 16 bits.
    fn dot_pairs(self, unsigned: Self::I, signed: Self::I) -> Self::I;
    /// Adds the 16-bit halves of each lane of `a` and `b` apart, wrapping.
    fn add_words(self, a: Self::I, b: Self::I) -> Self::I;
    /// The sum of the two signed 16-bit halves of each lane.
    fn widen_words(self, a: Self::I) -> Self::I;

    /// Adds the products of each lane's unsigned and signed bytes to `sums`. Calls keep their order,
    /// as the compiler would otherwise move them until a tile no longer fits the registers.
    ///
    /// # Safety
    /// [`VNNI`] needs [`has_vnni`](Self::has_vnni).
    unsafe fn dot_add<const HOW: Sums>(
        self,
        sums: Self::I,
        unsigned: Self::I,
        signed: Self::I,
    ) -> Self::I;
    /// Adds the products of each lane's two signed 16-bit halves to `sums`, in 32 bits.
    ///
    /// # Safety
    /// `FUSED` needs [`has_vnni`](Self::has_vnni).
    unsafe fn dot_add_words<const FUSED: bool>(
        self,
        sums: Self::I,
        a: Self::I,
        b: Self::I,
    ) -> Self::I;
}

/// How [`IntSimd::dot_add`] sums. It is not an enum, as it must be a const generic.
pub(crate) type Sums = u8;
/// In 32 bits, with one instruction.
pub(crate) const VNNI: Sums = 0;
/// As [`IntSimd::dot_pairs`] and [`IntSimd::add_words`] do, with two.
pub(crate) const NARROW: Sums = 1;
/// As [`IntSimd::dot_pairs`] does, and then in 32 bits, with three.
pub(crate) const WIDENED: Sums = 2;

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
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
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
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Implements [`IntSimd::dot_add`] and [`IntSimd::dot_add_words`] in assembly, which keeps its order
/// and lets the kernels with and without VNNI share all that is compiled around them.
#[cfg(target_arch = "x86_64")]
macro_rules! dot_products {
    ($vector:ty, $class:ident, $features:literal, $prefix:literal) => {
        #[inline(always)]
        unsafe fn dot_add<const HOW: Sums>(self, sums: $vector, a: $vector, b: $vector) -> $vector {
            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn step<const HOW: Sums>(
                mut sums: $vector,
                [a, b, ones]: [$vector; 3],
            ) -> $vector {
                // With no type, LLVM can give it a register that does not exist.
                let _products: $vector;
                // SAFETY: the caller vouches for the instructions, which touch only these registers.
                unsafe {
                    match HOW {
                        VNNI => std::arch::asm!(
                            concat!($prefix, "vpdpbusd {}, {}, {}"),
                            inout($class) sums, in($class) a, in($class) b,
                            options(nomem, nostack, preserves_flags),
                        ),
                        NARROW => std::arch::asm!(
                            "vpmaddubsw {3}, {1}, {2}", "vpaddw {0}, {0}, {3}",
                            inout($class) sums, in($class) a, in($class) b, out($class) _products,
                            options(nomem, nostack, preserves_flags),
                        ),
                        _ => std::arch::asm!(
                            "vpmaddubsw {3}, {1}, {2}", "vpmaddwd {3}, {3}, {4}", "vpaddd {0}, {0}, {3}",
                            inout($class) sums, in($class) a, in($class) b, out($class) _products,
                            in($class) ones,
                            options(nomem, nostack, preserves_flags),
                        ),
                    }
                }
                sums
            }
            // SAFETY: `self` proves the width, and the caller vouches for VNNI.
            unsafe { step::<HOW>(sums, [a, b, self.splat_int(0x0001_0001)]) }
        }

        #[inline(always)]
        unsafe fn dot_add_words<const FUSED: bool>(
            self,
            sums: $vector,
            a: $vector,
            b: $vector,
        ) -> $vector {
            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn step<const FUSED: bool>(mut sums: $vector, a: $vector, b: $vector) -> $vector {
                let _products: $vector;
                // SAFETY: the caller vouches for the instructions, which touch only these registers.
                unsafe {
                    match FUSED {
                        true => std::arch::asm!(
                            concat!($prefix, "vpdpwssd {}, {}, {}"),
                            inout($class) sums, in($class) a, in($class) b,
                            options(nomem, nostack, preserves_flags),
                        ),
                        false => std::arch::asm!(
                            "vpmaddwd {3}, {1}, {2}", "vpaddd {0}, {0}, {3}",
                            inout($class) sums, in($class) a, in($class) b, out($class) _products,
                            options(nomem, nostack, preserves_flags),
                        ),
                    }
                }
                sums
            }
            // SAFETY: `self` proves the width, and the caller vouches for VNNI.
            unsafe { step::<FUSED>(sums, a, b) }
        }
    };
}
#[cfg(target_arch = "x86_64")]
use dot_products;
