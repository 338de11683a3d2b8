//! Optimizers of the user's own, and parameter groups.

use ggml_torch::checkpoint::{Checkpoint, save_safetensors};
use ggml_torch::nn::{Forward, Linear, Module};
use ggml_torch::optim::{AdamW, CustomOptimizer, Optimizer, ParamGroup, SGD, Update, UpdateRule};
use ggml_torch::{Error, Gradients, Result, Tensor, keepdim};

use crate::{assert_close, context, values};

#[derive(Module)]
struct Net {
    body: Linear,
    head: Linear,
}

impl Net {
    fn new() -> Self {
        let ctx = context();
        let mut net = Self { body: Linear::new(&ctx, 4, 3), head: Linear::new(&ctx, 3, 2) };
        net.requires_grad_(true);
        net
    }

    fn gradients(&self) -> Gradients {
        let x = self.body.weight.context().linspace(-1, 2, 8).reshape((2, 4));
        self.head.forward(&self.body.forward(&x).tanh()).square().sum(..).backward().unwrap()
    }

    fn train(&mut self, optimizer: &mut dyn Optimizer, steps: usize) -> Vec<f32> {
        for _ in 0..steps {
            let grads = self.gradients();
            optimizer.step(self, &grads).unwrap();
        }
        self.values()
    }

    fn values(&self) -> Vec<f32> {
        self.named_parameters().iter().flat_map(|(_, parameter)| values(parameter)).collect()
    }
}

/// AdamW, as the paper writes it.
struct Textbook;

impl UpdateRule for Textbook {
    fn initial_state(&self, parameter: &Tensor) -> Vec<(&'static str, Tensor)> {
        vec![("exp_avg", parameter.zeros_like()), ("exp_avg_sq", parameter.zeros_like())]
    }

    fn update(&self, update: &Update<'_>, state: &mut [Tensor]) -> Result<Tensor> {
        let Update { parameter, gradient, step, lr, weight_decay, .. } = *update;
        state[0] = &state[0] * 0.9 + gradient * 0.1;
        state[1] = &state[1] * 0.999 + gradient.square() * 0.001;
        let corrected = |at: usize, beta: f64| &state[at] / (1.0 - beta.powi(step as i32));
        let direction = corrected(0, 0.9) / (corrected(1, 0.999).sqrt() + 1e-8);
        Ok(parameter - (direction + parameter * weight_decay) * lr)
    }
}

/// Keeps state of other shapes and dtypes than the parameter's.
struct ByRows;

impl UpdateRule for ByRows {
    fn initial_state(&self, parameter: &Tensor) -> Vec<(&'static str, Tensor)> {
        let rows = parameter.sum(keepdim(-1)).ones_like();
        vec![("rows", rows), ("rises", parameter.context().full((), 0))]
    }

    fn update(&self, update: &Update<'_>, state: &mut [Tensor]) -> Result<Tensor> {
        state[0] += update.gradient.square().sum(keepdim(-1));
        state[1] += update.gradient.lt(0).sum(..);
        Ok(update.parameter - update.gradient * (&state[0] + &state[1]).rsqrt() * update.lr)
    }
}

/// The name of its state, and what it does to the third parameter and its state.
struct Faulty(&'static str, fn(&Tensor, &mut Tensor) -> Result<Tensor>);

impl UpdateRule for Faulty {
    fn initial_state(&self, parameter: &Tensor) -> Vec<(&'static str, Tensor)> {
        vec![(self.0, parameter.zeros_like())]
    }

    fn update(&self, update: &Update<'_>, state: &mut [Tensor]) -> Result<Tensor> {
        match update.key {
            "head.weight" => self.1(update.parameter, &mut state[0]),
            _ => Ok(update.parameter + 1.0),
        }
    }
}

fn grouped<O: Optimizer>(optimizer: O) -> O {
    optimizer
        .param_group(ParamGroup::new(|key, _| key.starts_with("body.")).lr_scale(0.25))
        .param_group(ParamGroup::new(|_, x| x.dim() == 1).weight_decay(0.0).lr_scale(2.0))
}

#[test]
fn a_rule_of_the_users_trains_and_saves_like_the_built_in_one() {
    let mut ours = grouped(AdamW::new(0.05).weight_decay(0.3));
    let mut theirs = grouped(CustomOptimizer::new(Textbook, 0.05).weight_decay(0.3));
    let [got, expected] =
        [&mut theirs as &mut dyn Optimizer, &mut ours].map(|x| Net::new().train(x, 10));
    assert_close("the weights", &got, &expected, 1e-5);
    assert!(theirs.state_dict().keys().eq(ours.state_dict().keys()));
}

#[test]
fn state_of_any_shape_resumes_from_a_file_bit_for_bit() {
    let fresh = || CustomOptimizer::new(ByRows, 0.1);
    let (mut net, mut optimizer) = (Net::new(), fresh());
    net.train(&mut optimizer, 3);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    save_safetensors(&path, &optimizer.state_dict()).unwrap();

    let saved = Checkpoint::open(&path).unwrap().state_dict(net.head.weight.context()).unwrap();
    let mut resumed = fresh();
    resumed.load_state_dict(&net, &saved).unwrap();
    assert_eq!(resumed.steps(), 3);
    assert_eq!(net.train(&mut resumed, 3), Net::new().train(&mut fresh(), 6));
    assert!(matches!(AdamW::default().load_state_dict(&net, &saved), Err(Error::StateDict(_))));
}

#[test]
fn each_setting_comes_from_the_first_group_that_has_it() {
    let (mut net, mut optimizer) = (Net::new(), grouped(SGD::new(1.0).weight_decay(0.5)));
    optimizer.set_lr(0.1);
    let (before, grads) = (net.named_parameters(), net.gradients());
    optimizer.step(&mut net, &grads).unwrap();
    let settings = [(0.025, 0.5), (0.025, 0.0), (0.1, 0.5), (0.2, 0.0)];
    for (((key, old), (_, new)), (lr, decay)) in
        before.iter().zip(net.named_parameters()).zip(settings)
    {
        assert_close(key, &values(&new), &values(&(old - (&grads[old] + old * decay) * lr)), 1e-6);
    }
}

#[test]
fn a_faulty_rule_gives_an_error_and_changes_nothing() {
    let resize = |x: &Tensor, state: &mut Tensor| {
        *state = state.sum(0);
        Ok(x.clone())
    };
    for (rule, message) in [
        (Faulty("kept", |_, _| Err(Error::other("no thanks"))), "no thanks"),
        (Faulty("kept", |x, _| Ok(x.t())), "value of \"head.weight\" from shape [2, 3] to [3, 2]"),
        (Faulty("kept", resize), "kept of \"head.weight\" from shape [2, 3] to [3]"),
        (Faulty("step", |x, _| Ok(x.clone())), "\"step\" is taken"),
    ] {
        let (mut net, mut optimizer) = (Net::new(), CustomOptimizer::new(rule, 0.1));
        let (before, grads) = (net.values(), net.gradients());
        let error = optimizer.step(&mut net, &grads).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert_eq!((net.values(), optimizer.steps()), (before, 0));
    }
}
