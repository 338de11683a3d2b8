use ggml_torch::export::Program;
use ggml_torch::lora::{self, LoraConfig};
use ggml_torch::nn::{self, Module, StateDict};
use ggml_torch::optim::{AdamW, Optimizer};
use ggml_torch::{Context, DType, Error};

use super::{PROGRAMS, assert_outputs, error, file, open, recorded};

#[test]
fn outputs_and_gradients_are_pytorchs() {
    let ctx = Context::cpu().unwrap();
    for name in PROGRAMS {
        let mut program = open(&ctx, name);
        program.requires_grad_(true);
        let outputs = program.forward(&recorded(&ctx, name, "in.")).unwrap();
        let grads = outputs[0].sum(..).backward().unwrap();
        assert_outputs(name, &outputs);
        let (expected, state) = (recorded(&ctx, name, "grad."), program.state_dict());
        assert_eq!(expected.len(), program.parameters().len());
        for (key, expected) in expected.iter() {
            assert!(error(&grads[&state[key]], expected) < 1e-4, "{key}");
        }
    }
}

#[test]
fn keys_and_names_are_pytorchs() {
    let ctx = Context::cpu().unwrap();
    let decoder = open(&ctx, "decoder");
    let state = decoder.state_dict();
    assert!(state.keys().take(3).eq(["embed.weight", "blocks.0.scale", "blocks.0.qkv.weight"]));
    // The head is tied, and the buffer `waves` is not persistent.
    assert_eq!((state.len(), decoder.parameters().len()), (17, 16));
    assert_eq!(open(&ctx, "classifier").buffers().len(), 6);
    assert!(open(&ctx, "habits").input_names().eq(["Input", "more.shift"]));
}

#[test]
fn it_is_quantized_adapted_and_trained_like_any_module() {
    let ctx = Context::cpu().unwrap();
    let (mut program, inputs) = (open(&ctx, "decoder"), recorded(&ctx, "decoder", "in."));
    program.to(DType::Q8_0).unwrap();
    assert_eq!(program.state_dict()["blocks.1.qkv.weight"].dtype(), DType::Q8_0);
    let logits = &program.forward(&inputs).unwrap()[0];
    assert!((1e-5..0.02).contains(&error(logits, &recorded(&ctx, "decoder", "out.")["0"])));

    ctx.manual_seed(0);
    lora::add(&mut program, &LoraConfig::new(4, ["qkv", "out"])).unwrap();
    let mut optimizer = AdamW::new(0.05);
    let losses = Vec::from_iter((0..30).map(|_| {
        let loss = program.forward(&inputs).unwrap()[0].select(0, 0).cross_entropy(&ctx.arange(9));
        optimizer.step(&mut program, &loss.backward().unwrap()).unwrap();
        loss.item::<f32>().unwrap()
    }));
    assert!(losses[29] < losses[0] / 2.0, "{losses:?}");
}

#[test]
fn training_mode_reaches_its_layers() {
    let ctx = Context::cpu().unwrap();
    let (mut program, inputs) = (open(&ctx, "classifier"), recorded(&ctx, "classifier", "in."));
    program.train();
    let [first, second] = [(); 2].map(|()| program.forward(&inputs).unwrap().remove(0));
    assert!(error(&first, &second) > 0.01);
    assert_eq!(program.state_dict()["stages.0.norm.num_batches_tracked"].item::<i64>().unwrap(), 2);
}

#[test]
fn compare_finds_the_module_that_differs() {
    let ctx = Context::cpu().unwrap();
    let (program, inputs) = (open(&ctx, "classifier"), recorded(&ctx, "classifier", "in."));
    let recording = StateDict::from_iter([
        ("@argument.pixels", inputs["pixels"].clone()),
        ("stages.1.@output.0", ctx.ones((3, 8, 4, 4))),
        ("@output.0", recorded(&ctx, "classifier", "out.")["0"].clone()),
    ]);
    let forward = |inputs: &StateDict| program.forward(inputs).unwrap().remove(0);
    assert_eq!(
        nn::compare(&program, &recording, forward).unwrap().first_divergence(),
        Some("stages.1")
    );
}

#[test]
fn inputs_that_the_export_does_not_allow_are_errors() {
    let ctx = Context::cpu().unwrap();
    let (decoder, habits) = (open(&ctx, "decoder"), open(&ctx, "habits"));
    let tokens = |ids, keep| vec![("ids", ctx.full(ids, 1)), ("keep", ctx.full(keep, true))];
    let rows = |x, shift: usize| vec![("Input", ctx.ones(x)), ("more.shift", ctx.ones(shift))];
    for (program, inputs, cause) in [
        (&decoder, tokens([1, 17], [1, 17]), "16"),
        (&decoder, tokens([1, 8], [1, 9]), "\"keep\""),
        (&decoder, tokens([1, 8], [1, 8])[..1].to_vec(), "\"keep\" is missing"),
        (&decoder, vec![("ids", ctx.ones((1, 8))), ("keep", ctx.ones((1, 8)))], "exported as i64"),
        (&decoder, vec![("ids", ctx.arange(8)), ("keep", ctx.full(8, true))], "needs 2 dimensions"),
        (&habits, rows([3, 4], 6), "at least 4"),
        (&habits, rows([5, 3], 10), "size 1 of \"Input\" is 3, but the export needs 4"),
        (&habits, rows([5, 4], 11), "needs 10"),
    ] {
        let error = program.forward(&StateDict::from_iter(inputs)).unwrap_err().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn every_unsupported_op_is_reported_with_its_module() {
    let opened = Program::open(&Context::cpu().unwrap(), file("unsupported", "pt2"));
    let Err(Error::Unsupported(report)) = opened else { panic!("{opened:?}") };
    let lines = Vec::from_iter(report.lines().skip(1).map(str::trim));
    // Nothing reads the result of `erfinv`.
    let expected = [
        "aten.softshrink.default, in first (Softshrink)",
        "aten.fractional_max_pool2d.default, in second (FractionalMaxPool2d)",
        "aten.lgamma.default, in the model (Unsupported)",
    ];
    assert_eq!(lines, expected);
}
