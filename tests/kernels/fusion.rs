use ggml_torch::nn::{ExpertLinear, Experts, Forward, Module, Router, SparseMoe};
use ggml_torch::{Context, DType, Kernels, Tensor};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use crate::common::BASELINE;
use crate::context;

fn stored(x: Tensor) -> Tensor {
    x.eval().unwrap();
    x
}

/// A transformer-like block in which `seen` is shown every intermediate value.
fn block(ctx: &Context, dtype: DType, tokens: usize, seen: &mut dyn FnMut(&Tensor)) -> Tensor {
    ctx.manual_seed(7);
    let x = stored(ctx.randn((2, tokens, 32)));
    let w = [32, 32, 32, 64, 64].map(|n| stored((ctx.randn((n, 32)) * 0.2).to(dtype)));
    let down = stored((ctx.randn((32, 64)) * 0.2).to(dtype));
    let [gain, shift, bias] = [(); 3].map(|()| stored(ctx.randn(32)));
    let experts = [(); 2].map(|()| stored((ctx.randn((3, 32, 32)) * 0.2).to(dtype)));
    let ids = stored(ctx.arange(4 * tokens).remainder(3).reshape((2, tokens, 2)));
    let mut see = |x: Tensor| {
        seen(&x);
        x
    };

    let normalized = see(x.layer_norm(32, None, None, 1e-5));
    let h = see(&gain * normalized);
    let h = see(h + &shift);
    let [q, k, v] = [0, 1, 2].map(|i| see(h.linear(&w[i], None)));
    let (k, v) = (see(k + &bias), see(&bias + v));
    let k = see(k.set_rows(&ctx.arange(1), &v.narrow(1, 0, 1)));
    let mixed = see(q * k + v);
    let gate = see(mixed.linear(&w[3], None));
    let (gate, up) = (see(gate.silu()), see(mixed.linear(&w[4], None)));
    let hidden = see(up * gate);
    let out = see(hidden.linear(&down, None));
    let out = see(out + &bias);
    let out = see(&x + out).unsqueeze(2);
    let [gate, up] = experts.each_ref().map(|all| see(out.expert_linear(all, &ids)));
    see(gate.gelu()) * up
}

#[test]
fn fused_steps_give_what_single_steps_give_whatever_is_held() {
    let rng = &mut Pcg64::seed_from_u64(0);
    for round in 0..60 {
        let ctx = context([Kernels::Auto, BASELINE][round % 2], 1 + round % 5);
        let (dtype, tokens) =
            ([DType::F32, DType::F16, DType::Q8_0][round % 3], [1, 3, 21][round / 20]);
        let mut expected = Vec::new();
        let last = block(&ctx, dtype, tokens, &mut |x| expected.push(x.to_vec::<f32>().unwrap()));

        let (mut held, share) = (Vec::new(), [0.0, 0.1, 0.3, 0.5][round % 4]);
        let fused = block(&ctx, dtype, tokens, &mut |x| {
            held.push(rng.random_bool(share).then(|| x.clone()));
        });
        let held = held.into_iter().zip(expected).filter_map(|(x, want)| Some((x?, want)));
        for (x, want) in [(fused, last.to_vec().unwrap())].into_iter().chain(held) {
            for (got, want) in x.to_vec::<f32>().unwrap().into_iter().zip(want) {
                assert!(
                    (got - want).abs() <= 1e-4 * (1.0 + want.abs()),
                    "round {round}: {got}, {want}"
                );
            }
        }
    }
}

#[test]
fn our_products_agree_with_ggmls() {
    let values =
        |kernels| block(&context(kernels, 2), DType::F32, 9, &mut |_| ()).to_vec::<f32>().unwrap();
    for (ours, theirs) in values(Kernels::Auto).into_iter().zip(values(Kernels::Ggml)) {
        assert!((ours - theirs).abs() <= 1e-3 * (1.0 + theirs.abs()), "{ours}, not {theirs}");
    }
}

#[test]
fn a_block_takes_few_kernels() {
    let ctx = context(BASELINE, 2);
    let result = block(&ctx, DType::Q8_0, 4, &mut |_| ());
    let ((), profile) = ctx.profile(|| result.eval().unwrap());
    let endings =
        ["+ affine", "Q8_0[32, 32] + bias", "+ silu + gate", "+ bias + residual", "+ gelu + gate"];
    for ending in endings.map(str::to_lowercase) {
        assert!(
            profile.ops.iter().any(|op| op.name.to_lowercase().ends_with(&ending)),
            "{profile}"
        );
    }
}

