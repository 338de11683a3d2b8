//! Training and adapting the built-in models on every kind of device, against PyTorch and PEFT.

use std::collections::BTreeMap;
use std::path::Path;

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{LoadOptions, Model, Placement};
use ggml_torch::nn::KvCache;
use ggml_torch::optim::{Optimizer, SGD};
use ggml_torch::{Context, DType, Tensor, lora, s};

use crate::support::{assert_close, every_target, values};

const ADAPTERS: &str = "tests/data/training/adapters";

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

fn three_steps(model: &mut Model) -> [f32; 3] {
    let mut optimizer = SGD::new(0.03);
    [(); 3].map(|()| {
        let [tokens, logits] = tokens_and_logits(model);
        let logits = logits.index(s![.., ..-1]).flatten(0, 1);
        let loss = logits.cross_entropy(&tokens.index(s![.., 1..]).flatten(0, 1));
        optimizer.step(model.module_mut(), &loss.backward().unwrap()).unwrap();
        loss.item::<f32>().unwrap()
    })
}

#[test]
fn every_architecture_trains_as_in_pytorch_and_its_weights_stay_on_their_device() {
    for (ctx, backend) in every_target() {
        for (name, expected) in expected("losses") {
            // By default the head would be copied to the device, and no longer be tied.
            let in_one_piece = Placement::new().gpu_layers(0);
            let mut model = open(&ctx, &name, in_one_piece);
            model.module_mut().requires_grad_(true);
            model.module_mut().to_device(&backend).unwrap();
            let losses = three_steps(&mut model);
            assert_close(&losses, &expected, 1e-4, || format!("{name} on {backend:?}"));
            for (key, weight) in model.module().named_parameters() {
                let home = ctx.scheduler().tensor_backend(&weight);
                assert_eq!(home.as_ref(), Some(&backend), "{key} of {name}");
            }
        }
    }
}

fn adapted(ctx: &Context, name: &str, adapter: impl AsRef<Path>) -> Model {
    let mut model = open(ctx, name, Placement::new());
    lora::load(&mut model, adapter).unwrap_or_else(|error| panic!("{name}: {error}"));
    model
}

fn last_logits(model: &Model) -> Vec<f32> {
    values(&tokens_and_logits(model)[1].index(s![1, -1]))
}

/// Among them are adapters of fused layers, of an embedding, and one that adds tokens.
#[test]
fn adapters_of_peft_fit_every_architecture() {
    for (ctx, backend) in every_target() {
        for (name, expected) in expected("adapted_logits") {
            if name.starts_with("examples/") {
                continue;
            }
            let mut model = adapted(&ctx, &name, Path::new(ADAPTERS).join(&name));
            for stage in ["loaded", "merged"] {
                let what = || format!("{name} {stage} on {backend:?}");
                assert_close(&last_logits(&model), &expected, 2e-4, what);
                lora::merge(&mut model).unwrap();
            }
        }
    }
}

#[test]
fn adapters_of_hybrids_and_embeddings_come_back_from_both_layouts() {
    let (ctx, all) = (Context::cpu().unwrap(), expected("adapted_logits"));
    for name in ["qwen3.5", "qwen3-next", "granite-hybrid", "gemma4-edge", "llama-linear"] {
        let model = adapted(&ctx, name, Path::new(ADAPTERS).join(name));
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("adapter.gguf");
        lora::save_peft(&model, folder.path()).unwrap();
        lora::save_gguf(&model, &file).unwrap();
        for path in [folder.path(), &file] {
            let logits = last_logits(&adapted(&ctx, name, path));
            assert_close(&logits, &all[name], 2e-4, || format!("{name} from {path:?}"));
        }
    }
}

#[test]
fn adapters_train_on_hybrids_as_in_peft() {
    for (ctx, backend) in every_target() {
        for (name, expected) in expected("adapter_losses") {
            let mut model = adapted(&ctx, &name, Path::new(ADAPTERS).join(&name));
            model.module_mut().requires_grad_where(&|key| key.contains("lora_"));
            let losses = three_steps(&mut model);
            assert_close(&losses, &expected, 1e-4, || format!("{name} on {backend:?}"));
        }
    }
}
