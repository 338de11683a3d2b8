//! Each rule against finite differences, and the large cases against plain compositions.

use ggml_torch::nn::{Forward, KvCache, MixtureOfExperts, Module};
use ggml_torch::{AttentionOptions, DType, Pairing, RopeConfig, Tensor};

use crate::{assert_close, context, values};

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Tensor;

/// The gradients of a random weighting of the result.
fn gradients(inputs: &[Tensor], weights: &Tensor, function: Function<'_>) -> Vec<Vec<f32>> {
    let leaves = Vec::from_iter(inputs.iter().map(|x| x.requires_grad_(true)));
    let grads = (function(&leaves) * weights).sum(..).backward().unwrap();
    grads.eval().unwrap();
    leaves.iter().map(|leaf| values(&grads[leaf])).collect()
}

/// The inputs lie in 0.5..1.5, on a grid that keeps them from ties.
#[track_caller]
fn check(name: &str, shapes: &[&[usize]], function: Function<'_>) {
    const STEP: f32 = 4e-3;
    let ctx = context();
    let draw = |shape: &&[usize]| {
        let count = shape.iter().product::<usize>();
        ((ctx.rand(count).argsort(0, false) + ctx.rand(())) / count + 0.5).reshape(shape)
    };
    let inputs = Vec::from_iter(shapes.iter().map(draw));
    let weights = ctx.randn(function(&inputs).sizes());
    let factors = values(&weights);
    for (which, got) in gradients(&inputs, &weights, function).iter().enumerate() {
        let at = |element: usize, shift: f32| -> f64 {
            let (mut moved, mut data) = (inputs.clone(), values(&inputs[which]));
            data[element] += shift;
            moved[which] = ctx.tensor(&data, shapes[which]).unwrap();
            let result = values(&function(&moved));
            result.iter().zip(&factors).map(|(&y, &w)| f64::from(y) * f64::from(w)).sum()
        };
        let slope = |element| (at(element, STEP) - at(element, -STEP)) as f32 / (2.0 * STEP);
        let expected = Vec::from_iter((0..got.len()).map(slope));
        assert_close(&format!("{name}, input {which}"), got, &expected, 5e-3);
    }
}

#[track_caller]
fn compare(name: &str, inputs: &[Tensor], ours: Function<'_>, plain: Function<'_>) {
    let weights = inputs[0].context().randn(ours(inputs).sizes());
    let expected = gradients(inputs, &weights, plain);
    for (got, expected) in gradients(inputs, &weights, ours).iter().zip(&expected) {
        assert_close(name, got, expected, 1e-4);
    }
}

#[test]
fn elementwise_ops() {
    macro_rules! unary {
        ($($name:ident)*) => {$(check(stringify!($name), &[&[2, 3]], &|x| x[0].$name());)*};
    }
    unary!(sqrt rsqrt log log1p floor);
    macro_rules! signed {
        ($($name:ident)*) => {$(
            check(stringify!($name), &[&[2, 3]], &|x| ((&x[0] - 1.0) * 4.0).$name());
        )*};
    }
    signed!(abs neg exp expm1 sin cos tanh erf sigmoid silu relu gelu gelu_tanh);
    signed!(softplus mish hardsigmoid hardswish);
    check("elu", &[&[2, 3]], &|x| (&x[0] - 1.0).elu(0.5));
    macro_rules! binary {
        ($($name:ident)*) => {$(
            check(stringify!($name), &[&[2, 1, 3], &[2, 1]], &|x| x[0].$name(&x[1]));
        )*};
    }
    binary!(add sub mul div pow remainder maximum minimum);
    check("if_else", &[&[2, 3], &[3]], &|x| x[0].gt(1.0).if_else(&x[0], &x[1]));
}

