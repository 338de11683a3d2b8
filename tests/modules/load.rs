use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::{Embedding, Forward, Linear, Module, StateDict};
use ggml_torch::{Context, DType, Error, Tensor};

use crate::{context, panic_message, values};

#[derive(Module)]
struct Tied {
    embed: Embedding,
    output: Linear,
    #[module(buffer)]
    positions: Tensor,
}

fn tied(ctx: &Context) -> Tied {
    let (embed, mut output) = (Embedding::new(ctx, 5, 32), Linear::new(ctx, 32, 5));
    output.weight = embed.weight.clone();
    Tied { embed, output, positions: ctx.arange(3) }
}

#[test]
fn a_strict_load_reports_everything_and_changes_nothing() {
    let ctx = context();
    let mut model = tied(&ctx);
    let before = values(&model.embed.weight);
    let state = StateDict::from_iter([
        ("embed.weight", ctx.ones((5, 32))),
        ("output.weight", ctx.ones((32, 5))),
        ("outptu.bias", ctx.ones(5)),
        ("\u{1b}[2J", ctx.ones(1)),
    ]);
    let Err(Error::StateDict(report)) = model.load_state_dict(&state) else { panic!("it loaded") };
    let expected = "\
2 missing, 2 unexpected, 1 misshapen
  missing: output.bias (did you mean outptu.bias?)
  missing: positions
  unexpected: outptu.bias
  unexpected: \\u{1b}[2J
  misshapen: output.weight is [32, 5], not [5, 32] (is it transposed?)";
    assert_eq!(report.to_string(), expected);
    assert_eq!(format!("{report:?}"), expected);
    assert_eq!(values(&model.embed.weight), before);

    assert_eq!(model.load_state_dict_lenient(&state).unwrap(), report);
    assert_eq!(values(&model.embed.weight), [1.0; 160]);
    assert_eq!(values(&model.output.weight), before);

    let foreign = tied(&context()).state_dict();
    assert!(model.load_state_dict(&foreign).unwrap_err().to_string().contains("another context"));
}

#[test]
fn a_missing_prefix_is_suggested() {
    let ctx = context();
    let mut layer = Linear::new(&ctx, 2, 2);
    let state = layer.state_dict().rename("", "model.language_model.layers.0.proj").unwrap();
    let message = layer.load_state_dict(&state).unwrap_err().to_string();
    assert!(message.contains("bias (did you mean model.language_model.layers.0.proj.bias?)"));
    assert!(panic_message(|| layer.state_dict()["wieght"].dim()).contains("did you mean weight?"));
}

#[test]
fn a_tied_field_follows_unless_it_has_its_own_key() {
    let ctx = context();
    for absent in ["output.weight", "embed.weight"] {
        for dtype in [DType::F32, DType::Q8_0, DType::I32] {
            let (mut model, mut state) = (tied(&ctx), tied(&ctx).state_dict());
            for key in ["output.weight", "embed.weight"] {
                state.insert(key, ctx.full((5, 32), 127.0).to(dtype));
            }
            state.remove(absent);
            model.load_state_dict(&state).unwrap();
            assert_eq!(values(&model.embed.weight), [127.0; 160]);
            assert_eq!(values(&model.output.weight), [127.0; 160]);
            assert_eq!(model.parameters().len(), 2, "the table is stored once");
        }
    }

    let (mut model, mut state) = (tied(&ctx), tied(&ctx).state_dict());
    state.insert("output.weight", ctx.ones((5, 32)));
    model.load_state_dict(&state).unwrap();
    assert_eq!(model.parameters().len(), 3);
    assert_eq!(values(&model.embed.weight), values(&state["embed.weight"]));
}

#[test]
fn loading_ties_nothing() {
    #[derive(Module)]
    struct Heads(Linear, Linear);
    let ctx = context();
    let layer = || Linear::new(&ctx, 32, 2).bias(false);
    let whole = ctx.randn((4, 32));
    for weight in [ctx.randn((2, 32)), whole.narrow(0, 1, 2), whole.to(DType::Q8_0).narrow(0, 2, 2)]
    {
        let (mut apart, mut together) = (Heads(layer(), layer()), Heads(layer(), layer()));
        let one = StateDict::from_iter([("weight", weight.clone())]);
        apart.0.load_state_dict(&one).unwrap();
        apart.1.load_state_dict(&one).unwrap();
        let both = ["0.weight", "1.weight"].map(|key| (key, weight.clone()));
        together.load_state_dict(&both.into_iter().collect()).unwrap();
        for mut heads in [apart, together] {
            assert_eq!(heads.1.weight.dtype(), weight.dtype());
            assert_eq!(heads.parameters().len(), 2);
            heads.to(DType::F32).unwrap();
            heads.to_device(&ctx.backends()[0]).unwrap();
            heads.requires_grad_(true);
            assert_eq!(
                Vec::from_iter(heads.parameters().iter().map(values)),
                [(); 2].map(|()| values(&weight))
            );
            assert!(!heads.summary().contains("tied"));
        }
    }
}

#[test]
fn a_tie_lasts_if_each_key_has_a_copy_of_the_same_values() {
    let ctx = context();
    let table = ctx.randn((5, 32));
    let last_row_differs = table.set_rows(&ctx.tensor(&[4], 1).unwrap(), &ctx.ones((1, 32)));
    for (head, parameters) in [(table.deep_clone(), 2), (last_row_differs, 3)] {
        for requires_grad in [false, true] {
            let (mut model, mut state) = (tied(&ctx), tied(&ctx).state_dict());
            model.requires_grad_(requires_grad);
            state.extend([("embed.weight", table.clone()), ("output.weight", head.clone())]);
            model.load_state_dict(&state).unwrap();
            assert_eq!((&model.embed.weight, &model.output.weight), (&table, &head));
            assert_eq!(model.parameters().len(), parameters);
        }
    }
}

#[test]
fn converting_makes_no_weight_infinite() {
    let ctx = context();
    for (dtype, fits, too_large) in [
        (DType::F16, 65_504.0, 70_000.0),
        (DType::BF16, 3e38, f32::MAX),
        (DType::Q8_0, 1e6, 1e7),
        (DType::Q4_K, 1e5, 1e12),
    ] {
        let mut layer = Linear::new(&ctx, 256, 3);
        let with = |last: f32| Tensor::cat(&[ctx.ones((2, 256)), ctx.full((1, 256), last)], 0);
        layer.weight = with(too_large);
        let message = layer.to(dtype).unwrap_err().to_string();
        assert!(message.starts_with("weight: "), "{message}");
        assert_eq!(layer.weight.dtype(), DType::F32);
        layer.weight = with(fits);
        layer.to(dtype).unwrap();
    }
    let mut mask = Linear::new(&ctx, 2, 2);
    mask.weight = ctx.full((2, 2), f32::NEG_INFINITY);
    mask.to(DType::F16).unwrap();
}

#[test]
fn floats_keep_their_storage_type_and_integers_take_the_fields() {
    let ctx = context();
    let (mut model, mut state) = (tied(&ctx), tied(&ctx).state_dict());
    state.insert("output.bias", ctx.ones(5).to(DType::BF16));
    state.insert("positions", ctx.arange(4..7).to(DType::I32));
    model.load_state_dict(&state).unwrap();
    assert_eq!(model.output.bias.unwrap().dtype(), DType::BF16);
    assert_eq!(model.positions.dtype(), DType::I64);
    assert_eq!(values(&model.positions), [4.0, 5.0, 6.0]);
}

#[test]
fn a_pickle_is_refused_with_the_way_to_convert_it() {
    for start in [&b"PK\x03\x04\0\0\x08\x08"[..], b"\x80\x02\x8a\x0al\xfc\x9cF"] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("pytorch_model.bin");
        std::fs::write(&file, start).unwrap();
        for path in [folder.path(), &file] {
            let message = Checkpoint::open(path).unwrap_err().to_string();
            assert!(message.contains("safetensors.torch.save_file("), "{message}");
        }
    }
}

