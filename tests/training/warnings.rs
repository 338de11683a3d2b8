//! What an optimizer says of parameters that it does not train.

use std::cell::RefCell;
use std::sync::Once;

use ggml_torch::lora::{self, LoraConfig};
use ggml_torch::nn::{BatchNorm2d, Forward, Linear, Module};
use ggml_torch::optim::{Optimizer, SGD};
use ggml_torch::{Context, DType, Tensor};

use crate::context;

thread_local!(static LOGGED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

struct Recorder;

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        LOGGED.with_borrow_mut(|lines| lines.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

/// What three steps log.
fn warnings<M: Module>(module: &mut M, forward: impl Fn(&M) -> Tensor) -> Vec<String> {
    static START: Once = Once::new();
    START.call_once(|| log::set_logger(&Recorder).unwrap());
    log::set_max_level(log::LevelFilter::Warn);
    let mut optimizer = SGD::new(0.1);
    for _ in 0..3 {
        let grads = forward(module).sum(..).backward().unwrap();
        optimizer.step(module, &grads).unwrap();
    }
    LOGGED.take()
}

#[derive(Module)]
struct Net {
    body: Linear,
    head: Linear,
}

fn net(ctx: &Context) -> Net {
    Net { body: Linear::new(ctx, 32, 32), head: Linear::new(ctx, 32, 2) }
}

fn both(net: &Net) -> Tensor {
    net.head.forward(&net.body.forward(&net.body.weight.context().ones(32)))
}

#[test]
fn a_new_head_that_no_one_unfroze_is_named_once() {
    let ctx = context();
    let prepare: [fn(&mut Net); 2] = [
        |net| net.requires_grad_(true),
        |net| lora::add(net, &LoraConfig::new(2, ["body"])).unwrap(),
    ];
    for prepare in prepare {
        let mut net = net(&ctx);
        prepare(&mut net);
        assert!(warnings(&mut net, both).is_empty());
        // Loading it is no choice either, even from weights that were frozen.
        let mut head = Linear::new(&ctx, 32, 2);
        head.load_state_dict(&net.head.state_dict()).unwrap();
        net.head = head;
        let [warning] = &warnings(&mut net, both)[..] else { panic!("not one warning") };
        assert!(warning.contains("never frozen"), "{warning}");
        assert!(warning.ends_with(r#"("head.weight", "head.bias")"#), "{warning}");
    }
}

#[test]
fn freezing_on_purpose_lasts_through_loading_converting_and_moving() {
    let ctx = context();
    let freeze: [fn(&mut Net); 3] = [
        |net| net.requires_grad_where(&|key| key.starts_with("head")),
        |net| net.body.requires_grad_(false),
        |net| {
            net.body.requires_grad_(true);
            (net.body.weight, net.body.bias) = (net.body.weight.detach(), None);
        },
    ];
    for freeze in freeze {
        let mut net = net(&ctx);
        net.head.requires_grad_(true);
        freeze(&mut net);
        net.load_state_dict_lenient(&self::net(&ctx).state_dict()).unwrap();
        net.body.to(DType::Q8_0).unwrap();
        net.body.to(DType::F32).unwrap();
        net.to_device(&ctx.backends()[0]).unwrap();
        assert_eq!(warnings(&mut net, both), [""; 0]);
    }
}

#[test]
fn a_trainable_parameter_that_the_loss_does_not_use_is_named() {
    let ctx = context();
    let mut net = net(&ctx);
    net.requires_grad_(true);
    let logged = warnings(&mut net, |net| net.head.forward(&ctx.ones(32)));
    assert!(matches!(&logged[..], [one] if one.contains(r#"does not use them ("body.weight""#)));
}

#[test]
fn a_batch_norm_that_is_trained_with_no_mode_is_named() {
    let ctx = context();
    let (mut norm, x) = (BatchNorm2d::new(&ctx, 1), ctx.randn((2, 1, 2, 2)));
    norm.requires_grad_(true);
    let logged = warnings(&mut norm, |norm| norm.forward(&x));
    assert!(matches!(&logged[..], [one] if one.contains("call train()")));
    norm.eval();
    assert!(warnings(&mut norm, |norm| norm.forward(&x)).is_empty());
}

#[test]
fn a_group_that_holds_nothing_is_named_once() {
    let mut net = net(&context());
    net.requires_grad_(true);
    assert!(warnings(&mut net, both).is_empty());
    let named =
        |prefix| ggml_torch::optim::ParamGroup::new(move |key, _| key.starts_with::<&str>(prefix));
    let mut optimizer = SGD::new(0.1).param_group(named("head.")).param_group(named("bdoy."));
    for _ in 0..2 {
        let grads = both(&net).sum(..).backward().unwrap();
        optimizer.step(&mut net, &grads).unwrap();
    }
    assert_eq!(LOGGED.take(), ["these parameter groups hold no parameter (\"group 1\")"]);
}