#[test]
fn reductions_and_norms() {
    let shape: &[&[usize]] = &[&[2, 3, 4]];
    for dim in 0..3 {
        check("sum", shape, &|x| x[0].sum(dim));
        check("prod", shape, &|x| x[0].prod(dim));
        check("amax", shape, &|x| x[0].amax(dim));
        check("logsumexp", shape, &|x| x[0].logsumexp(dim));
        check("std", shape, &|x| x[0].std(dim));
        for p in [0.5, 2.0, 3.0] {
            check("norm", shape, &|x| x[0].norm(p, dim));
        }
        check("prod with zeros", shape, &|x| (x[0].gt(0.7) * &x[0]).prod(dim));
        check("cumsum", shape, &|x| x[0].cumsum(dim));
        check("softmax", shape, &|x| x[0].softmax(dim));
        check("log_softmax", shape, &|x| x[0].log_softmax(dim));
    }
    check("mean", shape, &|x| x[0].mean((0, 2)));
    check("layer_norm", &[&[3, 5], &[5], &[5]], &|x| {
        x[0].layer_norm(5, Some(&x[1]), Some(&x[2]), 0.01)
    });
    check("rms_norm", &[&[3, 5], &[5]], &|x| x[0].rms_norm(5, Some(&x[1]), 0.01));
}

#[test]
fn views_and_indices() {
    let shape: &[&[usize]] = &[&[2, 3, 4]];
    check("permute", shape, &|x| x[0].permute((2, 0, 1)).reshape((8, 3)));
    check("expand", shape, &|x| x[0].select(1, 2).unsqueeze(0).expand((3, 2, 4)));
    check("corner", shape, &|x| x[0].narrow(1, 1, 2).narrow(2, 1, 2));
    check("overlapping slices", shape, &|x| x[0].narrow(2, 0, 3) * x[0].narrow(2, 1, 3));
    check("slices of two dims", shape, &|x| x[0].select(0, 1).sum(0) * x[0].select(1, 0));
    for dim in 0..3 {
        check("split", shape, &|x| {
            let pieces = x[0].split(1, dim);
            Tensor::cat(&[&pieces[1], &pieces[0].exp(), &x[0]], dim)
        });
        check("topk", shape, &|x| x[0].topk(2, dim).0);
    }
    let ids = |x: &Tensor, ids: &[i64]| x.context().tensor(ids, ids.len()).unwrap();
    check("embedding", &[&[4, 3]], &|x| ids(&x[0], &[3, 0, 3]).embedding(&x[0]));
    check("set_rows", &[&[4, 3], &[2, 3]], &|x| x[0].exp().set_rows(&ids(&x[0], &[3, 1]), &x[1]));
    check("scatter_add", &[&[4], &[3]], &|x| x[0].scatter_add(0, &ids(&x[0], &[2, 2, 0]), &x[1]));
}

#[test]
fn products() {
    check("batch by matrix", &[&[2, 3, 4], &[4, 2]], &|x| x[0].matmul(&x[1]));
    check("broadcast batches", &[&[2, 1, 3, 2], &[3, 2, 2]], &|x| x[0].matmul(&x[1]));
    check("vectors", &[&[4], &[4]], &|x| x[0].matmul(&x[1]));
    for used in [1, 2] {
        check("experts", &[&[3, used, 4], &[4, 2, 4]], &|x| {
            x[0].expert_linear(&x[1], &x[0].context().tensor(&[0, 3, 3, 1, 1, 0], (3, 2)).unwrap())
        });
    }
}

#[test]
fn rope_and_attention() {
    for (pairing, dims) in [(Pairing::Halves, 4), (Pairing::Interleaved, 2)] {
        let rope = RopeConfig::new(pairing, dims, 10.0).magnitude(1.2);
        check("rope", &[&[2, 2, 3, 4]], &|x| x[0].rope(&x[0].context().arange(2..5), &rope));
    }
    let plain = AttentionOptions::new;
    let options = [
        plain(),
        plain().causal(true).scale(2.0),
        plain().causal(true).window(2).soft_cap(5.0),
        plain().alibi(8.0),
    ];
    for options in options {
        // With more queries than keys, the first sees nothing under a causal mask.
        for [queries, keys] in [[2, 3], [3, 2]] {
            let shapes: &[&[usize]] =
                &[&[2, 4, queries, 2], &[2, 2, keys, 2], &[2, 2, keys, 3], &[queries, keys]];
            check(&format!("{options:?}"), shapes, &|x| {
                (&x[0] * 3.0).flash_attention(&x[1], &x[2], &options.clone().mask(&x[3]))
            });
        }
    }
}

