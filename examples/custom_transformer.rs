//! A transformer of your own: declare it, load a GGUF file into it, and generate.
//!
//! `cargo run --release --example custom_transformer -- MODEL.gguf "Once upon a time"`
//!
//! It has the tensors of a plain Llama, such as SmolLM2, in any weight type.

use ggml_torch::checkpoint::Gguf;
use ggml_torch::model::{CausalLm, Model};
use ggml_torch::nn::{Embedding, Forward, KvCache, LayerCache, Linear, Module, RMSNorm};
use ggml_torch::text::Tokenizer;
use ggml_torch::{Context, Pairing, RopeConfig, Tensor};
use serde::Deserialize;

/// The fields are named after the file's metadata keys.
#[derive(Deserialize)]
struct Config {
    block_count: usize,
    context_length: usize,
    embedding_length: usize,
    feed_forward_length: usize,
    attention: AttentionConfig,
    rope: RopeSettings,
}

#[derive(Deserialize)]
struct AttentionConfig {
    head_count: usize,
    head_count_kv: usize,
    layer_norm_rms_epsilon: f32,
}

#[derive(Deserialize)]
struct RopeSettings {
    freq_base: f32,
}

/// The fields are named after the file's tensors.
#[derive(Module)]
struct Block {
    attn_norm: RMSNorm,
    attn_q: Linear,
    attn_k: Linear,
    attn_v: Linear,
    attn_output: Linear,
    ffn_norm: RMSNorm,
    ffn_gate: Linear,
    ffn_up: Linear,
    ffn_down: Linear,
    rope: RopeConfig,
    head_dim: usize,
}

impl Block {
    fn new(ctx: &Context, config: &Config) -> Self {
        let (width, hidden) = (config.embedding_length, config.feed_forward_length);
        let head_dim = width / config.attention.head_count;
        let kv_width = head_dim * config.attention.head_count_kv;
        let linear = |from, to| Linear::new(ctx, from, to).bias(false);
        Self {
            attn_norm: norm(ctx, config),
            attn_q: linear(width, width),
            attn_k: linear(width, kv_width),
            attn_v: linear(width, kv_width),
            attn_output: linear(width, width),
            ffn_norm: norm(ctx, config),
            ffn_gate: linear(width, hidden),
            ffn_up: linear(width, hidden),
            ffn_down: linear(hidden, width),
            rope: RopeConfig::new(Pairing::Interleaved, head_dim, config.rope.freq_base),
            head_dim,
        }
    }

    fn forward(&self, x: &Tensor, positions: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [b, t, _] = x.dims();
        let heads = |y: Tensor| y.reshape((b, t, -1, self.head_dim)).transpose(1, 2);

        let h = self.attn_norm.forward(x);
        let q = heads(self.attn_q.forward(&h)).rope(positions, &self.rope);
        let k = heads(self.attn_k.forward(&h)).rope(positions, &self.rope);
        let v = heads(self.attn_v.forward(&h));
        let mixed = cache.attend(&q, &k, &v).transpose(1, 2).reshape((b, t, -1));
        let x = x + self.attn_output.forward(&mixed);

        let h = self.ffn_norm.forward(&x);
        x + self.ffn_down.forward(&(self.ffn_gate.forward(&h).silu() * self.ffn_up.forward(&h)))
    }
}

fn norm(ctx: &Context, config: &Config) -> RMSNorm {
    RMSNorm::new(ctx, config.embedding_length).eps(config.attention.layer_norm_rms_epsilon)
}

#[derive(Module)]
struct Transformer {
    token_embd: Embedding,
    blk: Vec<Block>,
    output_norm: RMSNorm,
    output: Linear,
    context_length: usize,
}

impl Transformer {
    fn new(ctx: &Context, config: &Config, vocab_size: usize) -> Self {
        let token_embd = Embedding::new(ctx, vocab_size, config.embedding_length);
        // Tied to the embedding, unless the file has a weight of its own for it.
        let mut output = Linear::new(ctx, config.embedding_length, vocab_size).bias(false);
        output.weight = token_embd.weight.clone();
        Self {
            token_embd,
            blk: (0..config.block_count).map(|_| Block::new(ctx, config)).collect(),
            output_norm: norm(ctx, config),
            output,
            context_length: config.context_length,
        }
    }
}

impl CausalLm for Transformer {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let mut x = self.token_embd.forward(tokens);
        for (index, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, positions, cache.layer(index));
        }
        x
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        self.output.forward(&self.output_norm.forward(hidden))
    }

    fn vocab_size(&self) -> usize {
        self.token_embd.weight.size(0)
    }

    fn context_length(&self) -> usize {
        self.context_length
    }
}

/// The transformer with the weights of `file`, ready to generate.
pub fn load(file: &Gguf) -> ggml_torch::Result<Model> {
    let ctx = Context::cpu()?;
    let vocab_size = file.metadata().require::<Vec<&str>>("tokenizer.ggml.tokens")?.len();
    let mut model = Model::new(&ctx, Transformer::new(&ctx, &file.config()?, vocab_size));
    model.load_gguf(file)?;
    Ok(model)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [path, prompt] = &args[..] else {
        return Err("usage: custom_transformer GGUF PROMPT".into());
    };

    let file = Gguf::open(path)?;
    let model = load(&file)?;
    let tokenizer = Tokenizer::from_metadata(file.metadata())?;
    let prompt = tokenizer.encode(prompt, true)?;
    let completion = model.generate(&prompt, 32)?;
    println!("{}", tokenizer.decode(&[prompt, completion].concat())?);
    Ok(())
}
