//! Ports of the model in `tests/data/porting/make.py`, with and without mistakes.

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::{
    self, Activation, Comparison, Embedding, Forward, KvCache, LayerNorm, Linear, Module,
    Sequential, StateDict,
};
use ggml_torch::{AttentionOptions, Context, DType, Pairing, RopeConfig, Tensor};

use crate::{context, panic_message};

#[derive(Module)]
struct Attention {
    qkv: Linear,
    out: Linear,
    pairing: Pairing,
    is_annotated: bool,
    is_cached: bool,
}

impl Forward for Attention {
    fn forward(&self, x: &Tensor) -> Tensor {
        let qkv = self.qkv.forward(x).unflatten(-1, (3, 2, 8)).permute((2, 0, 3, 1, 4));
        let (positions, rope) =
            (x.context().arange(x.size(1)), RopeConfig::new(self.pairing, 8, 1e4));
        let [mut q, k] = [0, 1].map(|part| qkv.select(0, part).rope(&positions, &rope));
        if self.is_annotated {
            q = q.named("rotated_q");
        }
        let causal = AttentionOptions::new().causal(true);
        let mixed = match self.is_cached {
            true => KvCache::new().layer(0).attend(&q, &k, &qkv.select(0, 2)),
            false => q.scaled_dot_product_attention(&k, &qkv.select(0, 2), &causal),
        };
        let output = self.out.forward(&mixed.transpose(1, 2).flatten(2, 3));
        if self.is_annotated { self.traced(output) } else { output }
    }
}

#[derive(Module)]
struct Block {
    norm: LayerNorm,
    attn: Attention,
    mlp: Sequential,
}

#[derive(Module)]
struct Net {
    embed: Embedding,
    blocks: Vec<Block>,
}

impl Forward for Net {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.blocks.iter().fold(self.embed.forward(ids), |x, block| {
            let h = block.norm.forward(&x);
            x + block.attn.forward(&h) + block.mlp.forward(&h)
        })
    }
}

fn mlp(ctx: &Context, activation: Activation) -> Sequential {
    let (up, down) = (Linear::new(ctx, 16, 32), Linear::new(ctx, 32, 16));
    Sequential::new().append(up).append(activation).append(down)
}

fn read(ctx: &Context, name: &str) -> StateDict {
    let file = Checkpoint::open(format!("tests/data/porting/{name}.safetensors"));
    file.unwrap().state_dict(ctx).unwrap()
}

/// Compares the right port after `plant` has had its way with it and its weights.
fn compared(plant: impl FnOnce(&mut Net, &mut StateDict)) -> Comparison {
    let ctx = context();
    let block = |_| Block {
        norm: LayerNorm::new(&ctx, 16),
        attn: Attention {
            qkv: Linear::new(&ctx, 16, 48),
            out: Linear::new(&ctx, 16, 16),
            pairing: Pairing::Halves,
            is_annotated: false,
            is_cached: false,
        },
        mlp: mlp(&ctx, Activation::Gelu),
    };
    let mut net = Net { embed: Embedding::new(&ctx, 20, 16), blocks: (0..2).map(block).collect() };
    let mut state = read(&ctx, "model");
    plant(&mut net, &mut state);
    net.load_state_dict(&state).unwrap();
    nn::compare(&net, &read(&ctx, "recording"), |inputs| net.forward(&inputs["ids"])).unwrap()
}

#[track_caller]
fn assert_verdict(comparison: &Comparison, path: &str, advice: &str) {
    assert_eq!(comparison.first_divergence(), Some(path), "{comparison}");
    assert!(comparison.to_string().contains(advice), "{comparison}");
}

