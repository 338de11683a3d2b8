//! What the kernels' property tests share.

use std::array::from_fn;
use std::io::Write;
use std::sync::Once;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use super::{IntSimd, Soft};
use crate::DType;
use crate::backend::quant;
use crate::cpu::{Isa, Level};
use crate::kernels::View;
use crate::layout::Layout;

/// Runs `$body` for each vector instruction set of the processor, and for the model of AVX-512.
macro_rules! for_each_simd {
    (|$simd:ident| $body:expr) => {
        $crate::kernels::simd::testing::report_skipped_sets();
        #[cfg(target_arch = "x86_64")]
        {
            let best = $crate::kernels::Isa::best();
            if let Some($simd) = $crate::kernels::simd::Avx2::new(best) {
                $body;
            }
            if let Some($simd) = $crate::kernels::simd::Avx512::new(best) {
                $body;
            }
        }
        let $simd = $crate::kernels::simd::Soft::<16>;
        $body;
    };
}
pub(crate) use for_each_simd;

/// Says once which instruction sets the processor lacks. It writes past the tests' capture, which
/// would hide the line when they pass.
pub(crate) fn report_skipped_sets() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let skipped =
            [Level::Avx2, Level::Avx512].into_iter().filter(|&set| Isa::new(set).is_none());
        let line = match Vec::from_iter(skipped) {
            sets if sets.is_empty() => "kernel tests: no instruction set is skipped".into(),
            sets => format!("kernel tests: SKIPPED {sets:?}, which this processor lacks"),
        };
        writeln!(std::io::stderr(), "{line}").expect("stderr is open");
    });
}

pub(crate) fn rng(seed: u64) -> Pcg64 {
    Pcg64::seed_from_u64(seed)
}

/// Random values in some dtype, under a random layout.
pub(crate) struct Operand {
    pub dtype: DType,
    pub layout: Layout,
    /// The stored values, dequantized.
    pub values: Vec<f32>,
    words: Vec<u32>,
}

impl Operand {
    /// The dimensions lie in any order, with gaps and repeats. `rows` keeps the last contiguous.
    pub fn random(rng: &mut Pcg64, dtype: DType, sizes: &[usize], rows: bool) -> Self {
        let (block, last) = (dtype.block_size(), sizes.len() - 1);
        let mut order: Vec<usize> = (0..sizes.len()).rev().collect();
        if rng.random_bool(0.5) {
            rand::seq::SliceRandom::shuffle(&mut order[usize::from(rows)..], rng);
        }
        let mut layout = Layout { offset: block * rng.random_range(0..3), ..Layout::dense(sizes) };
        let mut stride = if rows || rng.random_bool(0.9) { 1 } else { 2 };
        for dim in order {
            let repeats = !(rows && dim == last) && rng.random_bool(0.1);
            layout.strides[dim] = if repeats { 0 } else { stride };
            if !repeats {
                stride = stride * sizes[dim] + block * usize::from(rng.random_bool(0.2));
            }
        }
        // Magnitudes and means vary, so that neighbouring blocks get different scales.
        let mut values = vec![0.0; layout.end()];
        for run in values.chunks_mut(16) {
            let (mean, spread) = (rng.random_range(-0.3..0.3), rng.random_range(0.2..1.0));
            run.fill_with(|| mean + spread * rng.random_range(-1.0..1.0));
        }
        Self::new(dtype, values, layout)
    }

    pub fn new(dtype: DType, values: Vec<f32>, layout: Layout) -> Self {
        let mut operand = Self { dtype, layout, values, words: Vec::new() };
        operand.encode();
        operand
    }

    /// Stores `values`, and rounds them to what was stored.
    pub fn encode(&mut self) {
        let len = self.dtype.bytes(self.values.len());
        self.words = vec![0; len.div_ceil(4)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut self.words)[..len];
        assert!(quant::quantize(self.dtype, &self.values, bytes));
        quant::dequantize(self.dtype, bytes, &mut self.values);
    }

