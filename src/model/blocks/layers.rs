//! Single layers, as a checkpoint declares them.

use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde::de::value::Error as NameError;

use crate::model::loading::GgufConfig;
use crate::nn::{Activation, Embedding, Linear, RMSNorm};
use crate::{Error, Result};

const MAX_VOCABULARY: usize = 1 << 24;
const MAX_ELEMENTS: usize = 1 << 40;

/// # Layers
impl GgufConfig {
    /// `block_count`.
    pub fn layers(&self) -> Result<usize> {
        self.count("block_count")
    }

    /// `embedding_length`.
    pub fn width(&self) -> Result<usize> {
        self.count("embedding_length")
    }

    /// A linear layer, which has a bias if the checkpoint has one for `name` in any block.
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Linear {
        let may_be_fused = matches!(name, "attn_q" | "attn_k" | "attn_v");
        let is_biased =
            self.has(&format!("{name}.bias")) || may_be_fused && self.has("attn_qkv.bias");
        Linear::new(self.context(), inputs, outputs).bias(is_biased)
    }

    /// An RMS norm with the model's epsilon.
    pub fn rms_norm(&self, width: usize) -> Result<RMSNorm> {
        Ok(RMSNorm::new(self.context(), width).eps(self.eps()?))
    }

    /// `attention.layer_norm_rms_epsilon`.
    pub fn eps(&self) -> Result<f32> {
        const KEY: &str = "attention.layer_norm_rms_epsilon";
        self.get::<f32>(KEY)?.ok_or_else(|| self.invalid(KEY, "is missing"))?;
        Ok(self.positive(KEY)?.unwrap_or(0.0))
    }

    /// `hidden_activation`, by transformers' names. The default is SiLU.
    pub fn activation(&self) -> Result<Activation> {
        let name: &str = self.get("hidden_activation")?.unwrap_or("silu");
        Activation::deserialize(name.into_deserializer()).map_err(|_: NameError| {
            Error::Unsupported(format!("the activation {name:?} is not supported"))
        })
    }

    /// A table with a row of `width` for each token.
    ///
    /// The rows of `token_embd` tell how many there are, as tokenizers are often smaller.
    pub fn token_table(&self, width: usize) -> Result<Embedding> {
        let rows = self.tensor_sizes("token_embd.weight").and_then(|sizes| sizes.first().copied());
        // Without the tensor, any size will do for the report that says so.
        let rows = rows.or(self.get("vocab_size")?).unwrap_or(1);
        if !(1..=MAX_VOCABULARY).contains(&rows) {
            let why = format!("the embedding has {rows} rows, not from 1 to {MAX_VOCABULARY}");
            return Err(Error::Config(why));
        }
        self.check_elements("vocab_size", &[rows, width])?;
        Ok(Embedding::new(self.context(), rows, width))
    }

    /// The layer that gives logits. It is tied to `embedding` unless the checkpoint has its weight.
    pub fn head(&self, embedding: &Embedding) -> Linear {
        let [vocab_size, width] = embedding.weight.dims();
        let mut head = self.linear("output", width, vocab_size);
        if !self.has("output.weight") {
            head.weight = embedding.weight.clone();
        }
        head
    }

    /// Refuses a tensor that is too large to declare, and blames `key`.
    pub(super) fn check_elements(&self, key: &str, sizes: &[usize]) -> Result<()> {
        match sizes.iter().fold(1, |product: usize, &size| product.saturating_mul(size)) {
            ..=MAX_ELEMENTS => Ok(()),
            _ => Err(self.invalid(key, "makes a tensor of over 2^40 elements")),
        }
    }
}
