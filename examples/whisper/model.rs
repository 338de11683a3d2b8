//! transformers' `WhisperForConditionalGeneration`.

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::CausalLm;
use ggml_torch::nn::{
    Activation, Conv1d, Embedding, Forward, KvCache, LayerCache, LayerNorm, Linear, Module,
    MultiheadAttention,
};
use ggml_torch::{AttentionOptions, Context, Result, Tensor};

#[derive(serde::Deserialize)]
pub struct Config {
    vocab_size: usize,
    pub num_mel_bins: usize,
    d_model: usize,
    activation_function: Activation,
    encoder_layers: usize,
    encoder_attention_heads: usize,
    encoder_ffn_dim: usize,
    decoder_layers: usize,
    decoder_attention_heads: usize,
    decoder_ffn_dim: usize,
    max_source_positions: usize,
    max_target_positions: usize,
}

#[derive(Module)]
struct Mlp {
    final_layer_norm: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    activation: Activation,
}

impl Mlp {
    fn new(ctx: &Context, config: &Config, hidden: usize) -> Self {
        Self {
            final_layer_norm: LayerNorm::new(ctx, config.d_model),
            fc1: Linear::new(ctx, config.d_model, hidden),
            fc2: Linear::new(ctx, hidden, config.d_model),
            activation: config.activation_function,
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let hidden = self.fc1.forward(&self.final_layer_norm.forward(x));
        x + self.fc2.forward(&self.activation.forward(&hidden))
    }
}

fn attention(ctx: &Context, width: usize, heads: usize) -> MultiheadAttention {
    let mut attention = MultiheadAttention::new(ctx, width, heads);
    attention.k_proj.bias = None;
    attention
}

#[derive(Module)]
struct EncoderLayer {
    self_attn_layer_norm: LayerNorm,
    self_attn: MultiheadAttention,
    #[module(flatten)]
    mlp: Mlp,
}

impl Forward for EncoderLayer {
    fn forward(&self, x: &Tensor) -> Tensor {
        let h = self.self_attn_layer_norm.forward(x);
        self.mlp.forward(&(x + self.self_attn.forward(&h, &h, &h, &AttentionOptions::new())))
    }
}

#[derive(Module)]
pub struct Encoder {
    conv1: Conv1d,
    conv2: Conv1d,
    embed_positions: Embedding,
    layers: Vec<EncoderLayer>,
    layer_norm: LayerNorm,
}

impl Encoder {
    fn new(ctx: &Context, config: &Config) -> Self {
        let width = config.d_model;
        let layer = |_| EncoderLayer {
            self_attn_layer_norm: LayerNorm::new(ctx, width),
            self_attn: attention(ctx, width, config.encoder_attention_heads),
            mlp: Mlp::new(ctx, config, config.encoder_ffn_dim),
        };
        Self {
            conv1: Conv1d::new(ctx, config.num_mel_bins, width, 3).padding(1),
            conv2: Conv1d::new(ctx, width, width, 3).padding(1).stride(2),
            embed_positions: Embedding::new(ctx, config.max_source_positions, width),
            layers: (0..config.encoder_layers).map(layer).collect(),
            layer_norm: LayerNorm::new(ctx, width),
        }
    }
}

impl Forward for Encoder {
    /// From log-mel features `[batch, mel_bins, 3000]` to `[batch, 1500, width]`.
    fn forward(&self, features: &Tensor) -> Tensor {
        let x = self.conv2.forward(&self.conv1.forward(features).gelu()).gelu();
        let x = x.transpose(1, 2) + &self.embed_positions.weight;
        self.layer_norm.forward(&self.layers.iter().fold(x, |x, layer| layer.forward(&x)))
    }
}

#[derive(Module)]
struct DecoderLayer {
    self_attn_layer_norm: LayerNorm,
    self_attn: MultiheadAttention,
    encoder_attn_layer_norm: LayerNorm,
    encoder_attn: MultiheadAttention,
    #[module(flatten)]
    mlp: Mlp,
}

impl DecoderLayer {
    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let (h, options) = (self.self_attn_layer_norm.forward(x), AttentionOptions::new());
        let x = x + self.self_attn.forward_cached(&h, positions, cache, &options);
        let h = self.encoder_attn_layer_norm.forward(&x);
        self.mlp.forward(&(x + self.encoder_attn.forward_cross(&h, positions, cache, &options)))
    }
}

#[derive(Module)]
struct Decoder {
    embed_tokens: Embedding,
    embed_positions: Embedding,
    layers: Vec<DecoderLayer>,
    layer_norm: LayerNorm,
}

impl Decoder {
    fn new(ctx: &Context, config: &Config) -> Self {
        let (width, heads) = (config.d_model, config.decoder_attention_heads);
        let layer = |_| DecoderLayer {
            self_attn_layer_norm: LayerNorm::new(ctx, width),
            self_attn: attention(ctx, width, heads),
            encoder_attn_layer_norm: LayerNorm::new(ctx, width),
            encoder_attn: attention(ctx, width, heads),
            mlp: Mlp::new(ctx, config, config.decoder_ffn_dim),
        };
        Self {
            embed_tokens: Embedding::new(ctx, config.vocab_size, width),
            embed_positions: Embedding::new(ctx, config.max_target_positions, width),
            layers: (0..config.decoder_layers).map(layer).collect(),
            layer_norm: LayerNorm::new(ctx, width),
        }
    }
}

#[derive(Module)]
pub struct Whisper {
    #[module(rename = "model.encoder")]
    pub encoder: Encoder,
    #[module(rename = "model.decoder")]
    decoder: Decoder,
    proj_out: Linear,
}

impl Whisper {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let (encoder, decoder) = (Encoder::new(ctx, config), Decoder::new(ctx, config));
        let mut proj_out = Linear::new(ctx, config.d_model, config.vocab_size).bias(false);
        proj_out.weight = decoder.embed_tokens.weight.clone();
        Self { encoder, decoder, proj_out }
    }

    pub fn from_pretrained(ctx: &Context, checkpoint: &Checkpoint) -> Result<Self> {
        let mut model = Self::new(ctx, &checkpoint.config()?);
        model.load_state_dict(&checkpoint.state_dict(ctx)?)?;
        Ok(model)
    }
}

impl CausalLm for Whisper {
    fn encode(&self, features: &Tensor, cache: &mut KvCache) {
        let encoded = self.encoder.forward(features);
        for (index, layer) in self.decoder.layers.iter().enumerate() {
            layer.encoder_attn.set_cross(&encoded, cache.layer(index));
        }
    }

    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let Decoder { embed_tokens, embed_positions, layers, layer_norm } = &self.decoder;
        let mut x = embed_tokens.forward(tokens) + embed_positions.forward(positions);
        for (index, layer) in layers.iter().enumerate() {
            x = layer.forward(&x, positions, cache.layer(index));
        }
        layer_norm.forward(&x)
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        self.proj_out.forward(hidden)
    }

    fn vocab_size(&self) -> usize {
        self.proj_out.weight.size(0)
    }

    fn context_length(&self) -> usize {
        self.decoder.embed_positions.weight.size(0)
    }

    fn max_length(&self) -> Option<usize> {
        Some(self.context_length())
    }
}
