//! Adapters: against PEFT, through both file layouts, and merged.

use std::fs;
use std::path::Path;

use ggml_torch::checkpoint::{Checkpoint, Gguf, Metadata, save_gguf, save_safetensors};
use ggml_torch::lora::{self, LoraConfig};
use ggml_torch::model::Model;
use ggml_torch::nn::{Forward, KvCache, Linear, Module, Sequential, StateDict};
use ggml_torch::optim::{AdamW, Optimizer};
use ggml_torch::{DType, s};

use crate::language::{batch, llama, logits, loss};
use crate::{assert_close, context, expected, values};

const PEFT: &str = "tests/data/training/peft";

fn last_logits(model: &Model) -> Vec<f32> {
    let cache = KvCache::with_dtype(DType::F32).unwrap();
    values(&logits(model.module(), &batch(model.context(), 0), cache).index(s![0, -1]))
}

fn loaded(path: impl AsRef<Path>) -> Model {
    let mut model = llama(&context());
    lora::load(&mut model, path).unwrap();
    model
}

#[test]
fn an_adapter_of_peft_gives_its_logits_and_is_written_back_as_it_was() {
    for file in ["", "adapter_model.safetensors", "adapter_config.json"] {
        let got = last_logits(&loaded(Path::new(PEFT).join(file)));
        assert_close(file, &got, &expected("adapted_logits"), 1e-5);
    }
    let (mut model, folder) = (loaded(PEFT), tempfile::tempdir().unwrap());
    assert!(!model.module().parameters().iter().any(|tensor| tensor.requires_grad()));
    lora::save_peft(&model, folder.path()).unwrap();
    let [theirs, ours] = [Path::new(PEFT), folder.path()]
        .map(|folder| Checkpoint::open(folder.join("adapter_model.safetensors")).unwrap())
        .map(|file| file.state_dict(model.context()).unwrap());
    assert_eq!(ours.len(), 12);
    for (name, tensor) in ours.iter() {
        // Only `lora_B` of the layers with another alpha is rescaled.
        assert_eq!(tensor.sizes(), theirs[name].sizes());
        assert!(*tensor == theirs[name] || name.contains("lora_B") && !name.contains("q_proj"));
    }

    lora::merge(&mut model).unwrap();
    assert!(model.module().state_dict().keys().eq(llama(&context()).module().state_dict().keys()));
    assert_close("merged", &last_logits(&model), &expected("adapted_logits"), 1e-5);
}

#[test]
fn adapters_that_the_first_release_wrote_give_pefts_logits() {
    for name in ["peft", "lora.gguf"] {
        let mut model = loaded(format!("tests/data/released/v1/{name}"));
        // PEFT's adapter also replaces this, and saving writes the low-rank matrices alone.
        let norm = values(&loaded(PEFT).module().state_dict()["output_norm.weight"]);
        let norm = model.context().tensor(&norm, norm.len()).unwrap();
        let norm = StateDict::from_iter([("output_norm.weight", norm)]);
        model.module_mut().load_state_dict_lenient(&norm).unwrap();
        assert_close(name, &last_logits(&model), &expected("adapted_logits"), 1e-5);
    }
}

