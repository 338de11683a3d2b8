//! What feeds a product is never subnormal, since some processors are very slow to multiply that.

use ggml_torch::{AttentionOptions, Backend, Context, CpuOptions, Kernels, Tensor};

use crate::common::BASELINE;
use crate::support::{context, values};

fn contexts() -> [Context; 2] {
    let cpu = |kernels| Backend::cpu(CpuOptions::new().threads(1).kernels(kernels)).unwrap();
    [Kernels::Auto, BASELINE].map(|kernels| context(&[&cpu(kernels)]))
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[test]
fn activations_end_in_zero_alone_and_after_a_product() {
    type Case = (fn(&Tensor) -> Tensor, fn(f64) -> f64, f64);
    // The last of each is the largest value that may become zero.
    let cases: [Case; 5] = [
        (Tensor::sigmoid, sigmoid, 1.2e-38),
        (Tensor::softplus, |x| x.exp().ln_1p(), 1.2e-38),
        (Tensor::silu, |x| x * sigmoid(x), 1e-28),
        (Tensor::gelu, |x| x * libm::erfc(-x / 2f64.sqrt()) / 2.0, 1e-28),
        (Tensor::gelu_tanh, |x| x * sigmoid(1.595_769_121_6 * (x + 0.044715 * x.powi(3))), 1e-28),
    ];
    let inputs = Vec::from_iter((-12_000..3000).map(|at| at as f32 / 100.0).chain([2e-38]));
    for (ctx, (op, exact, floor)) in contexts().iter().flat_map(|ctx| cases.map(|x| (ctx, x))) {
        let x = ctx.tensor(&inputs, (inputs.len(), 1)).unwrap();
        let fused = op(&x.linear(&ctx.ones((1, 1)), None));
        for (&x, y) in inputs.iter().cycle().zip([values(&op(&x)), values(&fused)].concat()) {
            let (want, error) = (exact(x.into()), (f64::from(y) - exact(x.into())).abs());
            // Far out, GELU's formula is good to a few percent.
            let is_close = error <= 0.1 * want.abs() + floor && error <= 1e-6 * want.abs().max(1.0);
            assert!(is_close && !y.is_subnormal(), "{x} gives {y:e}, not {want:e}");
        }
    }
}

#[test]
fn softmax_and_attention_give_far_scores_no_weight() {
    for ctx in contexts() {
        let scores = (ctx.arange(1200) * -0.1).unsqueeze(0);
        let weights = values(&scores.softmax(-1));
        assert!(weights[840] > 0.0 && !weights.iter().any(|weight| weight.is_subnormal()));

        // The values pick out each key's weight.
        let (keys, one_hot) = (scores.t(), ctx.eye(1200));
        for queries in [1, 20] {
            let ones = ctx.ones((queries, 1));
            let weights = values(&ones.flash_attention(&keys, &one_hot, &AttentionOptions::new()));
            assert!(weights[600] > 0.0 && weights.iter().all(|&x| x == 0.0 || x > 1e-30));
        }
    }
}
