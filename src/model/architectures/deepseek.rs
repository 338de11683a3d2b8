//! DeepSeek V3 and GLM-4 MoE Lite: multi-head latent attention (MLA), and experts in groups.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{Forward, LayerCache, Linear, Module, RMSNorm};
use ggml_torch::{AttentionOptions, Pairing, Result, RopeConfig, Tensor};
use serde::Deserialize;
use serde_json::json;

const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
/// False for weights that pair the halves of a head. It is `rope_interleave` in `config.json`.
const INTERLEAVED: &str = "rope.interleaved";
pub(super) const SIGMOID: u32 = 2;

pub struct DeepSeek;

#[derive(Deserialize)]
struct Config {
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_rope_head_dim: usize,
    qk_nope_head_dim: usize,
    v_head_dim: usize,
    rope_interleave: bool,
    rope_parameters: Option<Yarn>,
    mlp_layer_types: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Yarn {
    mscale_all_dim: Option<f32>,
}

impl Architecture for DeepSeek {
    fn names(&self) -> &[&str] {
        &["deepseek2"]
    }

    fn model_types(&self) -> &[&str] {
        &["deepseek_v3", "kimi_k2", "glm4_moe_lite"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        if hf.model_type() == "glm4_moe_lite" {
            hf.assume(json!({
                "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
                "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1, "q_lora_rank": 768,
                "first_k_dense_replace": 1, "qk_nope_head_dim": 192, "v_head_dim": 256,
                "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5,
            }));
        }
        hf.assume(json!({
            "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
            "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "n_shared_experts": 1,
            "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512,
            "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
            "rope_interleave": true, "max_position_embeddings": 4096,
        }));
        let config: Config = hf.parse()?;
        if let Some(types) = &config.mlp_layer_types {
            hf.set(
                "first_k_dense_replace",
                types.iter().take_while(|kind| *kind == "dense").count(),
            );
        }
        hf.set("head_dim", config.qk_rope_head_dim);
        hf.describe_transformer(out)?;
        describe_experts(hf, out)?;

        // The cache holds one head: the latent, and the part of the keys that RoPE turns.
        let Config { kv_lora_rank: latent, qk_rope_head_dim: turned, .. } = config;
        out.set_count("attention.head_count_kv", 1);
        out.set_count("attention.key_length", latent.saturating_add(turned));
        out.set_count("attention.value_length", latent);
        out.set_count("attention.key_length_mla", config.qk_nope_head_dim.saturating_add(turned));
        out.set_count("attention.value_length_mla", config.v_head_dim);
        out.set_count("attention.q_lora_rank", config.q_lora_rank.unwrap_or(0));
        out.set_count("attention.kv_lora_rank", latent);
        out.set(INTERLEAVED, config.rope_interleave);

        // Solves what `scaling` computes for the two keys, to give transformers' two factors.
        let rope = Rope::for_heads_of(out, turned)?;
        let weight = config.rope_parameters.and_then(|yarn| yarn.mscale_all_dim).unwrap_or(0.0);
        let multiplier = rope.mscale(weight) / rope.magnitude() - 1.0;
        if rope.mscale(1.0) > 1.0 && multiplier != 0.0 {
            out.set(LOG_MULTIPLIER, multiplier / (rope.mscale(10.0) - 1.0));
            out.set("rope.scaling.attn_factor", rope.magnitude());
        }
        Ok(())
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        // llama.cpp knows GLM-4.7-Flash, whose first files left this out, by its vocabulary.
        if config.get("vocab_size")? == Some(154_880) {
            config.assume("expert_gating_func", SIGMOID);
        }
        // Files from before MLA hold one projection for keys and values, and state their sizes.
        if config.optional_count("attention.key_length_mla")?.is_none() {
            let latent = config.count("attention.kv_lora_rank")?;
            config.rename("attention.key_length", "attention.key_length_mla");
            config.rename("attention.value_length", "attention.value_length_mla");
            config
                .set_count("attention.key_length", latent + config.count("rope.dimension_count")?);
            config.set_count("attention.value_length", latent);
            config.set_count("attention.head_count_kv", 1);
        }
        if config.get::<&str>("rope.scaling.type")?.is_some_and(|kind| kind == "linear") {
            return Err(
                config.invalid("rope.scaling.type", "is linear, but only YaRN is supported")
            );
        }
        config.assume("expert_weights_norm", false);
        config.assume("expert_shared_count", 0_u32);
        config.llama_cpp_follows(&["expert_weights_norm"]);
        config.extension(INTERLEAVED, true);
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&[
            ("self_attn.q_a_proj", "attn_q_a"),
            ("self_attn.q_a_layernorm", "attn_q_a_norm"),
            ("self_attn.q_b_proj", "attn_q_b"),
            ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
            ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
        ]);
        map.parameter("mlp.gate.e_score_correction_bias", "exp_probs_b.bias");

        let Sizes { heads, latent, plain, value_dim, .. } = Sizes::new(config)?;
        let both = plain + value_dim;
        let keys = |rule: &mut TensorRule| {
            rule.rows(both, 0..plain).reshape(&[heads, plain, latent]).transpose();
        };
        let values = |rule: &mut TensorRule| {
            rule.rows(both, plain..both).reshape(&[heads, value_dim, latent]);
        };
        keys(map.layer("self_attn.kv_b_proj", "attn_k_b"));
        values(map.layer("self_attn.kv_b_proj", "attn_v_b"));
        if config.has("attn_k_b.weight") {
            map.ignore("blk.*.attn_kv_b");
        }
        keys(map.spelling("attn_kv_b", "attn_k_b"));
        values(map.spelling("attn_kv_b", "attn_v_b"));
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let sizes = Sizes::new(config)?;
        let (rope, scale) = scaling(config, sizes)?;
        Ok(Box::new(Decoder::new(config, |layer| {
            let options = config.attention_options(layer)?.scale(scale);
            let attention = LatentAttention::new(config, sizes, rope.clone(), options)?;
            Block::new(config, Box::new(attention), config.feed_forward(layer)?)
        })?))
    }
}

/// Experts that are routed by sigmoids with a selection bias.
pub(super) fn describe_experts(hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
    if hf.get::<String>("scoring_func")?.is_some_and(|function| function != "sigmoid") {
        hf.refuse("scoring_func")?;
    }
    hf.assume(json!({ "num_nextn_predict_layers": 1 }));
    out.set("expert_gating_func", SIGMOID);
    hf.describe_experts(out)
}

/// RoPE, and the scale of the scores, which YaRN changes too.
fn scaling(config: &GgufConfig, sizes: Sizes) -> Result<(RopeConfig, f32)> {
    let rope = Rope::for_heads_of(config, sizes.turned)?;
    let multiplier: f32 = config.get(LOG_MULTIPLIER)?.unwrap_or(0.0);
    let magnitude = rope.magnitude() / if multiplier == 0.0 { 1.0 } else { rope.mscale(1.0) };
    let mscale = magnitude * rope.mscale(10.0 * multiplier);
    let is_interleaved = config.get(INTERLEAVED)?.unwrap_or(true);
    let pairing = if is_interleaved { Pairing::Interleaved } else { Pairing::Halves };
    let scale = mscale * mscale / ((sizes.plain + sizes.turned) as f32).sqrt();
    Ok((rope.paired(pairing).magnitude(magnitude), scale))
}

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    latent: usize,
    /// The part of each query that RoPE leaves alone, and the part that it turns.
    plain: usize,
    turned: usize,
    value_dim: usize,
}

