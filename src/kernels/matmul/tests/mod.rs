//! Products against f64 arithmetic: random cases, and what all weight types share.

mod floats;
mod quantized_types;

use rand::Rng;
use rand::seq::IndexedRandom;

use super::*;
use crate::Error;
use crate::cpu::Workers;
use crate::kernels::simd::testing::{Block, Model, Operand, for_each_simd, rng};
use crate::layout::Layout;

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn quantized() -> Vec<DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_quantized()).collect()
}

/// Those that hold 0 and 1 beside each other, for tests that choose the weights.
const PRECISE: [DType; 8] = {
    use DType::*;
    [Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, Q2_K, MXFP4]
};

/// The most that rounding to F16 changes a value by, relatively.
const F16_ROUNDING: f64 = 1.0 / 2048.0;

struct Case {
    x: Operand,
    weights: Vec<(Operand, Option<Vec<f32>>)>,
    experts: Option<(Vec<i32>, Layout)>,
    activated: bool,
    gated: bool,
    residual: Option<Vec<f32>>,
}

impl Case {
    fn plain(x: Operand, w: Operand) -> Self {
        let weights = vec![(w, None)];
        Self { x, weights, experts: None, activated: false, gated: false, residual: None }
    }

    /// The first weight is of `dtype`, and its siblings of the `family`.
    fn random(seed: u64, dtype: DType, family: &[DType]) -> Self {
        let rng = &mut rng(seed);
        let count = *[1, 1, 2, 3].choose(rng).unwrap();
        let dtypes = [dtype, *family.choose(rng).unwrap(), *family.choose(rng).unwrap()];
        let block = dtypes[..count].iter().map(|dtype| dtype.block_size()).max().unwrap();
        let mut pick = |sizes: &[usize]| *sizes.choose(rng).unwrap();
        let depth = block
            * match block {
                1 => pick(&[1, 3, 16, 37, 128, 300, 530]),
                32 => pick(&[1, 3, 5, 8, 18]),
                64 | 128 => pick(&[1, 2, 5]),
                _ => pick(&[1, 2]),
            };
        let tokens = pick(&[1, 1, 2, 3, 7, 8, 16, 17, 23, 53, 310]);
        let batch = if tokens > 50 { 1 } else { pick(&[1, 1, 2, 3]) };
        let mut columns = [(); 3].map(|()| pick(&[1, 3, 8, 16, 29, 48, 64, 101]));
        let (gated, routed) = (count == 2 && rng.random_bool(0.5), rng.random_bool(0.25));
        if gated {
            columns[1] = columns[0];
        }
        let rows = rng.random_bool(0.6);
        let mut x = Operand::random(rng, DType::F32, &[batch, tokens, depth], rows);
        if block > 1 {
            make_exact_in_bytes(&mut x, &dtypes[..count]);
        }
        let weights = (dtypes.into_iter().zip(columns).take(count)).map(|(dtype, columns)| {
            let sizes = [if routed { 3 } else { batch }, columns, depth];
            let rows = block > 1 || rng.random_bool(0.4);
            let w = Operand::random(rng, dtype, &sizes, rows);
            (w, rng.random_bool(0.3).then(|| (0..columns).map(|_| rng.random()).collect()))
        });
        let weights = weights.collect();
        let ids = (0..batch * tokens).map(|_| rng.random_range(0..3)).collect();
        let experts = routed.then(|| (ids, Layout::dense(&[batch, tokens])));
        let len = batch * tokens * columns[..count - usize::from(gated)].iter().sum::<usize>();
        let residual = rng.random_bool(0.3).then(|| (0..len).map(|_| rng.random()).collect());
        Self { x, weights, experts, activated: rng.random_bool(0.3), gated, residual }
    }

    fn run<S: IntSimd>(&self, simd: S, threads: usize, len: usize) -> Result<Vec<f32>> {
        let projections =
            self.weights.iter().map(|(w, bias)| Projection { w: w.view(), bias: bias.as_deref() });
        let absolute = |_, values: &mut [f32]| values.iter_mut().for_each(|x| *x = x.abs());
        let args = MatmulArgs {
            x: self.x.view(),
            projections: &projections.collect::<Vec<_>>(),
            experts: self.experts.as_ref().map(|(ids, layout)| View {
                data: bytemuck::cast_slice(ids),
                dtype: DType::I32,
                layout,
            }),
            activation: self.activated.then_some(absolute),
            gated: self.gated,
            residual: self.residual.as_deref(),
        };
        let mut out = vec![1e30; len];
        let cpu = Cpu { isa: Isa::best(), workers: &Workers::new(threads) };
        multiply(simd, cpu, &args, &mut out).map(|()| out)
    }

