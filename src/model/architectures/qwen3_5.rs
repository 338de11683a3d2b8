//! Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention in every fourth layer.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{Activation, CausalConv1d, Forward, LayerCache, Linear, Module, RMSNorm};
use ggml_torch::{AttentionOptions, Pairing, Result, RopeConfig, Tensor};
use serde::Deserialize;
use serde_json::json;

use super::gemma2::add_one;

const NEXT: &str = "qwen3next";
const RECURRENT_LAYERS: &str = "attention.recurrent_layers";

pub struct Qwen35;

#[derive(Deserialize)]
struct Config {
    full_attention_interval: usize,
    linear_conv_kernel_dim: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
}

impl Architecture for Qwen35 {
    fn names(&self) -> &[&str] {
        &["qwen35", "qwen35moe", NEXT]
    }

    fn model_types(&self) -> &[&str] {
        &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        let is_next = hf.model_type() == "qwen3_next";
        if is_next || hf.model_type().starts_with("qwen3_5_moe") {
            out.set_name(if is_next { NEXT } else { "qwen35moe" });
            hf.assume(json!({
                "num_key_value_heads": 2, "moe_intermediate_size": 512, "intermediate_size": 5632,
                "shared_expert_intermediate_size": 512, "n_shared_experts": 1,
                "num_experts": if is_next { 512 } else { 256 },
                "num_experts_per_tok": if is_next { 10 } else { 8 },
            }));
            if !is_next {
                hf.set("norm_topk_prob", true);
            }
            hf.describe_experts(out)?;
        }
        hf.assume(json!({
            "head_dim": 256, "num_key_value_heads": 4, "max_position_embeddings": 32_768,
            "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
        }));
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        hf.describe_rope(out, hf.rotary_dims()?)?;
        if !is_next {
            // llama.cpp needs M-RoPE's sections. Text is at the same position on every axis.
            let pairs = out.count("rope.dimension_count")? as i32 / 2;
            out.set(
                "rope.dimension_sections",
                vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0],
            );
        }

        let config: Config = hf.parse()?;
        let usual = |layer: usize| !(layer + 1).is_multiple_of(config.full_attention_interval);
        let recurrent = hf.layers_of_type("linear_attention", usual)?;
        out.set_count("full_attention_interval", config.full_attention_interval);
        if recurrent.iter().enumerate().any(|(layer, &is_recurrent)| is_recurrent != usual(layer)) {
            out.set(RECURRENT_LAYERS, recurrent);
        }
        let values = config.linear_num_value_heads.saturating_mul(config.linear_value_head_dim);
        out.set_count("ssm.conv_kernel", config.linear_conv_kernel_dim);
        out.set_count("ssm.inner_size", values);
        out.set_count("ssm.state_size", config.linear_key_head_dim);
        out.set_count("ssm.time_step_rank", config.linear_num_value_heads);
        out.set_count("ssm.group_count", config.linear_num_key_heads);
        Ok(())
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.assume("full_attention_interval", 4_u32);
        // Ollama leaves out the last section.
        if let Some(mut sections) = config.get::<Vec<i32>>("rope.dimension_sections")? {
            sections.resize(4, 0);
            config.set("rope.dimension_sections", sections);
        }
        if config.name() != NEXT {
            config.extension("ssm.v_head_reordered", true);
        }
        let sizes = Sizes::new(config)?;
        if sizes.key_dim != sizes.value_dim {
            config.caveat("llama.cpp will refuse a delta net whose keys and values differ in size");
        }
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&[
            ("post_attention_layernorm", "post_attention_norm"),
            ("linear_attn.norm", "ssm_norm"),
            ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
            ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
            ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
            ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
        ]);
        add_one(map, &["attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm"]);
        add_one(map, &["output_norm"]);

        let sizes = Sizes::new(config)?;
        let Sizes { heads, key_heads, key_dim, value_dim, kernel, .. } = sizes;
        let (keys, values, channels) = (key_heads * key_dim, heads * value_dim, sizes.channels());
        let qkv_order = || (0..2 * keys).chain(sizes.order(value_dim).map(|row| 2 * keys + row));
        map.layer("linear_attn.conv1d", "ssm_conv1d")
            .reshape(&[channels, kernel])
            .rows(channels, qkv_order());
        map.parameter("linear_attn.A_log", "ssm_a").rows(heads, sizes.order(1)).map(|x| -x.exp());
        map.parameter("linear_attn.dt_bias", "ssm_dt.bias").rows(heads, sizes.order(1));
        map.layer("linear_attn.out_proj", "ssm_out").columns(values, sizes.order(value_dim));
        if config.name() != NEXT {
            map.layer("linear_attn.in_proj_qkv", "attn_qkv").rows(channels, qkv_order());
            map.layer("linear_attn.in_proj_z", "attn_gate").rows(values, sizes.order(value_dim));
            map.layer("linear_attn.in_proj_b", "ssm_beta").rows(heads, sizes.order(1));
            map.layer("linear_attn.in_proj_a", "ssm_alpha").rows(heads, sizes.order(1));
            return Ok(());
        }
        // Qwen3-Next has one projection, with the queries, keys, values and gates of each key head
        // together. Its first GGUF files kept that.
        let (all, shared) = (channels + values, values / key_heads);
        let part = |start: usize, len: usize| {
            (0..all).step_by(all / key_heads).flat_map(move |head| head + start..head + start + len)
        };
        let qkv =
            || part(0, key_dim).chain(part(key_dim, key_dim)).chain(part(2 * key_dim, shared));
        let gates = || part(2 * key_dim + shared, shared);
        map.layer("linear_attn.in_proj_qkvz", "attn_qkv").rows(all, qkv());
        map.layer("linear_attn.in_proj_qkvz", "attn_gate").rows(all, gates());
        map.layer("linear_attn.in_proj_ba", "ssm_ba");
        map.spelling("ssm_in", "attn_qkv").rows(all, qkv());
        map.spelling("ssm_in", "attn_gate").rows(all, gates());
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Halves);
        let interval = config.optional_count("full_attention_interval")?.unwrap_or(0);
        Ok(Box::new(Decoder::new(config, |layer| {
            let usual = !(layer + 1).is_multiple_of(interval);
            let mixer: Box<dyn Layer> =
                match config.layer_entry(RECURRENT_LAYERS, layer)?.unwrap_or(usual) {
                    true => Box::new(DeltaNet::new(config)?),
                    false => Box::new(GatedAttention::new(config, layer, &rope)?),
                };
            let block = Block::new(config, mixer, feed_forward(config, layer)?)?;
            Ok(block.ffn_norm_key("post_attention_norm"))
        })?))
    }
}

