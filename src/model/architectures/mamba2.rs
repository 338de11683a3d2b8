//! Mamba-2: a state space model (SSM) without attention. Hybrids share its mixer.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{Activation, CausalConv1d, Forward, LayerCache, Linear, Module, RMSNorm};
use ggml_torch::{Result, Tensor};
use serde::Deserialize;
use serde_json::json;

/// The limits of the time step, after its softplus.
const MIN_STEP: &str = "ssm.time_step_min";
const MAX_STEP: &str = "ssm.time_step_max";
const ACTIVATION: &str = "ssm.activation";

pub struct Mamba2;

#[derive(Deserialize)]
struct Config {
    num_heads: usize,
    mamba_head_dim: usize,
    state_size: usize,
    n_groups: usize,
    conv_kernel: usize,
    mamba_hidden_act: String,
    time_step_limit: Option<(f32, f32)>,
}

impl Architecture for Mamba2 {
    fn names(&self) -> &[&str] {
        &["mamba2"]
    }

    fn model_types(&self) -> &[&str] {
        &["mamba2"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        if hf.get("rms_norm")? == Some(false) {
            return Err(hf.invalid("rms_norm is false, but only RMS norms are supported"));
        }
        hf.rename(&[("head_dim", "mamba_head_dim"), ("hidden_act", "mamba_hidden_act")]);
        // The state has a fixed size, so no length is too long.
        hf.assume(json!({ "max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-5 }));
        hf.set("intermediate_size", 0);
        hf.describe_sizes(out)?;
        out.set_count("attention.head_count", 0);
        Mixer::describe(hf, out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.ignore(&["feed_forward_length", "attention.head_count"]);
        Mixer::defaults(config);
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.prefixes("backbone", "layers");
        map.layers(&BACKBONE);
        Mixer::tensors(config, map, "mixer")
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        Ok(Box::new(Decoder::new(config, |_| Residual::new(config, Mixer::new(config)?))?))
    }
}

pub(super) const BACKBONE: [(&str, &str); 3] =
    [("embeddings", "token_embd"), ("norm", "attn_norm"), ("norm_f", "output_norm")];

/// A block of one part.
#[derive(Module)]
pub(super) struct Residual {
    attn_norm: RMSNorm,
    #[module(flatten)]
    mixer: Box<dyn Layer>,
}

impl Residual {
    pub fn new(config: &GgufConfig, mixer: impl Layer) -> Result<Self> {
        Ok(Self { attn_norm: config.rms_norm(config.width()?)?, mixer: Box::new(mixer) })
    }
}

impl Layer for Residual {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        x + self.mixer.forward(&self.attn_norm.forward(x), positions, cache)
    }
}

#[derive(Module)]
pub(super) struct Mixer {
    /// To the gate, the input, B, C and the time step.
    ssm_in: Linear,
    ssm_conv1d: CausalConv1d,
    #[module(rename = "ssm_dt.bias")]
    dt_bias: Tensor,
    /// `[heads, 1]`, as is `ssm_d`.
    ssm_a: Tensor,
    ssm_d: Tensor,
    /// `[groups, inner / groups]`.
    #[module(rename = "ssm_norm.weight")]
    norm: Tensor,
    ssm_out: Linear,
    activation: Activation,
    /// The limits of the time step before its softplus.
    step_limits: Option<[f32; 2]>,
    state_size: usize,
    eps: f32,
}

impl Mixer {
    pub fn describe(hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "num_heads": 128, "mamba_head_dim": 64, "state_size": 128, "n_groups": 8,
            "conv_kernel": 4, "mamba_hidden_act": "silu",
        }));
        let config: Config = hf.parse()?;
        out.set_count("ssm.conv_kernel", config.conv_kernel);
        out.set_count("ssm.inner_size", config.num_heads.saturating_mul(config.mamba_head_dim));
        out.set_count("ssm.state_size", config.state_size);
        out.set_count("ssm.time_step_rank", config.num_heads);
        out.set_count("ssm.group_count", config.n_groups);
        out.set(ACTIVATION, config.mamba_hidden_act.replace("swish", "silu"));
        if let Some((min, max)) = config.time_step_limit {
            out.set(MIN_STEP, min);
            out.set(MAX_STEP, max.min(f32::MAX));
        }
        Ok(())
    }

    pub fn defaults(config: &mut GgufConfig) {
        config.extension(MIN_STEP, 0.0_f32);
        config.extension(MAX_STEP, f32::MAX);
        config.extension(ACTIVATION, "silu");
    }

    /// `name` is what transformers calls the mixer.
    pub fn tensors(config: &GgufConfig, map: &mut TensorMap, name: &str) -> Result<()> {
        let (inner, groups) = (config.count("ssm.inner_size")?, config.count("ssm.group_count")?);
        map.layer(&format!("{name}.in_proj"), "ssm_in");
        map.layer(&format!("{name}.conv1d"), "ssm_conv1d");
        map.layer(&format!("{name}.norm"), "ssm_norm").reshape(&[groups, inner / groups]);
        map.layer(&format!("{name}.out_proj"), "ssm_out");
        map.parameter(&format!("{name}.dt_bias"), "ssm_dt.bias");
        map.parameter(&format!("{name}.A_log"), "ssm_a").map(|log| -log.exp());
        map.parameter(&format!("{name}.D"), "ssm_d");
        Ok(())
    }

    pub fn new(config: &GgufConfig) -> Result<Self> {
        let (ctx, width, inner) =
            (config.context(), config.width()?, config.count("ssm.inner_size")?);
        let (heads, groups) =
            (config.count("ssm.time_step_rank")?, config.count("ssm.group_count")?);
        if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
            let why = "does not divide ssm.inner_size, or is no multiple of ssm.group_count";
            return Err(config.invalid("ssm.time_step_rank", why));
        }
        if ["ssm_in.bias", "ssm_out.bias"].iter().any(|bias| config.has(bias))
            || !config.has("ssm_conv1d.bias")
        {
            config.caveat("llama.cpp takes a bias in Mamba-2's convolution, and in nothing else");
        }
        let (state_size, kernel) =
            (config.count("ssm.state_size")?, config.count("ssm.conv_kernel")?);
        let channels = inner + 2 * groups * state_size;
        let limits =
            [config.positive(MIN_STEP)?.unwrap_or(0.0), config.positive(MAX_STEP)?.unwrap_or(0.0)];
        let before_softplus = |step: f32| step + (-(-step).exp_m1()).ln();
        Ok(Self {
            ssm_in: config.linear("ssm_in", width, inner + channels + heads),
            ssm_conv1d: CausalConv1d::new(ctx, channels, kernel)
                .bias(config.has("ssm_conv1d.bias")),
            dt_bias: ctx.zeros(heads),
            ssm_a: ctx.zeros((heads, 1)),
            ssm_d: ctx.ones((heads, 1)),
            norm: ctx.ones((groups, inner / groups)),
            ssm_out: config.linear("ssm_out", inner, width),
            activation: config.get(ACTIVATION)?.unwrap_or(Activation::Silu),
            step_limits: (limits != [0.0, f32::MAX]).then(|| limits.map(before_softplus)),
            state_size,
            eps: config.eps()?,
        })
    }
}

