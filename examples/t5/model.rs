//! transformers' `T5ForConditionalGeneration`.

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{CausalLm, Model};
use ggml_torch::nn::Activation::{GeluTanh, Relu};
use ggml_torch::nn::{
    Embedding, FeedForward, Forward, KvCache, LayerCache, Linear, Module, RMSNorm,
};
use ggml_torch::text::Tokenizer;
use ggml_torch::{AttentionOptions, Context, DType, Result, Tensor};

#[derive(serde::Deserialize)]
pub struct Config {
    vocab_size: usize,
    d_model: usize,
    d_kv: usize,
    d_ff: usize,
    num_heads: usize,
    num_layers: usize,
    num_decoder_layers: Option<usize>,
    relative_attention_num_buckets: usize,
    relative_attention_max_distance: Option<usize>,
    layer_norm_epsilon: f32,
    feed_forward_proj: Option<Mlp>,
    tie_word_embeddings: Option<bool>,
    scale_decoder_outputs: Option<bool>,
    pub decoder_start_token_id: u32,
    eos_token_id: u32,
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mlp {
    Relu,
    GatedGelu,
}

#[derive(Module)]
struct Attention {
    q: Linear,
    k: Linear,
    v: Linear,
    o: Linear,
    d_kv: usize,
}

impl Attention {
    fn heads(&self, projection: &Linear, x: &Tensor) -> Tensor {
        projection.forward(x).unflatten(-1, (-1, self.d_kv)).transpose(1, 2)
    }

    fn keys_and_values(&self, x: &Tensor) -> [Tensor; 2] {
        [self.heads(&self.k, x), self.heads(&self.v, x)]
    }

    fn attend_self(&self, x: &Tensor, bias: &Tensor, cache: Option<&mut LayerCache>) -> Tensor {
        let (q, [k, v]) = (self.heads(&self.q, x), self.keys_and_values(x));
        let options = AttentionOptions::new().scale(1.0).mask(bias);
        let mixed = match cache {
            Some(cache) => cache.attend_with(&q, &k, &v, &options),
            None => q.scaled_dot_product_attention(&k, &v, &options),
        };
        self.o.forward(&mixed.transpose(1, 2).flatten(2, 3))
    }