fn feed_forward(config: &GgufConfig, layer: usize) -> Result<Box<dyn Forward>> {
    if !config.has_experts(layer)? {
        return config.feed_forward(layer);
    }
    let (mut moe, width) = (config.moe(layer)?, config.width()?);
    if let Some(mlp) = moe.shared.take() {
        let ffn_gate_inp_shexp = config.linear("ffn_gate_inp_shexp", width, 1);
        moe.shared = Some(Box::new(SharedExpert { mlp, ffn_gate_inp_shexp }));
    }
    Ok(Box::new(moe))
}

#[derive(Module)]
struct SharedExpert {
    #[module(flatten)]
    mlp: Box<dyn Forward>,
    ffn_gate_inp_shexp: Linear,
}

impl Forward for SharedExpert {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.mlp.forward(x) * self.ffn_gate_inp_shexp.forward(x).sigmoid()
    }
}

#[derive(Module)]
struct GatedAttention {
    /// For each head, its query and then its gate.
    attn_q: Linear,
    attn_k: Linear,
    attn_v: Linear,
    attn_output: Linear,
    attn_q_norm: RMSNorm,
    attn_k_norm: RMSNorm,
    rope: RopeConfig,
    options: AttentionOptions,
}

impl GatedAttention {
    fn new(config: &GgufConfig, layer: usize, rope: &RopeConfig) -> Result<Self> {
        let (width, head_dim) = (config.width()?, config.head_dim()?);
        let Attention { attn_q, attn_k, attn_v, attn_output, options, .. } =
            Attention::new(config, layer, None)?;
        Ok(Self {
            attn_q: config.linear("attn_q", width, 2 * attn_q.weight.size(0)),
            attn_k,
            attn_v,
            attn_output,
            attn_q_norm: config.rms_norm(head_dim)?,
            attn_k_norm: config.rms_norm(head_dim)?,
            rope: rope.clone(),
            options,
        })
    }
}

impl Layer for GatedAttention {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let head_dim = self.attn_q_norm.weight.numel();
        let both = self.attn_q.forward(x).unflatten(-1, (-1, 2, head_dim));
        let [k, v] =
            [&self.attn_k, &self.attn_v].map(|to| to.forward(x).unflatten(-1, (-1, head_dim)));
        let turned = |x: Tensor| x.transpose(1, 2).rope(positions, &self.rope);
        let q = turned(self.attn_q_norm.forward(&both.select(3, 0)));
        let k = turned(self.attn_k_norm.forward(&k));
        let mixed = cache.attend_with(&q, &k, &v.transpose(1, 2), &self.options).transpose(1, 2);
        self.attn_output.forward(&(mixed * both.select(3, 1).sigmoid()).flatten(2, 3))
    }
}

/// Of a delta net. Each key head serves several value heads.
#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    key_heads: usize,
    key_dim: usize,
    value_dim: usize,
    kernel: usize,
    /// Whether those lie `key_heads` apart, as in Qwen3.5's GGUF files, and not side by side.
    is_tiled: bool,
}

impl Sizes {
    fn new(config: &GgufConfig) -> Result<Self> {
        let (heads, key_heads) =
            (config.count("ssm.time_step_rank")?, config.count("ssm.group_count")?);
        let (values, key_dim) = (config.count("ssm.inner_size")?, config.count("ssm.state_size")?);
        if !heads.is_multiple_of(key_heads) || !values.is_multiple_of(heads) {
            let why = "does not divide ssm.inner_size, or is no multiple of ssm.group_count";
            return Err(config.invalid("ssm.time_step_rank", why));
        }
        let is_tiled = config.get("ssm.v_head_reordered")?.unwrap_or(false);
        let kernel = config.count("ssm.conv_kernel")?;
        Ok(Self { heads, key_heads, key_dim, value_dim: values / heads, kernel, is_tiled })
    }

    fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.heads * self.value_dim
    }

    /// transformers' rows in GGUF's order, where each value head has `rows`.
    fn order(self, rows: usize) -> impl Iterator<Item = usize> {
        let Self { heads, key_heads, is_tiled, .. } = self;
        let theirs = move |head| head % key_heads * (heads / key_heads) + head / key_heads;
        let heads = (0..heads).map(move |head| if is_tiled { theirs(head) } else { head });
        heads.flat_map(move |head| head * rows..(head + 1) * rows)
    }
}

#[derive(Module)]
struct DeltaNet {
    attn_qkv: Linear,
    attn_gate: Linear,
    #[module(flatten)]
    rates: Rates,
    ssm_conv1d: CausalConv1d,
    ssm_a: Tensor,
    #[module(rename = "ssm_dt.bias")]
    dt_bias: Tensor,
    ssm_norm: RMSNorm,
    ssm_out: Linear,
    activation: Activation,
    #[module(skip)]
    sizes: Sizes,
    /// As the weight of an RMS norm, it gives a length of 1 in the same pass.
    #[module(skip)]
    to_unit_length: Tensor,
}

/// The projections to how much each head writes, and to how fast it forgets.
#[derive(Module)]
enum Rates {
    Apart { ssm_beta: Box<Linear>, ssm_alpha: Box<Linear> },
    ByKeyHead { ssm_ba: Box<Linear> },
}

impl DeltaNet {
    fn new(config: &GgufConfig) -> Result<Self> {
        let (ctx, width, sizes) = (config.context(), config.width()?, Sizes::new(config)?);
        let (heads, values) = (sizes.heads, sizes.heads * sizes.value_dim);
        let rate = |name, outputs| Box::new(config.linear(name, width, outputs));
        Ok(Self {
            attn_qkv: Linear::new(ctx, width, sizes.channels()).bias(false),
            attn_gate: config.linear("attn_gate", width, values),
            rates: match config.has("ssm_ba.weight") {
                true => Rates::ByKeyHead { ssm_ba: rate("ssm_ba", 2 * heads) },
                false => Rates::Apart {
                    ssm_beta: rate("ssm_beta", heads),
                    ssm_alpha: rate("ssm_alpha", heads),
                },
            },
            ssm_conv1d: CausalConv1d::new(ctx, sizes.channels(), sizes.kernel).bias(false),
            ssm_a: ctx.zeros(heads),
            dt_bias: ctx.zeros(heads),
            ssm_norm: config.rms_norm(sizes.value_dim)?,
            ssm_out: config.linear("ssm_out", values, width),
            activation: config.activation()?,
            sizes,
            to_unit_length: ctx.full(sizes.key_dim, (sizes.key_dim as f32).powf(-0.5)).contiguous(),
        })
    }
}

impl Layer for DeltaNet {
    fn forward(&self, x: &Tensor, _: &Tensor, cache: &mut LayerCache) -> Tensor {
        let ([b, t, _], Sizes { heads, key_heads, key_dim, value_dim, .. }) =
            (x.dims(), self.sizes);
        let (qkv, gate) = (self.attn_qkv.forward(x), self.attn_gate.forward(x));
        let [beta, alpha] = match &self.rates {
            Rates::Apart { ssm_beta, ssm_alpha } => [ssm_beta.forward(x), ssm_alpha.forward(x)],
            Rates::ByKeyHead { ssm_ba } => {
                let both = ssm_ba.forward(x).reshape((b, t, key_heads, 2, -1));
                [0, 1].map(|which| both.select(3, which).flatten(2, 3))
            }
        };
        let decay = (alpha + &self.dt_bias).softplus() * &self.ssm_a;

        let qkv = self.activation.forward(&self.ssm_conv1d.forward(&qkv, cache, 0));
        let qkv = qkv.split_with_sizes([2 * key_heads * key_dim, heads * value_dim], -1);
        let qk = qkv[0].reshape((b, t, 2 * key_heads, key_dim));
        let qk =
            qk.rms_norm(key_dim, Some(&self.to_unit_length), 1e-6 / key_dim as f32).chunk(2, 2);
        let tiles = if self.sizes.is_tiled { heads / key_heads } else { 1 };
        let [q, k] = [0, 1].map(|which| Tensor::cat(&vec![qk[which].clone(); tiles], 2));
        let v = qkv[1].reshape((b, t, heads, value_dim));

        let zeros = || x.context().zeros((b, heads, key_dim, value_dim));
        let before = cache.state(1).unwrap_or_else(zeros);
        let (y, after) = q.gated_delta_rule(&k, &v, &decay, &beta.sigmoid(), &before);
        cache.set_state(1, after);
        self.ssm_out.forward(&(self.ssm_norm.forward(&y).flatten(2, 3) * gate.silu()))
    }
}
