//! MLPs, and mixtures of them.

use super::keyed::Keyed;
use crate::model::loading::GgufConfig;
use crate::nn::{Activation, Experts, Forward, Linear, Module, Router, SparseMoe};
use crate::{Result, Tensor};

/// `ffn_down(activation(ffn_gate(x)) * ffn_up(x))`.
#[derive(Module)]
#[must_use]
pub struct Mlp {
    #[module(flatten)]
    gate: Option<Keyed<Linear>>,
    #[module(flatten)]
    up: Keyed<Linear>,
    #[module(flatten)]
    down: Keyed<Linear>,
    activation: Activation,
}

impl Mlp {
    /// The MLP of block `layer`, as wide as `feed_forward_length`.
    pub fn new(config: &GgufConfig, layer: usize) -> Result<Self> {
        Self::with_suffix(config, "", dense_width(config, layer)?)
    }

    /// The expert that every token goes through, under the keys that end in `_shexp`, if the
    /// checkpoint has one.
    pub fn shared(config: &GgufConfig, layer: usize) -> Result<Option<Self>> {
        const COUNT: &str = "expert_shared_count";
        let count = config.optional_count(COUNT)?;
        if !config.has("ffn_up_shexp.weight") {
            let absent = |count| config.invalid(COUNT, format!("is {count}, but none is stored"));
            return count.map(absent).map_or(Ok(None), Err);
        }
        let hidden = match (config.optional_count("expert_shared_feed_forward_length")?, count) {
            (Some(hidden), _) => hidden,
            (None, Some(count)) => count * expert_width(config, layer)?,
            (None, None) => dense_width(config, layer)?,
        };
        config.check_elements(COUNT, &[hidden, config.width()?])?;
        Self::with_suffix(config, "_shexp", hidden).map(Some)
    }

    fn with_suffix(config: &GgufConfig, suffix: &str, hidden: usize) -> Result<Self> {
        let width = config.width()?;
        let linear = |name, inputs, outputs| {
            let key = format!("{name}{suffix}");
            Keyed::new(&key, config.linear(&key, inputs, outputs))
        };
        Ok(Self {
            gate: Some(linear("ffn_gate", width, hidden)),
            up: linear("ffn_up", width, hidden),
            down: linear("ffn_down", hidden, width),
            activation: config.activation()?,
        })
    }

    /// Makes it `ffn_down(activation(ffn_up(x)))`.
    pub fn without_gate(self) -> Self {
        Self { gate: None, ..self }
    }
}

impl Forward for Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.down.forward(&match &self.gate {
            Some(gate) => self.activation.forward(&gate.forward(x)) * self.up.forward(x),
            None => self.activation.forward(&self.up.forward(x)),
        })
    }
}

/// # Feed-forward parts
impl GgufConfig {
    /// The [`Mlp`] of block `layer`, or its [`moe`](Self::moe) if it [`has_experts`](Self::has_experts).
    pub fn feed_forward(&self, layer: usize) -> Result<Box<dyn Forward>> {
        Ok(match self.has_experts(layer)? {
            true => Box::new(self.moe(layer)?),
            false => Box::new(Mlp::new(self, layer)?),
        })
    }

    /// Whether the model has experts, and block `layer` has no dense MLP in their place.
    pub fn has_experts(&self, layer: usize) -> Result<bool> {
        // A model whose layers are all of one kind has no use for the other's keys.
        self.ignore(&["feed_forward_length"]);
        self.ignore(&["expert_gating_func", "expert_shared_count", "expert_weights_scale"]);
        if self.optional_count("expert_count")?.is_none() {
            return Ok(false);
        }
        let is_dense = self.has(&format!("blk.{layer}.ffn_up.weight"));
        if is_dense != (layer < self.optional_count("leading_dense_block_count")?.unwrap_or(0)) {
            let name = self.name();
            self.caveat(format!("llama.cpp will refuse this mix of MLPs and experts in {name}"));
        }
        Ok(!is_dense)
    }

    /// The [`router`](Self::router), the [`experts`](Self::experts) and any shared expert.
    pub fn moe(&self, layer: usize) -> Result<SparseMoe> {
        let mut moe = SparseMoe::new(self.router(layer)?, self.experts(layer, self.width()?)?);
        moe.shared = Mlp::shared(self, layer)?.map(|mlp| Box::new(mlp) as _);
        Ok(moe)
    }

    /// The router of block `layer`, by the keys that start with `expert_`.
    pub fn router(&self, layer: usize) -> Result<Router> {
        const USED: &str = "expert_used_count";
        const GATING: &str = "expert_gating_func";
        let (count, used) =
            (self.count("expert_count")?, self.layer_count(USED, layer)?.unwrap_or(0));
        if !(1..=count).contains(&used) {
            return Err(self.invalid(USED, format!("is {used}, not from 1 to {count}")));
        }
        let mut router = Router::new(self.context(), self.width()?, count, used)
            .bias(self.has("ffn_gate_inp.bias"))
            .selection_bias(self.has("exp_probs_b.bias"))
            .normalize(self.get("expert_weights_norm")?.unwrap_or(true));
        match self.get::<u32>(GATING)? {
            None | Some(0 | 1) => {}
            Some(2) => router = router.sigmoid(),
            Some(other) => return Err(self.invalid(GATING, format!("is {other}, not 1 or 2"))),
        }
        if let Some(scale) = self.positive("expert_weights_scale")? {
            router = router.scale(scale);
        }
        if let Some(groups @ 2..) = self.optional_count("expert_group_count")? {
            let (kept, size) = (self.count("expert_group_used_count")?, count / groups);
            if size < 2 || size * groups != count || kept > groups || kept * size < used {
                let why = format!("and its used count do not suit {used} of {count} experts");
                return Err(self.invalid("expert_group_count", why));
            }
            router = router.groups(groups, kept);
        }
        Ok(router)
    }

    /// The gated experts of block `layer`, on inputs of `width`.
    pub fn experts(&self, layer: usize, width: usize) -> Result<Experts> {
        let (count, hidden) = (self.count("expert_count")?, expert_width(self, layer)?);
        self.check_elements("expert_count", &[count, hidden, width])?;
        let experts = Experts::new(self.context(), width, hidden, count);
        Ok(experts.activation(self.activation()?).bias(self.has("ffn_down_exps.bias")))
    }
}

fn dense_width(config: &GgufConfig, layer: usize) -> Result<usize> {
    const KEY: &str = "feed_forward_length";
    config.layer_count(KEY, layer)?.ok_or_else(|| config.invalid(KEY, "is missing or 0"))
}

fn expert_width(config: &GgufConfig, layer: usize) -> Result<usize> {
    let own = config.layer_count("expert_feed_forward_length", layer)?;
    own.map_or_else(|| dense_width(config, layer), Ok)
}