#[test]
fn adapters_learn_on_quantized_weights_and_come_back_from_both_layouts() {
    let quantized = || {
        let mut model = llama(&context());
        model.module_mut().to(DType::Q8_0).unwrap();
        model
    };
    let (mut model, mut optimizer) = (quantized(), AdamW::new(0.02));
    let (before, frozen) = (last_logits(&model), model.module().state_dict());
    lora::add(&mut model, &LoraConfig::new(4, ["q_proj", "attn_k", "blk.1.ffn_*"])).unwrap();
    lora::add(&mut model, &LoraConfig::new(2, ["lm_head"]).alpha(3.0)).unwrap();
    assert_close("untrained", &last_logits(&model), &before, 1e-6);
    let trained = model.module().parameters().into_iter().filter(|tensor| tensor.requires_grad());
    assert_eq!(trained.count(), 2 * (4 + 3 + 1));

    let first: f32 = loss(&model, 0).item().unwrap();
    for _ in 0..30 {
        let grads = loss(&model, 0).backward().unwrap();
        optimizer.step(model.module_mut(), &grads).unwrap();
    }
    assert!(loss(&model, 0).item::<f32>().unwrap() < first / 3.0);
    let state = model.module().state_dict();
    assert!(
        frozen.iter().all(|(key, old)| (old.dtype(), old) == (state[key].dtype(), &state[key]))
    );

    let folder = tempfile::tempdir().unwrap();
    let [peft, gguf] = ["new/peft", "adapter.gguf"].map(|name| folder.path().join(name));
    lora::save_peft(&model, &peft).unwrap();
    lora::save_gguf(&model, &gguf).unwrap();
    let file = Gguf::open(&gguf).unwrap();
    assert_eq!(file.metadata().require::<&str>("general.architecture").unwrap(), "llama");
    assert_eq!(file.tensor("blk.0.attn_k.weight.lora_b").unwrap().sizes(), [32, 4]);

    // Rounding the activations to 8 bits turns the last bit of a sum into a visible difference.
    let after = last_logits(&model);
    for path in [&peft, &gguf] {
        let mut fresh = quantized();
        lora::load(&mut fresh, path).unwrap();
        assert_close("loaded", &last_logits(&fresh), &after, 1e-3);
        lora::merge(&mut fresh).unwrap();
        assert_eq!(fresh.module().state_dict()["blk.0.attn_q.weight"].dtype(), DType::F16);

        let mut apart = quantized();
        lora::load(&mut apart, path).unwrap();
        for model in [&mut fresh, &mut apart] {
            model.module_mut().to(DType::F32).unwrap();
        }
        assert_close("merged", &last_logits(&fresh), &last_logits(&apart), 5e-3);
    }

    let mut halves = llama(&context());
    for (path, scale) in [(&peft, 0.25), (&gguf, 0.75), (&gguf, 0.0)] {
        lora::load_scaled(&mut halves, path, scale).unwrap();
    }
    assert_close("stacked", &last_logits(&halves), &last_logits(&loaded(&gguf)), 1e-4);
}

