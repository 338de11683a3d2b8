//! transformers' `BertModel`, without the pooler.

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::{Activation, Embedding, Forward, LayerNorm, Linear, Module};
use ggml_torch::{AttentionOptions, Context, Result, Tensor, s};

#[derive(serde::Deserialize)]
pub struct Config {
    vocab_size: usize,
    type_vocab_size: usize,
    pub max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: Activation,
    layer_norm_eps: f32,
}

#[derive(Module)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
}

impl Embeddings {
    fn forward(&self, ids: &Tensor) -> Tensor {
        let x = self.word_embeddings.forward(ids)
            + self.token_type_embeddings.forward(&ids.zeros_like())
            + self.position_embeddings.forward(&ids.context().arange(ids.size(1)));
        self.norm.forward(&x)
    }
}

#[derive(Module)]
struct SelfAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    heads: usize,
}

impl SelfAttention {
    fn forward(&self, x: &Tensor, options: &AttentionOptions) -> Tensor {
        let heads = |y: Tensor| y.unflatten(-1, (self.heads, -1)).transpose(1, 2);
        let [q, k, v] = [&self.query, &self.key, &self.value].map(|proj| heads(proj.forward(x)));
        q.scaled_dot_product_attention(&k, &v, options).transpose(1, 2).flatten(2, 3)
    }
}

#[derive(Module)]
struct Output {
    dense: Linear,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
}

impl Output {
    fn forward(&self, x: &Tensor, residual: &Tensor) -> Tensor {
        self.norm.forward(&(self.dense.forward(x) + residual))
    }
}

#[derive(Module)]
struct Layer {
    #[module(rename = "attention.self")]
    attention: SelfAttention,
    #[module(rename = "attention.output")]
    attention_output: Output,
    #[module(rename = "intermediate.dense")]
    intermediate: Linear,
    #[module(rename = "intermediate.intermediate_act_fn")]
    activation: Activation,
    output: Output,
}

impl Layer {
    fn forward(&self, x: &Tensor, options: &AttentionOptions) -> Tensor {
        let x = self.attention_output.forward(&self.attention.forward(x, options), x);
        self.output.forward(&self.activation.forward(&self.intermediate.forward(&x)), &x)
    }
}

#[derive(Module)]
pub struct Bert {
    embeddings: Embeddings,
    #[module(rename = "encoder.layer")]
    layers: Vec<Layer>,
}

impl Bert {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let (width, heads) = (config.hidden_size, config.num_attention_heads);
        let norm = || LayerNorm::new(ctx, width).eps(config.layer_norm_eps);
        let square = || Linear::new(ctx, width, width);
        let output = |inputs| Output { dense: Linear::new(ctx, inputs, width), norm: norm() };
        let layer = |_| Layer {
            attention: SelfAttention { query: square(), key: square(), value: square(), heads },
            attention_output: output(width),
            intermediate: Linear::new(ctx, width, config.intermediate_size),
            activation: config.hidden_act,
            output: output(config.intermediate_size),
        };
        let embeddings = Embeddings {
            word_embeddings: Embedding::new(ctx, config.vocab_size, width),
            position_embeddings: Embedding::new(ctx, config.max_position_embeddings, width),
            token_type_embeddings: Embedding::new(ctx, config.type_vocab_size, width),
            norm: norm(),
        };
        Self { embeddings, layers: (0..config.num_hidden_layers).map(layer).collect() }
    }

    pub fn from_pretrained(ctx: &Context, checkpoint: &Checkpoint) -> Result<Self> {
        let mut model = Self::new(ctx, &checkpoint.config()?);
        // Google's own checkpoints have a prefix, a pretraining head and TensorFlow's names.
        let state = checkpoint.state_dict(ctx)?.rename("bert", "")?.ignore("cls");
        let state = state.rename("**.gamma", "**.weight")?.rename("**.beta", "**.bias")?;
        model.load_state_dict(&state.ignore("pooler").ignore("embeddings.position_ids"))?;
        Ok(model)
    }

    /// The last hidden state. `ids` and `mask` are `[batch, tokens]`, and 0 in `mask` is padding.
    pub fn forward(&self, ids: &Tensor, mask: &Tensor) -> Tensor {
        let options = AttentionOptions::new().mask(&mask.ne(0).index(s![.., None, None, ..]));
        self.layers
            .iter()
            .fold(self.embeddings.forward(ids), |x, layer| layer.forward(&x, &options))
    }

    /// Each row's mean over its tokens, scaled to length 1, as sentence-transformers pools.
    pub fn embed(&self, ids: &Tensor, mask: &Tensor) -> Tensor {
        let weights = mask.unsqueeze(-1);
        ((self.forward(ids, mask) * &weights).sum(1) / weights.sum(1).clamp_min(1)).normalize(-1)
    }
}
