//! The optimizers against PyTorch's losses, and their state.

use std::ops::Range;

use ggml_torch::checkpoint::{Checkpoint, Metadata, save_gguf, save_safetensors};
use ggml_torch::model::Model;
use ggml_torch::nn::{Embedding, Forward, Linear, Module};
use ggml_torch::optim::{AdamW, Optimizer, SGD, Schedule};
use ggml_torch::{Context, DType, Error};

use crate::language::{llama, loss};
use crate::{assert_close, context, expected, values};

fn trainable(ctx: &Context) -> Model {
    let mut model = llama(ctx);
    model.module_mut().requires_grad_(true);
    model
}

/// With a schedule, the gradients are clipped too.
fn train(
    model: &mut Model,
    optimizer: &mut dyn Optimizer,
    steps: Range<usize>,
    schedule: Option<Schedule>,
) -> Vec<f32> {
    let step = |step| {
        let loss = loss(model, step);
        let mut grads = loss.backward().unwrap();
        if let Some(schedule) = schedule {
            grads.clip_grad_norm_(1.0);
            optimizer.set_lr(schedule.lr(optimizer.steps()));
        }
        optimizer.step(model.module_mut(), &grads).unwrap();
        loss.item::<f32>().unwrap()
    };
    steps.map(step).collect()
}

