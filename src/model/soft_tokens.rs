//! [`SoftTokens`]: embeddings that take the place of tokens in a prompt.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::Model;
use crate::backend::lock;
use crate::{Error, Result, Tensor, fallible, no_grad};

/// Tokens reach a model as I32, so no vocabulary has ids from here on.
const FIRST_ID: u32 = 1 << 31;
const MAX_ROWS: usize = 1 << 24;

/// Token ids that stand for embeddings, such as those of an image. [`Model::soft_tokens`] makes them.
///
/// They go wherever a prompt's tokens do, in sessions, batches and engines, and a cache reuses them
/// as it does text. They are valid while this value lives, or a session or a request has them in
/// its sequence. A [`LogitsProcessor`](super::LogitsProcessor) sees them too: they are 2³¹ or more,
/// and have no logit.
///
/// ```
/// use ggml_torch::model::Model;
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let model = Model::open(&ctx, "tests/data/generation/model.gguf")?;
/// // A vision tower would give these.
/// let features = model.module().input_embeddings(&ctx.tensor(&[7, 8, 9], (1, 3))?).unwrap();
///
/// let image = model.soft_tokens(&features)?;
/// let prompt = [&[1, 42], &image[..], &[5]].concat();
/// assert_eq!(model.generate(&prompt, 4)?, model.generate(&[1, 42, 7, 8, 9, 5], 4)?);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct SoftTokens(Arc<Rows>);

struct Rows {
    /// One for each row, in a run. There is at least one.
    ids: Vec<u32>,
    values: Vec<f32>,
}

/// A model's soft tokens, by their first id.
#[derive(Default)]
pub(super) struct Registry(Mutex<BTreeMap<u32, Weak<Rows>>>);

impl Model {
    /// Ids for the rows of `embeddings`, which are `[tokens, width]` or `[1, tokens, width]`, and
    /// mean what transformers' `inputs_embeds` do.
    ///
    /// Equal values get the same ids while those are valid, and other values never do. The module
    /// must implement [`forward_embeddings`](super::CausalLm::forward_embeddings), as the built-in
    /// ones do.
    pub fn soft_tokens(&self, embeddings: &Tensor) -> Result<SoftTokens> {
        let token = self.context().tensor(&[0_i32], (1, 1))?;
        let sample = no_grad(|| self.module().input_embeddings(&token));
        let width = sample.ok_or_else(takes_no_embeddings)?.size(-1);
        let count = match *embeddings.sizes() {
            [count @ 1..=MAX_ROWS, given] | [1, count @ 1..=MAX_ROWS, given] if given == width => {
                count
            }
            ref sizes => {
                return Err(Error::Shape(format!(
                    "the embeddings of a prompt are [tokens, {width}], with 1 to {MAX_ROWS} \
                     tokens, and not {sizes:?}"
                )));
            }
        };
        let values = embeddings.detach().float().to_vec::<f32>()?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(Error::InvalidArgument("the embeddings hold NaN or infinity".into()));
        }
        self.soft_tokens.add(count, values)
    }

    /// The soft tokens among `tokens`, each with the place where it first appears.
    pub(super) fn soft_tokens_in(&self, tokens: &[u32]) -> Result<Vec<(usize, SoftTokens)>> {
        let mut found: Vec<(usize, SoftTokens)> = Vec::new();
        let vocab_size = self.module().vocab_size();
        for (at, &token) in tokens.iter().enumerate().filter(|(_, id)| **id as usize >= vocab_size)
        {
            if !found.iter().rev().any(|(_, soft)| soft.range().contains(&token)) {
                let soft = self.soft_tokens.find(token);
                found.push((at, soft.ok_or(Error::UnknownToken { token, vocab_size })?));
            }
        }
        Ok(found)
    }
}

pub(super) fn takes_no_embeddings() -> Error {
    Error::Unsupported(
        "the model takes no embeddings: that needs `input_embeddings` and `forward_embeddings` \
         in its `CausalLm`"
            .into(),
    )
}

pub(super) fn is_soft(token: u32) -> bool {
    token >= FIRST_ID
}

impl SoftTokens {
    pub(super) fn range(&self) -> Range<u32> {
        self.0.range()
    }

    /// All the rows.
    pub(super) fn values(&self) -> &[f32] {
        &self.0.values
    }

    /// The embedding of `token`, if it is one of these.
    pub(super) fn row(&self, token: u32) -> Option<&[f32]> {
        let mut rows = self.values().chunks(self.values().len() / self.len());
        rows.nth(token.checked_sub(self[0])? as usize)
    }
}

impl Rows {
    fn range(&self) -> Range<u32> {
        self.ids[0]..self.ids[0] + self.ids.len() as u32
    }
}

impl Registry {
    fn add(&self, count: usize, values: Vec<f32>) -> Result<SoftTokens> {
        /// All models count together, so that one's ids are unknown to another.
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let mut known = lock(&self.0);
        known.retain(|_, rows| rows.strong_count() > 0);
        let live = Vec::from_iter(known.values().filter_map(Weak::upgrade));
        if let Some(same) = live.iter().find(|rows| rows.values == values) {
            return Ok(SoftTokens(same.clone()));
        }
        // Ids come round again after 2³¹ rows, but not while any cache still holds them.
        for _ in 0..=FIRST_ID as usize / count {
            let first = FIRST_ID | NEXT.fetch_add(count as u32, Relaxed);
            let Some(end) = first.checked_add(count as u32) else { continue };
            if live.iter().all(|rows| rows.range().end <= first || end <= rows.range().start) {
                let rows = Arc::new(Rows { ids: fallible::collect(first..end)?, values });
                known.insert(first, Arc::downgrade(&rows));
                return Ok(SoftTokens(rows));
            }
        }
        Err(Error::InvalidArgument("no ids are left for soft tokens: drop some".into()))
    }

    fn find(&self, token: u32) -> Option<SoftTokens> {
        let rows = lock(&self.0).range(..=token).next_back()?.1.upgrade()?;
        rows.range().contains(&token).then_some(SoftTokens(rows))
    }
}

impl Deref for SoftTokens {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.0.ids
    }
}

impl AsRef<[u32]> for SoftTokens {
    fn as_ref(&self) -> &[u32] {
        self
    }
}

impl fmt::Debug for SoftTokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SoftTokens").field(&self.range()).finish()
    }
}
