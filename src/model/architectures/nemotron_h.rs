//! Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without positions, an MLP or experts.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{Experts, Forward, LayerCache, Linear, Module, Router};
use ggml_torch::{Result, Tensor};
use serde::Deserialize;
use serde_json::json;

use super::deepseek::SIGMOID;
use super::lfm2::{describe_recurrent_layers, is_recurrent};
use super::mamba2::{BACKBONE, Mixer, Residual};

pub struct NemotronH;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[serde(alias = "linear_attention", alias = "M")]
    Mamba,
    #[serde(alias = "full_attention", alias = "*")]
    Attention,
    #[serde(alias = "-")]
    Mlp,
    #[serde(alias = "E")]
    Moe,
}

impl Architecture for NemotronH {
    fn names(&self) -> &[&str] {
        &["nemotron_h", "nemotron_h_moe"]
    }

    fn model_types(&self) -> &[&str] {
        &["nemotron_h"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        if let Some(pattern) = hf.get::<String>("hybrid_override_pattern")? {
            hf.assume(json!({ "layer_types": Vec::from_iter(pattern.chars()) }));
        }
        let kinds: Vec<Kind> = hf.require("layer_types")?;
        hf.set("num_hidden_layers", kinds.len());
        hf.assume(json!({ "head_dim": hf.get::<usize>("attention_head_dim")?.unwrap_or(128) }));
        hf.assume(json!({
            "num_key_value_heads": 8, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "intermediate_size": 21_504, "mlp_hidden_act": "relu2", "num_experts": 8,
            "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "n_shared_experts": 1,
            "moe_shared_expert_intermediate_size": 7688,
        }));
        hf.rename(&[
            ("mlp_hidden_act", "hidden_act"),
            ("mamba_num_heads", "num_heads"),
            ("ssm_state_size", "state_size"),
            ("mamba_n_groups", "n_groups"),
            ("mamba_d_conv", "conv_kernel"),
            ("mamba_dt_limit", "time_step_limit"),
            ("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
        ]);
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        Mixer::describe(hf, out)?;
        if kinds.contains(&Kind::Moe) {
            out.set_name("nemotron_h_moe");
            hf.describe_experts(out)?;
            if let Some(width) = hf.get("moe_latent_size")? {
                out.set_count("moe_latent_size", width);
            }
        }
        // GGUF tells the kinds apart by which of these two counts are zero.
        let (dense, sparse) =
            (hf.require("intermediate_size")?, hf.require("moe_intermediate_size")?);
        let hidden = kinds.iter().map(|kind| match kind {
            Kind::Mlp => dense,
            Kind::Moe => sparse,
            Kind::Mamba | Kind::Attention => 0,
        });
        out.set_counts("feed_forward_length", hidden);
        describe_recurrent_layers(
            out,
            &Vec::from_iter(kinds.iter().map(|&kind| kind != Kind::Attention)),
        )
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        // llama.cpp needs both keys, and takes the first for the second.
        const EPS: [&str; 2] = ["attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"];
        let eps = config.get::<f32>(EPS[1])?.or(config.get(EPS[0])?).unwrap_or(1e-5);
        EPS.iter().for_each(|key| config.assume(key, eps));
        if config.optional_count("expert_count")?.is_some() {
            config.assume("expert_gating_func", SIGMOID);
            config.assume("expert_weights_norm", false);
        }
        config.llama_cpp_follows(&["expert_weights_norm"]);
        config.extension("hidden_activation", "relu2");
        config.ignore(&["rope.dimension_count", "rope.freq_base", "moe_latent_size"]);
        Mixer::defaults(config);
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&BACKBONE);
        map.layers(&[
            ("mixer.q_proj", "attn_q"),
            ("mixer.k_proj", "attn_k"),
            ("mixer.v_proj", "attn_v"),
            ("mixer.o_proj", "attn_output"),
            ("mixer.up_proj", "ffn_up"),
            ("mixer.down_proj", "ffn_down"),
            ("mixer.gate", "ffn_gate_inp"),
            ("mixer.experts.up_proj", "ffn_up_exps"),
            ("mixer.experts.down_proj", "ffn_down_exps"),
            ("mixer.shared_experts.up_proj", "ffn_up_shexp"),
            ("mixer.shared_experts.down_proj", "ffn_down_shexp"),
            ("mixer.fc1_latent_proj", "ffn_latent_down"),
            ("mixer.fc2_latent_proj", "ffn_latent_up"),
        ]);
        map.parameter("mixer.gate.e_score_correction_bias", "exp_probs_b.bias");
        Mixer::tensors(config, map, "mixer")
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        Ok(Box::new(Decoder::new(config, |layer| {
            match (config.layer_count("feed_forward_length", layer)?, is_recurrent(config, layer)?)
            {
                (None, true) => Residual::new(config, Mixer::new(config)?),
                (None, false) => Residual::new(config, Attention::new(config, layer, None)?),
                _ if config.has_experts(layer)? => Residual::new(config, Moe::new(config, layer)?),
                _ => Residual::new(config, Dense(Mlp::new(config, layer)?.without_gate())),
            }
        })?))
    }
}

#[derive(Module)]
struct Dense(Mlp);

impl Layer for Dense {
    fn forward(&self, x: &Tensor, _: &Tensor, _: &mut LayerCache) -> Tensor {
        self.0.forward(x)
    }
}

/// The routed experts may work in a narrower, latent space.
#[derive(Module)]
struct Moe {
    #[module(flatten)]
    router: Router,
    ffn_latent_down: Option<Linear>,
    #[module(flatten)]
    experts: Experts,
    ffn_latent_up: Option<Linear>,
    #[module(flatten)]
    shared: Option<Mlp>,
}

impl Moe {
    fn new(config: &GgufConfig, layer: usize) -> Result<Self> {
        let (width, latent) = (config.width()?, config.optional_count("moe_latent_size")?);
        let mut experts = config.experts(layer, latent.unwrap_or(width))?;
        experts.gate = None;
        Ok(Self {
            router: config.router(layer)?,
            ffn_latent_down: latent.map(|latent| config.linear("ffn_latent_down", width, latent)),
            experts,
            ffn_latent_up: latent.map(|latent| config.linear("ffn_latent_up", latent, width)),
            shared: Mlp::shared(config, layer)?.map(Mlp::without_gate),
        })
    }
}

impl Layer for Moe {
    fn forward(&self, x: &Tensor, _: &Tensor, _: &mut LayerCache) -> Tensor {
        let through = |layer: &Option<Linear>, x: Tensor| {
            layer.as_ref().map(|to| to.forward(&x)).unwrap_or(x)
        };
        let latent = through(&self.ffn_latent_down, x.clone());
        let y =
            through(&self.ffn_latent_up, self.experts.forward(&latent, &self.router.forward(x)));
        self.shared.as_ref().map(|shared| &y + shared.forward(x)).unwrap_or(y)
    }
}
