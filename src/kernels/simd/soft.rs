//! Vectors as plain arrays: the portable kernels, and the floats of the tests' model.

use std::array::from_fn;

use half::{bf16, f16};

use super::{MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Soft<const N: usize>;

/// Implements methods that apply one expression to each lane.
macro_rules! lanewise {
    ($($name:ident($($arg:ident),*) = $body:expr;)*) => {$(
        #[inline]
        fn $name(self, $($arg: [f32; N]),*) -> [f32; N] {
            let mut out = [0.0; N];
            for (lane, slot) in out.iter_mut().enumerate() {
                $(let $arg = $arg[lane];)*
                *slot = $body;
            }
            out
        }
    )*};
}

impl<const N: usize> Simd for Soft<N> {
    const LANES: usize = N;
    const ROOMY: bool = N == 16 || cfg!(target_arch = "aarch64");
    type F = [f32; N];

    #[inline(never)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline]
    unsafe fn load(self, from: *const f32) -> [f32; N] {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { from.cast::<[f32; N]>().read_unaligned() }
    }

    #[inline]
    unsafe fn load_f16(self, from: *const f16) -> [f32; N] {
        // SAFETY: the caller vouches for `N` elements.
        let halves = unsafe { from.cast::<[u16; N]>().read_unaligned() };
        // Unlike `f16::to_f32`, this has no branches and so is vectorized.
        halves.map(|bits| {
            let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
            let rebiased = f32::from_bits(rest) * f32::from_bits((127 + 112) << 23);
            let not_finite = if rest >= 0x1f << 23 { 0xff << 23 } else { 0 };
            f32::from_bits(sign | rebiased.to_bits() | not_finite)
        })
    }

    #[inline]
    unsafe fn load_bf16(self, from: *const bf16) -> [f32; N] {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { from.cast::<[bf16; N]>().read_unaligned() }.map(f32::from)
    }

    #[inline]
    unsafe fn store(self, to: *mut f32, a: [f32; N]) {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { to.cast::<[f32; N]>().write_unaligned(a) }
    }

    lanewise! {
        add(a, b) = a + b;
        sub(a, b) = a - b;
        mul(a, b) = a * b;
        div(a, b) = a / b;
        fma(a, b, c) = if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c };
        max(a, b) = if a > b { a } else { b };
        min(a, b) = if a < b { a } else { b };
        if_less(a, b, yes, no) = if a < b { yes } else { no };
        low_bits_as_exponent(a) = f32::from_bits(a.to_bits() << 23);
    }

    #[inline]
    fn sums(self, vectors: [[f32; N]; 4]) -> [f32; 4] {
        vectors.map(|lanes| lanes.iter().sum())
    }

    #[inline]
    fn transpose(self, rows: &mut [[f32; N]; MAX_LANES]) {
        let columns: [[f32; N]; N] = from_fn(|column| from_fn(|row| rows[row][column]));
        rows[..N].copy_from_slice(&columns);
    }
}
