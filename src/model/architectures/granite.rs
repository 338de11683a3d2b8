//! Granite 3 and 4: Llama with four multipliers. Granite 4 puts Mamba-2 in most layers, and may
//! have experts beside a shared MLP.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::{Pairing, Result};
use serde_json::json;

use super::lfm2::{describe_recurrent_layers, is_recurrent};
use super::mamba2::Mixer;

const HYBRID: &str = "granitehybrid";
/// llama.cpp's key for whether Granite has RoPE at all.
const HAS_ROPE: &str = "rope.scaling.finetuned";

pub struct Granite;

impl Architecture for Granite {
    fn names(&self) -> &[&str] {
        &["granite", "granitemoe", HYBRID]
    }

    fn model_types(&self) -> &[&str] {
        &["granite", "granitemoe", "granitemoehybrid"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        for (theirs, ours) in [
            ("embedding_multiplier", "embedding_scale"),
            ("residual_multiplier", "residual_scale"),
            ("attention_multiplier", "attention.scale"),
            ("logits_scaling", "logit_scale"),
        ] {
            out.set(ours, hf.get(theirs)?.unwrap_or(1.0_f32));
        }
        hf.describe_transformer(out)?;
        if hf.model_type() == "granite" {
            return Ok(());
        }
        hf.assume(json!({ "num_experts": 8, "num_experts_per_tok": 2 }));
        if hf.model_type() == "granitemoe" {
            out.set_name("granitemoe");
            return hf.describe_experts(out);
        }
        describe_hybrid(hf, out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.llama_cpp_follows(&["attention.scale", "rope_freqs.weight"]);
        if config.name() == HYBRID {
            Mixer::defaults(config);
        }
        // Files of Granite 4 without Mamba-2 layers have its sizes all the same.
        config.ignore(&["ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.group_count"]);
        config.ignore(&["ssm.time_step_rank", "ssm.time_step_min", "ssm.time_step_max"]);
        config.ignore(&["ssm.activation"]);
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.interleave_heads(config.head_dim()?);
        map.layers(&[
            ("block_sparse_moe.router.layer", "ffn_gate_inp"),
            ("block_sparse_moe.router", "ffn_gate_inp"),
            ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
            ("block_sparse_moe.output_linear", "ffn_down_exps"),
            ("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps"),
            ("block_sparse_moe.experts.down_proj", "ffn_down_exps"),
        ]);
        // Without experts, the shared MLP is the layer's own.
        if let Some(hidden) = config.optional_count("expert_shared_feed_forward_length")? {
            let suffix =
                if config.optional_count("expert_count")?.is_some() { "_shexp" } else { "" };
            for (name, rows) in [("ffn_gate", 0..hidden), ("ffn_up", hidden..2 * hidden)] {
                map.layer("shared_mlp.input_linear", &format!("{name}{suffix}"))
                    .rows(2 * hidden, rows);
            }
            map.layer("shared_mlp.output_linear", &format!("ffn_down{suffix}"));
        }
        if config.name() == HYBRID { Mixer::tensors(config, map, "mamba") } else { Ok(()) }
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Interleaved);
        let rope = config.get(HAS_ROPE)?.unwrap_or(true).then_some(&rope);
        config.ignore(&["attention.head_count", "attention.scale"]);
        let decoder = Decoder::new(config, |layer| {
            let mixer: Box<dyn Layer> =
                match config.name() == HYBRID && is_recurrent(config, layer)? {
                    true => Box::new(Mixer::new(config)?),
                    false => Box::new(Attention::new(config, layer, rope)?),
                };
            let block = Block::new(config, mixer, config.feed_forward(layer)?)?;
            Ok(block.residual_scale(config.positive("residual_scale")?))
        })?;
        let decoder = decoder.input_scale(config.positive("embedding_scale")?);
        Ok(Box::new(decoder.logit_divisor(config.positive("logit_scale")?)))
    }
}

fn describe_hybrid(hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
    hf.rename(&[
        ("mamba_n_heads", "num_heads"),
        ("mamba_d_state", "state_size"),
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
    ]);
    hf.assume(json!({
        "num_heads": 128, "state_size": 256, "n_groups": 1, "mamba_expand": 2,
        "shared_intermediate_size": 1024,
    }));
    let inner = out.width()?.saturating_mul(hf.require("mamba_expand")?);
    hf.set("mamba_head_dim", inner.checked_div(hf.require("num_heads")?));
    hf.set("mamba_hidden_act", hf.get::<String>("hidden_act")?);
    Mixer::describe(hf, out)?;
    let recurrent = hf.layers_of_type("linear_attention", |_| true)?;
    let has_experts = hf.require::<usize>("num_experts")? > 0;
    // llama.cpp aborts on a hybrid that has attention alone.
    match (recurrent.contains(&true), has_experts) {
        (true, _) => out.set_name(HYBRID),
        (false, true) => out.set_name("granitemoe"),
        (false, false) => {}
    }
    describe_recurrent_layers(out, &recurrent)?;
    out.set(HAS_ROPE, hf.get::<String>("position_embedding_type")?.as_deref() == Some("rope"));

    let shared = hf.require("shared_intermediate_size")?;
    out.set_count("expert_shared_feed_forward_length", shared);
    if has_experts {
        return hf.describe_experts(out);
    }
    out.set_count("feed_forward_length", shared);
    Ok(())
}
