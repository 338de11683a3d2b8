use ggml_torch::nn::{Module, MultiheadAttention, StateDict};
use ggml_torch::{DType, Result};
use rand::{Rng, SeedableRng};

use crate::{context, keys, values};

fn named(keys: &[&str]) -> StateDict {
    let one = context().ones(1);
    keys.iter().map(|&key| (key, one.clone())).collect()
}

fn refusal(result: Result<StateDict>) -> String {
    result.unwrap_err().to_string()
}

#[test]
fn patterns_match_whole_parts() {
    for (key, pattern, name, expected) in [
        ("bert.encoder.weight", "bert", "", "encoder.weight"),
        ("bert.encoder.weight", "bert.", "", "encoder.weight"),
        ("bertha.weight", "bert", "", "bertha.weight"),
        ("a.bert.weight", "bert", "", "a.bert.weight"),
        ("weight", "", "model", "model.weight"),
        ("h.11.attn.weight", "h.*.attn", "layers.*.attention", "layers.11.attention.weight"),
        ("h.1.2.attn.weight", "h.*.attn", "x", "h.1.2.attn.weight"),
        ("layer_3.é_proj.bias", "layer_*.*_proj", "layers.*.w*", "layers.3.wé.bias"),
        ("a.b.norm.gamma", "**.gamma", "**.weight", "a.b.norm.weight"),
        ("gamma", "**.gamma", "**.weight", "weight"),
        ("a.big_gamma", "**.gamma", "**.weight", "a.big_gamma"),
        ("a.x.y.b.c", "a.**.b", "b.**", "b.x.y.c"),
        ("ab.c", "a.**", "z.**", "ab.c"),
    ] {
        assert_eq!(keys(&named(&[key]).rename(pattern, name).unwrap()), [expected], "{pattern}");
    }
    assert!(refusal(named(&["a.w", "b.w"]).rename("a", "b")).contains("\"b.w\""));
    assert!(refusal(named(&["a.w"]).rename("a", "b.*")).contains("wildcards"));

    let state = named(&["pooler.w", "pooler2.w", "a.position_ids"]);
    assert_eq!(keys(&state.ignore("pooler").ignore("**.position_ids").ignore("no")), ["pooler2.w"]);
}

#[test]
fn transposing_leaves_biases_and_must_match() {
    let ctx = context();
    let square = ctx.arange(4.0).reshape((2, 2));
    let state = StateDict::from_iter([("fc.weight", square), ("fc.bias", ctx.arange(2.0))]);
    let turned = state.clone().transpose("fc").unwrap();
    assert_eq!(values(&turned["fc.weight"]), [0.0, 2.0, 1.0, 3.0]);
    assert_eq!(turned["fc.bias"].sizes(), [2]);
    assert!(refusal(state.transpose("fc.wieght")).contains("matches no matrix"));
}

#[test]
fn a_fused_qkv_weight_loads_through_a_split() {
    let ctx = context();
    let fused = StateDict::from_iter([
        ("qkv.weight", ctx.arange(192.0).reshape((24, 8))),
        ("qkv.bias", ctx.arange(24.0)),
        ("out_proj.weight", ctx.ones((8, 8))),
        ("out_proj.bias", ctx.ones(8)),
    ]);
    let parts = [("q_proj", 8), ("k_proj", 8), ("v_proj", 8)];
    let mut attention = MultiheadAttention::new(&ctx, 8, 2);
    attention.load_state_dict(&fused.clone().split("qkv", 0, &parts).unwrap()).unwrap();
    assert_eq!(values(&attention.k_proj.weight), values(&ctx.arange(64..128)));
    assert_eq!(values(attention.v_proj.bias.as_ref().unwrap()), values(&ctx.arange(16..24)));

    assert!(refusal(fused.clone().split("qkv", 0, &parts[..2])).contains("\"qkv.weight\" is [24"));
    assert!(refusal(fused.clone().split("qkv", 2, &parts)).contains("dimension 2"));
    let halves = attention.state_dict().ignore("v_proj.bias");
    let fuse = |state: StateDict, dim| state.fuse(&["q_proj", "v_proj"], dim, "qv");
    assert!(refusal(fuse(halves, 0)).contains("\"v_proj.bias\", which is absent"));
    assert!(refusal(fuse(attention.state_dict(), 1)).contains("\"qv.bias\""));
}

#[test]
fn fusing_undoes_splitting() {
    let (ctx, mut random) = (context(), rand_pcg::Pcg64Mcg::seed_from_u64(1));
    for dtype in [DType::F32, DType::F16, DType::Q8_0].repeat(4) {
        let dim = random.random_range(0..2);
        let unit = if dim == 1 { dtype.block_size() } else { 1 };
        let [a, b] = [(); 2].map(|()| unit * random.random_range(1..4));
        let shape = if dim == 0 { (a + b, 64) } else { (3, a + b) };
        let layer = |layer| (format!("h.{layer}.ab.weight"), ctx.randn(shape).to(dtype));
        let state: StateDict = (0..3).map(layer).collect();

        let split = state.clone().split("h.*.ab", dim, &[("a.*", a), ("b.*", b)]).unwrap();
        assert_eq!(split["b.2.weight"].size(dim), b);
        let fused = split.fuse(&["a.*", "b.*"], dim, "h.*.ab").unwrap();
        assert_eq!(keys(&fused), keys(&state));
        for (key, tensor) in fused {
            assert_eq!((tensor.dtype(), values(&tensor)), (dtype, values(&state[&key])));
        }
    }
}
