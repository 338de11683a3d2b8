//! GPT-2: learned positions, layer norms and no gate.

use ggml_torch::model::CausalLm;
use ggml_torch::model::architecture::*;
use ggml_torch::nn::{
    Activation, Embedding, Forward, KvCache, LayerCache, LayerNorm, Linear, Module,
};
use ggml_torch::{AttentionOptions, Result, Tensor};
use serde_json::json;

const EPS: &str = "attention.layer_norm_epsilon";
const SCALE_BY_LAYER: &str = "attention.scale_by_inverse_layer";

pub struct Gpt2;

impl Architecture for Gpt2 {
    fn names(&self) -> &[&str] {
        &["gpt2"]
    }

    fn model_types(&self) -> &[&str] {
        &["gpt2"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.rename(&[
            ("n_embd", "hidden_size"),
            ("n_inner", "intermediate_size"),
            ("n_layer", "num_hidden_layers"),
            ("n_head", "num_attention_heads"),
            ("n_positions", "max_position_embeddings"),
            ("activation_function", "hidden_act"),
        ]);
        hf.assume(json!({
            "intermediate_size": hf.require::<usize>("hidden_size")?.saturating_mul(4),
            "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "hidden_act": "gelu_new",
            "tie_word_embeddings": true,
        }));
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        out.rename("attention.layer_norm_rms_epsilon", EPS);
        if hf.get("scale_attn_weights")? == Some(false) {
            out.set("attention.scale", 1.0_f32);
        }
        out.set(SCALE_BY_LAYER, hf.get("scale_attn_by_inverse_layer_idx")?.unwrap_or(false));
        Ok(())
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.assume(EPS, 1e-5_f32);
        config.extension("hidden_activation", "gelu_pytorch_tanh");
        config.extension(SCALE_BY_LAYER, false);
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.prefixes("transformer", "h");
        map.layers(&[("wte", "token_embd"), ("wpe", "position_embd"), ("ln_f", "output_norm")]);
        map.layers(&[("ln_1", "attn_norm"), ("ln_2", "ffn_norm")]);
        // transformers' `Conv1D` is `[in, out]`.
        map.layer("attn.c_attn", "attn_qkv").transpose();
        map.layer("attn.c_proj", "attn_output").transpose();
        map.layer("mlp.c_fc", "ffn_up").transpose();
        map.layer("mlp.c_proj", "ffn_down").transpose();
        map.ignore("h.*.attn.bias");
        map.ignore("h.*.attn.masked_bias");
        Ok(())
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        let (ctx, width, head_dim) = (config.context(), config.width()?, config.head_dim()?);
        let (hidden, eps) = (config.count("feed_forward_length")?, config.positive(EPS)?);
        let norm = || LayerNorm::new(ctx, width).eps(eps.unwrap_or(0.0));
        let scale = config.positive("attention.scale")?.unwrap_or((head_dim as f32).sqrt().recip());
        let block = |layer| {
            let (heads, kv_heads) = config.heads(layer)?;
            if heads * head_dim != width || kv_heads != heads {
                return Err(
                    config.invalid("attention.head_count", "does not divide the width evenly")
                );
            }
            let divisor = if config.get(SCALE_BY_LAYER)? == Some(true) { layer + 1 } else { 1 };
            Ok(Gpt2Block {
                attn_norm: norm(),
                attn_qkv: Linear::new(ctx, width, 3 * width),
                attn_output: Linear::new(ctx, width, width),
                ffn_norm: norm(),
                ffn_up: Linear::new(ctx, width, hidden),
                ffn_down: Linear::new(ctx, hidden, width),
                activation: config.activation()?,
                heads,
                options: config.attention_options(layer)?.scale(scale / divisor as f32),
            })
        };
        let token_embd = config.token_table(width)?;
        Ok(Box::new(Gpt2Model {
            position_embd: Embedding::new(ctx, config.count("context_length")?, width),
            blk: (0..config.layers()?).map(block).collect::<Result<_>>()?,
            output_norm: norm(),
            output: config.head(&token_embd),
            token_embd,
        }))
    }
}

#[derive(Module)]
struct Gpt2Model {
    token_embd: Embedding,
    position_embd: Embedding,
    blk: Vec<Gpt2Block>,
    output_norm: LayerNorm,
    output: Linear,
}

impl Gpt2Model {
    fn run(&self, embeddings: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let mut x = embeddings + self.position_embd.forward(positions);
        for (layer, block) in self.blk.iter().enumerate() {
            x = block.forward(&x, cache.layer(layer));
        }
        x
    }
}

impl CausalLm for Gpt2Model {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.run(&self.token_embd.forward(tokens), positions, cache)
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
        Some(self.run(embeddings, positions, cache))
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
        self.position_embd.weight.size(0)
    }

    fn max_length(&self) -> Option<usize> {
        Some(self.context_length())
    }
}

#[derive(Module)]
struct Gpt2Block {
    attn_norm: LayerNorm,
    attn_qkv: Linear,
    attn_output: Linear,
    ffn_norm: LayerNorm,
    ffn_up: Linear,
    ffn_down: Linear,
    activation: Activation,
    heads: usize,
    options: AttentionOptions,
}

impl Gpt2Block {
    fn forward(&self, x: &Tensor, cache: &mut LayerCache) -> Tensor {
        let [b, t, _] = x.dims();
        let qkv = self.attn_qkv.forward(&self.attn_norm.forward(x));
        let qkv = qkv.reshape((b, t, 3 * self.heads, -1)).transpose(1, 2).chunk(3, 1);
        let mixed = cache.attend_with(&qkv[0], &qkv[1], &qkv[2], &self.options);
        let x = x + self.attn_output.forward(&mixed.transpose(1, 2).reshape((b, t, -1)));

        let hidden = self.activation.forward(&self.ffn_up.forward(&self.ffn_norm.forward(&x)));
        x + self.ffn_down.forward(&hidden)
    }
}
