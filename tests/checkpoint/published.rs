//! The forms in which other writers publish the same weights.

use ggml_torch::checkpoint::{Checkpoint, Gguf, Metadata, save_gguf};
use ggml_torch::model::{FileType, Model};
use ggml_torch::nn::StateDict;
use ggml_torch::{DType, Tensor};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const EXACT: f32 = 1e-4;

/// A folder that holds a fixture as `convert` writes it, after a change.
fn rewritten(name: &str, edit: impl FnOnce(&mut Metadata, &mut StateDict)) -> TempDir {
    let (first, folder) = (scratch(), scratch());
    let file = Gguf::open(converted(fixture(name), FileType::F32, &first)).unwrap();
    let (mut metadata, mut state) = (file.metadata().clone(), file.state_dict(&CTX).unwrap());
    edit(&mut metadata, &mut state);
    save_gguf(folder.path().join("model.gguf"), &metadata, &state).unwrap();
    folder
}

#[test]
fn fp8_with_block_scales_loads_and_a_missing_scale_is_named() {
    // ggml's kernels round the activations of F16 weights.
    let (source, folder) = (fixture("quantized/fp8"), scratch());
    assert_matches(&source, "quantized/fp8", 1e-2);
    assert_matches(converted(&source, FileType::F32, &folder), "quantized/fp8", EXACT);
    let folder = copy_of("quantized/fp8");
    let path = folder.path().join("config.json");
    let config = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, config.replace("10,", "4,")).unwrap();
    assert_refused(Model::open(&CTX, &folder), "scale");
    std::fs::write(&path, config.replace("quantization_config", "unused")).unwrap();
    assert_refused(Model::open(&CTX, &folder), "scale_inv");
}

#[test]
fn mxfp4_loads_and_converts_without_growing() {
    let (source, folder) = (fixture("quantized/mxfp4"), scratch());
    let stored = Checkpoint::open(&source).unwrap();
    let blocks = stored.tensors().filter(|x| x.name().ends_with("_blocks"));
    let values: usize = blocks.map(|x| x.sizes().iter().product::<usize>() * 2).sum();
    for path in [source.clone(), converted(&source, FileType::Q8_0, &folder)] {
        let state = Model::open(&CTX, path).unwrap().module().state_dict();
        let kept = state.iter().filter(|(_, x)| x.dtype() == DType::MXFP4);
        assert_eq!(kept.map(|(_, x)| x.numel()).sum::<usize>(), values);
    }
    // A product with quantized weights rounds its activations.
    assert_matches(&source, "quantized/mxfp4", 0.05);
    assert_matches(converted(&source, FileType::F32, &folder), "quantized/mxfp4", EXACT);
}

#[test]
fn fused_projections_are_taken_apart() {
    let fuse = |state: &mut StateDict, parts: &[&str], dim, whole| {
        let parts = Vec::from_iter(parts.iter().map(|part| format!("blk.*.{part}")));
        let parts = Vec::from_iter(parts.iter().map(String::as_str));
        *state = state.clone().fuse(&parts, dim, &format!("blk.*.{whole}")).unwrap();
    };
    for name in ["qwen2", "llama-biases-yarn", "gemma2", "gpt-oss", "olmo3"] {
        let fused = rewritten(name, |_, state| {
            fuse(state, &["attn_q", "attn_k", "attn_v"], 0, "attn_qkv");
        });
        assert_matches(fused, name, EXACT);
    }
    for name in ["mixtral", "qwen3.5-moe", "deepseek-v3", "gemma4-moe"] {
        let fused = rewritten(name, |_, state| {
            if state.keys().any(|key| key.contains("ffn_gate_exps")) {
                fuse(state, &["ffn_gate_exps", "ffn_up_exps"], 1, "ffn_gate_up_exps");
            }
        });
        assert_matches(fused, name, EXACT);
    }
}

#[test]
fn a_scale_beside_a_weight_multiplies_it() {
    let scaled = rewritten("qwen3-moe", |_, state| {
        let each = CTX.tensor(&[2.0_f32, 0.5, 3.0], 3).unwrap();
        for (layer, scale) in [("attn_q", CTX.full(1, 4.0)), ("ffn_down_exps", each)] {
            let weight = format!("blk.1.{layer}.weight");
            let divisor = if scale.numel() > 1 { scale.reshape((3, 1, 1)) } else { scale.clone() };
            state.insert(&weight, &state[&*weight] / divisor);
            state.insert(format!("blk.1.{layer}.scale"), scale);
            state.insert(format!("blk.1.{layer}.input_scale"), CTX.full(1, 7.0));
        }
    });
    assert_matches(scaled, "qwen3-moe", EXACT);
}

