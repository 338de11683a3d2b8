//! Products with F32, F16 and BF16 weights.

use super::*;

#[test]
fn float_weights_match_f64_arithmetic() {
    for seed in 0..240 {
        let case = Case::random(seed, FLOATS[seed as usize % 3], &FLOATS);
        case.check(1 + seed as usize % 5, 3e-6, &format!("seed {seed}"));
    }
}

#[test]
fn every_remainder_of_the_tokens_and_of_the_depth_is_multiplied() {
    for dtype in FLOATS {
        for tokens in (1..=50).chain([GROUP_TOKENS + 1]) {
            let depth = if tokens < 32 { 110 + tokens } else { 32 * (1 + tokens % 12) };
            let label = format!("{tokens} tokens of {depth} of {dtype}");
            let case = exact_case(dtype, [1, tokens, 65 + tokens % 32, depth]);
            case.check(1 + tokens % 3, tolerance(dtype, tokens, depth), &label);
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
