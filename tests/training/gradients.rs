//! Leaves, `backward` and what can be done with its result.

use ggml_torch::nn::{Dropout, Embedding, Forward, Linear, Module, Sequential};
use ggml_torch::{DType, Error, Gradients, no_grad};

use crate::{assert_close, context, values};

#[test]
fn backward_works_after_values_were_read_and_more_than_once() {
    let ctx = context();
    let x = ctx.tensor(&[0.0, 1.0], 2).unwrap().requires_grad_(true);
    let grown = x.exp();
    grown.eval().unwrap();
    // Nothing else holds `grown`, but its value must not be overwritten.
    let written = grown.scatter(0, &ctx.tensor(&[0], 1).unwrap(), 5.0);
    drop(grown);
    let loss = (&written * &written).sum(..);
    drop(written);
    let e2 = 2f32.exp();
    assert_close("loss", &[loss.item().unwrap()], &[25.0 + e2], 1e-6);
    for _ in 0..2 {
        assert_close("gradient", &values(&loss.backward().unwrap()[&x]), &[0.0, 2.0 * e2], 1e-6);
    }
}

#[test]
fn detach_and_no_grad_stop_gradients() {
    let ctx = context();
    let [x, unused] = [3.0, 1.0].map(|value| ctx.full(2, value).requires_grad_(true));
    let loss = (&x * x.detach() + no_grad(|| &x * &unused)).sum(..);
    let grads = loss.backward().unwrap();
    assert_eq!(values(&grads[&x]), [3.0, 3.0]);
    assert!(grads.get(&unused).is_none() && grads.get(&x.narrow(0, 0, 1)).is_none());
    assert!(!grads[&x].requires_grad() && !x.argmax(0).requires_grad());
    assert_eq!(ctx.ones(32).to(DType::Q8_0).requires_grad_(true).dtype(), DType::F32);
}

#[test]
fn what_has_no_gradient_is_an_error_that_says_why() {
    let ctx = context();
    let x = ctx.randn(32).requires_grad_(true);
    let message = |error: Error| error.to_string();
    assert!(message(x.backward().unwrap_err()).contains("[32]"));
    assert!(message(x.detach().sum(..).backward().unwrap_err()).contains("depends on nothing"));
    let quantized = message(x.to(DType::Q8_0).sum(..).backward().unwrap_err());
    assert!(quantized.to_lowercase().contains("to(q8_0)"), "{quantized}");
    assert!(quantized.contains(file!()), "{quantized}");
}

