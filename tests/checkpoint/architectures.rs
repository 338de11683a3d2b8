//! Each built-in architecture against transformers, in the forms that checkpoints come in.

use ggml_torch::checkpoint::{Checkpoint, Gguf, Metadata, save_gguf};
use ggml_torch::model::{CausalLm, LoadOptions, Model, Session};
use ggml_torch::nn::{Embedding, Forward, KvCache, Module, StateDict};
use ggml_torch::{Context, DType, Error, Tensor};
use serde_json::json;

use crate::support::*;

const EXACT: f32 = 1e-4;

fn renamed(state: &StateDict, rename: impl Fn(&str) -> String) -> StateDict {
    state.iter().map(|(key, tensor)| (rename(key), tensor.clone())).collect()
}

/// Among the fixtures are tied heads, heads of their own size, biases, `rope_freqs.weight`, linear
/// and YaRN scaling, partial rotation, both sets of LongRoPE factors, windows of 4 and experts.
#[test]
fn every_model_gives_the_logits_of_transformers_from_both_formats() {
    for name in models() {
        assert_matches(fixture(&name), &name, EXACT);
        let file = fixture(&name).join("model.gguf");
        if file.exists() {
            assert_eq!(warnings(|| assert_matches(file, &name, EXACT)), "");
        }
    }
}

#[test]
fn one_token_at_a_time_gives_the_same_logits() {
    // Phi-3 reads its first tokens differently once the sequence is long.
    for name in models().iter().filter(|name| *name != "phi3-long") {
        let (model, expected) = (Model::open(&CTX, fixture(name)).unwrap(), Expected::of(name));
        let mut session = Session::new(&model).with_cache_dtype(DType::F32).unwrap();
        let mut row = |&token: &u32| session.feed(&[token]).unwrap().to_vec::<f32>().unwrap();
        let error = expected.error(&Vec::from_iter(expected.tokens.iter().flat_map(&mut row)));
        assert!(error < EXACT, "{name} is off by {error}");
    }
}

#[test]
fn a_folder_loads_as_the_tensors_of_its_gguf_file() {
    for name in models().iter().filter(|name| fixture(name).join("model.gguf").exists()) {
        let loaded = Model::open(&CTX, fixture(name)).unwrap().module().state_dict();
        let file = Gguf::open(fixture(name).join("model.gguf")).unwrap().state_dict(&CTX).unwrap();
        for (key, tensor) in file.iter().filter(|(key, _)| !key.starts_with("rope_")) {
            assert_eq!(&loaded[key], tensor, "{name}: {key}");
        }
    }
}

#[test]
fn a_tied_head_is_the_embedding_however_it_is_stored() {
    const TABLE: &str = "model.embed_tokens.weight";
    let twice = edited_folder("qwen3", |_, state| {
        state.insert("lm_head.weight", state[TABLE].deep_clone());
    });
    let as_head = edited_folder("qwen3", |_, state| {
        let table = state.remove(TABLE).unwrap();
        state.insert("lm_head.weight", table);
    });
    for path in [&fixture("qwen3/model.gguf"), &fixture("qwen3"), twice.path(), as_head.path()] {
        assert_matches(path, "qwen3", EXACT);
        let parameters = Model::open(&CTX, path).unwrap().module().named_parameters();
        assert!(parameters.iter().all(|(key, _)| key != "output.weight"));
    }
}

#[test]
fn phi3_chooses_its_factors_by_the_sequence_and_not_by_the_capacity() {
    for name in ["phi3-short", "phi3-long"] {
        let (model, expected) = (Model::open(&CTX, fixture(name)).unwrap(), Expected::of(name));
        let session = Session::new(&model).with_capacity(100_000).with_cache_dtype(DType::F32);
        let logits = session.unwrap().feed(&expected.tokens).unwrap().to_vec().unwrap();
        assert!(expected.error(&logits) < EXACT, "{name}");
    }
}

#[test]
fn the_declared_context_is_the_capacity() {
    let folder = edited_gguf("qwen2", |metadata, _| {
        metadata.insert("qwen2.context_length", 8192_u32);
    });
    let model = Model::open(&CTX, folder).unwrap();
    assert_eq!(model.generate(&[1; 4100], 2).unwrap().len(), 2);
    let result = model.generate(&[1; 8193], 1);
    assert!(matches!(result, Err(Error::ContextFull { tokens: 8193, capacity: 8192, .. })));
}

#[test]
fn a_sliding_layer_keeps_little_more_than_its_window() {
    let (model, mut cache) = (Model::open(&CTX, fixture("gemma3-scaled")).unwrap(), KvCache::new());
    for start in (0..2000).step_by(100) {
        let positions = CTX.arange(start..start + 100).unsqueeze(0);
        model.module().forward(&CTX.full((1, 100), 1), &positions, &mut cache).eval().unwrap();
    }
    let [sliding, full] = [0, 1].map(|layer| format!("{:?}", cache.layer(layer)));
    assert!(sliding.contains("lengths: [2000], capacity: 512"), "{sliding}");
    assert!(full.contains("lengths: [2000], capacity: 2048"), "{full}");
}

#[test]
fn gpt2_takes_no_more_tokens_than_it_has_positions() {
    let model = Model::open(&CTX, fixture("gpt2")).unwrap();
    let result = Session::new(&model).with_capacity(1000).feed(&[1; 33]);
    assert!(matches!(result, Err(Error::ContextFull { capacity: 32, .. })));
}

