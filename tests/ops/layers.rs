//! Layers against PyTorch's, which `tests/data/ops/make_layers.py` recorded.

use approx::{assert_abs_diff_eq, assert_relative_eq};
use ggml_torch::nn::*;
use ggml_torch::{
    AttentionOptions, Context, Error, InterpolateOptions, InterpolationMode, PaddingMode, Tensor,
};
use serde_json::Value;

use crate::compare::{Values, compare};
use crate::{context, floats, refusal};

fn records() -> Value {
    serde_json::from_str(include_str!("../data/ops/layers.json")).unwrap()
}

fn tensor(ctx: &Context, json: &Value) -> Tensor {
    Values::parse(json).unwrap().tensor(ctx).unwrap()
}

fn state(ctx: &Context, record: &Value) -> StateDict {
    record["state"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, json)| (key, tensor(ctx, json)))
        .collect()
}

fn boxed(layer: impl Forward) -> Box<dyn Forward> {
    Box::new(layer)
}

#[test]
fn layers_have_pytorchs_keys_defaults_and_answers() {
    let (ctx, records) = (&context(), records());
    let sequential = Sequential::new().append(Linear::new(ctx, 4, 3)).append(Activation::Relu);
    let conv2d = Conv2d::new(ctx, 4, 6, (2, 3)).stride((2, 1)).padding(1).dilation((1, 2));
    let transposed = ConvTranspose1d::new(ctx, 4, 6, 3).stride(2).padding(1).output_padding(1);
    let same = Conv1d::new(ctx, 4, 2, 4).same_padding();
    let strided = Conv2d::new(ctx, 4, 1, 3).stride(2).padding((1, 2));
    let volumetric = Conv3d::new(ctx, 2, 1, 2).padding((0, 1, 2));
    let doubling = ConvTranspose2d::new(ctx, 4, 1, 3).stride(2).padding(1).output_padding(1);
    let linear = InterpolateOptions::scale_factor(1.5).mode(InterpolationMode::Linear);
    let mean = Sequential::new().append_fn(|x| x.mean(-1));
    let layers = [
        ("ReLU", boxed(Activation::Relu)),
        ("GELU", boxed(Activation::Gelu)),
        ("GELU tanh", boxed(Activation::GeluTanh)),
        ("SiLU", boxed(Activation::Silu)),
        ("Tanh", boxed(Activation::Tanh)),
        ("Sigmoid", boxed(Activation::Sigmoid)),
        ("LeakyReLU", boxed(Activation::LeakyRelu(0.01))),
        ("ELU", boxed(Activation::Elu(1.0))),
        ("Softplus", boxed(Activation::Softplus)),
        ("Mish", boxed(Activation::Mish)),
        ("Hardsigmoid", boxed(Activation::Hardsigmoid)),
        ("Hardswish", boxed(Activation::Hardswish)),
        ("Identity", boxed(Identity)),
        ("Linear", boxed(Linear::new(ctx, 4, 3))),
        ("Embedding", boxed(Embedding::new(ctx, 5, 3).padding_idx(1))),
        ("LayerNorm", boxed(LayerNorm::new(ctx, (4, 7)))),
        ("RMSNorm", boxed(RMSNorm::new(ctx, 4))),
        ("GroupNorm", boxed(GroupNorm::new(ctx, 2, 4))),
        ("BatchNorm2d", boxed(BatchNorm2d::new(ctx, 4))),
        ("Conv1d", boxed(Conv1d::new(ctx, 4, 2, 3))),
        ("Conv1d same", boxed(Conv1d::new(ctx, 4, 4, 4).same_padding().bias(false).groups(4))),
        ("Conv2d", boxed(conv2d.groups(2))),
        ("Conv2d patches", boxed(Conv2d::new(ctx, 1, 3, (2, 8)).stride((2, 8)))),
        ("ConvTranspose1d", boxed(transposed.groups(2))),
        ("MaxPool2d", boxed(MaxPool2d::new(3).stride(2).padding(1).ceil_mode(true))),
        ("AvgPool2d", boxed(AvgPool2d::new(2).padding(1).count_include_pad(false))),
        ("AdaptiveAvgPool2d", boxed(AdaptiveAvgPool2d::new((2, 4)))),
        ("LayerNorm plain", boxed(LayerNorm::new(ctx, 4).affine(false))),
        ("RMSNorm plain", boxed(RMSNorm::new(ctx, 4).affine(false))),
        ("GroupNorm plain", boxed(GroupNorm::new(ctx, 2, 4).affine(false))),
        ("BatchNorm1d", boxed(BatchNorm1d::new(ctx, 4))),
        ("BatchNorm1d plain", boxed(BatchNorm1d::new(ctx, 4).affine(false))),
        ("BatchNorm3d", boxed(BatchNorm3d::new(ctx, 2))),
        ("InstanceNorm1d", boxed(InstanceNorm1d::new(ctx, 5))),
        ("InstanceNorm2d", boxed(InstanceNorm2d::new(ctx, 4).affine(true))),
        ("InstanceNorm3d", boxed(InstanceNorm3d::new(ctx, 2))),
        ("PReLU", boxed(PReLU::new(ctx, 4))),
        ("Flatten", boxed(Flatten::new())),
        ("Upsample", boxed(Upsample::new(linear))),
        ("PixelShuffle", boxed(PixelShuffle::new(2))),
        ("PixelUnshuffle", boxed(PixelUnshuffle::new(2))),
        ("Conv1d reflect", boxed(same.padding_mode(PaddingMode::Reflect))),
        ("Conv2d circular", boxed(strided.padding_mode(PaddingMode::Circular))),
        ("Conv3d replicate", boxed(volumetric.padding_mode(PaddingMode::Replicate))),
        ("ConvTranspose2d", boxed(doubling)),
        ("ConvTranspose3d", boxed(ConvTranspose3d::new(ctx, 2, 1, 2))),
        ("MaxPool1d", boxed(MaxPool1d::new(2).dilation(2))),
        ("MaxPool3d", boxed(MaxPool3d::new(2))),
        ("AvgPool1d", boxed(AvgPool1d::new(3).padding(1))),
        ("AvgPool3d", boxed(AvgPool3d::new(2).ceil_mode(true))),
        ("AdaptiveAvgPool1d", boxed(AdaptiveAvgPool1d::new(3))),
        ("AdaptiveAvgPool3d", boxed(AdaptiveAvgPool3d::new(2))),
        ("AdaptiveMaxPool1d", boxed(AdaptiveMaxPool1d::new(3))),
        ("AdaptiveMaxPool2d", boxed(AdaptiveMaxPool2d::new((2, 1)))),
        ("function", boxed(mean.append(Linear::new(ctx, 4, 3)))),
        ("Sequential", boxed(sequential.append(Linear::new(ctx, 3, 2)))),
        ("FeedForward", boxed(FeedForward::gated(ctx, 4, 6, Activation::Silu))),
        ("MixtureOfExperts", boxed(MixtureOfExperts::new(ctx, 4, 6, 3, 2))),
    ];
    for (name, mut layer) in layers {
        let record = &records["layers"][name];
        let given = state(ctx, record);
        assert!(layer.state_dict().keys().eq(given.keys()), "{name}: {given:?}");
        layer.load_state_dict(&given).unwrap_or_else(|error| panic!("{name}: {error}"));
        let output = layer.forward(&tensor(ctx, &record["inputs"][0]));
        assert_eq!(Values::parse(&record["output"]).unwrap().compare(&output), Ok(()), "{name}");
    }
}

