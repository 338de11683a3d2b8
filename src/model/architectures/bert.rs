//! BERT: an encoder, which gives embeddings.

use ggml_torch::model::architecture::*;
use ggml_torch::model::{CausalLm, TextEncoder};
use ggml_torch::nn::{Activation, Embedding, Forward, LayerNorm, Linear, Module};
use ggml_torch::{AttentionOptions, Error, Result, Tensor, s};
use serde_json::json;

const EPS: &str = "attention.layer_norm_epsilon";

const NORMS: [(&str, &str); 3] = [
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("attention.output.LayerNorm", "attn_output_norm"),
    ("output.LayerNorm", "layer_output_norm"),
];

pub struct Bert;

impl Architecture for Bert {
    fn names(&self) -> &[&str] {
        &["bert"]
    }

    fn model_types(&self) -> &[&str] {
        &["bert"]
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        hf.refuse("is_decoder")?;
        hf.rename(&[("layer_norm_eps", "rms_norm_eps")]);
        hf.assume(json!({
            "max_position_embeddings": 512, "rms_norm_eps": 1e-12, "hidden_act": "gelu",
            "position_embedding_type": "absolute",
        }));
        if hf.require::<String>("position_embedding_type")? != "absolute" {
            return Err(hf.invalid("only an absolute position_embedding_type is supported"));
        }
        hf.describe_sizes(out)?;
        hf.describe_attention(out)?;
        out.rename("attention.layer_norm_rms_epsilon", EPS);
        out.set("attention.causal", false);
        // It has no head that could be missing.
        hf.set("tie_word_embeddings", true);
        Ok(())
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        config.assume(EPS, 1e-12_f32);
        config.extension("hidden_activation", "gelu");
        config.ignore(&["attention.causal"]);
        Ok(())
    }

    fn tensors(&self, _: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        map.prefixes("bert", "encoder.layer");
        map.layers(&[
            ("embeddings.word_embeddings", "token_embd"),
            ("embeddings.token_type_embeddings", "token_types"),
            ("embeddings.position_embeddings", "position_embd"),
            ("attention.self.query", "attn_q"),
            ("attention.self.key", "attn_k"),
            ("attention.self.value", "attn_v"),
            ("attention.output.dense", "attn_output"),
            ("intermediate.dense", "ffn_up"),
            ("output.dense", "ffn_down"),
        ]);
        map.layers(&NORMS);
        // Google's own checkpoints have TensorFlow's names.
        for (theirs, ours) in NORMS {
            map.parameter(&format!("{theirs}.gamma"), &format!("{ours}.weight"));
            map.parameter(&format!("{theirs}.beta"), &format!("{ours}.bias"));
        }
        for head in ["cls", "classifier", "pooler", "qa_outputs", "embeddings.position_ids"] {
            map.ignore(head);
        }
        Ok(())
    }

    fn build_encoder(&self, config: &GgufConfig) -> Result<Option<Box<dyn TextEncoder>>> {
        let (ctx, width, head_dim) = (config.context(), config.width()?, config.head_dim()?);
        let (hidden, eps) = (config.count("feed_forward_length")?, config.positive(EPS)?);
        let norm = || LayerNorm::new(ctx, width).eps(eps.unwrap_or(0.0));
        let block = |layer| {
            let (heads, kv_heads) = config.heads(layer)?;
            if heads * head_dim != width || kv_heads != heads {
                return Err(config.invalid("attention.head_count", "does not divide the width"));
            }
            Ok(BertBlock {
                attn_q: config.linear("attn_q", width, width),
                attn_k: config.linear("attn_k", width, width),
                attn_v: config.linear("attn_v", width, width),
                attn_output: config.linear("attn_output", width, width),
                attn_output_norm: norm(),
                ffn_up: config.linear("ffn_up", width, hidden),
                ffn_down: config.linear("ffn_down", hidden, width),
                layer_output_norm: norm(),
                activation: config.activation()?,
                heads,
            })
        };
        // A table of one row may be stored as a vector.
        let types = config.tensor_sizes("token_types.weight");
        let types = types.map(|sizes| (sizes.iter().product::<usize>() / width).max(1));
        Ok(Some(Box::new(BertModel {
            token_embd: config.token_table(width)?,
            token_types: types.map(|types| Embedding::new(ctx, types, width)),
            position_embd: Embedding::new(ctx, config.count("context_length")?, width),
            token_embd_norm: norm(),
            blk: (0..config.layers()?).map(block).collect::<Result<_>>()?,
        })))
    }

    fn build(&self, _: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        Err(Error::Unsupported("BERT is an encoder: it gives embeddings, and no text".into()))
    }
}

#[derive(Module)]
struct BertModel {
    token_embd: Embedding,
    token_types: Option<Embedding>,
    position_embd: Embedding,
    token_embd_norm: LayerNorm,
    blk: Vec<BertBlock>,
}

impl TextEncoder for BertModel {
    fn forward(&self, tokens: &Tensor, mask: &Tensor) -> Tensor {
        let mut x = self.token_embd.forward(tokens);
        if let Some(types) = &self.token_types {
            x += types.forward(&tokens.zeros_like());
        }
        let positions = tokens.context().arange(tokens.size(1));
        x = self.token_embd_norm.forward(&(x + self.position_embd.forward(&positions)));
        let options = AttentionOptions::new().mask(&mask.index(s![.., None, None, ..]));
        self.blk.iter().fold(x, |x, block| block.forward(&x, &options))
    }

    fn vocab_size(&self) -> usize {
        self.token_embd.weight.size(0)
    }

    fn context_length(&self) -> usize {
        self.position_embd.weight.size(0)
    }
}

#[derive(Module)]
struct BertBlock {
    attn_q: Linear,
    attn_k: Linear,
    attn_v: Linear,
    attn_output: Linear,
    attn_output_norm: LayerNorm,
    ffn_up: Linear,
    ffn_down: Linear,
    layer_output_norm: LayerNorm,
    activation: Activation,
    heads: usize,
}

impl BertBlock {
    fn forward(&self, x: &Tensor, options: &AttentionOptions) -> Tensor {
        let heads =
            |layer: &Linear| layer.forward(x).unflatten(-1, (self.heads, -1)).transpose(1, 2);
        let [q, k, v] = [&self.attn_q, &self.attn_k, &self.attn_v].map(heads);
        let mixed = q.scaled_dot_product_attention(&k, &v, options).transpose(1, 2).flatten(2, 3);
        let x = self.attn_output_norm.forward(&(x + self.attn_output.forward(&mixed)));

        let hidden = self.activation.forward(&self.ffn_up.forward(&x));
        self.layer_output_norm.forward(&(x + self.ffn_down.forward(&hidden)))
    }
}
