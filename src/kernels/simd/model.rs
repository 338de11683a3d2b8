//! A model of each instruction set in plain arrays, with which any processor tests their kernels.

use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

use super::{IntSimd, MAX_LANES, NARROW, Simd, Soft, Sums, VNNI};

#[derive(Clone, Copy)]
pub(crate) struct Model<const N: usize> {
    pub vnni: bool,
}

/// Implements methods as [`Soft`] does.
macro_rules! soft {
    ($($name:ident($($arg:ident),*);)*) => {$(
        fn $name(self, $($arg: [f32; N]),*) -> [f32; N] {
            Soft::<N>.$name($($arg),*)
        }
    )*};
    ($(unsafe $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        unsafe fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: the caller's promise is the same.
            unsafe { Soft::<N>.$name($($arg),*) }
        }
    )*};
}

impl<const N: usize> Simd for Model<N> {
    const LANES: usize = N;
    type F = [f32; N];

    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        Soft::<N>.run(body)
    }

    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    soft! {
        unsafe load(from: *const f32) -> [f32; N];
        unsafe load_f16(from: *const f16) -> [f32; N];
        unsafe load_bf16(from: *const bf16) -> [f32; N];
        unsafe store(to: *mut f32, a: [f32; N]);
    }

    soft! {
        add(a, b); sub(a, b); mul(a, b); div(a, b); fma(a, b, c); max(a, b); min(a, b);
        if_less(a, b, yes, no); low_bits_as_exponent(a);
    }

    fn sums(self, vectors: [[f32; N]; 4]) -> [f32; 4] {
        Soft::<N>.sums(vectors)
    }

    fn transpose(self, rows: &mut [[f32; N]; MAX_LANES]) {
        Soft::<N>.transpose(rows);
    }
}

/// Implements methods that apply one expression to each lane.
macro_rules! lanewise {
    ($($name:ident($($vector:ident),* $(; $scalar:ident: $type:ty)?) = $body:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($vector: [i32; N]),* $(, $scalar: $type)?) -> [i32; N] {
            from_fn(|lane| {
                $(let $vector = $vector[lane];)*
                $body
            })
        }
    )*};
}

fn words(lane: i32) -> [i16; 2] {
    cast(lane)
}

/// The sums of the first two products of bytes, and of the last two.
fn pair_sums(unsigned: i32, signed: i32) -> [i32; 2] {
    let (unsigned, signed): ([u8; 4], [i8; 4]) = (cast(unsigned), cast(signed));
    let product = |at: usize| i32::from(unsigned[at]) * i32::from(signed[at]);
    [product(0) + product(1), product(2) + product(3)]
}

impl<const N: usize> IntSimd for Model<N> {
    type I = [i32; N];

    fn has_vnni(self) -> bool {
        self.vnni
    }

    fn splat_int(self, value: i32) -> [i32; N] {
        [value; N]
    }

    #[inline(never)]
    unsafe fn load_columns(self, from: *const u8, step: usize) -> [[i32; N]; 4] {
        // SAFETY: the caller vouches for 16 bytes of each row.
        let row = |row: usize| unsafe { from.add(row * step).cast::<[i32; 4]>().read_unaligned() };
        from_fn(|column| from_fn(|lane| row(lane)[column]))
    }

    unsafe fn store_bytes(self, to: *mut i8, a: [i32; N]) {
        // SAFETY: the caller vouches for `N` bytes.
        unsafe { to.cast::<[i8; N]>().write(a.map(|lane| lane.clamp(-128, 127) as i8)) }
    }

    unsafe fn store_words(self, to: *mut i16, a: [i32; N]) {
        // SAFETY: the caller vouches for `N` words.
        unsafe { to.cast::<[i16; N]>().write(a.map(|lane| lane.clamp(-32768, 32767) as i16)) }
    }

    unsafe fn load_repeated<const BYTES: usize>(self, from: *const u8) -> [i32; N] {
        // SAFETY: the caller vouches for the bytes.
        from_fn(|lane| unsafe { from.add(4 * lane % BYTES).cast::<i32>().read_unaligned() })
    }

    #[inline(never)]
    fn shuffle_bytes(self, bytes: [i32; N], indices: [i32; N]) -> [i32; N] {
        from_fn(|lane| {
            let part: &[u8] = bytemuck::cast_slice(&bytes[lane / 4 * 4..][..4]);
            let pick = |index: u8| if index == 128 { 0 } else { part[usize::from(index)] };
            cast(cast::<_, [u8; 4]>(indices[lane]).map(pick))
        })
    }

    fn splat_half(self, bits: u16) -> [f32; N] {
        [f16::from_bits(bits).to_f32(); N]
    }

    #[inline(never)]
    fn look_up_words<const LEN: usize>(self, table: &[u16; LEN], indices: [i32; N]) -> [i32; N] {
        indices.map(|lane| cast(words(lane).map(|index| table[index as u16 as usize % LEN])))
    }

    fn with_bits(self, a: [i32; N]) -> [f32; N] {
        a.map(cast)
    }

    fn bits(self, a: [f32; N]) -> [i32; N] {
        a.map(cast)
    }

    lanewise! {
        and(a, b) = a & b;
        or(a, b) = a | b;
        xor(a, b) = a ^ b;
        add_int(a, b) = a.wrapping_add(b);
        mul_int(a, b) = a.wrapping_mul(b);
        shift_left(a; bits: i32) = a << bits;
        shift_right(a; bits: i32) = (a as u32 >> bits) as i32;
        shift_right_each(a, bits) = (a as u32 >> bits) as i32;
        shift_right_signed(a; bits: i32) = a >> bits;
        dot_pairs(a, b) = cast(pair_sums(a, b).map(|sum| sum.clamp(-32768, 32767) as i16));
        add_words(a, b) = cast([0, 1].map(|at| words(a)[at].wrapping_add(words(b)[at])));
        widen_words(a) = i32::from(words(a)[0]) + i32::from(words(a)[1]);
    }

    #[inline(never)]
    unsafe fn dot_add<const HOW: Sums>(self, sums: [i32; N], a: [i32; N], b: [i32; N]) -> [i32; N] {
        assert!(HOW != VNNI || self.vnni);
        match HOW {
            VNNI => self.add_int(sums, from_fn(|lane| pair_sums(a[lane], b[lane]).iter().sum())),
            NARROW => self.add_words(sums, self.dot_pairs(a, b)),
            _ => self.add_int(sums, self.widen_words(self.dot_pairs(a, b))),
        }
    }

    unsafe fn dot_add_words<const FUSED: bool>(
        self,
        sums: [i32; N],
        a: [i32; N],
        b: [i32; N],
    ) -> [i32; N] {
        assert!(!FUSED || self.vnni);
        let product =
            |lane: usize, at: usize| i32::from(words(a[lane])[at]) * i32::from(words(b[lane])[at]);
        from_fn(|lane| sums[lane].wrapping_add(product(lane, 0)).wrapping_add(product(lane, 1)))
    }

    fn float(self, a: [i32; N]) -> [f32; N] {
        a.map(|lane| lane as f32)
    }

    #[inline(never)]
    fn float_of_half(self, a: [i32; N]) -> [f32; N] {
        a.map(|lane| f16::from_bits(lane as u16).to_f32())
    }

    fn round(self, a: [f32; N]) -> [i32; N] {
        a.map(|lane| lane.round_ties_even() as i32)
    }

    fn magnitude(self, values: &[f32; 32]) -> f32 {
        values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap()
    }
}