    /// Each result, with the size of its terms.
    fn expected(&self) -> Vec<(f64, f64)> {
        let &[batch, tokens, depth] = &self.x.layout.sizes[..] else { unreachable!() };
        let mut out = Vec::new();
        let results = 0..self.weights.len() - usize::from(self.gated);
        for (number, row) in results.flat_map(|n| (0..batch * tokens).map(move |row| (n, row))) {
            let x: Vec<f64> =
                (0..depth).map(|k| self.x.get(&[row / tokens, row % tokens, k])).collect();
            let matrix = self.experts.as_ref().map_or(row / tokens, |(ids, _)| ids[row] as usize);
            let project = |number: usize, column: usize| {
                let (w, bias) = &self.weights[number];
                let bias = bias.as_ref().map_or(0.0, |bias| bias[column].into());
                let terms = x.iter().enumerate().map(|(k, x)| x * w.get(&[matrix, column, k]));
                let (sum, size) =
                    terms.fold((bias, 1.0), |(sum, size), t| (sum + t, size + t.abs()));
                (if self.activated && number == 0 { sum.abs() } else { sum }, size)
            };
            for column in 0..self.weights[number].0.layout.sizes[1] {
                let (value, size) = project(number, column);
                let (factor, other) = if self.gated { project(1, column) } else { (1.0, 0.0) };
                let residual = self.residual.as_ref().map_or(0.0, |all| all[out.len()].into());
                out.push((value * factor + residual, size * factor.abs() + other * value.abs()));
            }
        }
        out
    }

    /// Checks that errors are within `tolerance` of the size of the terms.
    fn check(&self, threads: usize, tolerance: f64, label: &str) {
        let expected = self.expected();
        for_each_simd!(|simd| {
            let out = self.run(simd, threads, expected.len()).unwrap();
            for (at, (&got, &(want, size))) in out.iter().zip(&expected).enumerate() {
                let close = (f64::from(got) - want).abs() <= tolerance * (size + 1.0);
                let agrees = if want.is_finite() { close } else { !got.is_finite() };
                assert!(
                    agrees,
                    "{label}, {} with VNNI {}, element {at}: {got}, not {want}",
                    std::any::type_name_of_val(&simd),
                    simd.has_vnni()
                );
            }
        });
    }
}

/// Makes each block of 32 integers that reach 127, times a power of two. Rounding then loses
/// nothing, and the quantized kernels can be held to the precision of floats.
///
/// Where one of `dtypes` limits sums of activations, all but the largest are kept small.
fn make_exact_in_bytes(x: &mut Operand, dtypes: &[DType]) {
    let is_limited = dtypes.iter().any(|&dtype| {
        let scheme = quantized::prepare(Model::<8> { vnni: false }, dtype, 1).1;
        scheme.pair_limit().or(scheme.run_limit()).is_some()
    });
    if x.layout.strides[2] == 0 {
        return;
    }
    for block in 0..x.layout.numel() / 32 {
        let places: Vec<usize> = (0..32).map(|at| x.layout.locate(block * 32 + at)).collect();
        let unit = places.iter().map(|&at| x.values[at].abs()).fold(0.0, f32::max) / 127.0;
        let power = 0.5f32.powi(5 + (block * 7 % 5) as i32);
        let mut bytes = Vec::from_iter(places.iter().map(|&at| (x.values[at] / unit).round()));
        if is_limited {
            let top = bytes.iter().position(|byte| byte.abs() == 127.0).unwrap();
            let sign = bytes[top].signum();
            bytes.iter_mut().for_each(|byte| *byte = (*byte / 3.2).round());
            (bytes[top], bytes[top ^ 1]) = (127.0 * sign, -bytes[top ^ 1].abs().max(1.0) * sign);
        }
        places.into_iter().zip(bytes).for_each(|(at, byte)| x.values[at] = byte * power);
    }
    x.encode();
}

fn dense(dtype: DType, sizes: [usize; 3], value: impl FnMut(usize) -> f32) -> Operand {
    let layout = Layout::dense(&sizes);
    Operand::new(dtype, (0..layout.numel()).map(value).collect(), layout)
}

