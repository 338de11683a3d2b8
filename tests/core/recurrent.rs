//! The causal convolution and the scans, on every kind of device, against f64 arithmetic.

use ggml_torch::{Backend, Context, CpuOptions, DType, Tensor};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::common::BASELINE;
use crate::naive::Array;
use crate::support::{assert_close, context, every_target, values};

/// Ours for the least instruction set as well, whose vectors leave other remainders.
fn targets() -> Vec<(Context, Backend)> {
    let least = Backend::cpu(CpuOptions::new().threads(3).kernels(BASELINE)).unwrap();
    every_target().into_iter().chain([(context(&[&least]), least)]).collect()
}

/// The values on `device`, in any float type, under a view that has gaps or is transposed.
fn disguised(x: &Array, (ctx, device): &(Context, Backend), rng: &mut impl Rng) -> Tensor {
    let dtype = *[DType::F32, DType::F32, DType::F16, DType::BF16].choose(rng).unwrap();
    let (x, dim) = (x.tensor(ctx).to(dtype), rng.random_range(0..x.sizes.len()));
    match rng.random_range(0..3) {
        0 => x.to_device(device),
        1 => x.transpose(dim, -1).contiguous().to_device(device).transpose(dim, -1),
        _ => Tensor::cat(&[&x, &x], dim).to_device(device).narrow(dim, x.size(dim), x.size(dim)),
    }
}

/// Runs `op` on random runs of the tokens, and compares all results and the last state.
fn check(
    op: impl Fn(&dyn Fn(&Tensor) -> Tensor, &Tensor) -> (Tensor, Tensor),
    mut state: Tensor,
    [y, after]: &[Array; 2],
    rng: &mut impl Rng,
    what: impl Fn() -> String,
) {
    let (tokens, mut start, mut results) = (y.sizes[1], 0, Vec::new());
    while start < tokens {
        let len = (*[0, 1, 1, 2, 5, tokens].choose(rng).unwrap()).min(tokens - start);
        let result;
        (result, state) = op(&|x| x.narrow(1, start, len), &state);
        match rng.random_range(0..3) {
            0 => result.eval().unwrap(),
            1 => state.eval().unwrap(),
            _ => {}
        }
        results.push(result);
        start += len;
    }
    let all = Tensor::cat(&results, 1);
    drop(results);
    assert_eq!((all.sizes(), state.sizes()), (&y.sizes[..], &after.sizes[..]));
    assert_close(&values(&all), &y.data, 1e-4, &what);
    assert_close(&values(&state), &after.data, 1e-4, &what);
}

#[test]
fn a_causal_convolution_continues_from_its_state() {
    for target in targets() {
        for seed in 0..40 {
            let rng = &mut Pcg64Mcg::seed_from_u64(seed);
            let [batch, tokens, channels, kernel] =
                [&[1, 2][..], &[1, 2, 7, 70], &[1, 19, 128, 1030], &[1, 2, 3, 4, 4, 7]]
                    .map(|sizes| *sizes.choose(rng).unwrap());
            let past = kernel - 1;
            let inputs = [
                &[batch, tokens, channels][..],
                &[channels, kernel],
                &[channels],
                &[batch, past, channels],
            ]
            .map(|sizes| Array::random(sizes, rng));
            let ([x, weight, bias, state], biased) = (&inputs, rng.random_bool(0.5));
            let joined = |i: &[usize], at: usize| match at.checked_sub(past) {
                Some(at) => x.along(i, 1, at),
                None => state.along(i, 1, at),
            };
            let y = Array::from_fn(&x.sizes, |i| {
                let terms = (0..kernel).map(|tap| joined(i, i[1] + tap) * weight.at(&[i[2], tap]));
                terms.sum::<f64>() + if biased { bias.at(i) } else { 0.0 }
            });
            let expected = [y, Array::from_fn(&state.sizes, |i| joined(i, tokens + i[1]))];

            let [x, weight, bias, state] = inputs.each_ref().map(|x| disguised(x, &target, rng));
            let bias = biased.then_some(&bias);
            let what = || format!("seed {seed} on {:?}", target.1);
            check(
                |cut, state| cut(&x).causal_conv1d(&weight, bias, state),
                state,
                &expected,
                rng,
                what,
            );
        }
    }
}