#[test]
fn absent_keys_take_the_defaults_of_llama_cpp_and_towers_are_left_out() {
    let bare = rewritten("gemma3", |metadata, state| {
        for key in ["rope.freq_base_swa", "attention.sliding_window_pattern"] {
            metadata.remove(&format!("gemma3.{key}"));
        }
        metadata.insert("gemma3.vision.block_count", 1_u32);
        metadata.insert("gemma3.mm.tokens_per_image", 4_u32);
        state.insert("v.blk.0.attn_q.weight", CTX.ones((2, 2)));
        state.insert("mm.mm_soft_emb_norm.weight", CTX.ones(2));
    });
    assert_eq!(warnings(|| assert_matches(bare, "gemma3", EXACT)), "");

    let ignored = rewritten("llama-biases-yarn", |metadata, _| {
        metadata.insert("llama.rope.scaling.yarn_attn_factor", 0.8_f32);
    });
    assert_matches(ignored, "llama-biases-yarn", EXACT);
}

#[test]
fn ollama_spells_gpt_oss_in_its_own_way() {
    let folder = rewritten("gpt-oss", |metadata, state| {
        let mut theirs = Metadata::new();
        for (key, value) in metadata.iter() {
            theirs.insert(key.replace("gpt-oss.", "gptoss."), value.clone());
        }
        theirs.insert("general.architecture", "gptoss");
        *metadata = theirs;
        *state = (state.clone().rename("blk.*.attn_output", "blk.*.attn_out").unwrap())
            .rename("blk.*.post_attention_norm", "blk.*.ffn_norm")
            .and_then(|state| state.rename("blk.*.attn_sinks.weight", "blk.*.attn_sinks"))
            .unwrap();
        for (layer, suffix) in [(0, "weight"), (0, "bias"), (1, "weight"), (1, "bias")] {
            let key = |part| format!("blk.{layer}.ffn_{part}_exps.{suffix}");
            let pair = ["gate", "up"].map(|part| state.remove(&key(part)).unwrap());
            state.insert(key("gate_up"), Tensor::stack(&pair, 2).flatten(1, 2));
        }
    });
    assert_matches(folder, "gpt-oss", EXACT);
}

#[test]
fn a_gguf_file_may_end_in_layers_for_multi_token_prediction() {
    let folder = rewritten("glm4-moe", |metadata, state| {
        metadata.insert("glm4moe.block_count", 3_u32);
        metadata.insert("glm4moe.nextn_predict_layers", 1_u32);
        state.insert("blk.2.nextn.eh_proj.weight", CTX.ones((2, 2)));
        state.insert("blk.2.attn_q.weight", CTX.ones((2, 2)));
    });
    assert_matches(folder, "glm4-moe", EXACT);
}

#[test]
fn gemma_4_may_have_more_rows_for_each_layer_than_tokens() {
    let folder = edited_folder("gemma4-edge", |config, state| {
        const TABLE: &str = "model.embed_tokens_per_layer.weight";
        config["vocab_size_per_layer_input"] = json!(50);
        state.insert(TABLE, Tensor::cat(&[state[TABLE].clone(), CTX.ones((2, 20))], 0));
    });
    assert_matches(folder, "gemma4-edge", EXACT);
}

#[test]
fn the_text_model_is_found_in_its_multimodal_wrapper() {
    for (name, wrapper, tower) in [
        ("qwen3.5-moe", "qwen3_5_moe", "model.visual.patch_embed.proj.weight"),
        ("gemma4-edge", "gemma4", "model.audio_tower.output_proj.weight"),
        ("ministral3", "mistral3", "vision_tower.ln_pre.weight"),
    ] {
        let folder = edited_folder(name, |config, state| {
            *config = json!({ "model_type": wrapper, "text_config": config, "vision_config": {} });
            *state = state.clone().rename("model", "model.language_model").unwrap();
            state.insert(tower, CTX.ones(3));
        });
        assert_matches(folder, name, EXACT);
    }
}
