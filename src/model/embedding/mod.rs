//! [`Embedder`]: a vector for each text.

mod pooling;
mod settings;
mod states;

use std::fmt;
use std::sync::Arc;

pub use pooling::Pooling;
pub(super) use settings::Settings;
pub(super) use states::Network;
pub use states::TextEncoder;

use super::Model;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// Texts go through an encoder together, up to this many tokens with their padding.
const BATCH_TOKENS: usize = 1024;

/// Turns texts into embeddings, as sentence-transformers does, with an encoder such as BERT or
/// with any language model. Clones share the weights.
///
/// ```
/// use ggml_torch::{Context, model::Embedder};
///
/// let embedder = Embedder::open(&Context::cpu()?, "tests/data/embedding/bert")?;
/// let vectors = embedder.embed(&["A cat sits.", "The dog runs."])?;
/// let similarity: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
/// assert!(similarity.abs() <= 1.0);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Embedder {
    network: Network,
    tokenizer: Tokenizer,
    settings: Settings,
}

impl Embedder {
    /// Embeds with a language model: the last token's state, scaled to length 1.
    pub fn new(model: impl Into<Arc<Model>>, tokenizer: &Tokenizer) -> Self {
        Self::assemble(Network::Decoder(model.into()), tokenizer.clone(), Settings::default())
    }

    pub(super) fn assemble(network: Network, tokenizer: Tokenizer, mut settings: Settings) -> Self {
        if settings.pooling.is_empty() {
            let is_decoder = matches!(network, Network::Decoder(_));
            settings.pooling = vec![if is_decoder { Pooling::Last } else { Pooling::Mean }];
        }
        settings.max_tokens = settings.max_tokens.min(network.context_length());
        Self { network, tokenizer, settings }
    }

    /// Pools in this way, whatever the checkpoint says.
    #[must_use]
    pub fn with_pooling(mut self, pooling: Pooling) -> Self {
        self.settings.pooling = vec![pooling];
        self
    }

    /// Whether each vector is scaled to length 1, whatever the checkpoint says.
    #[must_use]
    pub fn with_normalization(mut self, normalize: bool) -> Self {
        self.settings.normalize = normalize;
        self
    }

    /// Sets [`max_tokens`](Self::max_tokens), up to the model's context length.
    #[must_use]
    pub fn with_max_tokens(mut self, count: usize) -> Self {
        self.settings.max_tokens = count.min(self.network.context_length());
        self
    }

    /// The most tokens of one text: its `max_seq_length`, or else the model's context length.
    pub fn max_tokens(&self) -> usize {
        self.settings.max_tokens
    }

    /// The language model, unless this is an encoder.
    pub fn model(&self) -> Option<&Arc<Model>> {
        match &self.network {
            Network::Decoder(model) => Some(model),
            Network::Encoder(..) => None,
        }
    }

    /// The ids of `text`, with the tokens that the model expects around it. With `truncate`, the
    /// end of a text of over [`max_tokens`](Self::max_tokens) is left out.
    pub fn tokenize(&self, text: &str, truncate: bool) -> Result<Vec<u32>> {
        let lower = self.settings.lowercase.then(|| text.to_lowercase());
        let limit = if truncate { self.max_tokens() } else { usize::MAX };
        self.tokenizer.encode_within(lower.as_deref().unwrap_or(text), limit)
    }

    /// The embedding of each text. A long one is truncated.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let ids = texts.iter().map(|text| self.tokenize(text.as_ref(), true));
        self.embed_tokens(&ids.collect::<Result<Vec<_>>>()?)
    }

    /// The embedding of each sequence of ids, none of which may be empty or too long.
    pub fn embed_tokens(&self, sequences: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>> {
        let mut sorted = Vec::from_iter(sequences.iter().map(AsRef::as_ref).enumerate());
        sorted.iter().try_for_each(|(_, tokens)| self.check(tokens))?;
        // Neighbours then need little padding.
        sorted.sort_by_key(|(_, tokens)| std::cmp::Reverse(tokens.len()));

        let (mut vectors, mut rest) = (vec![Vec::new(); sorted.len()], &sorted[..]);
        while let Some((_, longest)) = rest.first() {
            let count = (BATCH_TOKENS / longest.len()).clamp(1, rest.len());
            let (places, batch): (Vec<usize>, Vec<&[u32]>) = rest[..count].iter().copied().unzip();
            for (place, states) in places.iter().zip(self.network.states(&batch)?) {
                let length = sequences[*place].as_ref().len();
                vectors[*place] = self.pool(&states, states.len() / length)?;
            }
            rest = &rest[count..];
        }
        Ok(vectors)
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (capacity, vocab_size) = (self.max_tokens(), self.network.vocab_size());
        match tokens.iter().max() {
            None => Err(Error::InvalidArgument("a text without tokens has no embedding".into())),
            Some(&token) if token as usize >= vocab_size => {
                Err(Error::UnknownToken { token, vocab_size })
            }
            _ if tokens.len() > capacity => {
                Err(Error::ContextFull { tokens: tokens.len(), capacity })
            }
            _ => Ok(()),
        }
    }

    fn pool(&self, states: &[f32], width: usize) -> Result<Vec<f32>> {
        let modes = self.settings.pooling.iter();
        let mut vector = Vec::from_iter(modes.flat_map(|mode| mode.apply(states, width)));
        let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        if !length.is_finite() {
            let why = "an embedding is not finite: the weights are damaged, or a value overflowed";
            return Err(Error::Anomaly(why.into()));
        }
        if self.settings.normalize {
            vector.iter_mut().for_each(|x| *x /= length.max(1e-12) as f32);
        }
        Ok(vector)
    }
}

impl fmt::Debug for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