/// A seeded case with `depth` values in each row, whose activations lose nothing to rounding.
fn exact_case(dtype: DType, [matrices, tokens, columns, depth]: [usize; 4]) -> Case {
    let rng = &mut rng((tokens * 1000 + columns) as u64);
    let mut x = dense(DType::F32, [1, tokens, depth], |_| rng.random_range(-1.0..1.0));
    if dtype.is_quantized() {
        make_exact_in_bytes(&mut x, &[dtype]);
    }
    Case::plain(x, dense(dtype, [matrices, columns, depth], |_| rng.random_range(-1.0..1.0)))
}

#[test]
fn every_remainder_of_the_columns_is_multiplied() {
    // One count of tokens for each kernel. The formats share how they meet the columns.
    let quantized = [1, 3, 17].map(|tokens| (DType::Q8_0, tokens, 128, 3e-6));
    let floats =
        [(DType::F32, 2, 19, 3e-6), (DType::F32, 9, 19, 3e-6), (DType::F16, 32, 256, F16_ROUNDING)];
    for (dtype, tokens, depth, tolerance) in quantized.into_iter().chain(floats) {
        for columns in (1..=TASK_COLUMNS + 33).chain(250..262) {
            let label = format!("{tokens} tokens by {columns} of {dtype}");
            exact_case(dtype, [1, tokens, columns, depth]).check(
                1 + columns % 2,
                tolerance,
                &label,
            );
        }
    }
}

/// For activations that lose nothing to bytes.
fn tolerance(dtype: DType, tokens: usize, depth: usize) -> f64 {
    let is_half = matches!(dtype, DType::F16 | DType::BF16);
    if is_half && int16::suits(Model::<8> { vnni: true }, tokens, depth) {
        F16_ROUNDING
    } else {
        3e-6
    }
}

#[test]
fn experts_may_be_routed_as_unevenly_as_can_be() {
    // The kernel is chosen for the average count, and meets counts far from it.
    for dtype in [DType::Q4_0, DType::F32, DType::F16] {
        for (busy, idle) in [(17, 7), (40, 4), (70, 1)] {
            for columns in (1..=33).chain([90, 115]) {
                let depth = if dtype == DType::F16 { 256 } else { 128 };
                let ids = Vec::from_iter((0..busy + idle).map(|row| (idle - row).max(0)));
                let mut case = exact_case(dtype, [8, ids.len(), columns, depth]);
                case.experts = Some((ids, Layout::dense(&case.x.layout.sizes[..2])));
                let tolerance = if dtype == DType::F16 { F16_ROUNDING } else { 3e-6 };
                case.check(
                    1 + columns % 2,
                    tolerance,
                    &format!("{busy} rows by {columns} of {dtype}"),
                );
            }
        }
    }
}

#[test]
fn activations_that_are_not_finite_spoil_their_own_row_only() {
    for dtype in quantized().into_iter().chain(FLOATS) {
        for tokens in [1, 5, 20, 33] {
            let value = |at| match at {
                7 => f32::NAN,
                300 => f32::NEG_INFINITY,
                512..768 => 0.0,
                768..1024 => 1e-42,
                _ => 1.0,
            };
            let w = Operand::random(&mut rng(1), dtype, &[1, 16, 256], true);
            let case = Case::plain(dense(DType::F32, [1, tokens, 256], value), w);
            case.check(1, tolerance(dtype, tokens, 256), &format!("{tokens} tokens of {dtype}"));
        }
    }
}

#[test]
fn a_large_input_is_packed_in_rounds() {
    let rng = &mut rng(2);
    let x = dense(DType::F32, [1, 70_000, 17], |_| rng.random());
    Case::plain(x, Operand::random(rng, DType::F32, &[1, 5, 17], true)).check(3, 3e-6, "rounds");
}

#[test]
fn an_expert_out_of_range_is_an_error() {
    for id in [-1, 3] {
        let (x, w) = (dense(DType::F32, [1, 2, 4], |_| 1.0), dense(DType::F32, [3, 2, 4], |_| 1.0));
        let experts = Some((vec![0, id], Layout::dense(&[1, 2])));
        let error = Case { experts, ..Case::plain(x, w) }
            .run(Model::<16> { vnni: true }, 1, 4)
            .unwrap_err();
        assert!(
            matches!(error, Error::IndexOutOfRange { index, size: 3 } if index == i64::from(id))
        );
    }
}