#[test]
fn an_adapter_of_a_multimodal_model_loses_its_tower_and_keeps_its_prefix() {
    let (ctx, base, folder) =
        (context(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let text = Checkpoint::open("tests/data/checkpoints/qwen3.5").unwrap();
    let config: serde_json::Value = text.config().unwrap();
    let config = serde_json::json!({ "model_type": "qwen3_5", "text_config": config });
    fs::write(base.path().join("config.json"), config.to_string()).unwrap();
    let weights = text.state_dict(&ctx).unwrap().rename("model", "model.language_model").unwrap();
    save_safetensors(base.path().join("model.safetensors"), &weights).unwrap();

    let (source, file) = ("tests/data/training/adapters/qwen3.5", "adapter_model.safetensors");
    let read =
        |folder: &Path| Checkpoint::open(folder.join(file)).unwrap().state_dict(&ctx).unwrap();
    let theirs = read(source.as_ref());
    let theirs = theirs.rename("base_model.model.model", "base_model.model.model.language_model");
    let (theirs, config) = (theirs.unwrap(), "adapter_config.json");
    let mut with_tower = theirs.clone();
    for (matrix, sizes) in [("A", [1, 5]), ("B", [5, 1])] {
        let key = format!("base_model.model.model.visual.blocks.0.attn.qkv.lora_{matrix}.weight");
        with_tower.insert(key, ctx.ones(sizes));
    }
    save_safetensors(folder.path().join(file), &with_tower).unwrap();
    fs::copy(Path::new(source).join(config), folder.path().join(config)).unwrap();

    let mut model = Model::open(&ctx, &base).unwrap();
    lora::load(&mut model, folder.path()).unwrap();
    lora::save_peft(&model, folder.path()).unwrap();
    let ours = read(folder.path());
    assert_eq!(ours.len(), theirs.len());
    assert!(theirs.iter().all(|(key, matrix)| ours[key] == *matrix));
}

#[test]
fn any_module_takes_adapters_under_its_own_names() {
    let (ctx, folder) = (context(), tempfile::tempdir().unwrap());
    let (layer, x) = (Linear::new(&ctx, 3, 2), ctx.randn((50, 3)));
    let new = || Sequential::new().append(layer.clone());
    let mut net = new();
    lora::add(&mut net, &LoraConfig::new(2, ["0"]).alpha(6.0).dropout(0.5)).unwrap();
    let mut state = net.state_dict();
    assert!(state.keys().eq(["0.weight", "0.bias", "0.lora_A.weight", "0.lora_B.weight"]));
    state.insert("0.lora_B.weight", ctx.randn((2, 2)));
    net.load_state_dict(&state).unwrap();
    let change = state["0.lora_B.weight"].matmul(&state["0.lora_A.weight"]) * 3.0;
    let wanted = values(&(layer.forward(&x) + x.linear(&change, None)));
    assert!(values(&net.forward(&x)).iter().zip(&wanted).any(|(a, b)| (a - b).abs() > 0.1));
    net.eval();
    assert_close("forward", &values(&net.forward(&x)), &wanted, 1e-5);

    let gguf = folder.path().join("adapter.gguf");
    lora::save_peft(&net, folder.path()).unwrap();
    lora::save_gguf(&net, &gguf).unwrap();
    for path in [folder.path(), &gguf] {
        let mut fresh = new();
        lora::load(&mut fresh, path).unwrap();
        assert_close("loaded", &values(&fresh.forward(&x)), &wanted, 1e-5);
    }
}

#[test]
fn merging_makes_no_weight_infinite() {
    let ctx = context();
    let mut layer = Sequential::new().append(Linear::new(&ctx, 32, 2));
    layer.to(DType::Q8_0).unwrap();
    lora::add(&mut layer, &LoraConfig::new(1, ["0"])).unwrap();
    let mut state = layer.state_dict();
    state.insert("0.lora_B.weight", ctx.full((2, 1), 1e8));
    layer.load_state_dict(&state).unwrap();
    let message = lora::merge(&mut layer).unwrap_err().to_string();
    assert!(message.contains("too large for f16"), "{message}");
    assert!(layer.state_dict().keys().eq(state.keys()));
}

#[test]
fn what_does_not_fit_is_refused_by_name_and_changes_nothing() {
    let (mut model, folder) = (llama(&context()), tempfile::tempdir().unwrap());
    let (ctx, keys) = (model.context().clone(), model.module().state_dict().len());
    let refused = |result: ggml_torch::Result<()>, words: &str| {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    };
    refused(lora::add(&mut model, &LoraConfig::new(4, ["q_proj", "qproj"])), "\"qproj\"");
    refused(lora::add(&mut model, &LoraConfig::new(0, ["q_proj"])), "rank is 0");
    refused(lora::add(&mut loaded(PEFT), &LoraConfig::new(1, ["*"])), "already");
    refused(lora::save_peft(&model, folder.path()), "no adapters");
    refused(lora::load(&mut model, "tests/data/generation/model.gguf"), "not a LoRA adapter");
    refused(lora::load(&mut model, folder.path()), "adapter_model.safetensors");

    let path = folder.path().join("adapter.gguf");
    let (a, b) = ("blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b");
    let (far_a, far_b) = ("blk.9.attn_q.weight.lora_a", "blk.9.attn_q.weight.lora_b");
    for (architecture, tensors, words) in [
        ("qwen2", vec![(a, [2, 64]), (b, [64, 2])], "\"qwen2\" model"),
        ("llama", vec![(a, [2, 64])], "only one"),
        ("llama", vec![(a, [2, 64]), (b, [64, 3])], "do not pair"),
        ("llama", vec![(a, [2, 65]), (b, [64, 2])], "[2, 65], not [2, 64]"),
        ("llama", vec![(a, [2, 64]), (b, [64, 2]), (far_a, [2, 64]), (far_b, [64, 2])], "blk.9"),
    ] {
        let mut metadata = Metadata::new();
        metadata.insert("general.type", "adapter");
        metadata.insert("general.architecture", architecture);
        let state: StateDict =
            tensors.iter().map(|(key, shape)| (*key, ctx.randn(shape))).collect();
        save_gguf(&path, &metadata, &state).unwrap();
        refused(lora::load(&mut model, &path), words);
    }

    let weights = "adapter_model.safetensors";
    fs::copy(Path::new(PEFT).join(weights), folder.path().join(weights)).unwrap();
    refused(lora::load(&mut model, folder.path()), "adapter_config.json");
    for (config, words) in [
        (r#"{"peft_type": "IA3"}"#, "IA3"),
        (r#"{"use_dora": true}"#, "use_dora"),
        (r#"{"init_lora_weights": "pissa_niter_4"}"#, "pissa"),
        (r#"{"init_lora_weights": "loftq"}"#, "loftq"),
        (r#"{"init_lora_weights": "astra"}"#, "astra"),
        (r#"{"lora_alpha": "8"}"#, "lora_alpha"),
        (r#"{"lora_dropout": 2}"#, "lora_dropout"),
        (r#"{"alpha_pattern": {"(q|k)_proj": 2}}"#, "alpha_pattern"),
        ("[]", "adapter_config.json"),
    ] {
        fs::write(folder.path().join("adapter_config.json"), config).unwrap();
        refused(lora::load(&mut model, folder.path()), words);
    }
    assert_eq!(model.module().state_dict().len(), keys);
}
