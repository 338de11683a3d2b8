//! The last hidden states of a text's tokens, from an encoder or a decoder.

use std::sync::Arc;

use crate::graph::Request;
use crate::model::Model;
use crate::nn::{KvCache, Module};
use crate::{Context, DType, Error, Result, Tensor, no_grad};

/// A decoder reads this many tokens in a pass, so that others who share it get their turns.
const CHUNK_TOKENS: usize = 128;

/// A module in which each token sees the whole text, such as BERT.
pub trait TextEncoder: Module {
    /// The last hidden states `[batch, time, width]` of `tokens`. They and `mask` are
    /// `[batch, time]`, and `mask` is false for the padding at the end of a row.
    fn forward(&self, tokens: &Tensor, mask: &Tensor) -> Tensor;

    /// How many tokens the model knows.
    fn vocab_size(&self) -> usize;

    /// The longest sequence that the model takes.
    fn context_length(&self) -> usize;
}

#[derive(Clone)]
pub(in crate::model) enum Network {
    Encoder(Context, Arc<dyn TextEncoder>),
    Decoder(Arc<Model>),
}

impl Network {
    pub fn vocab_size(&self) -> usize {
        match self {
            Self::Encoder(_, encoder) => encoder.vocab_size(),
            Self::Decoder(model) => model.module().vocab_size(),
        }
    }

    pub fn context_length(&self) -> usize {
        match self {
            Self::Encoder(_, encoder) => encoder.context_length(),
            Self::Decoder(model) => model.module().context_length(),
        }
    }

    /// For each sequence, a row for each of its tokens. The first sequence is the longest.
    pub fn states(&self, batch: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        no_grad(|| match self {
            Self::Encoder(ctx, encoder) => encode(ctx, &**encoder, batch),
            Self::Decoder(model) => batch.iter().map(|tokens| decode(model, tokens)).collect(),
        })
    }
}

fn encode(ctx: &Context, encoder: &dyn TextEncoder, batch: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
    let sizes = [batch.len(), batch[0].len()];
    let slots = || batch.iter().flat_map(|tokens| (0..sizes[1]).map(|at| tokens.get(at)));
    let tokens = Vec::from_iter(slots().map(|token| token.map_or(0, |&id| id as i32)));
    let mask = Vec::from_iter(slots().map(|token| token.is_some()));
    let hidden = encoder.forward(&ctx.tensor(&tokens, sizes)?, &ctx.tensor(&mask, sizes)?);
    let (width, values) = (width_of(&hidden, sizes)?, hidden.to_vec::<f32>()?);
    let rows = values.chunks(sizes[1] * width).zip(batch);
    Ok(rows.map(|(row, tokens)| row[..tokens.len() * width].to_vec()).collect())
}

fn decode(model: &Model, tokens: &[u32]) -> Result<Vec<f32>> {
    let (ctx, module) = (model.context(), model.module());
    let (mut cache, mut states) = (KvCache::with_dtype(DType::F32)?, Vec::new());
    for (chunk, start) in tokens.chunks(CHUNK_TOKENS).zip((0..).step_by(CHUNK_TOKENS)) {
        let sizes = [1, chunk.len()];
        let ids = ctx.tensor(bytemuck::cast_slice::<u32, i32>(chunk), sizes)?;
        let positions = ctx.tensor(&Vec::<i32>::from_iter((start..).take(chunk.len())), sizes)?;
        let hidden = module.last_hidden_state(&match model.is_long(tokens.len()) {
            false => module.forward(&ids, &positions, &mut cache),
            true => module.forward_long(&ids, &positions, &mut cache),
        });
        width_of(&hidden, sizes)?;
        let request = Request { to_host: true, ..Request::default() };
        ctx.evaluate(&Vec::from_iter(cache.states().chain([&hidden])), request)?;
        states.extend(hidden.to_vec::<f32>()?);
    }
    Ok(states)
}

fn width_of(hidden: &Tensor, [batch, time]: [usize; 2]) -> Result<usize> {
    match *hidden.sizes() {
        [b, t, width] if (b, t) == (batch, time) && width > 0 => Ok(width),
        ref sizes => Err(Error::Shape(format!(
            "the model's hidden states are {sizes:?}, not [{batch}, {time}, width]"
        ))),
    }
}
