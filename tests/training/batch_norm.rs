//! `BatchNorm2d` in training mode, against `tests/data/training/make_batch_norm.py`.

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::{BatchNorm2d, Conv2d, Forward, Linear, Module, StateDict};
use ggml_torch::optim::{Optimizer, SGD};
use ggml_torch::{DType, Tensor, no_grad};

use crate::{assert_close, context, values};

#[derive(Clone, Module)]
struct Net {
    conv: Conv2d,
    norm: BatchNorm2d,
    head: Linear,
}

impl Forward for Net {
    fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.norm.forward(&self.conv.forward(x)).relu();
        self.head.forward(&self.norm.forward(&x).flatten(1, -1))
    }
}

#[test]
fn losses_and_running_statistics_are_pytorchs() {
    let ctx = context();
    let file = Checkpoint::open("tests/data/training/batch_norm.safetensors").unwrap();
    let saved = file.state_dict(&ctx).unwrap();
    let part = |prefix| -> StateDict {
        saved.iter().filter_map(|(key, x)| Some((key.strip_prefix(prefix)?, x.clone()))).collect()
    };
    let mut net = Net {
        conv: Conv2d::new(&ctx, 1, 3, 3).bias(false),
        norm: BatchNorm2d::new(&ctx, 3).momentum(0.3),
        head: Linear::new(&ctx, 18, 2),
    };
    net.load_state_dict(&part("start.")).unwrap();
    net.requires_grad_(true);
    net.train();
    let (images, mut optimizer) = (|at| saved["x"].select(0, at), SGD::new(0.05));
    let losses = [0, 1, 2].map(|at| {
        let loss = net.forward(&images(at)).cross_entropy(&saved["y"].select(0, at));
        optimizer.step(&mut net, &loss.backward().unwrap()).unwrap();
        loss.item().unwrap()
    });
    assert_close("losses", &losses, &values(&saved["losses"]), 1e-5);

    // Batches count with no step, whether or not their outputs are read.
    no_grad(|| net.forward(&images(3))).eval().unwrap();
    drop(no_grad(|| net.forward(&images(4))));
    let (copy, before_eval) = (net.clone(), net.state_dict());
    net.eval();
    for state in [before_eval, copy.state_dict(), net.state_dict()] {
        for (key, expected) in part("end.").iter() {
            assert_close(key, &values(&state[key]), &values(expected), 1e-5);
        }
    }
    assert_close(
        "inference",
        &values(&net.forward(&images(0))),
        &values(&saved["inference"]),
        1e-5,
    );
    assert_eq!(net.state_dict()["norm.num_batches_tracked"].item::<i64>().unwrap(), 10);
}

#[test]
fn a_batch_that_fails_does_not_count_and_an_assigned_statistic_stays() {
    let ctx = context();
    let (mut norm, x) = (BatchNorm2d::new(&ctx, 1), ctx.arange(2).reshape((2, 1, 1, 1)) * 10.0);
    assert!(!norm.training());
    norm.train();
    assert!(norm.forward(&x.gather(0, &(&x + 9.0).to(DType::I64))).eval().is_err());
    norm.forward(&x).eval().unwrap();
    norm.running_mean = ctx.full(1, 7.0);
    norm.eval();
    let buffers = norm.buffers().iter().flat_map(values).collect::<Vec<_>>();
    assert_close("buffers", &buffers, &[7.0, 0.9 + 0.1 * 50.0, 1.0], 1e-6);
}
