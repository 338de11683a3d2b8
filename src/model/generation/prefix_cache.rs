//! A KV cache together with the tokens that it was computed from.

use crate::graph::Request;
use crate::model::Model;
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result};

/// Tokens in one pass over a prompt. More would only enlarge the activations.
const CHUNK: usize = 512;

#[derive(Clone)]
pub(super) struct PrefixCache {
    /// It may run ahead of `tokens`, after a pass that was cancelled.
    pub cache: KvCache,
    tokens: Vec<u32>,
    /// Whether the cache comes from [`forward_long`](crate::model::CausalLm::forward_long).
    long: bool,
    /// What to start again from if the cache cannot be trusted.
    empty: KvCache,
}

impl PrefixCache {
    pub fn new(empty: KvCache) -> Self {
        Self { cache: empty.clone(), tokens: Vec::new(), long: false, empty }
    }

    pub fn reset(&mut self) {
        self.tokens.clear();
        self.cache.reset();
    }

    /// Keeps as much of `sequence` as is held, short of its last `rows` tokens, and says how much.
    pub fn rewind(&mut self, model: &Model, sequence: &[u32], rows: usize) -> usize {
        let wanted = &sequence[..sequence.len() - rows];
        let common = self.tokens.iter().zip(wanted).take_while(|(a, b)| a == b).count();
        let held = self.tokens.len();
        self.tokens.truncate(common);
        let long = model.is_long(sequence.len());
        let continues = common == held && self.cache.has_state();
        if std::mem::replace(&mut self.long, long) != long
            || !continues && self.cache.truncate(common).is_err()
        {
            self.reset();
        }
        self.tokens.len()
    }

    /// Comes to hold `sequence`, and gives the logits of its last `rows` tokens.
    pub fn logits(
        &mut self,
        model: &Model,
        sequence: &[u32],
        rows: usize,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        self.run(model, sequence, rows, cancel, &mut |logits| {
            if all.is_empty() {
                all = logits
            } else {
                all.extend(logits)
            }
            Ok(())
        })?;
        Ok(all)
    }

    /// As [`logits`](Self::logits), but hands them to `sink` one chunk at a time.
    pub fn run(
        &mut self,
        model: &Model,
        sequence: &[u32],
        rows: usize,
        cancel: Option<&CancelToken>,
        sink: &mut dyn FnMut(Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        for chunk in sequence[self.rewind(model, sequence, rows)..].chunks(CHUNK) {
            let start = self.tokens.len();
            let rows = (start + chunk.len() + rows).saturating_sub(sequence.len()).min(chunk.len());
            let pass = Pass { tokens: chunk, starts: &[start], rows, long: self.long, cancel };
            let logits = pass.run(model, &mut self.cache).inspect_err(|error| {
                if !matches!(error, Error::Cancelled) || self.cache.has_state() {
                    *self = Self::new(self.empty.clone());
                }
            })?;
            self.tokens.extend(chunk);
            sink(logits)?;
        }
        Ok(())
    }
}

/// One pass through a model.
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
        crate::no_grad(|| self.compute(model, cache))
    }

    fn compute(&self, model: &Model, cache: &mut KvCache) -> Result<Vec<f32>> {
        let (context, module) = (model.context(), model.module());
        let (batch, time) = (self.starts.len(), self.tokens.len() / self.starts.len());
        let positions = self.starts.iter().flat_map(|&start| start..start + time);
        let positions: Vec<i32> = positions.map(|position| position as i32).collect();
        let positions = context.tensor(&positions, (batch, time))?;
        let tokens =
            context.tensor(bytemuck::cast_slice::<u32, i32>(self.tokens), (batch, time))?;

        let hidden = match self.long {
            false => module.forward(&tokens, &positions, cache),
            true => module.forward_long(&tokens, &positions, cache),
        };
        let logits =
            (self.rows > 0).then(|| module.logits(&hidden.narrow(1, time - self.rows, self.rows)));
        // Whatever is still held would be computed and kept too.
        drop(hidden);

        let request =
            Request { cancel: self.cancel, to_host: logits.is_some() && !cache.has_state() };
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
        context.evaluate(&Vec::from_iter(cache.states().chain([&logits])), request)?;
        logits.to_vec()
    }
}
