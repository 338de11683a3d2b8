//! One pass through a model.

use crate::graph::Request;
use crate::model::Model;
use crate::model::soft_tokens::{is_soft, takes_no_embeddings};
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result, Tensor, fallible, no_grad};

pub(super) struct Pass<'a> {
    /// As many tokens for each row of the batch.
    pub tokens: &'a [u32],
    /// The position of each row's first token.
    pub starts: &'a [usize],
    pub long: bool,
}

impl Pass<'_> {
    /// The hidden states. They and what `cache` gains are pending.
    pub fn record(&self, model: &Model, cache: &mut KvCache) -> Result<Tensor> {
        let (context, module) = (model.context(), model.module());
        let (batch, time) = (self.starts.len(), self.tokens.len() / self.starts.len());
        let positions = self.starts.iter().flat_map(|&start| start..start + time);
        let positions: Vec<i32> = positions.map(|position| position as i32).collect();
        let positions = context.tensor(&positions, (batch, time))?;
        let ids = self.tokens.iter().map(|&token| if is_soft(token) { 0 } else { token as i32 });
        let tokens = context.tensor(&Vec::from_iter(ids), (batch, time))?;

        let embeddings = no_grad(|| self.embeddings(model, &tokens))?;
        let hidden = no_grad(|| match (&embeddings, self.long) {
            (None, false) => Some(module.forward(&tokens, &positions, cache)),
            (None, true) => Some(module.forward_long(&tokens, &positions, cache)),
            (Some(x), false) => module.forward_embeddings(x, &tokens, &positions, cache),
            (Some(x), true) => module.forward_embeddings_long(x, &tokens, &positions, cache),
        });
        let hidden = hidden.ok_or_else(takes_no_embeddings)?;
        match cache.states().map(Tensor::sizes).find(|sizes| sizes[0] != batch) {
            None => Ok(hidden),
            Some(sizes) => Err(Error::Shape(format!(
                "the model keeps a state of shape {sizes:?}, which does not start with the batch \
                 size {batch}"
            ))),
        }
    }

    /// The embeddings of `tokens` with the soft tokens' in their places, if there are any.
    fn embeddings(&self, model: &Model, tokens: &Tensor) -> Result<Option<Tensor>> {
        let (context, soft) = (model.context(), model.soft_tokens_in(self.tokens)?);
        if soft.is_empty() {
            return Ok(None);
        }
        let own = model.module().input_embeddings(tokens).ok_or_else(takes_no_embeddings)?;
        let (mut given, width) = (fallible::with_capacity(own.numel())?, own.size(-1));
        for &token in self.tokens {
            match soft.iter().find_map(|(_, soft)| soft.row(token)) {
                Some(row) => given.extend(row),
                None => given.resize(given.len() + width, 0.0_f32),
            }
        }
        let is_given = Vec::from_iter(self.tokens.iter().map(|&token| is_soft(token)));
        let is_given = context.tensor(&is_given, tokens.sizes())?.unsqueeze(-1);
        Ok(Some(is_given.if_else(context.tensor(&given, own.sizes())?, own)))
    }
}

/// Computes what [`Pass::record`] left pending in `caches`, and gives the logits of `hidden`.
///
/// Hidden states that are still held elsewhere are computed and kept too.
pub(super) fn evaluate<'a>(
    model: &Model,
    caches: impl IntoIterator<Item = &'a KvCache>,
    hidden: Option<Tensor>,
    cancel: Option<&CancelToken>,
) -> Result<Vec<f32>> {
    evaluate_in_place(model, caches, hidden, cancel)?
        .map_or(Ok(Vec::new()), |logits| logits.to_vec())
}

/// As [`evaluate`], without copying the logits, which are in host memory.
pub(super) fn evaluate_in_place<'a>(
    model: &Model,
    caches: impl IntoIterator<Item = &'a KvCache>,
    hidden: Option<Tensor>,
    cancel: Option<&CancelToken>,
) -> Result<Option<Tensor>> {
    let (context, module, caches) = (model.context(), model.module(), caches.into_iter());
    let request = Request { cancel, to_host: hidden.is_some(), ..Request::default() };
    let Some(hidden) = hidden else {
        context.evaluate(&Vec::from_iter(caches.flat_map(KvCache::tensors)), request)?;
        return Ok(None);
    };
    let logits = no_grad(|| module.logits(&hidden));
    let expected = [hidden.size(0), hidden.size(1), module.vocab_size()];
    drop(hidden);
    if logits.sizes() != expected {
        let sizes = logits.sizes();
        return Err(Error::Shape(format!("the model's logits are {sizes:?}, not {expected:?}")));
    }
    // The logits need not depend on the new state, which stays on its device.
    let mut roots = Vec::from_iter(caches.flat_map(KvCache::states));
    roots.push(&logits);
    context.evaluate(&roots, request)?;
    Ok(Some(logits))
}