    fn attend_prompt(&self, x: &Tensor, cache: &LayerCache) -> Tensor {
        let mixed =
            cache.attend_cross(&self.heads(&self.q, x), &AttentionOptions::new().scale(1.0));
        self.o.forward(&mixed.transpose(1, 2).flatten(2, 3))
    }
}

#[derive(Module)]
enum Sublayer {
    SelfAttention(#[module(rename = "SelfAttention")] Attention),
    CrossAttention(#[module(rename = "EncDecAttention")] Attention),
    FeedForward(#[module(rename = "DenseReluDense")] FeedForward),
}

#[derive(Module)]
struct Layer {
    #[module(flatten)]
    inner: Sublayer,
    layer_norm: RMSNorm,
}

#[derive(Module)]
struct Block {
    layer: Vec<Layer>,
}

#[derive(Module)]
struct Stack {
    embed_tokens: Embedding,
    #[module(rename = "block.0.layer.0.SelfAttention.relative_attention_bias")]
    bias: Embedding,
    block: Vec<Block>,
    final_layer_norm: RMSNorm,
    max_distance: usize,
}

impl Stack {
    fn new(config: &Config, embed_tokens: &Embedding, is_decoder: bool) -> Self {
        let (ctx, &Config { d_model, d_kv, d_ff, .. }) = (embed_tokens.weight.context(), config);
        let norm = || RMSNorm::new(ctx, d_model).eps(config.layer_norm_epsilon);
        let linear = |inputs, outputs| Linear::new(ctx, inputs, outputs).bias(false);
        let attention = || {
            let [q, k, v] = [(); 3].map(|()| linear(d_model, config.num_heads * d_kv));
            Attention { q, k, v, o: linear(config.num_heads * d_kv, d_model), d_kv }
        };
        let block = |_| {
            let mlp = match config.feed_forward_proj {
                Some(Mlp::GatedGelu) => FeedForward::gated(ctx, d_model, d_ff, GeluTanh),
                Some(Mlp::Relu) | None => FeedForward::new(ctx, d_model, d_ff, Relu),
            };
            let layer = |inner| Layer { inner, layer_norm: norm() };
            let mut layers = vec![layer(Sublayer::SelfAttention(attention()))];
            layers.extend(is_decoder.then(|| layer(Sublayer::CrossAttention(attention()))));
            layers.push(layer(Sublayer::FeedForward(mlp.bias(false))));
            Block { layer: layers }
        };
        let depth = config.num_decoder_layers.filter(|_| is_decoder).unwrap_or(config.num_layers);
        Self {
            embed_tokens: embed_tokens.clone(),
            bias: Embedding::new(ctx, config.relative_attention_num_buckets, config.num_heads),
            block: (0..depth).map(block).collect(),
            final_layer_norm: norm(),
            max_distance: config.relative_attention_max_distance.unwrap_or(128),
        }
    }

    /// `[heads, queries, keys]`. Near distances have a bucket each, and far ones share them.
    fn position_bias(&self, past: usize, tokens: usize, bidirectional: bool) -> Tensor {
        let (ctx, end) = (self.bias.weight.context(), past + tokens);
        let relative = ctx.arange(end) - ctx.arange(past..end).unsqueeze(1);
        let buckets = self.bias.weight.size(0) / if bidirectional { 2 } else { 1 };
        let distance = if bidirectional { relative.abs() } else { (-&relative).clamp_min(0) };
        let exact = buckets / 2;
        let range = (self.max_distance as f64 / exact as f64).ln();
        let far = (distance.clamp_min(exact) / exact).log() / range * (buckets - exact);
        let far = (far.to(DType::I64) + exact).clamp_max(buckets - 1);
        let mut bucket = distance.lt(exact).if_else(&distance, &far);
        if bidirectional {
            bucket += relative.gt(0) * buckets;
        }
        self.bias.forward(&bucket).permute((2, 0, 1))
    }

    fn forward(&self, ids: &Tensor, mut cache: Option<&mut KvCache>) -> Tensor {
        let past = cache.as_ref().map_or(0, |cache| cache.len());
        let mut x = self.embed_tokens.forward(ids);
        let bias = self.position_bias(past, ids.size(1), cache.is_none());
        for (index, block) in self.block.iter().enumerate() {
            for Layer { inner, layer_norm } in &block.layer {
                let h = layer_norm.forward(&x);
                let cache = cache.as_deref_mut().map(|cache| cache.layer(index));
                x += match inner {
                    Sublayer::SelfAttention(attention) => attention.attend_self(&h, &bias, cache),
                    Sublayer::CrossAttention(attention) => {
                        attention.attend_prompt(&h, cache.expect("a decoder has a cache"))
                    }
                    Sublayer::FeedForward(mlp) => mlp.forward(&h),
                };
            }
        }
        self.final_layer_norm.forward(&x)
    }
}

#[derive(Module)]
pub struct T5 {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    lm_head: Linear,
    output_scale: f32,
}

impl T5 {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let shared = Embedding::new(ctx, config.vocab_size, config.d_model);
        let [encoder, decoder] = [false, true].map(|decodes| Stack::new(config, &shared, decodes));
        let mut lm_head = Linear::new(ctx, config.d_model, config.vocab_size).bias(false);
        let is_tied = config.tie_word_embeddings.unwrap_or(true);
        if is_tied {
            lm_head.weight = shared.weight.clone();
        }
        let is_scaled = config.scale_decoder_outputs.unwrap_or(is_tied);
        let output_scale = if is_scaled { (config.d_model as f32).powf(-0.5) } else { 1.0 };
        Self { shared, encoder, decoder, lm_head, output_scale }
    }

    pub fn from_pretrained(ctx: &Context, checkpoint: &Checkpoint) -> Result<Model> {
        let config = checkpoint.config()?;
        let mut t5 = Self::new(ctx, &config);
        let state = (checkpoint.state_dict(ctx)?.ignore("**.EncDecAttention.relative_*"))
            .rename("**.wi_0", "**.gate_proj")?
            .rename("**.wi*", "**.up_proj")?
            .rename("**.wo", "**.down_proj")?;
        t5.load_state_dict(&state)?;
        let mut model = Model::new(ctx, t5);
        model.set_end_tokens([config.eos_token_id]);
        Ok(model)
    }
}

impl CausalLm for T5 {
    fn encode(&self, prompt: &Tensor, cache: &mut KvCache) {
        let encoded = self.encoder.forward(prompt, None);
        for (index, block) in self.decoder.block.iter().enumerate() {
            if let Sublayer::CrossAttention(attention) = &block.layer[1].inner {
                let [keys, values] = attention.keys_and_values(&encoded);
                cache.layer(index).set_cross(&keys, &values);
            }
        }
    }

    fn forward(&self, tokens: &Tensor, _: &Tensor, cache: &mut KvCache) -> Tensor {
        self.decoder.forward(tokens, Some(cache))
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        self.lm_head.forward(&(hidden * self.output_scale))
    }

    fn vocab_size(&self) -> usize {
        self.shared.weight.size(0)
    }

    fn context_length(&self) -> usize {
        512
    }
}

/// Like `T5Tokenizer`, which drops white space at the ends where `tokenizer.json` keeps it.
pub fn tokenize(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    tokenizer.encode(text.trim(), true)
}