#[test]
fn a_right_port_matches_in_the_order_of_execution() {
    let comparison = compared(|_, _| {}).tolerance(1e-5);
    assert_eq!(comparison.first_divergence(), None, "{comparison}");
    let text = comparison.to_string();
    let paths: Vec<_> = text.lines().filter_map(|line| line.split(' ').next()).collect();
    let block = ["norm", "attn.qkv", "attn.out", "mlp.0", "mlp.1", "mlp.2", "mlp"];
    assert_eq!(paths[..2], ["module", "embed"]);
    assert_eq!(paths[9..16], block.map(|name| format!("blocks.1.{name}")));
    assert_eq!(paths[16], "(model)");
    assert!(text.ends_with("Compared 16 of 22 recorded outputs."), "{text}");
}

#[test]
fn the_wrong_rope_pairing_is_found() {
    for at in 0..2 {
        let comparison = compared(|net, _| net.blocks[at].attn.pairing = Pairing::Interleaved);
        let advice = format!("check the code between blocks.{at}.attn.qkv and it");
        assert_verdict(&comparison, &format!("blocks.{at}.attn.out"), &advice);
    }
}

#[test]
fn the_wrong_gelu_is_found() {
    for at in 0..2 {
        let comparison = compared(|net, _| {
            net.blocks[at].mlp = mlp(net.embed.weight.context(), Activation::GeluTanh);
        });
        assert_verdict(&comparison, &format!("blocks.{at}.mlp.1"), "Its input matches");
        assert_eq!(comparison.tolerance(1e-2).first_divergence(), None);
    }
}

#[test]
fn a_transposed_square_weight_is_found() {
    for path in ["blocks.0.attn.out", "blocks.1.attn.out"] {
        let comparison = compared(|_, state| *state = state.clone().transpose(path).unwrap());
        assert_verdict(&comparison, path, "check its weights");
    }
}

#[test]
fn an_f16_cache_is_no_divergence() {
    let comparison = compared(|net, _| net.blocks.iter_mut().for_each(|b| b.attn.is_cached = true));
    assert_eq!(comparison.clone().tolerance(1e-5).first_divergence(), None, "{comparison}");
}

#[test]
fn a_layer_that_only_carries_an_error_over_the_limit_is_not_blamed() {
    let (ctx, port) = (context(), Sequential::new().append(Activation::Gelu));
    let x = ctx.tensor(&[-2.0, 0.25], 2).unwrap();
    let recording = StateDict::from_iter([("0.@input.0", x.clone()), ("0.@output.0", x.gelu())]);
    let comparison = nn::compare(&port, &recording, |_| port.forward(&(&x * 1.000_12))).unwrap();
    assert_verdict(&comparison, "0", "the error starts earlier");
}

#[test]
fn quantized_weights_are_named_as_a_cause() {
    let comparison = compared(|_, state| {
        let key = "blocks.0.mlp.2.weight";
        state.insert(key, state[key].to(DType::Q4_0));
    });
    assert_verdict(&comparison, "blocks.0.mlp.2", "The model has q4_0 weights");
}

#[test]
fn a_call_too_many_is_told_from_a_path_that_is_unknown() {
    let (ctx, model) = (context(), Sequential::new());
    let recording = StateDict::from_iter([("step.@output.0", ctx.ones(1))]);
    let run =
        |_: &StateDict| ["step", "step"].iter().fold(ctx.ones(1), |x, name| x.abs().named(name));
    let text = nn::compare(&model, &recording, run).unwrap().to_string();
    let notes = Vec::from_iter(
        text.lines().filter_map(|line| Some(line[line.find("not recorded")?..].trim())),
    );
    assert_eq!(notes, ["not recorded: PyTorch made fewer calls", "not recorded"], "{text}");
}

#[test]
fn named_tensors_and_traced_modules_join_the_table() {
    let annotate = |net: &mut Net| net.blocks.iter_mut().for_each(|b| b.attn.is_annotated = true);
    assert!(compared(|net, _| annotate(net)).to_string().contains("Compared 20 of 22"));
    let comparison = compared(|net, _| {
        annotate(net);
        net.blocks[1].attn.pairing = Pairing::Interleaved;
    });
    assert_verdict(&comparison, "rotated_q", "First divergence: rotated_q (call 2).");
}

