use rand::Rng;
use rand::seq::IndexedRandom;

use super::*;
use crate::Error;
use crate::cpu::Workers;
use crate::kernels::simd::Soft;
use crate::kernels::simd::testing::{Operand, for_each_simd, rng};
use crate::layout::Layout;

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
const QUANTIZED: [DType; 6] =
    [DType::Q8_0, DType::Q4_0, DType::Q5_0, DType::Q4_K, DType::Q5_K, DType::Q6_K];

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
            make_exact_in_bytes(&mut x);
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
                    "{label}, {}, element {at}: {got}, not {want}",
                    std::any::type_name_of_val(&simd)
                );
            }
        });
    }
}

/// Makes each block of 32 integers that reach 127, times a power of two. Rounding then loses
/// nothing, and the quantized kernels can be held to the precision of floats.
fn make_exact_in_bytes(x: &mut Operand) {
    if x.layout.strides[2] == 0 {
        return;
    }
    for block in 0..x.layout.numel() / 32 {
        let places: Vec<usize> = (0..32).map(|at| x.layout.locate(block * 32 + at)).collect();
        let unit = places.iter().map(|&at| x.values[at].abs()).fold(0.0, f32::max) / 127.0;
        let power = 0.5f32.powi(5 + (block * 7 % 5) as i32);
        places.into_iter().for_each(|at| x.values[at] = (x.values[at] / unit).round() * power);
    }
    x.encode();
}

fn dense(dtype: DType, sizes: [usize; 3], value: impl FnMut(usize) -> f32) -> Operand {
    let layout = Layout::dense(&sizes);
    Operand::new(dtype, (0..layout.numel()).map(value).collect(), layout)
}

#[test]
fn float_weights_match_f64_arithmetic() {
    for seed in 0..240 {
        let case = Case::random(seed, FLOATS[seed as usize % 3], &FLOATS);
        case.check(1 + seed as usize % 5, 3e-6, &format!("seed {seed}"));
    }
}

#[test]
fn quantized_weights_match_dequantized_f64_arithmetic() {
    for seed in 0..240 {
        let case = Case::random(seed, QUANTIZED[seed as usize % 6], &QUANTIZED);
        case.check(1 + seed as usize % 5, 3e-6, &format!("seed {seed}"));
    }
}

#[test]
fn one_token_matches_dequantized_f64_arithmetic_at_any_depth() {
    let rng = &mut rng(5);
    for round in 0..120 {
        let dtypes = [QUANTIZED[round % 6], *QUANTIZED.choose(rng).unwrap()];
        let block = dtypes[0].block_size().max(dtypes[1].block_size());
        let (depth, columns) =
            (block * rng.random_range(1..=768 / block), rng.random_range(1..700));
        let mut x = Operand::random(rng, DType::F32, &[1, 1, depth], true);
        make_exact_in_bytes(&mut x);
        let [first, second] =
            dtypes.map(|dtype| Operand::random(rng, dtype, &[1, columns, depth], true));
        let mut case = Case { gated: rng.random(), ..Case::plain(x, first) };
        case.weights.push((second, None));
        case.check(1 + round % 5, 3e-6, &format!("round {round}"));
    }
}

