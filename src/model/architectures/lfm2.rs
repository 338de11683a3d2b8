//! LFM2 and LFM2-MoE: gated short convolutions, with attention in some layers.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{CausalConv1d, Forward, LayerCache, Linear, Module};
use ggml_torch::{Pairing, Result, Tensor};
use serde::Deserialize;
use serde_json::json;

use super::deepseek::SIGMOID;

pub struct Lfm2;

#[derive(Deserialize)]
struct Config {
    #[serde(rename = "conv_L_cache")]
    kernel: usize,
    full_attn_idxs: Option<Vec<usize>>,
    intermediate_size: usize,
    block_auto_adjust_ff_dim: bool,
    block_ffn_dim_multiplier: Option<f64>,
    block_multiple_of: usize,
}

impl Config {
    /// The stated width is that of an MLP without a gate.
    fn adjusted_width(&self) -> usize {
        let width = (self.intermediate_size as f64 * 2.0 / 3.0) as usize;
        let Some(multiplier) = self.block_ffn_dim_multiplier else { return width };
        let width = (multiplier * width as f64) as usize;
        width.checked_next_multiple_of(self.block_multiple_of).unwrap_or(0)
    }
}

impl Architecture for Lfm2 {
    fn names(&self) -> &[&str] {
        &["lfm2", "lfm2moe"]
    }

    fn model_types(&self) -> &[&str] {
        &["lfm2", "lfm2_moe", "lfm2_vl"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.rename(&[("norm_eps", "rms_norm_eps"), ("tie_embedding", "tie_word_embeddings")]);
        hf.set("hidden_act", "silu");
        if hf.model_type() == "lfm2_moe" {
            out.set_name("lfm2moe");
            hf.set("block_auto_adjust_ff_dim", false);
            hf.rename(&[("num_dense_layers", "first_k_dense_replace")]);
            hf.assume(json!({
                "first_k_dense_replace": 2, "num_experts": 32, "num_experts_per_tok": 4,
                "moe_intermediate_size": 1792,
            }));
            hf.describe_experts(out)?;
            out.set("expert_gating_func", SIGMOID);
        } else {
            hf.rename(&[("block_ff_dim", "intermediate_size")]);
        }
        hf.assume(json!({
            "num_key_value_heads": 8, "max_position_embeddings": 128_000, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "tie_word_embeddings": true, "conv_L_cache": 3,
            "intermediate_size": 12_288, "block_auto_adjust_ff_dim": true,
            "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
        }));
        let config: Config = hf.parse()?;
        if config.block_auto_adjust_ff_dim {
            hf.set("intermediate_size", config.adjusted_width());
        }
        hf.describe_transformer(out)?;
        out.set_count("shortconv.l_cache", config.kernel);
        let convolves =
            |layer| config.full_attn_idxs.as_ref().is_some_and(|full| !full.contains(&layer));
        describe_recurrent_layers(out, &hf.layers_of_type("conv", convolves)?)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        // Ollama's files can state the width before it was adjusted.
        if let Some(&[hidden, _]) = config.tensor_sizes("blk.0.ffn_gate.weight").as_deref() {
            config.set_count("feed_forward_length", hidden);
        }
        if config.name() == "lfm2moe" {
            config.assume("expert_gating_func", SIGMOID);
            config.extension("expert_weights_scale", 1.0_f32);
        }
        config.llama_cpp_follows(&["attention.sliding_window"]);
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&[
            ("embedding_norm", "token_embd_norm"),
            ("operator_norm", "attn_norm"),
            ("ffn_norm", "ffn_norm"),
            ("conv.conv", "shortconv.conv"),
            ("conv.in_proj", "shortconv.in_proj"),
            ("conv.out_proj", "shortconv.out_proj"),
            ("self_attn.q_layernorm", "attn_q_norm"),
            ("self_attn.k_layernorm", "attn_k_norm"),
            ("self_attn.out_proj", "attn_output"),
            ("feed_forward.w1", "ffn_gate"),
            ("feed_forward.w2", "ffn_down"),
            ("feed_forward.w3", "ffn_up"),
            ("feed_forward.gate", "ffn_gate_inp"),
            ("feed_forward.experts.w1", "ffn_gate_exps"),
            ("feed_forward.experts.w2", "ffn_down_exps"),
            ("feed_forward.experts.w3", "ffn_up_exps"),
            ("feed_forward.experts.gate_up_proj", "ffn_gate_up_exps"),
            ("feed_forward.experts.down_proj", "ffn_down_exps"),
        ]);
        map.parameter("feed_forward.expert_bias", "exp_probs_b.bias");
        map.spelling("output_norm", "token_embd_norm");
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let (rope, width) = (Rope::new(config)?.paired(Pairing::Halves), config.width()?);
        let (kernel, is_biased) =
            (config.count("shortconv.l_cache")?, config.has("shortconv.conv.bias"));
        if is_biased {
            config.caveat("llama.cpp will refuse biases in LFM2's convolutions");
        }
        let decoder = Decoder::new(config, |layer| {
            let mixer: Box<dyn Layer> = match is_recurrent(config, layer)? {
                true => Box::new(ShortConv {
                    in_proj: config.linear("shortconv.in_proj", width, 3 * width),
                    conv: CausalConv1d::new(config.context(), width, kernel).bias(is_biased),
                    out_proj: config.linear("shortconv.out_proj", width, width),
                }),
                false => Box::new(Attention::new(config, layer, Some(&rope))?.normalized(config)?),
            };
            Block::new(config, mixer, config.feed_forward(layer)?)
        })?;
        Ok(Box::new(decoder.output_norm_key("token_embd_norm")))
    }
}

/// GGUF marks a layer without attention by giving it no key heads.
pub(super) fn describe_recurrent_layers(out: &mut GgufConfig, recurrent: &[bool]) -> Result<()> {
    let kv_heads = out.count("attention.head_count_kv")?;
    let heads = recurrent.iter().map(|&is_recurrent| if is_recurrent { 0 } else { kv_heads });
    out.set_counts("attention.head_count_kv", heads);
    Ok(())
}

pub(super) fn is_recurrent(config: &GgufConfig, layer: usize) -> Result<bool> {
    Ok(config.layer_count("attention.head_count_kv", layer)?.is_none())
}

#[derive(Module)]
struct ShortConv {
    #[module(rename = "shortconv.in_proj")]
    in_proj: Linear,
    #[module(rename = "shortconv.conv")]
    conv: CausalConv1d,
    #[module(rename = "shortconv.out_proj")]
    out_proj: Linear,
}

impl Layer for ShortConv {
    fn forward(&self, x: &Tensor, _: &Tensor, cache: &mut LayerCache) -> Tensor {
        let parts = self.in_proj.forward(x).chunk(3, -1);
        let (before, after, x) = (&parts[0], &parts[1], &parts[2]);
        self.out_proj.forward(&(after * self.conv.forward(&(before * x), cache, 0)))
    }
}
