//! A family of one's own: Bamba, which has Mamba-2 in most layers and attention in a few.
//!
//! `cargo run --release --example hybrid -- MODEL OUT.gguf [ADAPTER]`
//!
//! It converts a folder or a GGUF file, loads the result with any adapter, and generates for a
//! batch. `docs/porting.md` walks through it.

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::architecture::*;
use ggml_torch::model::{
    CausalLm, ConvertOptions, FileType, GenerateOptions, LoadOptions, Model, Session, convert,
};
use ggml_torch::nn::{CausalConv1d, Forward, LayerCache, Linear, Module};
use ggml_torch::{Context, Pairing, Result, Tensor, lora};
use serde_json::json;

/// IBM's Bamba. llama.cpp has no such name, so the files are for this program alone.
pub struct Bamba;

impl Architecture for Bamba {
    fn names(&self) -> &[&str] {
        &["bamba"]
    }

    fn model_types(&self) -> &[&str] {
        &["bamba"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "num_key_value_heads": 8, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5, "attn_layer_indices": [], "mamba_n_heads": 128,
            "mamba_d_state": 256, "mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2,
        }));
        if hf.get::<(f64, f64)>("time_step_limit")?.is_some_and(|(min, max)| min > 0.0 || max < 1e9)
        {
            hf.refuse("time_step_limit")?;
        }
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        hf.describe_rope(out, hf.rotary_dims()?)?;
        out.set_count("ssm.inner_size", out.width()?.saturating_mul(hf.require("mamba_expand")?));
        out.set_count("ssm.time_step_rank", hf.require("mamba_n_heads")?);
        out.set_count("ssm.state_size", hf.require("mamba_d_state")?);
        out.set_count("ssm.group_count", hf.require("mamba_n_groups")?);
        out.set_count("ssm.conv_kernel", hf.require("mamba_d_conv")?);
        let attending: Vec<usize> = hf.require("attn_layer_indices")?;
        let recurrent = (0..hf.layers()?).map(|layer| !attending.contains(&layer));
        out.set("attention.recurrent_layers", Vec::from_iter(recurrent));
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&[
            ("final_layernorm", "output_norm"),
            ("pre_ff_layernorm", "ffn_norm"),
            ("feed_forward.gate_proj", "ffn_gate"),
            ("feed_forward.up_proj", "ffn_up"),
            ("feed_forward.down_proj", "ffn_down"),
            ("mamba.in_proj", "ssm_in"),
            ("mamba.conv1d", "ssm_conv1d"),
            ("mamba.norm", "ssm_norm"),
            ("mamba.out_proj", "ssm_out"),
        ]);
        map.parameter("mamba.dt_bias", "ssm_dt.bias");
        map.parameter("mamba.A_log", "ssm_a").map(|log| -log.exp());
        map.parameter("mamba.D", "ssm_d");
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let rope = Rope::new(config)?.paired(Pairing::Halves);
        Ok(Box::new(Decoder::new(config, |layer| {
            let is_recurrent = config.layer_entry("attention.recurrent_layers", layer)?;
            let mixer: Box<dyn Layer> = match is_recurrent {
                Some(true) => Box::new(Mamba::new(config)?),
                _ => Box::new(Attention::new(config, layer, Some(&rope))?),
            };
            Block::new(config, mixer, config.feed_forward(layer)?)
        })?))
    }
}

#[derive(Module)]
struct Mamba {
    ssm_in: Linear,
    ssm_conv1d: CausalConv1d,
    #[module(rename = "ssm_dt.bias")]
    dt_bias: Tensor,
    ssm_a: Tensor,
    ssm_d: Tensor,
    #[module(rename = "ssm_norm.weight")]
    norm: Tensor,
    ssm_out: Linear,
    groups: usize,
    state_size: usize,
    eps: f32,
}

impl Mamba {
    fn new(config: &GgufConfig) -> Result<Self> {
        let (ctx, width) = (config.context(), config.width()?);
        let (inner, heads) = (config.count("ssm.inner_size")?, config.count("ssm.time_step_rank")?);
        let (groups, state_size) =
            (config.count("ssm.group_count")?, config.count("ssm.state_size")?);
        if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
            return Err(config.invalid("ssm.time_step_rank", "does not suit the other sizes"));
        }
        let channels = inner + 2 * groups * state_size;
        let conv = CausalConv1d::new(ctx, channels, config.count("ssm.conv_kernel")?);
        Ok(Self {
            ssm_in: config.linear("ssm_in", width, inner + channels + heads),
            ssm_conv1d: conv.bias(config.has("ssm_conv1d.bias")),
            dt_bias: ctx.zeros(heads),
            ssm_a: ctx.zeros(heads),
            ssm_d: ctx.ones((heads, 1)),
            norm: ctx.ones(inner),
            ssm_out: config.linear("ssm_out", inner, width),
            groups,
            state_size,
            eps: config.eps()?,
        })
    }
}

impl Layer for Mamba {
    fn forward(&self, x: &Tensor, _positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let (heads, inner) = (self.ssm_a.numel(), self.norm.numel());
        let states = self.groups * self.state_size;
        let parts = self.ssm_in.forward(x).split_with_sizes([inner, inner + 2 * states, heads], -1);
        let (gate, dt) = (&parts[0], &parts[2] + &self.dt_bias);

        // The convolution keeps its last inputs in slot 0 of the cache, and the scan has slot 1.
        let mixed = self.ssm_conv1d.forward(&parts[1], cache, 0).silu();
        let mixed = mixed.split_with_sizes([inner, states, states], -1);
        let x = mixed[0].unflatten(-1, (heads, -1));
        let [b, c] = [&mixed[1], &mixed[2]].map(|part| part.unflatten(-1, (self.groups, -1)));
        let zeros = || x.context().zeros((x.size(0), heads, inner / heads, self.state_size));
        let before = cache.state(1).unwrap_or_else(zeros);
        let (y, after) = x.selective_scan(&dt, &self.ssm_a, &b, &c, &before);
        cache.set_state(1, after);

        let y = (y + x * &self.ssm_d).flatten(2, 3) * gate.silu();
        let y = y.unflatten(-1, (self.groups, -1)).rms_norm(inner / self.groups, None, self.eps);
        self.ssm_out.forward(&(y.flatten(2, 3) * &self.norm))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [source, converted, adapters @ ..] = &args[..] else {
        return Err("usage: hybrid MODEL OUT.gguf [ADAPTER]".into());
    };
    let ctx = Context::cpu()?;
    let options = ConvertOptions::new(FileType::Q8_0).register(Bamba);
    convert(&ctx, &Checkpoint::open(source)?, converted, &options)?;

    let options = LoadOptions::new().register(Bamba);
    let mut model = Model::from_checkpoint(&ctx, &Checkpoint::open(converted)?, &options)?;
    for adapter in adapters {
        lora::load(&mut model, adapter)?;
    }

    let prompts = [vec![1, 2, 3], vec![4, 5, 6, 7, 8]];
    let options = GenerateOptions::new().max_tokens(8);
    for completion in Session::new(&model).generate_batch(&prompts, &options)? {
        println!("{:?}", completion.tokens);
    }
    Ok(())
}