/// A seeded case with `depth` values in each row, whose activations lose nothing to rounding.
fn exact_case(dtype: DType, [matrices, tokens, columns, depth]: [usize; 4]) -> Case {
    let rng = &mut rng((tokens * 1000 + columns) as u64);
    let mut x = dense(DType::F32, [1, tokens, depth], |_| rng.random_range(-1.0..1.0));
    if dtype.is_quantized() {
        make_exact_in_bytes(&mut x);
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

#[test]
fn every_remainder_of_the_tokens_and_of_the_depth_is_multiplied() {
    for dtype in QUANTIZED.into_iter().chain(FLOATS) {
        for tokens in (1..=50).chain([GROUP_TOKENS + 1]) {
            let depth = match dtype.block_size() {
                1 if tokens < 32 => 110 + tokens,
                256 => 256,
                _ => 32 * (1 + tokens % 12),
            };
            let in_int16 =
                !dtype.is_quantized() && dtype != DType::F32 && int16::suits(tokens, depth);
            let (columns, tolerance) =
                (65 + tokens % 32, if in_int16 { F16_ROUNDING } else { 3e-6 });
            let label = format!("{tokens} tokens of {depth} by {columns} of {dtype}");
            exact_case(dtype, [1, tokens, columns, depth]).check(1 + tokens % 3, tolerance, &label);
        }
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
fn large_features_do_not_erase_small_ones_in_a_product_with_halves() {
    let rng = &mut rng(7);
    for (round, large) in [2e2, 1e3, 6e4, 1e12, 1e30].into_iter().cycle().take(20).enumerate() {
        let (dtype, period) =
            (if large > 6e4 { DType::BF16 } else { DType::F16 }, [128, 50, 2][round % 3]);
        // Each result is one value of the operand that has outliers, so its error is that value's own.
        let mut uneven = |at: usize| match at % 288 % period == 1 && at / 288 % 3 != 1 {
            true => large,
            false => rng.random_range(0.5..0.75),
        };
        let pick = |at: usize| f32::from(at % 288 == at / 288 * 7);
        let sizes = [1, 41, 288];
        let case = match round % 2 {
            0 => Case::plain(dense(DType::F32, sizes, &mut uneven), dense(dtype, sizes, pick)),
            _ => Case::plain(dense(DType::F32, sizes, pick), dense(dtype, sizes, &mut uneven)),
        };
        let expected = case.expected();
        for_each_simd!(|simd| {
            for (got, (want, _)) in case.run(simd, 2, 41 * 41).unwrap().into_iter().zip(&expected) {
                assert!(
                    (f64::from(got) / want - 1.0).abs() < 6e-3,
                    "round {round}: {got}, not {want}"
                );
            }
        });
        // Where both have outliers, each term is counted once.
        let both = [DType::F32, dtype].map(|dtype| dense(dtype, sizes, |at| uneven(at).min(1e12)));
        let [x, w] = both;
        Case::plain(x, w).check(2, F16_ROUNDING, &format!("round {round}"));
    }
}

#[test]
fn rounding_activations_costs_little() {
    let rng = &mut rng(0);
    for dtype in QUANTIZED {
        let x = dense(DType::F32, [1, 20, 512], |_| rng.random_range(-3.0..3.0));
        Case::plain(x, Operand::random(rng, dtype, &[1, 40, 512], true))
            .check(2, 1.5e-3, "rounded");
    }
}

#[test]
fn a_block_keeps_its_precision_beside_blocks_of_any_size() {
    let rng = &mut rng(6);
    for (round, dtype) in QUANTIZED.into_iter().cycle().take(24).enumerate() {
        // Each column of the weights reads one block, so its error is that block's own.
        let whole = 10f32.powi(rng.random_range(-20..20));
        let sizes: Vec<f32> = (0..20 * 8).map(|_| whole * 1e6f32.powf(rng.random())).collect();
        let x = dense(DType::F32, [1, 20, 256], |at| sizes[at / 32] * rng.random_range(-1.0..1.0));
        let w = dense(dtype, [1, 8, 256], |at| f32::from(at / 256 == at % 256 / 32));
        let case = Case::plain(x, w);
        let expected = case.expected();
        for_each_simd!(|simd| {
            let out = case.run(simd, 1, sizes.len()).unwrap();
            for ((got, (want, _)), size) in out.into_iter().zip(&expected).zip(&sizes) {
                let error = (f64::from(got) - want).abs() / f64::from(*size);
                // 32 values, each within half a step that is at most twice the finest.
                assert!(error <= 32.0 / 127.0, "round {round}: {got}, not {want}");
            }
        });
    }
}

#[test]
fn an_outlier_does_not_drown_its_block_in_a_large_product() {
    let rng = &mut rng(4);
    for (round, dtype) in QUANTIZED.into_iter().enumerate() {
        // Bytes alone would round the rest of each outlier's block to 0, which is an error of 12%.
        let is_outlier = |at: usize| at % 256 == 32 * round + 5;
        let x = dense(DType::F32, [1, 23, 512], |at| match is_outlier(at) && at / 512 % 3 > 0 {
            true => 1000.0,
            false => rng.random_range(0.5..1.0),
        });
        let w = dense(dtype, [1, 53, 512], |at| if is_outlier(at) { 0.0 } else { 1.0 });
        Case::plain(x, w).check(1 + round % 5, 3e-3, &dtype.to_string());
    }
}

#[test]
fn large_products_with_halves_lose_less_than_f16_activations_would() {
    let rng = &mut rng(3);
    for round in 0..20 {
        let dtype = [DType::F16, DType::BF16][round % 2];
        let (tokens, columns) = (rng.random_range(32..70), rng.random_range(5..110));
        let depth = 32 * rng.random_range(8..19);
        let x = Operand::random(rng, DType::F32, &[1, tokens, depth], round % 4 < 3);
        let w = Operand::random(rng, dtype, &[1, columns, depth], true);
        Case::plain(x, w).check(1 + round % 5, F16_ROUNDING, &format!("round {round}"));
    }
}

#[test]
fn words_do_not_overflow_or_vanish_at_any_magnitude() {
    // Equal values, or a single one, make the largest sums.
    for (size, period) in [(1e-25, 1), (1.0, 1), (1.0, 128), (1e25, 1), (1e25, 128)] {
        let value = |at: usize| f32::from(at.is_multiple_of(period));
        let x = dense(DType::F32, [1, 32, 256], |at| size * value(at));
        let case = Case::plain(x, dense(DType::F16, [1, 8, 256], |at| -value(at)));
        for_each_simd!(|simd| for got in case.run(simd, 1, 32 * 8).unwrap() {
            assert!((got / size / (256 / period) as f32 + 1.0).abs() < 5e-4, "{size}: {got}");
        });
    }
}

#[test]
fn the_largest_bytes_do_not_overflow() {
    for (dtype, tokens) in
        QUANTIZED.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 2), (dtype, 18)])
    {
        let x = dense(DType::F32, [1, tokens, 256], |at| {
            if (at / 256).is_multiple_of(2) { 1.0 } else { -1.0 }
        });
        // One weight in each 16 takes the lowest code, or the highest, and the others the opposite.
        let sign = |at: usize| {
            if at.is_multiple_of(16) == (at / 256).is_multiple_of(2) { -1.0 } else { 1.0 }
        };
        Case::plain(x, dense(dtype, [1, 16, 256], sign)).check(1, 3e-6, &dtype.to_string());
    }
}

#[test]
fn activations_that_are_not_finite_spoil_their_own_row_only() {
    for dtype in QUANTIZED.into_iter().chain(FLOATS) {
        for tokens in [1, 5, 20, 33] {
            let value = |at| match at {
                7 => f32::NAN,
                300 => f32::NEG_INFINITY,
                512..768 => 0.0,
                768..1024 => 1e-42,
                _ => 1.0,
            };
            let w = Operand::random(&mut rng(1), dtype, &[1, 16, 256], true);
            let in_int16 = matches!(dtype, DType::F16 | DType::BF16) && int16::suits(tokens, 256);
            let tolerance = if in_int16 { F16_ROUNDING } else { 3e-6 };
            Case::plain(dense(DType::F32, [1, tokens, 256], value), w).check(
                1,
                tolerance,
                "not finite",
            );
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
        let error = Case { experts, ..Case::plain(x, w) }.run(Soft::<16>, 1, 4).unwrap_err();
        assert!(
            matches!(error, Error::IndexOutOfRange { index, size: 3 } if index == i64::from(id))
        );
    }
}