#[test]
fn ties_and_zeros_follow_pytorch() {
    let ctx = context();
    let x = ctx.tensor(&[0.0, 2.0, 2.0, -1.0], 4).unwrap().requires_grad_(true);
    let gradient = |y: ggml_torch::Tensor| values(&y.sum(..).backward().unwrap()[&x]);
    assert_eq!(gradient(x.amax(0)), [0.0, 0.5, 0.5, 0.0]);
    assert_eq!(gradient(x.maximum(0.0)), [0.5, 1.0, 1.0, 0.0]);
    assert_eq!(gradient(x.relu()), [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(gradient(x.abs()), [0.0, 1.0, 1.0, -1.0]);
    assert_eq!(gradient(x.prod(0)), [-4.0, 0.0, 0.0, 0.0]);
    assert_eq!(gradient(x.pow(0.0)), [0.0; 4]);
    assert_eq!(gradient(x.clamp(0.0, 2.0)), [1.0, 1.0, 1.0, 0.0]);
    assert_eq!(gradient(x.clamp_min(0.0)), [1.0, 1.0, 1.0, 0.0]);
    assert_eq!(gradient(x.clamp_max(0.0)), [1.0, 0.0, 0.0, 1.0]);
    assert_eq!(gradient(x.sign()), [0.0; 4]);
    assert_eq!(gradient((&x * 0.0).norm(2, 0) + (&x * 0.0).std(0)), [0.0; 4]);
    assert_eq!(gradient((&x * 1e3).elu(1.0)), [1e3, 1e3, 1e3, 0.0]);
    assert_eq!(gradient((&x * 1e3).softplus()), [500.0, 1e3, 1e3, 0.0]);

    let image = ctx.ones((1, 1, 2, 3)).requires_grad_(true);
    let filter = ctx.tensor(&[f32::INFINITY, 1.0], (1, 1, 1, 2)).unwrap();
    let filtered = image.conv2d(&filter, None, &Default::default());
    assert_eq!(values(&filtered.sum(..).backward().unwrap()[&image].select(-1, 2)), [1.0, 1.0]);

    let mut table = Embedding::new(&ctx, 3, 1).padding_idx(1);
    table.requires_grad_(true);
    let grads = table.forward(&ctx.tensor(&[1, 2, 2], 3).unwrap()).sum(..).backward().unwrap();
    assert_eq!(values(&grads[&table.weight]), [0.0, 0.0, 2.0]);
    assert_eq!(values(&table.weight)[1], 0.0);
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let x = context().ones(()).requires_grad_(true);
    let sum = (0..20_000).fold(x.clone(), |sum, _| sum + &x);
    assert_eq!(values(&sum.backward().unwrap()[&x]), [20_001.0]);
}

#[test]
fn tied_weights_add_their_gradients_and_chosen_ones_stay_frozen() {
    #[derive(Module)]
    struct Tied {
        embed: Embedding,
        head: Linear,
    }
    let ctx = context();
    let mut net = Tied { embed: Embedding::new(&ctx, 2, 1), head: Linear::new(&ctx, 1, 2) };
    net.embed.weight = ctx.tensor(&[2.0, 3.0], (2, 1)).unwrap();
    net.head.weight = net.embed.weight.clone();
    net.requires_grad_where(&|key| key == "head.weight");
    assert_eq!(
        net.parameters().iter().map(|p| p.requires_grad()).collect::<Vec<_>>(),
        [true, false]
    );

    // w0 * (w0 + w1)
    let loss = net.head.forward(&net.embed.forward(&ctx.arange(1))).sum(..);
    assert_eq!(values(&loss.backward().unwrap()[&net.embed.weight]), [7.0, 2.0]);
    net.requires_grad_(false);
    assert!(!net.head.forward(&ctx.ones(1)).requires_grad());
    assert_eq!(net.parameters().len(), 2);
}

#[test]
fn gradients_accumulate_and_clip() {
    let ctx = context();
    let [a, b] = [(); 2].map(|()| ctx.ones(1).requires_grad_(true));
    let mut grads = Gradients::new();
    assert!(grads.clip_grad_norm_(1.0).is_none());
    for loss in [&a * 1.0, &a * 2.0 + &b * -3.0, &b * -1.0] {
        grads.accumulate(loss.backward().unwrap()).unwrap();
    }
    let failing = ctx.arange(5..6).embedding(&a.unsqueeze(0)).backward().unwrap();
    assert!(matches!(grads.accumulate(failing), Err(Error::IndexOutOfRange { .. })));
    let both = |grads: &Gradients| [values(&grads[&a]), values(&grads[&b])].concat();
    assert_eq!(values(&grads.clip_grad_norm_(9.0).unwrap()), [5.0]);
    assert_eq!(both(&grads), [3.0, -4.0]);
    assert_eq!(values(&grads.clip_grad_norm_(1.0).unwrap()), [5.0]);
    assert_close("by norm", &both(&grads), &[0.6, -0.8], 1e-5);
    grads.clip_grad_value_(0.7);
    assert_close("by value", &both(&grads), &[0.6, -0.7], 1e-5);
}

#[test]
fn dropout_follows_the_mode_and_the_seed() {
    let ctx = context();
    let mut net = Sequential::new().append(Sequential::new().append(Dropout::new(0.2)));
    let x = ctx.ones(10_000).requires_grad_(true);
    ctx.manual_seed(1);
    let y = net.forward(&x);
    let dropped = values(&y).iter().filter(|&&y| y == 0.0).count();
    assert!((1850..2150).contains(&dropped), "{dropped}");
    assert!(values(&y).iter().all(|y| [0.0, 1.25].contains(y)));
    assert_eq!(values(&y.sum(..).backward().unwrap()[&x]), values(&y));
    assert_ne!(values(&net.forward(&x)), values(&y));

    net.eval();
    assert_eq!(values(&net.forward(&x)), values(&x));
    net.train();
    ctx.manual_seed(1);
    assert_eq!(values(&net.forward(&x)), values(&y));
    assert_eq!(values(&Dropout::new(1.0).forward(&x).sum(..)), [0.0]);
}
