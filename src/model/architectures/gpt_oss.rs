//! gpt-oss: attention sinks, and experts with biases and a clamped gate, published in MXFP4.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{LayerCache, Module};
use ggml_torch::{Pairing, Result, Tensor};
use serde_json::json;

const ALPHA: &str = "swiglu_alpha";
const LIMIT: &str = "swiglu_limit";
const TRUNCATE: &str = "rope.scaling.yarn_truncate";

pub struct GptOss;

impl Architecture for GptOss {
    fn names(&self) -> &[&str] {
        // The second is Ollama's.
        &["gpt-oss", "gptoss"]
    }

    fn model_types(&self) -> &[&str] {
        &["gpt_oss"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131_072, "num_experts": 128, "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "rope_theta": 150_000.0,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32.0, "truncate": false,
                "original_max_position_embeddings": 4096,
            },
        }));
        // The gate is always the same, whatever this says.
        hf.set("hidden_act", "silu");
        hf.describe_transformer(out)?;
        hf.describe_windows(out, hf.layers_of_type("sliding_attention", |layer| layer % 2 == 0)?)?;
        for key in [ALPHA, LIMIT] {
            out.set(key, hf.require::<f32>(key)?);
        }
        hf.describe_experts(out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.set_name("gpt-oss");
        if config.optional_count("expert_feed_forward_length")?.is_none() {
            config.set_count("expert_feed_forward_length", config.count("feed_forward_length")?);
        }
        if config.positive("rope.scaling.factor")?.is_some() {
            config.assume("rope.scaling.type", "yarn");
            // As the models were trained. llama.cpp's files have no such key.
            config.assume(TRUNCATE, false);
        }
        if config.get(TRUNCATE)? == Some(false) {
            config.caveat("llama.cpp rounds the limits of YaRN's ramp, so its answers may differ");
        }
        config.assume("attention.sliding_window_pattern", 2_u32);
        config.llama_cpp_follows(&["attention.sliding_window", TRUNCATE]);
        config.extension(ALPHA, 1.702_f32);
        config.extension(LIMIT, 7.0_f32);
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&[
            ("post_attention_layernorm", "post_attention_norm"),
            ("self_attn.sinks", "attn_sinks"),
            ("mlp.router", "ffn_gate_inp"),
        ]);
        // Gates and values alternate. Float experts are `[in, out]`, and MXFP4 ones `[out, in]`.
        for (row, name) in ["ffn_gate_exps", "ffn_up_exps"].into_iter().enumerate() {
            map.layer("mlp.experts.gate_up_proj", name).transpose().rows(2, [row]);
            map.layer("mlp.experts.gate_up_proj_blocks", name).rows(2, [row]);
            map.spelling("ffn_gate_up_exps", name).rows(2, [row]);
        }
        map.layer("mlp.experts.down_proj", "ffn_down_exps").transpose();
        map.layer("mlp.experts.down_proj_blocks", "ffn_down_exps");
        map.spelling("attn_out", "attn_output");
        map.spelling("ffn_norm", "post_attention_norm");
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Halves);
        let alpha = config.positive(ALPHA)?.unwrap_or(0.0);
        let limit = config.positive(LIMIT)?.unwrap_or(0.0);
        let clamped_swiglu = move |gate: &Tensor, up: &Tensor| {
            let gate = gate.clamp_max(limit);
            (up.clamp(-limit, limit) + 1.0) * (&gate * (&gate * alpha).sigmoid())
        };
        config.ignore(&["feed_forward_length"]);
        Ok(Box::new(Decoder::new(config, |layer| {
            let attention = Attention::new(config, layer, Some(&rope))?;
            let sinks = config.context().zeros(config.heads(layer)?.0);
            let mut moe = config.moe(layer)?;
            moe.router = moe.router.bias(true);
            moe.experts = moe.experts.bias(true).gate_with(clamped_swiglu);
            let block =
                Block::new(config, Box::new(WithSinks { attention, sinks }), Box::new(moe))?;
            Ok(block.ffn_norm_key("post_attention_norm"))
        })?))
    }
}

#[derive(Module)]
struct WithSinks {
    #[module(flatten)]
    attention: Attention,
    #[module(rename = "attn_sinks.weight")]
    sinks: Tensor,
}

impl Layer for WithSinks {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [q, k, v] = self.attention.project(x, positions);
        let options = self.attention.options.clone().sinks(&self.sinks);
        self.attention.mix(&cache.attend_with(&q, &k, &v, &options))
    }
}