#[test]
fn long_attention_goes_in_pieces_and_through_a_cache() {
    let ctx = context();
    let plain: Function<'_> =
        &|x| (x[0].matmul(&x[1].transpose(2, 3)) * 0.5).diag_mask_inf(0).softmax(-1).matmul(&x[2]);
    let inputs = [2, 1, 1].map(|heads| ctx.randn((1, heads, 1500, 4)));
    compare("pieces", &inputs, &|x| KvCache::new().layer(0).attend(&x[0], &x[1], &x[2]), plain);

    let in_two_calls: Function<'_> = &|x| {
        let mut cache = KvCache::with_dtype(DType::F32).unwrap();
        let mut attend = |start, len| {
            let [q, k, v] = [0, 1, 2].map(|at| x[at].narrow(2, start, len));
            cache.layer(0).attend(&q, &k, &v)
        };
        Tensor::cat(&[attend(0, 3), attend(3, 2)], 2)
    };
    compare("cache", &inputs.map(|x| x.narrow(2, 0, 5)), in_two_calls, plain);
}

#[test]
fn frozen_weights_of_any_type_pass_gradients_on() {
    let ctx = context();
    for dtype in [DType::F16, DType::BF16, DType::Q8_0, DType::Q4_0, DType::Q4_K] {
        // Large enough to be decoded in two slabs.
        let rows = if dtype == DType::Q8_0 { 8200 } else { 6 };
        let weight = ctx.randn((rows, 256)).to(dtype);
        let (x, exact) = ([ctx.randn((3, 256))], weight.to(DType::F32));
        let name = dtype.to_string();
        compare(&name, &x, &|x| x[0].linear(&weight, None), &|x| x[0].linear(&exact, None));
        compare(&name, &x, &|x| weight.matmul(&x[0].t()), &|x| exact.matmul(&x[0].t()));

        let ids = ctx.tensor(&[1, 0, 1], (3, 1)).unwrap();
        let routed = |x: &Tensor, weight: &Tensor| {
            x.unsqueeze(1).expert_linear(&weight.reshape((2, -1, 256)), &ids)
        };
        compare(&name, &x, &|x| routed(&x[0], &weight), &|x| routed(&x[0], &exact));
    }
}

#[test]
fn the_expert_layer_trains_its_router_and_experts() {
    let ctx = context();
    let layer = MixtureOfExperts::new(&ctx, 8, 6, 4, 2);
    let inputs = [vec![ctx.randn((5, 8))], layer.parameters()].concat();
    let ours: Function<'_> = &|x| {
        let mut layer = layer.clone();
        [layer.router.weight, layer.gate, layer.up, layer.down] =
            [1, 2, 3, 4].map(|at| x[at].clone());
        layer.forward(&layer.forward(&x[0]))
    };
    let every_expert: Function<'_> = &|x| {
        let once = |rows: &Tensor| {
            let (top, ids) = rows.linear(&x[1], None).topk(2, -1);
            let shares = ctx.zeros((5, 4)).scatter(1, &ids, top.softmax(-1));
            let project = |rows: &Tensor, at: usize| rows.matmul(&x[at].transpose(1, 2));
            let outputs = project(&(project(rows, 2).silu() * project(rows, 3)), 4);
            (outputs * shares.t().unsqueeze(-1)).sum(0)
        };
        once(&once(&x[0]))
    };
    compare("experts", &inputs, ours, every_expert);
}
