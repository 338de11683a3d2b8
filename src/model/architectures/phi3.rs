//! Phi-3: fused projections, and other RoPE frequencies once a sequence is long.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{
    Activation, Embedding, Forward, KvCache, LayerCache, Linear, Module, RMSNorm,
};
use ggml_torch::{AttentionOptions, Pairing, Result, RopeConfig, Tensor};
use serde_json::json;

pub struct Phi3;

impl Architecture for Phi3 {
    fn names(&self) -> &[&str] {
        &["phi3"]
    }

    fn model_types(&self) -> &[&str] {
        &["phi3"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.assume(json!({
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        }));
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        hf.describe_windows(out, vec![true; hf.layers()?])?;
        hf.describe_rope(out, hf.rotary_dims()?)
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.layer("mlp.gate_up_proj", "ffn_up");
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let (short, short_length, long) = match Rope::short_and_long(config)? {
            Some((short, length, long)) => (short, Some(length), long),
            None => (Rope::new(config)?, None, Rope::new(config)?),
        };
        let (layers, width) = (config.layers()?, config.width()?);
        let token_embd = config.token_table(width)?;
        Ok(Box::new(Phi3Model {
            blk: (0..layers).map(|layer| Phi3Block::new(config, layer)).collect::<Result<_>>()?,
            output_norm: config.rms_norm(width)?,
            output: config.head(&token_embd),
            token_embd,
            short_rope: short.paired(Pairing::Halves),
            long_rope: long.paired(Pairing::Halves),
            short_length,
            context_length: config.count("context_length")?,
        }))
    }
}

#[derive(Module)]
struct Phi3Model {
    token_embd: Embedding,
    blk: Vec<Phi3Block>,
    output_norm: RMSNorm,
    output: Linear,
    short_rope: RopeConfig,
    long_rope: RopeConfig,
    short_length: Option<usize>,
    context_length: usize,
}

impl Phi3Model {
    fn run(&self, mut x: Tensor, at: &Tensor, rope: &RopeConfig, cache: &mut KvCache) -> Tensor {
        for (layer, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, at, rope, cache.layer(layer));
        }
        x
    }
}

impl CausalLm for Phi3Model {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.run(self.token_embd.forward(tokens), positions, &self.short_rope, cache)
    }

    fn forward_long(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.run(self.token_embd.forward(tokens), positions, &self.long_rope, cache)
    }

    fn input_embeddings(&self, tokens: &Tensor) -> Option<Tensor> {
        Some(self.token_embd.forward(tokens))
    }

    fn forward_embeddings(
        &self,
        embeddings: &Tensor,
        _: &Tensor,
        positions: &Tensor,
        cache: &mut KvCache,
    ) -> Option<Tensor> {
        Some(self.run(embeddings.clone(), positions, &self.short_rope, cache))
    }

    fn forward_embeddings_long(
        &self,
        embeddings: &Tensor,
        _: &Tensor,
        positions: &Tensor,
        cache: &mut KvCache,
    ) -> Option<Tensor> {
        Some(self.run(embeddings.clone(), positions, &self.long_rope, cache))
    }

    fn short_length(&self) -> Option<usize> {
        self.short_length
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        self.output.forward(&self.output_norm.forward(hidden))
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

#[derive(Module)]
struct Phi3Block {
    attn_norm: RMSNorm,
    attn_qkv: Linear,
    attn_output: Linear,
    ffn_norm: RMSNorm,
    /// The gate, then the values that it scales.
    ffn_up: Linear,
    ffn_down: Linear,
    activation: Activation,
    heads: usize,
    kv_heads: usize,
    options: AttentionOptions,
}

impl Phi3Block {
    fn new(config: &GgufConfig, layer: usize) -> Result<Self> {
        let (width, hidden) = (config.width()?, config.count("feed_forward_length")?);
        let ((heads, kv_heads), head_dim) = (config.heads(layer)?, config.head_dim()?);
        Ok(Self {
            attn_norm: config.rms_norm(width)?,
            attn_qkv: config.linear("attn_qkv", width, (heads + 2 * kv_heads) * head_dim),
            attn_output: config.linear("attn_output", heads * head_dim, width),
            ffn_norm: config.rms_norm(width)?,
            ffn_up: config.linear("ffn_up", width, 2 * hidden),
            ffn_down: config.linear("ffn_down", hidden, width),
            activation: config.activation()?,
            heads,
            kv_heads,
            options: config.attention_options(layer)?,
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        at: &Tensor,
        rope: &RopeConfig,
        cache: &mut LayerCache,
    ) -> Tensor {
        let ([b, t, _], Self { heads, kv_heads, .. }) = (x.dims(), self);
        let qkv = self.attn_qkv.forward(&self.attn_norm.forward(x));
        let qkv = qkv.reshape((b, t, heads + 2 * kv_heads, -1)).transpose(1, 2);
        let qkv = qkv.split_with_sizes([*heads, *kv_heads, *kv_heads], 1);
        let (q, k) = (qkv[0].rope(at, rope), qkv[1].rope(at, rope));
        let mixed = cache.attend_with(&q, &k, &qkv[2], &self.options);
        let x = x + self.attn_output.forward(&mixed.transpose(1, 2).reshape((b, t, -1)));

        let gate_up = self.ffn_up.forward(&self.ffn_norm.forward(&x)).chunk(2, -1);
        x + self.ffn_down.forward(&(self.activation.forward(&gate_up[0]) * &gate_up[1]))
    }
}
