use ggml_torch::{Context, DType, Kernels, Tensor};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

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
        let ctx = context([Kernels::Auto, Kernels::Avx2][round % 2], 1 + round % 5);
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
#[cfg(target_arch = "x86_64")]
fn a_block_takes_few_kernels() {
    let ctx = context(Kernels::Auto, 2);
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
        let ctx = context([Kernels::Auto, Kernels::Avx2, Kernels::Ggml][round % 3], 2);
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
