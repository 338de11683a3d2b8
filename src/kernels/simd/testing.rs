//! What the kernels' property tests share.

use std::io::Write;
use std::sync::Once;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

pub(crate) use super::model::Model;
use crate::DType;
use crate::backend::quant;
use crate::cpu::Isa;
use crate::kernels::View;
use crate::layout::Layout;

/// Runs `$body` for each instruction set: with the processor's own vectors, or else with a model.
#[cfg(not(target_arch = "aarch64"))]
macro_rules! for_each_simd {
    (|$simd:ident| $body:expr) => {
        $crate::kernels::simd::testing::report_modelled_sets();
        for set in $crate::kernels::Isa::SETS {
            use $crate::kernels::Feature;
            use $crate::kernels::simd::testing::Model;
            #[cfg(target_arch = "x86_64")]
            if let Some(isa) = $crate::kernels::Isa::new(set) {
                if let Some($simd) = $crate::kernels::simd::Avx512::new(isa) {
                    $body;
                } else if let Some($simd) = $crate::kernels::simd::Avx2::new(isa) {
                    $body;
                }
                continue;
            }
            let vnni = set.contains(&Feature::AvxVnni) || set.contains(&Feature::Avx512Vnni);
            if set.contains(&Feature::Avx512) {
                let $simd = Model::<16> { vnni };
                $body;
            } else {
                let $simd = Model::<8> { vnni };
                $body;
            }
        }
    };
}
/// Runs `$body` for each instruction set that the processor has. Arm's have no model.
#[cfg(target_arch = "aarch64")]
macro_rules! for_each_simd {
    (|$simd:ident| $body:expr) => {
        $crate::kernels::simd::testing::report_modelled_sets();
        for isa in $crate::kernels::Isa::SETS.into_iter().filter_map($crate::kernels::Isa::new) {
            let $simd = $crate::kernels::simd::Neon::new(isa).unwrap();
            $body;
        }
    };
}
pub(crate) use for_each_simd;

/// Says once which instruction sets the processor lacks. It writes past the tests' capture, which
/// would hide the line when they pass.
pub(crate) fn report_modelled_sets() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let lacking = Isa::SETS.into_iter().filter(|set| Isa::new(set).is_none());
        let line = match Vec::from_iter(lacking.flat_map(<[_]>::last)) {
            sets if sets.is_empty() => "kernel tests: the processor has every set".into(),
            sets if cfg!(target_arch = "aarch64") => {
                format!("kernel tests: {sets:?}, which the processor lacks, go untested")
            }
            sets => {
                format!("kernel tests: a model stands in for {sets:?}, which the processor lacks")
            }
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
        if dtype.is_writable() {
            return Self::new(dtype, values, layout);
        }
        let pool = Vec::from_iter((0..16).map(|_| Block::random(rng, dtype)));
        Self::of_blocks(dtype, layout, |_| &pool[rng.random_range(0..pool.len())])
    }

    /// With the block of each number.
    pub fn of_blocks<'a>(
        dtype: DType,
        layout: Layout,
        block: impl FnMut(usize) -> &'a Block,
    ) -> Self {
        let (mut bytes, mut values) = (Vec::<u8>::new(), Vec::new());
        for block in (0..layout.end() / dtype.block_size()).map(block) {
            bytes.extend(&block.bytes);
            values.extend(&block.values);
        }
        Self { dtype, layout, values, words: bytemuck::pod_collect_to_vec(&bytes) }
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

/// One stored block of a quantized type, and what it stands for.
pub(crate) struct Block {
    pub bytes: Vec<u8>,
    pub values: Vec<f32>,
}

impl Block {
    /// As ggml decodes `bytes`.
    pub fn new(dtype: DType, bytes: Vec<u8>) -> Self {
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(&bytes);
        let mut values = vec![0.0; dtype.block_size()];
        quant::dequantize(dtype, &bytemuck::cast_slice(&words)[..bytes.len()], &mut values);
        Self { bytes, values }
    }

    /// Random bytes, whose scales happen to be ordinary.
    pub fn random(rng: &mut Pcg64, dtype: DType) -> Self {
        loop {
            let block = Self::new(dtype, (0..dtype.type_size()).map(|_| rng.random()).collect());
            if (0.25..16.0).contains(&block.magnitude()) {
                return block;
            }
        }
    }

    /// NaN is the largest.
    pub fn magnitude(&self) -> f32 {
        self.values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap()
    }
}