type Run = (&'static str, fn() -> Box<dyn Optimizer>, Option<Schedule>);

fn runs() -> [Run; 5] {
    let tuned = || -> Box<dyn Optimizer> {
        let adamw = AdamW::new(0.0).betas(0.8, 0.95).eps(1e-4).weight_decay(2.0);
        Box::new(adamw.decay_only(|_, weight| weight.dim() > 1))
    };
    [
        ("adamw", || Box::new(AdamW::default()), None),
        ("tuned_adamw", tuned, Some(Schedule::cosine(5e-3, 20).warmup(3))),
        ("sgd", || Box::new(SGD::new(0.02)), None),
        (
            "momentum",
            || Box::new(SGD::new(0.01).momentum(0.9).dampening(0.2).weight_decay(0.1)),
            None,
        ),
        ("nesterov", || Box::new(SGD::new(0.01).momentum(0.8).nesterov(true)), None),
    ]
}

#[test]
fn a_run_that_the_first_release_saved_goes_on_as_in_pytorch() {
    let (mut model, mut optimizer) = (trainable(&context()), AdamW::default());
    let [weights, state] = ["trained.safetensors", "adamw.gguf"].map(|name| {
        let file = Checkpoint::open(format!("tests/data/released/v1/{name}")).unwrap();
        file.state_dict(model.context()).unwrap()
    });
    model.module_mut().load_state_dict(&weights).unwrap();
    optimizer.load_state_dict(model.module(), &state).unwrap();
    let losses = train(&mut model, &mut optimizer, 10..20, None);
    assert_close("losses", &losses, &expected("adamw")[10..], 2e-5);
}

#[test]
fn twenty_steps_follow_pytorch_and_resume_from_files() {
    let folder = tempfile::tempdir().unwrap();
    let [weights, state] = ["weights", "state"].map(|name| folder.path().join(name));
    for (number, (name, make, schedule)) in runs().into_iter().enumerate() {
        let (mut model, mut optimizer) = (trainable(&context()), make());
        let mut losses = train(&mut model, &mut *optimizer, 0..10, schedule);
        save_safetensors(&weights, &model.module().state_dict()).unwrap();
        match number % 2 {
            0 => save_safetensors(&state, &optimizer.state_dict()).unwrap(),
            _ => save_gguf(&state, &Metadata::new(), &optimizer.state_dict()).unwrap(),
        }
        losses.extend(train(&mut model, &mut *optimizer, 10..20, schedule));
        let errors = losses.iter().zip(expected(name)).map(|(ours, theirs)| (ours - theirs).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        println!("{name}: within {worst:e}");
        assert!(worst < 1e-4, "{name}: {losses:?}");

        let (mut model, mut optimizer) = (trainable(&context()), make());
        let [weights, state] = [&weights, &state]
            .map(|path| Checkpoint::open(path).unwrap().state_dict(model.context()).unwrap());
        model.module_mut().load_state_dict(&weights).unwrap();
        optimizer.load_state_dict(model.module(), &state).unwrap();
        assert_eq!(optimizer.steps(), 10);
        assert_eq!(train(&mut model, &mut *optimizer, 10..20, schedule), losses[10..], "{name}");
    }
}

#[test]
fn a_model_in_training_still_generates_and_its_loss_comes_with_the_step() {
    let mut model = trainable(&context());
    let before = llama(&context()).generate(&[1, 2, 3], 8).unwrap();
    assert_eq!(model.generate(&[1, 2, 3], 8).unwrap(), before);

    // The loss comes with the step, so reading it runs nothing.
    let loss = loss(&model, 0);
    AdamW::default().step(model.module_mut(), &loss.backward().unwrap()).unwrap();
    let (_, profile) = model.context().profile(|| loss.item::<f32>().unwrap());
    assert!(profile.ops.is_empty(), "{profile}");
}

#[test]
fn ties_and_frozen_parameters_last_through_steps_loading_and_converting() {
    #[derive(Module)]
    struct Tied {
        embed: Embedding,
        head: Linear,
    }
    let ctx = context();
    let mut net = Tied { embed: Embedding::new(&ctx, 3, 32), head: Linear::new(&ctx, 32, 3) };
    net.head.weight = net.embed.weight.clone();
    net.requires_grad_where(&|key| key.ends_with("weight"));
    let (start, mut optimizer) = (net.state_dict(), SGD::new(0.1));
    let trained = |net: &Tied| Vec::from_iter(net.parameters().iter().map(|p| p.requires_grad()));
    for _ in 0..2 {
        let loss = net.head.forward(&net.embed.forward(&ctx.arange(2))).sum(..);
        optimizer.step(&mut net, &loss.backward().unwrap()).unwrap();
        assert_ne!(net.head.weight, start["head.weight"]);
        assert_eq!(net.head.bias.as_ref(), start.get("head.bias"));
        assert_eq!(trained(&net), [true, false]);

        let plain = start.iter().map(|(key, tensor)| (key, tensor.detach())).collect::<Vec<_>>();
        let plain = plain.into_iter().filter(|(key, _)| *key != "head.weight").collect();
        net.load_state_dict(&plain).unwrap();
        assert_eq!(trained(&net), [true, false]);
    }
    net.to(DType::Q8_0).unwrap();
    assert_eq!(trained(&net), [false, false]);
}

#[test]
fn a_step_or_a_state_that_does_not_fit_changes_nothing() {
    let ctx = context();
    let mut table = Embedding::new(&ctx, 2, 3);
    table.requires_grad_(true);
    let grads_for = |table: &Embedding, row: i64| {
        table.forward(&ctx.arange(row..row + 1)).sum(..).backward().unwrap()
    };
    let (mut optimizer, grads) = (AdamW::default(), grads_for(&table, 0));
    optimizer.step(&mut table, &grads).unwrap();
    let (weight, good) = (values(&table.weight), optimizer.state_dict());
    assert!(good.keys().eq(["weight.step", "weight.exp_avg", "weight.exp_avg_sq"]));

    let stale = optimizer.step(&mut table, &grads).unwrap_err().to_string();
    assert!(stale.contains("new backward"), "{stale}");
    let failing = grads_for(&table, 2);
    assert!(matches!(optimizer.step(&mut table, &failing), Err(Error::IndexOutOfRange { .. })));

    let mut bad = good.clone();
    bad.remove("weight.exp_avg");
    bad.extend([("weight.exp_avg_sq", ctx.ones(2)), ("other.step", ctx.ones(()))]);
    let Err(Error::StateDict(report)) = optimizer.load_state_dict(&table, &bad) else { panic!() };
    assert_eq!([report.missing, report.unexpected], [["weight.exp_avg"], ["other.step"]]);
    assert_eq!(report.misshapen, [("weight.exp_avg_sq".into(), vec![2, 3], vec![2])]);
    assert!(SGD::default().momentum(0.9).load_state_dict(&table, &good).is_err());
    assert_eq!((optimizer.steps(), values(&table.weight)), (1, weight));

    table.weight = table.weight.exp();
    let computed = optimizer.step(&mut table, &grads).unwrap_err().to_string();
    assert!(computed.contains("\"weight\" was computed"), "{computed}");
}

#[test]
fn schedules_hold_their_ends() {
    let cosine = Schedule::cosine(1.0, 4).min_lr(0.5);
    assert_eq!([0, 2, 4, 400].map(|step| cosine.lr(step)), [1.0, 0.75, 0.5, 0.5]);
    let constant = Schedule::constant(2.0).warmup(4);
    assert_eq!([0, 1, 4, 400].map(|step| constant.lr(step)), [0.0, 0.5, 2.0, 2.0]);
}