#[test]
fn a_convolution_and_its_activation_run_as_one() {
    for (ctx, _) in [&targets()[0], &targets()[3]] {
        let [x, weight, past] =
            [&[2, 70, 1030][..], &[1030, 4], &[2, 3, 1030]].map(|x| ctx.randn(x));
        let conv = || x.causal_conv1d(&weight, None, &past).0;
        let silu = |x: f32| f64::from(x) / (1.0 + f64::from(-x).exp());
        let expected = Vec::from_iter(values(&conv()).into_iter().map(silu));
        let fused = conv().silu();
        assert_close(&values(&fused), &expected, 1e-6, String::new);
        // The other op makes the next state.
        assert_eq!(ctx.scheduler().last_graph().unwrap().splits[0].ops, 2);
    }
}

#[test]
fn a_large_state_is_the_same_token_by_token_as_all_at_once() {
    for (ctx, _) in targets() {
        let [q, k, v] = [(); 3].map(|()| ctx.randn((1, 13, 8, 128)) / 8.0);
        let (gate, mut state) = (ctx.rand((1, 13, 8)), ctx.randn((1, 8, 128, 128)));
        let (whole, last) = q.gated_delta_rule(&k, &v, &-&gate, &gate, &state);
        for at in 0..13 {
            let [q, k, v, gate, want] = [&q, &k, &v, &gate, &whole].map(|x| x.narrow(1, at, 1));
            let y;
            (y, state) = q.gated_delta_rule(&k, &v, &-&gate, &gate, &state);
            approx::assert_abs_diff_eq!(y, want, epsilon = 1e-5);
        }
        approx::assert_abs_diff_eq!(state, last, epsilon = 1e-5);
    }
}

/// The batch, the tokens, the groups, the heads, and the widths of the keys and of the values.
fn scan_sizes(rng: &mut impl Rng) -> [usize; 6] {
    let [batch, tokens, groups, each] = [&[1, 2][..], &[1, 3, 20, 39], &[1, 2], &[1, 2, 3]]
        .map(|sizes| *sizes.choose(rng).unwrap());
    let widths = [[1, 1], [5, 5], [32, 32], [64, 64], [19, 38], [40, 7], [128, 16], [16, 160]];
    let [key_dim, value_dim] = *widths.choose(rng).unwrap();
    [batch, tokens, groups, groups * each, key_dim, value_dim]
}

#[test]
fn the_gated_delta_rule_continues_from_its_state() {
    for target in targets() {
        for seed in 0..40 {
            let rng = &mut Pcg64Mcg::seed_from_u64(seed);
            let [batch, tokens, groups, heads, dk, dv] = scan_sizes(rng);
            let [q, k] = [(); 2].map(|()| Array::random(&[batch, tokens, groups, dk], rng));
            let [decay, beta] = [(); 2].map(|()| Array::random(&[batch, tokens, heads], rng));
            let inputs = [
                q,
                k.map(|k| k / 8.0),
                Array::random(&[batch, tokens, heads, dv], rng),
                decay.map(|decay| -decay.abs() / 4.0),
                beta.map(|beta| beta.abs() / 2.0),
                Array::random(&[batch, heads, dk, dv], rng),
            ];
            let [q, k, v, decay, beta, state] = &inputs;
            let mut after = state.clone();
            let y = Array::from_fn(&v.sizes, |i| {
                let [q, k] = [q, k].map(|x| x.line(&[i[0], i[1], i[2] * groups / heads, 0], 3));
                let column = after.data[(i[0] * heads + i[2]) * dk * dv + i[3]..].iter_mut();
                let mut column = Vec::from_iter(column.step_by(dv).take(dk));
                column.iter_mut().for_each(|s| **s *= decay.at(&i[..3]).exp());
                let recalled: f64 = column.iter().zip(&k).map(|(s, k)| **s * k).sum();
                let delta = beta.at(&i[..3]) * (v.at(i) - recalled);
                column.iter_mut().zip(&k).for_each(|(s, k)| **s += k * delta);
                column.iter().zip(&q).map(|(s, q)| **s * q).sum::<f64>() / (dk as f64).sqrt()
            });

            let [q, k, v, decay, beta, state] =
                inputs.each_ref().map(|x| disguised(x, &target, rng));
            check(
                |cut, state| {
                    cut(&q).gated_delta_rule(&cut(&k), &cut(&v), &cut(&decay), &cut(&beta), state)
                },
                state,
                &[y, after],
                rng,
                || format!("seed {seed} on {:?}", target.1),
            );
        }
    }
}