impl Layer for Mixer {
    fn forward(&self, x: &Tensor, _: &Tensor, cache: &mut LayerCache) -> Tensor {
        let (heads, [groups, group_width]) = (self.ssm_a.size(0), self.norm.dims());
        let (inner, states) = (groups * group_width, groups * self.state_size);
        let parts = self.ssm_in.forward(x).split_with_sizes([inner, inner + 2 * states, heads], -1);
        let (gate, mut dt) = (&parts[0], &parts[2] + &self.dt_bias);
        if let Some([min, max]) = self.step_limits {
            dt = dt.clamp(min, max);
        }
        let mixed = self.activation.forward(&self.ssm_conv1d.forward(&parts[1], cache, 0));
        let mixed = mixed.split_with_sizes([inner, states, states], -1);
        let x = mixed[0].unflatten(-1, (heads, -1));
        let [b, c] = [&mixed[1], &mixed[2]].map(|part| part.unflatten(-1, (groups, -1)));

        let zeros = || x.context().zeros((x.size(0), heads, inner / heads, self.state_size));
        let before = cache.state(1).unwrap_or_else(zeros);
        let (y, after) = x.selective_scan(&dt, &self.ssm_a.squeeze(1), &b, &c, &before);
        cache.set_state(1, after);

        let y = ((y + x * &self.ssm_d).flatten(2, 3) * gate.silu()).unflatten(-1, (groups, -1));
        self.ssm_out.forward(&(y.rms_norm(group_width, None, self.eps) * &self.norm).flatten(2, 3))
    }
}
