//! Training and adapting the built-in models on every kind of device, against PyTorch and PEFT.

use std::collections::BTreeMap;

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{LoadOptions, Model, Placement};
use ggml_torch::nn::KvCache;
use ggml_torch::optim::{Optimizer, SGD};
use ggml_torch::{Context, DType, Tensor, lora, s};

use crate::support::{assert_close, every_target, values};

/// By the name of the model.
fn expected(what: &str) -> BTreeMap<String, Vec<f64>> {
    let all = include_str!("../data/training/architectures.json");
    serde_json::from_str::<BTreeMap<&str, _>>(all).unwrap().remove(what).unwrap()
}

fn open(ctx: &Context, name: &str, placement: Placement) -> Model {
    let folder = Checkpoint::open(format!("tests/data/checkpoints/{name}")).unwrap();
    Model::from_checkpoint(ctx, &folder, &LoadOptions::new().placement(placement)).unwrap()
}

fn tokens_and_logits(model: &Model) -> [Tensor; 2] {
    let (ctx, network) = (model.context(), model.module());
    let tokens = ctx.arange(2 * 7).reshape((2, 7)).square() % 48;
    let mut cache = KvCache::with_dtype(DType::F32).unwrap();
    let hidden = network.forward(&tokens, &ctx.arange(7).expand_as(&tokens), &mut cache);
    [tokens, network.logits(&hidden)]
}

#[test]
fn every_architecture_trains_as_in_pytorch_and_its_weights_stay_on_their_device() {
    for (ctx, backend) in every_target() {
        for (name, expected) in expected("losses") {
            // By default the head would be copied to the device, and no longer be tied.
            let in_one_piece = Placement::new().gpu_layers(0);
            let (mut model, mut optimizer) = (open(&ctx, &name, in_one_piece), SGD::new(0.03));
            model.module_mut().requires_grad_(true);
            model.module_mut().to_device(&backend).unwrap();
            let losses = [(); 3].map(|()| {
                let [tokens, logits] = tokens_and_logits(&model);
                let logits = logits.index(s![.., ..-1]).flatten(0, 1);
                let loss = logits.cross_entropy(&tokens.index(s![.., 1..]).flatten(0, 1));
                optimizer.step(model.module_mut(), &loss.backward().unwrap()).unwrap();
                loss.item::<f32>().unwrap()
            });
            assert_close(&losses, &expected, 1e-4, || format!("{name} on {backend:?}"));
            for (key, weight) in model.module().named_parameters() {
                let home = ctx.scheduler().tensor_backend(&weight);
                assert_eq!(home.as_ref(), Some(&backend), "{key} of {name}");
            }
        }
    }
}

#[test]
fn adapters_of_peft_fit_every_architecture() {
    for (ctx, backend) in every_target() {
        for (name, expected) in expected("adapted_logits") {
            let mut model = open(&ctx, &name, Placement::new());
            lora::load(&mut model, format!("tests/data/training/adapters/{name}")).unwrap();
            for stage in ["loaded", "merged"] {
                let logits = values(&tokens_and_logits(&model)[1].index(s![1, -1]));
                assert_close(&logits, &expected, 2e-4, || format!("{name} {stage} on {backend:?}"));
                lora::merge(&mut model).unwrap();
            }
        }
    }
}