#[test]
fn recurrent_layers_have_pytorchs_keys_and_answers() {
    let (ctx, records) = (&context(), records());
    let load = |name: &str, layer: &mut dyn Module| {
        let record = &records["layers"][name];
        assert!(layer.state_dict().keys().eq(state(ctx, record).keys()), "{name}");
        layer.load_state_dict(&state(ctx, record)).unwrap();
        layer.eval();
        (tensor(ctx, &record["inputs"][0]), &record["output"])
    };
    let deep = LSTM::new(ctx, 3, 2).num_layers(2).bidirectional(true).batch_first(true);
    let projected = LSTM::new(ctx, 4, 3).bias(false).proj_size(2);
    for (name, mut lstm) in [("LSTM", deep.dropout(0.5)), ("LSTM projected", projected)] {
        let (x, expected) = load(name, &mut lstm);
        let (output, (h, c)) = lstm.forward(&x, None);
        assert_eq!(compare(&[output], &expected[0]).and(compare(&[h, c], &expected[1])), Ok(()));
    }
    let mut gru = GRU::new(ctx, 4, 2).num_layers(2).bidirectional(true);
    let (x, expected) = load("GRU", &mut gru);
    assert_eq!(compare(&<[_; 2]>::from(gru.forward(&x, None)), expected), Ok(()));
}

#[test]
fn batch_norm_of_rows_and_signals_trains_as_in_pytorch() {
    let (ctx, records) = (&context(), records());
    for (name, affine) in [("BatchNorm1d training", true), ("BatchNorm1d plain training", false)] {
        let (record, mut norm) =
            (&records["layers"][name], BatchNorm1d::new(ctx, 4).affine(affine));
        norm.train();
        let output = norm.forward(&tensor(ctx, &record["inputs"][0]));
        assert_eq!(compare(&[output], &record["output"]), Ok(()));
        for (key, value) in norm.state_dict() {
            assert_eq!(compare(&[value], &record["state"][&key]), Ok(()), "{key}");
        }
    }
}

#[test]
fn a_weight_is_loaded_from_either_form_of_weight_norm() {
    let (ctx, records) = (&context(), records());
    let record = &records["layers"]["weight_norm"];
    let mut net = (Sequential::new().append(Conv1d::new(ctx, 4, 3, 2)))
        .append(Conv1d::new(ctx, 3, 2, 3))
        .append(Linear::new(ctx, 4, 2));
    let mut given = state(ctx, record);
    net.load_state_dict(&given).unwrap();
    let output = net.forward(&tensor(ctx, &record["inputs"][0]));
    assert_eq!(compare(&[output], &record["output"]), Ok(()));

    given.insert("2.weight_g", ctx.ones((3, 1)));
    assert!(net.load_state_dict(&given).unwrap_err().to_string().contains("2.weight_g"));
}