#[test]
fn rows_that_nothing_reads_are_not_computed() {
    let rng = &mut Pcg64::seed_from_u64(1);
    for round in 0..60 {
        let ctx = context([Kernels::Auto, BASELINE, Kernels::Ggml][round % 3], 2);
        let [x, w] = [(9, 16), (16, 16)].map(|shape| stored(ctx.randn(shape)));
        let gain = stored(ctx.randn(16));
        let whole = || {
            let h = x.reshape((3, 3, 16)).rms_norm(16, Some(&gain), 1e-5);
            let y = h.linear(&w, Some(&gain)).silu() * h.linear(&w.t(), None);
            (y.softmax(-1) + h).reshape((9, 16))
        };
        let [a, b] = [(); 2].map(|()| rng.random_range(0..8));
        let part =
            |y: Tensor| y.narrow(0, a, 2).narrow(1, 3, 5) - y.narrow(0, b, 1).narrow(1, 9, 5);
        let (cut, expected) = (part(whole()), part(stored(whole())));
        let ((), profile) = ctx.profile(|| cut.eval().unwrap());
        let product = format!("matmul [{}, 16]", (a + 2).max(b + 1) - a.min(b));
        assert!(profile.ops.iter().any(|op| op.name.starts_with(&product)), "{profile}");
        approx::assert_abs_diff_eq!(cut, expected, epsilon = 1e-5);
    }
}

/// What a mixture of experts gives for one token, in f64.
fn mixture_of(moe: &SparseMoe, x: &[f64], used: usize) -> Vec<f64> {
    let values = |tensor: &Tensor| {
        Vec::from_iter(tensor.to_vec::<f32>().unwrap().into_iter().map(f64::from))
    };
    let linear = |weight: &Tensor, bias: Option<Tensor>, x: &[f64]| {
        let bias = bias.map_or(vec![0.0; weight.size(0)], |bias| values(&bias));
        let dot = |row: &[f64]| row.iter().zip(x).map(|(w, x)| w * x).sum::<f64>();
        Vec::from_iter(values(weight).chunks(x.len()).zip(bias).map(|(row, bias)| dot(row) + bias))
    };
    let logits = linear(&moe.router.logits.weight, None, x);
    let mut chosen = Vec::from_iter(0..logits.len());
    chosen.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let total: f64 = chosen[..used].iter().map(|&id| logits[id].exp()).sum();
    let mut sum = x.to_vec();
    for &id in &chosen[..used] {
        let project = |layer: &ExpertLinear, x: &[f64]| {
            linear(&layer.weight.select(0, id), layer.bias.as_ref().map(|all| all.select(0, id)), x)
        };
        let (gate, up) =
            (project(moe.experts.gate.as_ref().unwrap(), x), project(&moe.experts.up, x));
        let hidden = Vec::from_iter(gate.iter().zip(up).map(|(g, up)| g / (1.0 + (-g).exp()) * up));
        for (sum, y) in sum.iter_mut().zip(project(&moe.experts.down, &hidden)) {
            *sum += y * logits[id].exp() / total;
        }
    }
    sum
}

#[test]
fn experts_are_fused_and_trimmed() {
    let rng = &mut Pcg64::seed_from_u64(2);
    for round in 0..48 {
        let kernels = [Kernels::Auto, BASELINE, Kernels::Ggml][round % 3];
        let ctx = context(kernels, 1 + round % 2);
        let [tokens, used, dim] = [1..40, 1..5, 16..40].map(|range| rng.random_range(range));
        let experts = Experts::new(&ctx, dim, 24, 5).bias(round % 4 > 0);
        let moe = SparseMoe::new(Router::new(&ctx, dim, 5, used).normalize(true), experts);
        ctx.eval(&moe.parameters()).unwrap();
        let x = stored(ctx.randn((1, tokens, dim)));
        let first = rng.random_range(0..tokens);
        let count = rng.random_range(1..=tokens - first);
        let part = (&x + moe.forward(&x)).narrow(1, first, count) * 1.0;
        let ((), profile) = ctx.profile(|| part.eval().unwrap());

        let has = |name: &str| profile.ops.iter().any(|op| op.name.contains(name));
        assert!(has(&format!("matmul [{count}, {dim}]")), "{profile}");
        assert!(has(&format!("matmul [{count}, {used}, {dim}]")), "{profile}");
        if ctx.backends()[0].kernels() != Kernels::Ggml {
            let bias = if round % 4 > 0 { " + bias" } else { "]" };
            assert!(has(&format!("{bias} + silu + gate")), "{profile}");
            assert!(used == 1 || has(&format!("weighted sum [{count}, {used}, {dim}] + residual")));
        }
        let (x, got) = (x.to_vec::<f32>().unwrap(), part.to_vec::<f32>().unwrap());
        for (x, got) in x.chunks(dim).skip(first).zip(got.chunks(dim)) {
            let x = Vec::from_iter(x.iter().map(|&x| f64::from(x)));
            for (&got, want) in got.iter().zip(mixture_of(&moe, &x, used)) {
                assert!((f64::from(got) - want).abs() < 1e-5, "round {round}: {got}, not {want}");
            }
        }
    }
}

#[test]
fn a_bad_expert_in_a_row_that_nothing_reads_is_still_an_error() {
    let ctx = context(Kernels::Auto, 1);
    let (x, ids) = (ctx.ones((2, 1, 8)), ctx.tensor(&[7_i64, 0], (2, 1)).unwrap());
    let last = x.expert_linear(&ctx.ones((3, 4, 8)), &ids).select(0, 1) * 2.0;
    assert!(matches!(last.eval(), Err(ggml_torch::Error::IndexOutOfRange { index: 7, .. })));
}
