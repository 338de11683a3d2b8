//! Gemma 4's text model. Full layers have wider heads than sliding ones. The edge models add an
//! embedding for each layer and reuse earlier layers' keys; the MoE adds experts beside each MLP.

use std::collections::HashMap;

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{Activation, Embedding, Forward, KvCache, Linear, Module, RMSNorm, SparseMoe};
use ggml_torch::{AttentionOptions, Pairing, Result, RopeConfig, Tensor};
use serde::Deserialize;
use serde_json::json;

use super::gemma2;

const PER_LAYER_WIDTH: &str = "embedding_length_per_layer_input";
const SHARING_LAYERS: &str = "attention.shared_kv_layers";

pub struct Gemma4;

#[derive(Deserialize)]
struct Config {
    intermediate_size: usize,
    head_dim: usize,
    num_key_value_heads: usize,
    global_head_dim: usize,
    num_global_key_value_heads: Option<usize>,
    /// transformers 5 states the last two in this way.
    per_layer_config: Option<HashMap<usize, Heads>>,
    hidden_size_per_layer_input: usize,
    num_kv_shared_layers: usize,
    attention_k_eq_v: bool,
    use_double_wide_mlp: bool,
    enable_moe_block: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

impl Config {
    /// The size of a layer's heads, and the number of its key heads.
    fn heads(&self, layer: usize, slides: bool) -> (usize, usize) {
        let own = match &self.per_layer_config {
            Some(layers) => layers.get(&layer).copied().unwrap_or_default(),
            None if slides => Heads::default(),
            None => Heads {
                head_dim: Some(self.global_head_dim),
                num_key_value_heads: self
                    .num_global_key_value_heads
                    .filter(|_| self.attention_k_eq_v),
            },
        };
        let kv_heads = own.num_key_value_heads.unwrap_or(self.num_key_value_heads);
        (own.head_dim.unwrap_or(self.head_dim), kv_heads)
    }
}

impl Architecture for Gemma4 {
    fn names(&self) -> &[&str] {
        &["gemma4"]
    }