#[test]
fn the_selective_scan_continues_from_its_state() {
    for target in targets() {
        for seed in 0..40 {
            let rng = &mut Pcg64Mcg::seed_from_u64(seed);
            let [batch, tokens, groups, heads, n, head_dim] = scan_sizes(rng);
            let inputs = [
                Array::random(&[batch, tokens, heads, head_dim], rng),
                Array::random(&[batch, tokens, heads], rng)
                    .map(|dt| dt * [1.0, 64.0][seed as usize % 2]),
                Array::random(&[heads], rng).map(|a| -a.abs()),
                Array::random(&[batch, tokens, groups, n], rng),
                Array::random(&[batch, tokens, groups, n], rng),
                Array::random(&[batch, heads, head_dim, n], rng),
            ];
            let [x, dt, a, b, c, state] = &inputs;
            let mut after = state.clone();
            let y = Array::from_fn(&x.sizes, |i| {
                let [b, c] = [b, c].map(|x| x.line(&[i[0], i[1], i[2] * groups / heads, 0], 3));
                let row = &mut after.data[((i[0] * heads + i[2]) * head_dim + i[3]) * n..][..n];
                let step = dt.at(&i[..3]).exp().ln_1p();
                let decay = (step * a.at(&i[..3])).exp();
                row.iter_mut().zip(&b).for_each(|(s, b)| *s = *s * decay + step * x.at(i) * b);
                row.iter().zip(&c).map(|(s, c)| s * c).sum()
            });

            let [x, dt, a, b, c, state] = inputs.each_ref().map(|x| disguised(x, &target, rng));
            check(
                |cut, state| cut(&x).selective_scan(&cut(&dt), &a, &cut(&b), &cut(&c), state),
                state,
                &[y, after],
                rng,
                || format!("seed {seed} on {:?}", target.1),
            );
        }
    }
}

/// Old states give their memory to new ones, but only once nothing can read them.
#[test]
fn a_state_that_is_held_outlives_the_tokens_after_it() {
    for (ctx, device) in every_target() {
        // The state is wide enough for one token's results to be passed aside.
        let resident =
            |x: Tensor| Some(x.to_device(&device)).inspect(|x| x.eval().unwrap()).unwrap();
        let (ones, a) = (resident(ctx.ones((1, 1, 1, 8))), resident(ctx.zeros(1)));
        // Each token adds 32 to the state.
        let (dt, mut state) = (resident(ctx.full((1, 1, 1), 32.0)), ctx.zeros((1, 1, 8, 8)));
        let mut held = Vec::new();
        for token in 1..=24 {
            let y;
            (y, state) = ones.selective_scan(&dt, &a, &ones, &ones, &state);
            assert_eq!(values(&y), [256.0 * token as f32; 8], "{device:?}");
            match token {
                4 | 5 => held.push((token, state.clone())),
                10 => held.push((token, state.transpose(2, 3))),
                15 => held.push((token, &state * 1.0)),
                20 => held.push((token, state.requires_grad_(true))),
                _ => {}
            }
        }
        for (token, state) in held {
            assert_eq!(values(&state), [32.0 * token as f32; 64], "{device:?}");
        }
    }
}