#[derive(Module)]
struct Outer {
    attention: MultiheadAttention,
}

#[test]
fn attention_loads_pytorchs_packed_and_separate_projections() {
    let (ctx, records, options) = (&context(), records(), AttentionOptions::new());
    let fresh = || MultiheadAttention::new(ctx, 8, 2);
    for (name, attention) in
        [("self-attention", fresh()), ("cross-attention", fresh().kv_dims(5, 3))]
    {
        let (record, mut outer) = (&records["layers"][name], Outer { attention });
        outer.load_state_dict(&state(ctx, record)).unwrap();
        let [query, key, value] = [0, 1, 2].map(|at| tensor(ctx, &record["inputs"][at]));
        let (layer, expected) = (&outer.attention, tensor(ctx, &record["output"]));
        assert_abs_diff_eq!(
            layer.forward(&query, &key, &value, &options),
            expected,
            epsilon = 1e-5
        );

        let last = layer.attend(&query.narrow(1, -1, 1), &layer.project(&key, &value), &options);
        assert_abs_diff_eq!(last, expected.narrow(1, -1, 1), epsilon = 1e-5);
        let halves = layer.project_as(&key, &value, ggml_torch::DType::F16);
        assert_eq!([halves.0.dtype(), halves.1.dtype()], [ggml_torch::DType::F16; 2]);
        assert_abs_diff_eq!(layer.attend(&query, &halves, &options), expected, epsilon = 2e-3);
    }

    let mut narrow = Outer { attention: fresh().kv_heads(1) };
    let error = narrow.load_state_dict(&state(ctx, &records["layers"]["self-attention"]));
    assert!(
        matches!(&error, Err(Error::StateDict(report)) if report.to_string().contains("in_proj"))
    );
}

#[test]
fn fresh_weights_have_pytorchs_spread() {
    let (ctx, records) = (&context(), records());
    let layers = [
        ("Linear", Linear::new(ctx, 64, 512).named_parameters()),
        ("Conv1d", Conv1d::new(ctx, 16, 512, 5).named_parameters()),
        ("Conv2d", Conv2d::new(ctx, 16, 512, 3).groups(4).named_parameters()),
        ("ConvTranspose1d", ConvTranspose1d::new(ctx, 16, 512, 3).groups(2).named_parameters()),
        ("ConvTranspose2d", ConvTranspose2d::new(ctx, 16, 512, 3).named_parameters()),
        ("Embedding", Embedding::new(ctx, 512, 64).named_parameters()),
        ("LSTM", LSTM::new(ctx, 16, 128).num_layers(2).proj_size(8).named_parameters()),
    ];
    for (name, parameters) in layers {
        for (key, weight) in parameters {
            let expected = records["spreads"][name][&key].as_f64().unwrap();
            assert_relative_eq!(
                weight.std(..).item::<f64>().unwrap(),
                expected,
                max_relative = 0.1
            );
        }
    }
}

#[test]
fn the_padding_row_starts_as_zeros_and_gets_no_gradient() {
    let ctx = context();
    let mut table = Embedding::new(&ctx, 3, 1).padding_idx(2);
    assert_eq!(floats(&table.weight.eq(0)), [0.0, 0.0, 1.0]);
    table.weight = table.weight.requires_grad_(true);
    let loss = table.forward(&ctx.tensor(&[2, 0, 0], 3).unwrap()).sum(..);
    assert_eq!(floats(&loss.backward().unwrap()[&table.weight]), [2.0, 0.0, 0.0]);
}

#[test]
fn a_module_list_holds_layers_of_different_kinds() {
    let ctx = context();
    let mut layers: ModuleList = ModuleList::new();
    layers.extend([boxed(Identity), boxed(Conv1d::new(&ctx, 2, 3, 2).stride(2).bias(false))]);
    assert!(layers.state_dict().keys().eq(["1.weight"]));
    assert!(layers.tree().contains("Conv1d(weight=[3, 2, 2], stride=[2])"), "{}", layers.tree());
    let output = layers.iter().fold(ctx.ones((2, 8)), |x, layer| layer.forward(&x));
    assert_eq!(output.sizes(), [3, 4]);
}

#[test]
fn layers_refuse_sizes_that_do_not_divide() {
    let ctx = context();
    assert!(refusal(|| Conv2d::new(&ctx, 4, 6, 3).groups(4)).contains("4 groups"));
    assert!(refusal(|| GroupNorm::new(&ctx, 0, 6)).contains("0 groups"));
    assert!(refusal(|| Conv1d::new(&ctx, 4, 6, (3, 3))).contains("kernel_size"));
    assert!(
        refusal(|| BatchNorm2d::new(&ctx, 3).forward(&ctx.ones((1, 4, 2, 2))))
            .contains("4 channels")
    );
}