    fn model_types(&self) -> &[&str] {
        &["gemma4_text", "gemma4"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.rename(&[("top_k_experts", "num_experts_per_tok")]);
        hf.rename(&[("expert_intermediate_size", "moe_intermediate_size")]);
        hf.assume(json!({
            "num_hidden_layers": 30, "max_position_embeddings": 131_072, "sliding_window": 512,
            "global_head_dim": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0,
            "attention_k_eq_v": false, "use_double_wide_mlp": false, "enable_moe_block": false,
            "rope_local_base_freq": 1e4,
            "rope_parameters": {
                "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
            },
        }));
        gemma2::describe(hf, out, 6)?;
        let (config, layers): (Config, _) = (hf.parse()?, hf.layers()?);
        let mut slides = hf.layers_of_type("sliding_attention", |layer| (layer + 1) % 6 != 0)?;
        slides[layers - 1] = false;

        let heads = Vec::from_iter((0..layers).map(|layer| config.heads(layer, slides[layer])));
        let full_dim = heads[layers - 1].0;
        let usual_dim = |slides| if slides { config.head_dim } else { full_dim };
        if heads.iter().zip(&slides).any(|(heads, &slides)| heads.0 != usual_dim(slides)) {
            return Err(hf.invalid("per_layer_config gives layers of one kind different heads"));
        }
        out.set("attention.sliding_window_pattern", slides);
        out.set_counts("attention.head_count_kv", heads.iter().map(|heads| heads.1));
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            out.set_count(key, full_dim);
            out.set_count(&format!("{key}_swa"), config.head_dim);
        }
        hf.set("head_dim", full_dim);
        hf.describe_layer_ropes(out)?;

        let first_sharing = layers.saturating_sub(config.num_kv_shared_layers);
        let is_wide = |layer| config.use_double_wide_mlp && layer >= first_sharing;
        let hidden =
            |layer| config.intermediate_size.saturating_mul(1 + usize::from(is_wide(layer)));
        out.set_counts("feed_forward_length", (0..layers).map(hidden));
        out.set_count(SHARING_LAYERS, config.num_kv_shared_layers);
        out.set_count(PER_LAYER_WIDTH, config.hidden_size_per_layer_input);
        out.assume("final_logit_softcapping", 0.0_f32);
        if config.enable_moe_block { hf.describe_experts(out) } else { Ok(()) }
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        if !config.has("rope_freqs.weight") {
            config.caveat("llama.cpp will refuse Gemma 4 without proportional RoPE");
        }
        config.llama_cpp_follows(&["rope_freqs.weight"]);
        config.assume("final_logit_softcapping", 30.0_f32);
        gemma2::defaults(config, 6);
        if let Some(sharing) = config.optional_count(SHARING_LAYERS)? {
            let last = config.layers()?.saturating_sub(sharing + 1);
            if last == 0 || config.window(last)?.is_some() || config.window(last - 1)?.is_none() {
                config.caveat("llama.cpp shares only the keys of a sliding, then a full layer");
            }
        }
        Ok(())
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layers(&gemma2::NORMS);
        map.layers(&[
            ("embed_tokens_per_layer", "per_layer_token_embd"),
            ("per_layer_model_projection", "per_layer_model_proj"),
            ("per_layer_projection_norm", "per_layer_proj_norm"),
            ("per_layer_input_gate", "inp_gate"),
            ("per_layer_projection", "proj"),
            ("post_per_layer_input_norm", "post_norm"),
            ("layer_scalar", "layer_output_scale"),
            ("router.proj", "ffn_gate_inp"),
            ("experts.gate_up_proj", "ffn_gate_up_exps"),
            ("experts.down_proj", "ffn_down_exps"),
            ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
            ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
            ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
        ]);
        map.parameter("router.scale", "ffn_gate_inp.scale");
        map.parameter("router.per_expert_scale", "ffn_down_exps.scale");
        // Published files hold projections that the sharing layers never use.
        for layer in first_sharing_layer(config)?..config.layers()? {
            map.ignore(&format!("blk.{layer}.attn_k*"));
            map.ignore(&format!("blk.{layer}.attn_v"));
        }
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let (layers, width) = (config.layers()?, config.width()?);
        let sliding_dim = config.count("attention.key_length_swa")?;
        config.ignore(&["attention.value_length_swa"]);
        let sliding = (sliding_dim, Rope::sliding(config, sliding_dim)?.paired(Pairing::Halves));
        let full = (config.head_dim()?, Rope::new(config)?.paired(Pairing::Halves));
        let block = |layer| {
            let heads = if config.window(layer)?.is_some() { &sliding } else { &full };
            GemmaBlock::new(config, layer, SelfAttention::new(config, layer, heads.0, &heads.1)?)
        };
        let per_layer = config.optional_count(PER_LAYER_WIDTH)?.map(|each| -> Result<_> {
            let mut table = config.token_table(layers * each)?;
            // `vocab_size_per_layer_input` may be larger than the vocabulary.
            if let Some(&[rows, _]) = config.tensor_sizes("per_layer_token_embd.weight").as_deref()
                && (table.weight.size(0) + 1..=2 * table.weight.size(0)).contains(&rows)
            {
                table = Embedding::new(config.context(), rows, layers * each);
            }
            Ok(PerLayerEmbedding {
                per_layer_token_embd: table,
                per_layer_model_proj: config.linear("per_layer_model_proj", width, layers * each),
                per_layer_proj_norm: config.rms_norm(each)?,
            })
        });
        let token_embd = config.token_table(width)?;
        Ok(Box::new(TextModel {
            per_layer: per_layer.transpose()?,
            blk: (0..layers).map(block).collect::<Result<_>>()?,
            output_norm: config.rms_norm(width)?,
            output: config.head(&token_embd),
            token_embd,
            logit_cap: config.positive("final_logit_softcapping")?,
            context_length: config.count("context_length")?,
        }))
    }
}

fn first_sharing_layer(config: &GgufConfig) -> Result<usize> {
    Ok(config.layers()?.saturating_sub(config.optional_count(SHARING_LAYERS)?.unwrap_or(0)))
}

#[derive(Module)]
struct TextModel {
    token_embd: Embedding,
    #[module(flatten)]
    per_layer: Option<PerLayerEmbedding>,
    blk: Vec<GemmaBlock>,
    output_norm: RMSNorm,
    output: Linear,
    logit_cap: Option<f32>,
    context_length: usize,
}

impl TextModel {
    fn embed(&self, tokens: &Tensor) -> Tensor {
        scaled_by_width(self.token_embd.forward(tokens), 0.5)
    }

    fn run(
        &self,
        mut x: Tensor,
        tokens: &Tensor,
        positions: &Tensor,
        cache: &mut KvCache,
    ) -> Tensor {
        let inputs = self.per_layer.as_ref().map(|embedding| embedding.forward(tokens, &x));
        for (layer, block) in self.blk.iter().enumerate() {
            let input = inputs.as_ref().map(|inputs| inputs.select(2, layer));
            x = block.forward(&x, input, positions, cache);
        }
        x
    }
}

impl CausalLm for TextModel {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.run(self.embed(tokens), tokens, positions, cache)
    }

