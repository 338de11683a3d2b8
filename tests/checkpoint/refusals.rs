//! What a model cannot be made from is refused by name.

use ggml_torch::DType;
use ggml_torch::checkpoint::Value;
use ggml_torch::model::Model;
use serde_json::json;

use crate::support::*;

#[test]
fn gguf_settings_that_cannot_be_followed_are_named() {
    let cases: [(&str, Value); 14] = [
        ("block_count", 0_u32.into()),
        ("block_count", "two".into()),
        ("embedding_length", u64::MAX.into()),
        ("attention.head_count_kv", 3_u32.into()),
        ("attention.head_count_kv", vec![2_u32, 1, 1].into()),
        ("attention.value_length", 4_u32.into()),
        ("attention.layer_norm_rms_epsilon", (-1.0_f32).into()),
        ("attention.max_alibi_bias", 8.0_f32.into()),
        ("attention.causal", false.into()),
        ("rope.dimension_count", 7_u32.into()),
        ("rope.freq_base", f32::NAN.into()),
        ("expert_used_count", 4_u32.into()),
        ("expert_shared_count", 1_u32.into()),
        ("logit_scale", 0.5_f32.into()),
    ];
    for (key, value) in cases {
        let key = format!("llama.{key}");
        let folder = edited_gguf("mixtral", |metadata, _| drop(metadata.insert(&key, value)));
        assert_refused(Model::open(&CTX, folder), &key);
    }
    let scaled =
        edited_gguf("qwen2", |metadata, _| drop(metadata.insert("qwen2.rope.scaling.type", "ntk")));
    assert_refused(Model::open(&CTX, scaled), "\"ntk\"");
}

#[test]
fn an_unknown_key_is_a_warning_and_a_neutral_one_is_nothing() {
    let folder = edited_gguf("qwen2", |metadata, _| {
        metadata.insert("qwen2.novelty", 3_u32);
        metadata.insert("qwen2.attention.causal", true);
        metadata.insert("qwen2.expert_count", 0_u32);
    });
    let logged = warnings(|| assert_matches(folder, "qwen2", 1e-4));
    assert_eq!(logged, "the unknown key \"qwen2.novelty\" is ignored\n");
}

#[test]
fn config_json_that_cannot_be_followed_is_named() {
    for (key, value, cause) in [
        ("model_type", json!("zebra"), "\"zebra\""),
        ("hidden_act", json!("xielu"), "\"xielu\""),
        ("rope_scaling", json!({ "type": "dynamic", "factor": 2 }), "\"dynamic\""),
        ("rope_scaling", json!({ "rope_type": "llama3" }), "low_freq_factor"),
        ("rope_theta", json!(-1), "rope_theta"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("quantization_config", json!({ "quant_method": "gptq" }), "quantization_config"),
        ("num_hidden_layers", json!(4_000_000_000_u64), "num_hidden_layers"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("num_key_value_heads", json!(3), "num_key_value_heads"),
        ("hidden_size", json!("wide"), "hidden_size"),
        ("num_hidden_layers", json!(1), "unexpected: model.layers.1.mlp.up_proj.weight"),
        ("num_hidden_layers", json!(3), "missing: model.layers.2.self_attn.q_proj.weight"),
        ("intermediate_size", json!(8), "model.layers.0.mlp.up_proj.weight is [32, 32], not [8,"),
    ] {
        let folder = edited_folder("llama-linear", |config, _| config[key] = value);
        assert_refused(Model::open(&CTX, folder), cause);
    }
}

#[test]
fn weights_that_do_not_fit_are_named_as_the_checkpoint_names_them() {
    let without = |name, key: &str| edited_folder(name, |_, state| drop(state.remove(key)));
    for (name, key) in [
        ("llama-linear", "lm_head.weight"),
        ("llama-linear", "model.embed_tokens.weight"),
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("gemma3", "model.layers.2.pre_feedforward_layernorm.weight"),
        ("gpt2", "transformer.h.1.mlp.c_fc.bias"),
    ] {
        assert_refused(Model::open(&CTX, without(name, key)), &format!("missing: {key}"));
    }
    let expert = without("mixtral", "model.layers.0.block_sparse_moe.experts.2.w1.weight");
    assert_refused(Model::open(&CTX, expert), "expert 2 is missing");

    let classifier =
        edited_folder("gpt2", |_, state| drop(state.insert("score.weight", CTX.ones(2))));
    assert_refused(Model::open(&CTX, classifier), "unexpected: score.weight");
    let integers = edited_gguf("qwen2", |_, state| {
        state.insert("output.weight", state["output.weight"].to(DType::I32));
    });
    assert_refused(Model::open(&CTX, integers), "\"output.weight\" holds i32");
    let factors =
        edited_gguf("llama3-tied", |_, state| drop(state.insert("rope_freqs.weight", CTX.ones(3))));
    assert_refused(Model::open(&CTX, factors), "rope_freqs.weight must hold 8");
}