    pub fn view(&self) -> View<'_> {
        let data = &bytemuck::cast_slice(&self.words)[..self.dtype.bytes(self.values.len())];
        View { data, dtype: self.dtype, layout: &self.layout }
    }

    pub fn position(&self, index: &[usize]) -> usize {
        let steps = index.iter().zip(&self.layout.strides).map(|(index, stride)| index * stride);
        self.layout.offset + steps.sum::<usize>()
    }

    pub fn get(&self, index: &[usize]) -> f64 {
        self.values[self.position(index)].into()
    }
}

/// Implements methods that apply one expression to each lane.
macro_rules! lanewise {
    ($($name:ident($($vector:ident),* $(; $scalar:ident: $type:ty)?) = $body:expr;)*) => {$(
        fn $name(self, $($vector: [i32; 16]),* $(, $scalar: $type)?) -> [i32; 16] {
            from_fn(|lane| {
                $(let $vector = $vector[lane];)*
                $body
            })
        }
    )*};
}

/// The model of AVX-512 VNNI, with which any processor runs the logic of the 16-lane kernels.
impl IntSimd for Soft<16> {
    const WIDE_SUMS: bool = true;
    type I = [i32; 16];

    fn splat_int(self, value: i32) -> [i32; 16] {
        [value; 16]
    }

    unsafe fn load_columns(self, from: *const u8, step: usize) -> [[i32; 16]; 4] {
        // SAFETY: the caller vouches for 16 bytes of each row.
        let row = |row: usize| unsafe { from.add(row * step).cast::<[i32; 4]>().read_unaligned() };
        from_fn(|column| from_fn(|lane| row(lane)[column]))
    }

    unsafe fn store_bytes(self, to: *mut i8, a: [i32; 16]) {
        // SAFETY: the caller vouches for 16 bytes.
        unsafe { to.cast::<[i8; 16]>().write(a.map(|lane| lane.clamp(-128, 127) as i8)) }
    }

    unsafe fn store_words(self, to: *mut i16, a: [i32; 16]) {
        // SAFETY: the caller vouches for 16 words.
        unsafe { to.cast::<[i16; 16]>().write(a.map(|lane| lane.clamp(-32768, 32767) as i16)) }
    }

    fn with_bits(self, a: [i32; 16]) -> [f32; 16] {
        bytemuck::cast(a)
    }

    fn bits(self, a: [f32; 16]) -> [i32; 16] {
        bytemuck::cast(a)
    }

    lanewise! {
        dot_add_words(sums, a, b) =
            sums.wrapping_add((a >> 16) * (b >> 16) + i32::from(a as i16) * i32::from(b as i16));
        and(a, b) = a & b;
        or(a, b) = a | b;
        xor(a, b) = a ^ b;
        add_int(a, b) = a.wrapping_add(b);
        mul_int(a, b) = a.wrapping_mul(b);
        shift_left(a; bits: i32) = a << bits;
        shift_right(a; bits: i32) = (a as u32 >> bits) as i32;
        shift_right_signed(a; bits: i32) = a >> bits;
        dot_total(sums; factor: i16) = sums * i32::from(factor);
        dot_add(sums, unsigned, signed) = {
            let pairs = unsigned.to_le_bytes().into_iter().zip(signed.to_le_bytes());
            sums + pairs.map(|(u, s)| i32::from(u) * i32::from(s as i8)).sum::<i32>()
        };
    }

    fn float(self, a: [i32; 16]) -> [f32; 16] {
        a.map(|lane| lane as f32)
    }

    fn float_of_half(self, a: [i32; 16]) -> [f32; 16] {
        a.map(|lane| half::f16::from_bits(lane as u16).to_f32())
    }

    fn round(self, a: [f32; 16]) -> [i32; 16] {
        a.map(|lane| lane.round_ties_even() as i32)
    }

    fn magnitude(self, values: &[f32; 32]) -> f32 {
        values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap()
    }
}