    fn input_embeddings(&self, tokens: &Tensor) -> Option<Tensor> {
        Some(self.embed(tokens))
    }

    fn forward_embeddings(
        &self,
        embeddings: &Tensor,
        tokens: &Tensor,
        positions: &Tensor,
        cache: &mut KvCache,
    ) -> Option<Tensor> {
        Some(self.run(embeddings.clone(), tokens, positions, cache))
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        let logits = self.output.forward(&self.output_norm.forward(hidden));
        self.logit_cap.map(|cap| (&logits / cap).tanh() * cap).unwrap_or(logits)
    }

    fn last_hidden_state(&self, hidden: &Tensor) -> Tensor {
        self.output_norm.forward(hidden)
    }

    fn vocab_size(&self) -> usize {
        self.token_embd.weight.size(0)
    }

    fn context_length(&self) -> usize {
        self.context_length
    }
}

/// `x` times its width to the power of `exponent`.
fn scaled_by_width(x: Tensor, exponent: f32) -> Tensor {
    &x * (x.size(-1) as f32).powf(exponent)
}

#[derive(Module)]
struct PerLayerEmbedding {
    per_layer_token_embd: Embedding,
    per_layer_model_proj: Linear,
    per_layer_proj_norm: RMSNorm,
}

impl PerLayerEmbedding {
    /// `[batch, tokens, layers, width]`.
    fn forward(&self, tokens: &Tensor, x: &Tensor) -> Tensor {
        let by_layer =
            |all: Tensor| all.unflatten(-1, (-1, self.per_layer_proj_norm.weight.numel()));
        let own = scaled_by_width(by_layer(self.per_layer_token_embd.forward(tokens)), 0.5);
        let projected = by_layer(self.per_layer_model_proj.forward(x) / (x.size(-1) as f32).sqrt());
        (self.per_layer_proj_norm.forward(&projected) + own) * 0.5_f32.sqrt()
    }
}

#[derive(Module)]
struct GemmaBlock {
    attn_norm: RMSNorm,
    #[module(flatten)]
    attention: SelfAttention,
    post_attention_norm: RMSNorm,
    ffn_norm: RMSNorm,
    #[module(flatten)]
    mlp: Mlp,
    #[module(flatten)]
    moe: Option<Moe>,
    post_ffw_norm: RMSNorm,
    #[module(flatten)]
    input_gate: Option<InputGate>,
    #[module(buffer, rename = "layer_output_scale.weight")]
    output_scale: Option<Tensor>,
}

/// Lets the hidden state choose from the layer's own embedding.
#[derive(Module)]
struct InputGate {
    inp_gate: Linear,
    proj: Linear,
    post_norm: RMSNorm,
    activation: Activation,
}