impl Sizes {
    fn new(config: &GgufConfig) -> Result<Self> {
        config.ignore(&[
            "attention.head_count_kv",
            "attention.key_length",
            "attention.value_length",
        ]);
        let turned = config.count("rope.dimension_count")?;
        let plain = config.count("attention.key_length_mla")?.saturating_sub(turned);
        if plain == 0 {
            return Err(config.invalid("attention.key_length_mla", "is no more than RoPE turns"));
        }
        Ok(Self {
            heads: config.count("attention.head_count")?,
            latent: config.count("attention.kv_lora_rank")?,
            plain,
            turned,
            value_dim: config.count("attention.value_length_mla")?,
        })
    }
}

/// Queries are taken into the latent's space, so keys and values are never made for each head.
#[derive(Module)]
struct LatentAttention {
    #[module(flatten)]
    queries: Box<dyn Forward>,
    attn_kv_a_mqa: Linear,
    attn_kv_a_norm: RMSNorm,
    /// `[heads, latent, plain]`.
    #[module(rename = "attn_k_b.weight")]
    to_latent: Tensor,
    /// `[heads, value_dim, latent]`.
    #[module(rename = "attn_v_b.weight")]
    to_values: Tensor,
    attn_output: Linear,
    rope: RopeConfig,
    options: AttentionOptions,
    #[module(skip)]
    sizes: Sizes,
}