#[test]
fn a_field_keeps_whether_it_is_trained() {
    let ctx = context();
    let (mut trained, mut frozen) = (tied(&ctx), tied(&ctx));
    trained.requires_grad_(true);
    frozen.load_state_dict(&trained.state_dict()).unwrap();
    assert!(!frozen.parameters().iter().any(Tensor::requires_grad));
    trained.load_state_dict(&tied(&ctx).state_dict()).unwrap();
    assert!(trained.parameters().iter().all(Tensor::requires_grad));
    assert_eq!((trained.parameters().len(), frozen.parameters().len()), (2, 2));
}

#[test]
fn one_call_converts_the_matrices() {
    let ctx = context();
    let mut model = tied(&ctx);
    let run = |model: &Tied| model.output.forward(&model.embed.forward(&model.positions));
    let dtypes = |model: &Tied| Vec::from_iter(model.state_dict().iter().map(|(_, x)| x.dtype()));
    let exact = run(&model);

    model.to(DType::Q4_K).unwrap();
    assert_eq!(model.embed.weight.dtype(), DType::F32, "rows of 32 are not blocks of 256");
    model.to(DType::Q8_0).unwrap();
    assert_eq!(dtypes(&model), [DType::Q8_0, DType::Q8_0, DType::F32, DType::I64]);
    assert_eq!(model.parameters().len(), 2);
    approx::assert_abs_diff_eq!(run(&model), exact, epsilon = 0.3);
    model.to(DType::F32).unwrap();
    assert_eq!(dtypes(&model), [DType::F32, DType::F32, DType::F32, DType::I64]);

    assert!(model.to(DType::I32).is_err());
    model.output.weight = ctx.full((5, 32), f32::NAN);
    assert!(model.to(DType::Q8_0).unwrap_err().to_string().starts_with("output.weight: "));
    assert_eq!(model.embed.weight.dtype(), DType::F32);
}

#[test]
fn a_filter_chooses_the_matrices_and_each_gets_a_type_that_fits() {
    let ctx = context();
    let mut model = tied(&ctx);
    assert_eq!(model.to_where(DType::Q4_K, &|key, _| key != "output.weight").unwrap(), []);
    let converted = model.to_where(DType::Q4_K, &|_, _| true).unwrap();
    assert_eq!(converted, ["embed.weight", "output.weight"].map(|key| (key.into(), DType::Q5_0)));
    assert_eq!((model.output.weight.dtype(), model.parameters().len()), (DType::Q5_0, 2));
    assert_eq!(model.to_where(DType::Q4_K, &|_, _| true).unwrap(), []);

    for (wanted, width, given) in [
        (DType::Q4_K, 512, DType::Q4_K),
        (DType::Q5_K, 96, DType::Q5_1),
        (DType::Q6_K, 96, DType::Q8_0),
        (DType::Q3_K, 96, DType::Q4_0),
        (DType::Q6_K, 33, DType::F16),
        (DType::Q4_0, 33, DType::F16),
        (DType::BF16, 33, DType::BF16),
    ] {
        let (mut layer, x) = (Linear::new(&ctx, width, 4), ctx.randn(width));
        let exact = layer.forward(&x);
        let converted = layer.to_where(wanted, &|_, weight| weight.size(0) == 4).unwrap();
        assert_eq!(converted, [("weight".into(), given)]);
        approx::assert_abs_diff_eq!(layer.forward(&x), exact, epsilon = 0.2);
    }
}
