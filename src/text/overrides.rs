//! What a `tokenizer.json` says and GGUF's keys cannot. It is stored as JSON under a key of ours,
//! which llama.cpp ignores.

use serde::{Deserialize, Serialize};
use tokenizers::decoders::DecoderWrapper;
use tokenizers::models::ModelWrapper;
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::{AddedToken, Tokenizer as Pipeline};

use super::gguf::invalid;
use super::tokenizer::Parts;
use crate::checkpoint::Metadata;
use crate::{Error, Result};

const KEY: &str = "tokenizer.ggml_torch.overrides";

/// The `tokenizers` crate panics on a damaged normalizer of this type.
const UNCHECKED_NORMALIZER: &str = "Precompiled";

#[derive(Serialize, Deserialize)]
pub(super) struct Overrides {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    decoder: Option<DecoderWrapper>,
    ignore_merges: bool,
    /// The added tokens that are found in another way than the keys imply.
    added_tokens: Vec<AddedToken>,
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

impl Overrides {
    /// What makes `stored`, which was read from the keys, behave as `original`.
    pub fn between(original: &Parts, stored: &Parts) -> Self {
        let pipeline = &original.pipeline;
        let rules =
            |token: &AddedToken| (token.lstrip, token.rstrip, token.single_word, token.normalized);
        let mut changed: Vec<_> = (stored.added_tokens().iter())
            .filter_map(|(&id, kept)| Some((id, kept, original.added_tokens().get(&id)?)))
            .filter(|(_, kept, wanted)| rules(kept) != rules(wanted))
            .collect();
        changed.sort_by_key(|(id, ..)| *id);
        let restore = |(_, kept, wanted): (u32, &AddedToken, &AddedToken)| AddedToken {
            content: kept.content.clone(),
            special: kept.special,
            ..*wanted
        };
        Self {
            normalizer: pipeline.get_normalizer().cloned(),
            pre_tokenizer: pipeline.get_pre_tokenizer().cloned(),
            decoder: pipeline.get_decoder().cloned(),
            ignore_merges: ignores_merges(pipeline),
            added_tokens: changed.into_iter().map(restore).collect(),
            prefix: original.prefix.clone(),
            suffix: original.suffix.clone(),
        }
    }

    pub fn write(&self, metadata: &mut Metadata) -> Result<()> {
        metadata.insert(KEY, serde_json::to_string(self).map_err(invalid)?);
        Self::read(metadata).map(drop)
    }

    pub fn read(metadata: &Metadata) -> Result<Option<Self>> {
        let Some(json) = metadata.get::<&str>(KEY)? else { return Ok(None) };
        let damaged = |error| invalid(format!("{KEY}: {error}"));
        let value: serde_json::Value = serde_json::from_str(json).map_err(damaged)?;
        if value["normalizer"].to_string().contains(UNCHECKED_NORMALIZER) {
            return Err(Error::Unsupported(format!(
                "a GGUF file cannot hold a tokenizer with a {UNCHECKED_NORMALIZER} normalizer"
            )));
        }
        serde_json::from_str(json).map(Some).map_err(damaged)
    }

    pub fn apply(&self, pipeline: &mut Pipeline) -> Result<()> {
        if let ModelWrapper::BPE(model) = pipeline.get_model()
            && model.ignore_merges != self.ignore_merges
        {
            let mut model = model.clone();
            model.ignore_merges = self.ignore_merges;
            pipeline.with_model(model);
        }
        pipeline.with_normalizer(self.normalizer.clone()).map_err(invalid)?;
        pipeline.with_pre_tokenizer(self.pre_tokenizer.clone()).with_decoder(self.decoder.clone());
        pipeline.add_tokens(self.added_tokens.clone()).map(drop).map_err(invalid)
    }
}

pub(super) fn ignores_merges(pipeline: &Pipeline) -> bool {
    matches!(pipeline.get_model(), ModelWrapper::BPE(model) if model.ignore_merges)
}