impl GemmaBlock {
    fn new(config: &GgufConfig, layer: usize, attention: SelfAttention) -> Result<Self> {
        let (ctx, width) = (config.context(), config.width()?);
        let norm = || config.rms_norm(width);
        let moe = config.optional_count("expert_count")?.map(|_| -> Result<_> {
            Ok(Moe {
                experts: config.moe(layer)?,
                router_scale: ctx.ones(width),
                pre_ffw_norm_2: norm()?,
                post_ffw_norm_1: norm()?,
                post_ffw_norm_2: norm()?,
                eps: config.eps()?,
            })
        });
        let input_gate = config.optional_count(PER_LAYER_WIDTH)?.map(|each| -> Result<_> {
            Ok(InputGate {
                inp_gate: config.linear("inp_gate", width, each),
                proj: config.linear("proj", each, width),
                post_norm: norm()?,
                activation: config.activation()?,
            })
        });
        Ok(Self {
            attn_norm: norm()?,
            attention,
            post_attention_norm: norm()?,
            ffn_norm: norm()?,
            mlp: Mlp::new(config, layer)?,
            moe: moe.transpose()?,
            post_ffw_norm: norm()?,
            input_gate: input_gate.transpose()?,
            output_scale: config.has("layer_output_scale.weight").then(|| ctx.ones(1)),
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        input: Option<Tensor>,
        at: &Tensor,
        cache: &mut KvCache,
    ) -> Tensor {
        let mixed = self.attention.forward(&self.attn_norm.forward(x), at, cache);
        let mut x = x + self.post_attention_norm.forward(&mixed);
        let mut y = self.mlp.forward(&self.ffn_norm.forward(&x));
        if let Some(moe) = &self.moe {
            y = moe.post_ffw_norm_1.forward(&y) + moe.forward(&x);
        }
        x += self.post_ffw_norm.forward(&y);
        if let (Some(gate), Some(input)) = (&self.input_gate, input) {
            let chosen = gate.activation.forward(&gate.inp_gate.forward(&x)) * input;
            x += gate.post_norm.forward(&gate.proj.forward(&chosen));
        }
        self.output_scale.as_ref().map(|scale| &x * scale).unwrap_or(x)
    }
}

#[derive(Module)]
struct Moe {
    #[module(flatten)]
    experts: SparseMoe,
    #[module(rename = "ffn_gate_inp.scale")]
    router_scale: Tensor,
    pre_ffw_norm_2: RMSNorm,
    post_ffw_norm_1: RMSNorm,
    post_ffw_norm_2: RMSNorm,
    eps: f32,
}

impl Forward for Moe {
    fn forward(&self, x: &Tensor) -> Tensor {
        let routed = x.rms_norm(x.size(-1), Some(&self.router_scale), self.eps);
        let route = self.experts.router.forward(&scaled_by_width(routed, -0.5));
        let y = self.experts.experts.forward(&self.pre_ffw_norm_2.forward(x), &route);
        self.post_ffw_norm_2.forward(&y)
    }
}

#[derive(Module)]
struct SelfAttention {
    attn_q: Linear,
    attn_q_norm: RMSNorm,
    #[module(flatten)]
    own_keys: Option<KeyProjection>,
    attn_output: Linear,
    /// The layer whose keys and values it attends to.
    source: usize,
    rope: RopeConfig,
    options: AttentionOptions,
}

#[derive(Module)]
struct KeyProjection {
    attn_k: Linear,
    attn_k_norm: RMSNorm,
    /// Without it, the values come from the keys' projection.
    attn_v: Option<Linear>,
    eps: f32,
}

impl SelfAttention {
    fn new(config: &GgufConfig, layer: usize, head_dim: usize, rope: &RopeConfig) -> Result<Self> {
        let (width, (heads, kv_heads)) = (config.width()?, config.heads(layer)?);
        let (window, owners) = (config.window(layer)?, first_sharing_layer(config)?.min(layer + 1));
        let source = (0..owners).rfind(|&owner| config.window(owner).ok() == Some(window));
        let source = source.filter(|&source| config.heads(source).ok() == Some((heads, kv_heads)));
        let lacks = || config.invalid(SHARING_LAYERS, format!("leaves layer {layer} no keys"));
        let has_values = window.is_some() || config.has(&format!("blk.{layer}.attn_v.weight"));
        let has_values = has_values || config.has(&format!("blk.{layer}.attn_qkv.weight"));
        let keys = KeyProjection {
            attn_k: config.linear("attn_k", width, kv_heads * head_dim),
            attn_k_norm: config.rms_norm(head_dim)?,
            attn_v: has_values.then(|| config.linear("attn_v", width, kv_heads * head_dim)),
            eps: config.eps()?,
        };
        Ok(Self {
            attn_q: config.linear("attn_q", width, heads * head_dim),
            attn_q_norm: config.rms_norm(head_dim)?,
            own_keys: (source == Some(layer)).then_some(keys),
            attn_output: config.linear("attn_output", heads * head_dim, width),
            source: source.ok_or_else(lacks)?,
            rope: rope.clone(),
            options: config.attention_options(layer)?.scale(1.0),
        })
    }

    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let (head_dim, cache) = (self.attn_q_norm.weight.numel(), cache.layer(self.source));
        let heads = |projection: &Linear| projection.forward(x).unflatten(-1, (-1, head_dim));
        let turned = |x: Tensor| x.transpose(1, 2).rope(positions, &self.rope);
        let q = turned(self.attn_q_norm.forward(&heads(&self.attn_q)));
        let mixed = match &self.own_keys {
            Some(own) => {
                let k = heads(&own.attn_k);
                let v = own.attn_v.as_ref().map_or(k.clone(), heads);
                let v = v.rms_norm(head_dim, None, own.eps).transpose(1, 2);
                cache.attend_with(&q, &turned(own.attn_k_norm.forward(&k)), &v, &self.options)
            }
            None => cache.attend_shared(&q, &self.options),
        };
        self.attn_output.forward(&mixed.transpose(1, 2).flatten(2, 3))
    }
}
