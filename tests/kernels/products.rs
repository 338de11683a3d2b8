//! Products with every weight type and every choice of kernels, against f64 arithmetic.

use ggml_torch::DType::{self, *};
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::{Context, Kernels, Tensor};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::common::BASELINE;
use crate::context;

const TYPES: [DType; 21] = [
    F32, F16, BF16, Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL,
    IQ4_XS, TQ1_0, TQ2_0, MXFP4, NVFP4,
];
const DEPTH: usize = 256;
const EXPERTS: usize = 2;

/// Stored matrices, and the values that they stand for.
struct Weights {
    stack: Tensor,
    first: Tensor,
    decoded: Vec<f32>,
}

impl Weights {
    fn random(ctx: &Context, dtype: DType, columns: usize) -> Self {
        let stack = ctx.randn((EXPERTS, columns, DEPTH)).to(dtype);
        let first = stack.select(0, 0).deep_clone();
        ctx.eval([&stack, &first]).unwrap();
        Self { decoded: stack.to_vec().unwrap(), stack, first }
    }

    /// Multiplies the rows of `x` by the first matrix, and then by each matrix in turn.
    fn check(&self, x: &[f32], what: &str) {
        let (ctx, tokens) = (self.stack.context(), x.len() / DEPTH);
        let input = ctx.tensor(x, (tokens, 1, DEPTH)).unwrap();
        let in_turn = Vec::from_iter((0..tokens).map(|token| (token % EXPERTS) as i64));
        let routed = input.expert_linear(&self.stack, &ctx.tensor(&in_turn, (tokens, 1)).unwrap());
        for (product, matrices) in [(input.linear(&self.first, None), 1), (routed, EXPERTS)] {
            let results = product.to_vec::<f32>().unwrap();
            let rows = x.chunks(DEPTH).zip(results.chunks(self.first.size(0)));
            for (token, (x, results)) in rows.enumerate() {
                let weights = self.decoded[token % matrices * self.first.numel()..].chunks(DEPTH);
                for (&got, w) in results.iter().zip(weights) {
                    let want: f64 =
                        x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
                    let agrees = match want.is_finite() {
                        true => {
                            (f64::from(got) - want).abs()
                                <= self.tolerance() * length(x) * length(w)
                        }
                        false => got.is_nan() || f64::from(got) == want,
                    };
                    let (dtype, sizes) = (self.first.dtype(), product.sizes());
                    assert!(agrees, "{what}, {dtype}, row {token} of {sizes:?}: {got}, not {want}");
                }
            }
        }
    }

    /// For the product of the lengths of two rows. Unrelated rows give a sixteenth of that.
    fn tolerance(&self) -> f64 {
        match self.first.dtype() {
            F32 => 1e-6,
            F16 => 1e-4,
            BF16 => 1e-3,
            _ => 2.5e-3,
        }
    }
}

fn length(row: &[f32]) -> f64 {
    row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt()
}

/// ggml repacks some types, where the columns are a multiple of 8.
fn for_each_weight(columns: &[usize], body: impl Fn(&Weights, &mut Pcg64Mcg, String)) {
    for (round, kernels) in [Kernels::Auto, BASELINE, Kernels::Ggml].into_iter().enumerate() {
        let (ctx, rng) = (context(kernels, 1 + round % 2), &mut Pcg64Mcg::seed_from_u64(1));
        for dtype in TYPES {
            for &columns in columns {
                body(&Weights::random(&ctx, dtype, columns), rng, format!("{kernels:?}"));
            }
        }
    }
}

fn uniform(tokens: usize, rng: &mut impl Rng) -> Vec<f32> {
    (0..tokens * DEPTH).map(|_| rng.random_range(-1.0..1.0)).collect()
}

#[test]
fn every_choice_of_kernels_multiplies_every_type_within_rounding() {
    for_each_weight(&[24, 13, 91], |weights, rng, kernels| {
        for tokens in [1, 7, 35] {
            weights.check(&uniform(tokens, rng), &kernels);
        }
    });
}

#[test]
fn types_that_can_only_be_read_are_multiplied_too() {
    for kernels in [Kernels::Auto, BASELINE, Kernels::Ggml] {
        let (ctx, rng) = (context(kernels, 2), &mut Pcg64Mcg::seed_from_u64(3));
        let file = Checkpoint::open("tests/data/checkpoints/types.gguf").unwrap();
        let state = file.state_dict(&ctx).unwrap();
        for name in ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"] {
            // Python's `gguf` package decoded these two rows.
            let decoded = state[&*format!("{name}.expected")].to_vec::<f32>().unwrap();
            let first = state[name].clone();
            let stack = first.unsqueeze(0).expand((EXPERTS, 2, DEPTH));
            let weights = Weights { stack, first, decoded: decoded.repeat(EXPERTS) };
            for tokens in [1, 7, 35] {
                weights.check(&uniform(tokens, rng), &kernels.to_string());
            }
        }
    }
}

#[test]
fn a_plan_serves_other_weights_of_the_same_type() {
    let (ctx, rng) = (context(Kernels::Ggml, 1), &mut Pcg64Mcg::seed_from_u64(2));
    for dtype in [Q4_0, Q4_K, IQ4_NL] {
        let (both, x) = ([(); 2].map(|()| Weights::random(&ctx, dtype, 24)), uniform(1, rng));
        let input = ctx.tensor(&x, DEPTH).unwrap();
        for weights in &both {
            let got = input.linear(&weights.first, None).to_vec::<f32>().unwrap();
            for (got, w) in got.into_iter().zip(weights.decoded.chunks(DEPTH)) {
                let want: f64 = x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
                assert!((f64::from(got) - want).abs() < 0.25, "{dtype}: {got}, not {want}");
            }
        }
    }
}

#[test]
fn activations_of_any_magnitude_keep_their_precision() {
    let sizes = [3e3, 1.0, 1e5, 1e-5, 1e8, 0.0, 1e-20, 1e30];
    for_each_weight(&[16], |weights, rng, kernels| {
        for (first, tokens) in (0..sizes.len()).map(|first| (first, 1)).chain([(0, 8), (0, 70)]) {
            let mut x = uniform(tokens, rng);
            for (row, size) in x.chunks_mut(DEPTH).zip(sizes.iter().cycle().skip(first)) {
                // With a mean, as the sum of a block can overflow too.
                row.iter_mut().for_each(|x| *x = (*x + 1.0) * size);
            }
            weights.check(&x, &kernels);
        }
    });
}

#[test]
fn nan_and_infinity_reach_their_own_row_and_no_other() {
    for_each_weight(&[16], |weights, rng, kernels| {
        for tokens in [1, 5, 70] {
            for value in [f32::NAN, f32::NEG_INFINITY] {
                let mut x = uniform(tokens, rng);
                x[rng.random_range(0..tokens * DEPTH)] = value;
                weights.check(&x, &kernels);
            }
        }
    });
}

#[test]
fn small_gradients_pass_through_f16_weights() {
    for kernels in [Kernels::Auto, Kernels::Ggml] {
        let ctx = context(kernels, 1);
        let (x, weight) = (ctx.ones((2, 40)).requires_grad_(true), ctx.full((24, 40), 0.5).to(F16));
        let gradients = (x.linear(&weight, None).sum(..) * 1e-9).backward().unwrap();
        for got in gradients[&x].to_vec::<f32>().unwrap() {
            assert!((got / 12e-9 - 1.0).abs() < 1e-5, "{kernels:?}: {got}");
        }
    }
}
