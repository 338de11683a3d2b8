//! One pass through a model.

use crate::graph::Request;
use crate::model::Model;
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result, Tensor, no_grad};

pub(super) struct Pass<'a> {
    /// As many tokens for each sequence.
    pub tokens: &'a [u32],
    /// The position of each sequence's first token.
    pub starts: &'a [usize],
    /// How many of each sequence's last tokens need logits.
    pub rows: usize,
    pub long: bool,
    pub cancel: Option<&'a CancelToken>,
}

impl Pass<'_> {
    pub fn run(&self, model: &Model, cache: &mut KvCache) -> Result<Vec<f32>> {
        let hidden = self.record(model, cache)?;
        self.evaluate(model, cache, hidden)
    }

    /// The hidden states. They and what `cache` gains are pending.
    pub fn record(&self, model: &Model, cache: &mut KvCache) -> Result<Tensor> {
        let (context, module) = (model.context(), model.module());
        let (batch, time) = (self.starts.len(), self.tokens.len() / self.starts.len());
        let positions = self.starts.iter().flat_map(|&start| start..start + time);
        let positions: Vec<i32> = positions.map(|position| position as i32).collect();
        let positions = context.tensor(&positions, (batch, time))?;
        let tokens =
            context.tensor(bytemuck::cast_slice::<u32, i32>(self.tokens), (batch, time))?;

        let hidden = no_grad(|| match self.long {
            false => module.forward(&tokens, &positions, cache),
            true => module.forward_long(&tokens, &positions, cache),
        });
        match cache.states().map(Tensor::sizes).find(|sizes| sizes[0] != batch) {
            None => Ok(hidden),
            Some(sizes) => Err(Error::Shape(format!(
                "the model keeps a state of shape {sizes:?}, which does not start with the batch \
                 size {batch}"
            ))),
        }
    }

    /// Computes what [`record`](Self::record) left pending, and gives the logits.
    pub fn evaluate(&self, model: &Model, cache: &KvCache, hidden: Tensor) -> Result<Vec<f32>> {
        let (context, module) = (model.context(), model.module());
        let (batch, time) = (self.starts.len(), self.tokens.len() / self.starts.len());
        let logits = (self.rows > 0)
            .then(|| no_grad(|| module.logits(&hidden.narrow(1, time - self.rows, self.rows))));
        // Whatever is still held would be computed and kept too.
        drop(hidden);

        let request = Request { cancel: self.cancel, to_host: logits.is_some() };
        let Some(logits) = logits else {
            return context
                .evaluate(&Vec::from_iter(cache.tensors()), request)
                .map(|()| Vec::new());
        };
        let expected = [batch, self.rows, module.vocab_size()];
        if logits.sizes() != expected {
            let sizes = logits.sizes();
            return Err(Error::Shape(format!(
                "the model's logits are {sizes:?}, not {expected:?}"
            )));
        }
        // The logits need not depend on the new state, which stays on its device.
        context.evaluate(&Vec::from_iter(cache.states().chain([&logits])), request)?;
        logits.to_vec()
    }
}