#[derive(Module)]
enum Queries {
    Direct { attn_q: Linear },
    LowRank { attn_q_a: Box<Linear>, attn_q_a_norm: RMSNorm, attn_q_b: Linear },
}

impl Forward for Queries {
    fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Direct { attn_q } => attn_q.forward(x),
            Self::LowRank { attn_q_a, attn_q_a_norm, attn_q_b } => {
                attn_q_b.forward(&attn_q_a_norm.forward(&attn_q_a.forward(x)))
            }
        }
    }
}

impl LatentAttention {
    fn new(
        config: &GgufConfig,
        sizes: Sizes,
        rope: RopeConfig,
        options: AttentionOptions,
    ) -> Result<Self> {
        let (ctx, width) = (config.context(), config.width()?);
        let Sizes { heads, latent, plain, turned, value_dim } = sizes;
        // transformers gives these two norms its default epsilon, whatever the model's is.
        let norm = |width| RMSNorm::new(ctx, width).eps(1e-6);
        let queries = match config.optional_count("attention.q_lora_rank")? {
            None => {
                Queries::Direct { attn_q: config.linear("attn_q", width, heads * (plain + turned)) }
            }
            Some(rank) => Queries::LowRank {
                attn_q_a: Box::new(config.linear("attn_q_a", width, rank)),
                attn_q_a_norm: norm(rank),
                attn_q_b: config.linear("attn_q_b", rank, heads * (plain + turned)),
            },
        };
        Ok(Self {
            queries: Box::new(queries),
            attn_kv_a_mqa: config.linear("attn_kv_a_mqa", width, latent + turned),
            attn_kv_a_norm: norm(latent),
            to_latent: ctx.zeros((heads, latent, plain)),
            to_values: ctx.zeros((heads, value_dim, latent)),
            attn_output: config.linear("attn_output", heads * value_dim, width),
            rope,
            options,
            sizes,
        })
    }
}

impl Layer for LatentAttention {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let Sizes { heads, latent, plain, turned, .. } = self.sizes;
        let q = self.queries.forward(x).unflatten(-1, (heads, -1)).transpose(1, 2);
        let q = q.split_with_sizes([plain, turned], -1);
        let k = self.attn_kv_a_mqa.forward(x).unsqueeze(1).split_with_sizes([latent, turned], -1);
        let q = [q[0].matmul(&self.to_latent.transpose(1, 2)), q[1].rope(positions, &self.rope)];
        let k = [self.attn_kv_a_norm.forward(&k[0]), k[1].rope(positions, &self.rope)];
        let (q, k) = (Tensor::cat(&q, -1), Tensor::cat(&k, -1));
        let mixed = cache.attend_latent(&q, &k, latent, &self.options);
        let values = mixed.matmul(&self.to_values.transpose(1, 2));
        self.attn_output.forward(&values.transpose(1, 2).flatten(2, 3))
    }
}