#[test]
fn shapes_nan_and_masks_are_judged() {
    let (ctx, model) = (context(), Sequential::new());
    let tensor = |values: &[f32]| ctx.tensor(values, values.len()).unwrap();
    let matches = |actual: Tensor, expected: Tensor| {
        let recording = StateDict::from_iter([("@output.0", expected)]);
        nn::compare(&model, &recording, |_| actual).unwrap().first_divergence().is_none()
    };
    let (x, nan, low) = (ctx.randn((2, 3, 4)), f32::NAN, f32::NEG_INFINITY);
    assert!(matches(x.flatten(0, 1), x.clone()));
    assert!(matches(ctx.ones(4), ctx.ones((2, 4))));
    assert!(matches(ctx.zeros(0), ctx.zeros(0)));
    assert!(!matches(ctx.zeros((0, 4)), ctx.ones((1, 4))));
    assert!(!matches(x.reshape((3, 2, 4)), x.clone()));
    assert!(!matches(ctx.ones((3, 1)), ctx.ones((1, 3))));
    assert!(matches(tensor(&[nan, low, 1.0]), tensor(&[nan, f32::MIN, 1.0])));
    assert!(!matches(tensor(&[low, 1.01]), tensor(&[f32::MIN, 1.0])));
    assert!(!matches(tensor(&[nan, 1.0]), tensor(&[1.0, 1.0])));
    assert!(!matches(tensor(&[1e-9]), tensor(&[0.0])));
}

#[test]
fn rounding_may_add_up_but_only_gradually_and_not_without_end() {
    let (ctx, model) = (context(), Sequential::new());
    let first_divergence = |errors: &[f32]| {
        let keys = (0..errors.len()).map(|at| (format!("{at}.@output.0"), ctx.ones(1)));
        // Errors are relative to the value plus the root mean square, which is 2 here.
        let step = |(at, error): (usize, &f32)| ctx.full(1, 1.0 + 2.0 * error).named(at);
        let run =
            |_: &StateDict| Tensor::cat(&Vec::from_iter(errors.iter().enumerate().map(step)), 0);
        nn::compare(&model, &keys.collect(), run).unwrap().first_divergence().map(String::from)
    };
    assert_eq!(first_divergence(&[2e-5, 8e-5, 3e-4, 1e-5, 9e-4]), None);
    assert_eq!(first_divergence(&[2e-5, 3e-4]).as_deref(), Some("1"));
    assert_eq!(first_divergence(&[8e-5, 3e-4, 9e-4, 2e-3]).as_deref(), Some("3"));
}

#[test]
fn a_recording_that_does_not_fit_is_an_error() {
    let ctx = context();
    let (layer, x) = (Linear::new(&ctx, 2, 2), ctx.ones(2));
    let refusal = |recording: StateDict| {
        nn::compare(&layer, &recording, |_| layer.forward(&x)).unwrap_err().to_string()
    };
    assert!(refusal(read(&ctx, "model")).contains("scripts/record.py"));
    assert!(refusal(read(&ctx, "recording").rename("", "model").unwrap()).contains("rename"));

    // Only the model's own output has a match: the verdict must not look like a full check.
    let recording = read(&ctx, "recording");
    let alone = nn::compare(&layer, &recording, |_| recording["@output.0"].clone()).unwrap();
    assert!(alone.to_string().contains("Compared 1 of 22"));
    let message = panic_message(|| nn::compare(&layer, &recording, |x| x["id"].clone()));
    assert!(message.contains("did you mean ids?"));
}

#[test]
fn tracing_does_nothing_when_off() {
    struct Unprintable;
    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            std::panic::panic_any(String::from("the name was needed"))
        }
    }

    let (ctx, model) = (context(), Sequential::new());
    let run = || ctx.ones(1).named(Unprintable);
    let recording = StateDict::from_iter([("@output.0", run())]);
    assert_eq!(panic_message(|| nn::compare(&model, &recording, |_| run())), "the name was needed");
    assert_eq!(run().sizes(), [1], "a panic inside a comparison ends the tracing");
}