#[test]
fn experts_may_be_stacked_or_apart_in_either_format() {
    let stacked = edited_folder("qwen3-moe", |_, state| {
        for layer in 0..2 {
            let experts = format!("model.layers.{layer}.mlp.experts");
            let [gate, up, down] = ["gate", "up", "down"].map(|part| {
                let take = |at| state.remove(&format!("{experts}.{at}.{part}_proj.weight"));
                Tensor::stack(&[0, 1, 2].map(take).map(Option::unwrap), 0)
            });
            state.insert(format!("{experts}.gate_up_proj"), Tensor::cat(&[gate, up], 1));
            state.insert(format!("{experts}.down_proj"), down);
        }
    });
    assert_matches(stacked, "qwen3-moe", EXACT);

    let apart = edited_gguf("mixtral", |_, state| {
        for (key, stack) in state.clone().into_iter().filter(|(key, _)| key.contains("_exps")) {
            state.remove(&key);
            let expert = |at| (key.replace("_exps", &format!(".{at}")), stack.select(0, at));
            state.extend([2, 0, 1].map(expert));
        }
    });
    assert_matches(apart, "mixtral", EXACT);
}

#[test]
fn wrappers_and_leftovers_of_other_versions_change_nothing() {
    let multimodal = edited_folder("gemma3", |config, state| {
        *config = json!({ "model_type": "gemma3", "text_config": config, "vision_config": {} });
        *state = renamed(state, |key| format!("language_model.{key}"));
        state.insert("vision_tower.vision_model.post_layernorm.bias", CTX.zeros(3));
    });
    assert_matches(multimodal, "gemma3", EXACT);

    let bare = edited_folder("gpt2", |_, state| {
        *state = renamed(state, |key| key.replace("transformer.", ""));
        state.insert("h.0.attn.bias", CTX.ones((1, 1, 4, 4)));
    });
    assert_matches(bare, "gpt2", EXACT);

    let old = edited_folder("llama-linear", |_, state| {
        state.insert("model.layers.1.self_attn.rotary_emb.inv_freq", CTX.ones(4));
    });
    assert_matches(old, "llama-linear", EXACT);
}

#[test]
fn half_precision_folders_keep_their_type_and_their_values() {
    for name in ["llama-biases-yarn", "gemma3", "gpt2", "mixtral"] {
        for dtype in [DType::F16, DType::BF16] {
            let [half, rounded] = [dtype, DType::F32].map(|stored| {
                let folder = edited_folder(name, |_, state| {
                    let rounded = state.iter().map(|(key, x)| (key, x.to(dtype).to(stored)));
                    *state = rounded.collect();
                });
                Model::open(&CTX, &folder).unwrap().module().state_dict()
            });
            for (key, tensor) in half.iter() {
                assert_eq!(tensor.dtype(), if tensor.dim() == 1 { DType::F32 } else { dtype });
                assert_eq!(tensor.to(DType::F32), rounded[key], "{name}: {key}");
            }
        }
    }
}

#[test]
fn an_unmapped_model_outlives_its_file() {
    let folder = copy_of("qwen2");
    let checkpoint = Checkpoint::open(&folder).unwrap().with_mmap(false);
    let model = Model::from_checkpoint(&CTX, &checkpoint, &LoadOptions::new()).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), "").unwrap();
    let expected = Expected::of("qwen2");
    assert!(expected.error(&logits(&model, &expected.tokens)) < EXACT);
}

/// Row `i` of the table holds the logits that follow token `i`.
#[derive(Module)]
struct Bigram {
    table: Embedding,
}

impl CausalLm for Bigram {
    fn forward(&self, tokens: &Tensor, _: &Tensor, _: &mut KvCache) -> Tensor {
        self.table.forward(tokens)
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        hidden.clone()
    }

    fn vocab_size(&self) -> usize {
        self.table.weight.size(0)
    }

    fn context_length(&self) -> usize {
        16
    }
}

#[test]
fn a_user_can_register_an_architecture() {
    #[derive(serde::Deserialize)]
    struct Config {
        size: usize,
    }
    let (folder, mut metadata) = (scratch(), Metadata::new());
    metadata.insert("general.architecture", "bigram");
    metadata.insert("bigram.size", 3_u32);
    metadata.insert("tokenizer.ggml.eos_token_id", 0_u32);
    let table = CTX.tensor(&[0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0], (3, 3)).unwrap();
    let path = folder.path().join("bigram.gguf");
    save_gguf(&path, &metadata, &StateDict::from_iter([("table.weight", table)])).unwrap();

    let new = |ctx: &Context, size| Bigram { table: Embedding::new(ctx, size, size) };
    let options = LoadOptions::new()
        .architecture("bigram", move |ctx, file| Ok(new(ctx, file.config::<Config>()?.size)));
    let registered = Model::from_checkpoint(&CTX, &Checkpoint::open(&path).unwrap(), &options);
    let mut by_hand = Model::new(&CTX, new(&CTX, 3));
    by_hand.load_gguf(&Gguf::open(&path).unwrap()).unwrap();
    for model in [registered.unwrap(), by_hand] {
        assert_eq!(model.generate(&[0], 9).unwrap(), [1, 2]);
    }
    assert_refused(Model::open(&CTX, &path), "\"bigram\" is not supported, only llama");
}
