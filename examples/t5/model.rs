//! transformers' `T5ForConditionalGeneration`.

use std::collections::HashMap;

use ggml_torch::checkpoint::Checkpoint;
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
    decoder_start_token_id: u32,
    eos_token_id: u32,
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mlp {
    Relu,
    GatedGelu,
}

/// What the decoder keeps between steps: its own keys and values, and those of the prompt.
pub struct Cache {
    own: KvCache,
    cross: HashMap<usize, [Tensor; 2]>,
    encoded: Tensor,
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

    fn attend_prompt(&self, x: &Tensor, cache: &mut Cache, block: usize) -> Tensor {
        let (q, Cache { cross, encoded, .. }) = (self.heads(&self.q, x), cache);
        let [k, v] = cross.entry(block).or_insert_with(|| self.keys_and_values(encoded));
        let mixed = q.scaled_dot_product_attention(k, v, &AttentionOptions::new().scale(1.0));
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

    fn forward(&self, ids: &Tensor, mut cache: Option<&mut Cache>) -> Tensor {
        let past = cache.as_ref().map_or(0, |cache| cache.own.len());
        let mut x = self.embed_tokens.forward(ids);
        let bias = self.position_bias(past, ids.size(1), cache.is_none());
        for (index, block) in self.block.iter().enumerate() {
            for Layer { inner, layer_norm } in &block.layer {
                let (h, cache) = (layer_norm.forward(&x), cache.as_deref_mut());
                x += match inner {
                    Sublayer::SelfAttention(attention) => {
                        attention.attend_self(&h, &bias, cache.map(|cache| cache.own.layer(index)))
                    }
                    Sublayer::CrossAttention(attention) => {
                        attention.attend_prompt(&h, cache.expect("a decoder has a cache"), index)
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
    start: u32,
    end: u32,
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
        let (start, end) = (config.decoder_start_token_id, config.eos_token_id);
        Self { shared, encoder, decoder, lm_head, output_scale, start, end }
    }

    pub fn from_pretrained(ctx: &Context, checkpoint: &Checkpoint) -> Result<Self> {
        let mut model = Self::new(ctx, &checkpoint.config()?);
        let state = (checkpoint.state_dict(ctx)?.ignore("**.EncDecAttention.relative_*"))
            .rename("**.wi_0", "**.gate_proj")?
            .rename("**.wi*", "**.up_proj")?
            .rename("**.wo", "**.down_proj")?;
        model.load_state_dict(&state)?;
        Ok(model)
    }

    /// Reads a prompt, `[batch, tokens]`.
    pub fn encode(&self, ids: &Tensor) -> Cache {
        let own = KvCache::with_dtype(DType::F32).expect("a cache can hold f32");
        Cache { own, cross: HashMap::new(), encoded: self.encoder.forward(ids, None) }
    }

    /// The logits after each of `ids`, which continue the answer so far.
    pub fn forward(&self, ids: &Tensor, cache: &mut Cache) -> Tensor {
        self.lm_head.forward(&(self.decoder.forward(ids, Some(cache)) * self.output_scale))
    }

    /// The greedy answer, of at most `limit` tokens.
    pub fn generate(&self, prompt: &[u32], limit: usize) -> Result<Vec<u32>> {
        let ctx = self.shared.weight.context();
        let mut cache = self.encode(&ctx.tensor(prompt, (1, prompt.len()))?);
        let mut answer = Vec::new();
        while answer.len() < limit {
            let last = ctx.tensor(&[*answer.last().unwrap_or(&self.start)], (1, 1))?;
            match self.forward(&last, &mut cache).argmax(-1).item()? {
                token if token == self.end => break,
                token => answer.push(token),
            }
        }
        Ok(answer)
    }
}

/// Like `T5Tokenizer`, which drops white space at the ends where `tokenizer.json` keeps it.
pub fn tokenize(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    tokenizer.encode(text.trim(), true)
}
