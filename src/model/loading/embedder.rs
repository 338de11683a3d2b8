//! Making an [`Embedder`] from a checkpoint.

use std::path::Path;

use super::LoadOptions;
use super::blueprint::{Built, Purpose};
use super::load::Loaded;
use crate::checkpoint::Checkpoint;
use crate::model::embedding::{Network, Settings};
use crate::model::{Embedder, Model};
use crate::text::Tokenizer;
use crate::{Context, Result};

impl Embedder {
    /// Loads a GGUF file or a Hugging Face folder, with its tokenizer.
    ///
    /// Pooling, normalization and the longest text are as the checkpoint says. Where it does not,
    /// an encoder takes the mean and a decoder the last token, and vectors have length 1.
    pub fn open(ctx: &Context, path: impl AsRef<Path>) -> Result<Self> {
        let (checkpoint, tokenizer) = (Checkpoint::open(&path)?, Tokenizer::open(&path)?);
        Self::from_checkpoint(ctx, &checkpoint, &tokenizer, &LoadOptions::new())
    }

    /// As [`open`](Self::open), from a checkpoint and a tokenizer that are open already.
    pub fn from_checkpoint(
        ctx: &Context,
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
        options: &LoadOptions,
    ) -> Result<Self> {
        let settings = Settings::of(checkpoint)?;
        let Loaded { module, origin } = Loaded::new(ctx, checkpoint, options, Purpose::Embed)?;
        let network = match module {
            Built::Encoder(mut encoder) => {
                encoder.eval();
                Network::Encoder(ctx.clone(), encoder.into())
            }
            Built::Decoder(module) => {
                Network::Decoder(Model::loaded(ctx, checkpoint, module, origin)?.into())
            }
        };
        Ok(Self::assemble(network, tokenizer.clone(), settings))
    }

    /// Embeds with a `model` that was loaded from `checkpoint`, as the checkpoint says.
    pub fn from_model(
        model: impl Into<std::sync::Arc<Model>>,
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let network = Network::Decoder(model.into());
        Ok(Self::assemble(network, tokenizer.clone(), Settings::of(checkpoint)?))
    }
}
