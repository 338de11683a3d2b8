//! Speculative decoding: a small model guesses the next tokens of a large one.

use std::sync::Arc;

use super::logits;
use super::prefix_cache::PrefixCache;
use crate::model::Model;
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result, Tensor};

/// Models of one family pad their vocabularies differently. This is llama.cpp's tolerance.
const MAX_SIZE_DIFFERENCE: usize = 128;
/// How much a miss raises [`DraftModel::needed_odds`], and how far.
const CAUTION: f32 = 0.15;
const MAX_ODDS: f32 = 0.75;

#[derive(Clone)]
pub(super) struct DraftModel {
    model: Arc<Model>,
    prefix: PrefixCache,
    max_tokens: usize,
    /// A draft ends once the small model gives all of it less probability than this.
    needed_odds: f32,
}

impl DraftModel {
    pub fn new(model: Arc<Model>, target: &Model, max_tokens: usize) -> Result<Self> {
        let [own, wanted] = [&*model, target].map(|model| model.module().vocab_size());
        if own.abs_diff(wanted) > MAX_SIZE_DIFFERENCE {
            return Err(Error::InvalidArgument(format!(
                "a draft model needs the same vocabulary, but it has {own} tokens and not {wanted}"
            )));
        }
        let prefix = PrefixCache::new(KvCache::new());
        Ok(Self { model, prefix, max_tokens, needed_odds: CAUTION })
    }

    /// Gives it the large model's input. Without an encoder, it guesses from the text alone.
    pub fn encode(&mut self, input: &Tensor) -> Result<()> {
        let (context, mut own) = (self.model.context(), input.clone());
        if input.context() != context {
            let bytes = input.contiguous().bytes()?.to_vec();
            own = context.tensor_from_bytes(input.dtype(), input.sizes(), bytes.into())?;
        }
        self.prefix = self.prefix.for_input(&self.model, &own)?;
        Ok(())
    }

    /// At most `limit` tokens of `target`'s that may follow `sequence`.
    pub fn draft(
        &mut self,
        target: &Model,
        sequence: &[u32],
        limit: usize,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<u32>> {
        let room = self.model.capacity(None).saturating_add(1).saturating_sub(sequence.len());
        // Any token may stand for one that the small model lacks: a wrong guess only costs time.
        let vocab_size = self.model.module().vocab_size();
        let known = |&token: &u32| if (token as usize) < vocab_size { token } else { 0 };
        let (mut guessed, mut odds) = (Vec::from_iter(sequence.iter().map(known)), 1.0);
        for _ in 0..limit.min(room).min(self.max_tokens) {
            let mut row = self.prefix.logits(&self.model, &guessed, 1, cancel)?;
            row.truncate(target.module().vocab_size());
            let Ok((token, logit)) = logits::best(&row) else { break };
            guessed.push(token);
            odds *= (logit - logits::log_sum_exp(&row)?).exp();
            if odds < self.needed_odds {
                break;
            }
        }
        Ok(guessed.split_off(sequence.len()))
    }

    /// Makes drafts longer after one that held to its end, and shorter after a miss.
    pub fn record(&mut self, has_held: bool) {
        let change = if has_held { -CAUTION } else { CAUTION };
        self.needed_odds = (self.needed_odds + change).clamp(0.0, MAX_ODDS);
    }
}
