//! A KV cache together with the tokens that it was computed from.

mod saving;

use std::sync::Arc;

pub(super) use saving::Outline;

use super::pass::{self, Pass};
use super::snapshots::Snapshots;
use crate::model::{Model, SoftTokens};
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result, fallible};

/// Tokens in one pass over a prompt. More would only enlarge the activations.
pub(super) const CHUNK: usize = 512;
/// A chat template may spell the end of a prompt differently once a reply follows, as when it drops
/// an opening `<think>`. So recurrent state is also saved this many tokens before that end.
const TAIL: usize = 8;
/// Where a prompt leaves the last one, the next may too. Recurrent state is saved there, at the
/// cost of a pass, if at least this many tokens had to be read again to get there.
const LONG_REPLAY: usize = 32;

#[derive(Clone)]
pub(super) struct PrefixCache {
    /// It may run ahead of `tokens`, after a pass that was cancelled.
    pub cache: KvCache,
    tokens: Vec<u32>,
    /// Those in `tokens`, by their places. While they are held, their ids mean nothing else.
    soft_tokens: Vec<(usize, SoftTokens)>,
    snapshots: Snapshots,
    /// Whether the model has shown that it keeps state. Then each pass ends with a snapshot.
    is_recurrent: bool,
    /// Whether the cache comes from [`forward_long`](crate::model::CausalLm::forward_long).
    long: bool,
    /// The length of the latest prompt.
    prompt_len: usize,
}

/// What a sequence is read for.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    /// How many of its last tokens need logits.
    pub rows: usize,
    /// For a prompt that later ones may return to, how much it shares with the sequence before.
    pub shared: Option<usize>,
    pub cancel: Option<&'a CancelToken>,
}

type Sink<'a> = dyn FnMut(Vec<f32>) -> Result<()> + 'a;

impl PrefixCache {
    pub fn new(cache: KvCache) -> Self {
        let (tokens, soft_tokens, snapshots) = Default::default();
        Self {
            cache,
            tokens,
            soft_tokens,
            snapshots,
            is_recurrent: false,
            long: false,
            prompt_len: 0,
        }
    }

    /// An empty one for the same model.
    pub fn emptied(&self) -> Self {
        Self { is_recurrent: self.is_recurrent, long: self.long, ..Self::new(self.cache.emptied()) }
    }

    /// Starts again, for when the cache cannot be trusted.
    pub fn discard(&mut self) {
        *self = self.emptied();
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_long(&self) -> bool {
        self.long
    }

    pub fn is_recurrent(&self) -> bool {
        self.is_recurrent
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.cache.bytes() + self.snapshots.bytes(&self.cache, self.len())
    }

    pub fn reset(&mut self) {
        self.tokens.clear();
        self.soft_tokens.clear();
        self.cache.reset();
        self.snapshots = Snapshots::default();
    }

    /// Keeps as much of `sequence` as it can, short of its last `rows` tokens, and says how much.
    pub fn rewind(&mut self, model: &Model, sequence: &[u32], rows: usize) -> usize {
        let long = model.is_long(sequence.len());
        if std::mem::replace(&mut self.long, long) != long {
            self.reset();
        }
        let shared = self.shared_with(sequence);
        let is_answered = rows == 1 && self.snapshots.logits_after(sequence.len()).is_some();
        let wanted = match is_answered && shared == sequence.len() {
            true => shared,
            false => shared.min(sequence.len() - rows),
        };
        let held = match !self.is_recurrent && self.cache.truncate(wanted).is_ok() {
            true => wanted,
            false => self.snapshots.restore(&mut self.cache, wanted),
        };
        self.tokens.truncate(held);
        self.soft_tokens.retain(|(at, _)| *at < held);
        self.snapshots.truncate(held);
        held.min(sequence.len() - rows)
    }

    /// Comes to hold `prompt`, for later prompts to start with.
    pub fn prefill(&mut self, model: &Model, prompt: &[u32]) -> Result<()> {
        let reading = Reading { rows: 0, shared: Some(self.shared_with(prompt)), cancel: None };
        self.rewind(model, prompt, 0);
        self.snapshots.prefill_mark = prompt.len();
        self.read(model, prompt, reading, &mut |_| Ok(()))
    }

    /// Comes to hold `prompt`, in a way that the next turn or a regeneration can return to. Gives
    /// the number of tokens that it had already, and the logits of the last.
    pub fn prompt(
        &mut self,
        model: &Model,
        prompt: &[u32],
        cancel: Option<&CancelToken>,
    ) -> Result<(usize, Vec<f32>)> {
        let reading = Reading { rows: 1, shared: Some(self.shared_with(prompt)), cancel };
        let (reused, mut logits) = (self.rewind(model, prompt, 1), Vec::new());
        self.read(model, prompt, reading, &mut appending_to(&mut logits))?;
        Ok((reused, logits))
    }

    /// Comes to hold `sequence`, and gives the logits of its last `rows` tokens.
    pub fn logits(
        &mut self,
        model: &Model,
        sequence: &[u32],
        rows: usize,
        cancel: Option<&CancelToken>,
    ) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        self.run(model, sequence, rows, cancel, &mut appending_to(&mut logits))?;
        Ok(logits)
    }

    /// As [`logits`](Self::logits), but hands them to `sink` one chunk at a time.
    pub fn run(
        &mut self,
        model: &Model,
        sequence: &[u32],
        rows: usize,
        cancel: Option<&CancelToken>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        self.rewind(model, sequence, rows);
        self.read(model, sequence, Reading { rows, shared: None, cancel }, sink)
    }

    pub fn shared_with(&self, sequence: &[u32]) -> usize {
        self.tokens.iter().zip(sequence).take_while(|(a, b)| a == b).count()
    }

    /// Whether `prompt` repeats the latest prompt or goes on from it, as a next turn does.
    pub fn is_continued_by(&self, prompt: &[u32]) -> bool {
        let last = self.prompt_len.min(self.len());
        let respelled = if prompt.len() > last + TAIL { TAIL.min(last / 4) } else { 0 };
        self.shared_with(prompt) + respelled >= last
    }

    /// Computes the rest of `sequence`, after a [`rewind`](Self::rewind).
    fn read(
        &mut self,
        model: &Model,
        sequence: &[u32],
        reading: Reading<'_>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        if let Some(logits) = self.begin_prompt(sequence.len(), reading.shared, reading.rows) {
            return sink(logits.to_vec());
        }
        while self.tokens.len() < sequence.len() {
            let logits = self.pass(model, sequence, reading, CHUNK).inspect_err(|error| {
                if !matches!(error, Error::Cancelled) {
                    self.discard();
                }
            })?;
            sink(logits)?;
        }
        if reading.shared.is_some() {
            self.end_prompt();
        }
        Ok(())
    }

    /// Prepares to read up to `len` tokens. Gives the logits of the last, if they were kept.
    pub fn begin_prompt(
        &mut self,
        len: usize,
        shared: Option<usize>,
        rows: usize,
    ) -> Option<Arc<[f32]>> {
        // A regeneration shares all of its prompt, and says nothing of where the last message began.
        let is_repeated = shared == Some(len) && self.snapshots.prompt_marks[2] == len;
        if let Some(shared) = shared {
            self.prompt_len = len;
            if !is_repeated {
                self.snapshots.prompt_marks = [shared, len.saturating_sub(TAIL), len];
            }
        }
        self.snapshots.logits_after(len).filter(|_| rows == 1)
    }

    /// Without state, the one place to keep is a prompt that a sliding window will pass.
    pub fn end_prompt(&mut self) {
        if !self.is_recurrent && self.cache.has_window() {
            self.snapshots = Snapshots::default();
            self.snapshots.push(&self.cache, self.tokens.len(), None);
        }
    }

    /// To be called before the cache is given `tokens` more.
    pub fn begin_pass(&mut self, tokens: usize) {
        if self.is_recurrent && tokens == 1 {
            self.snapshots.release_latest();
        }
        self.snapshots.keep_windows(&self.cache, tokens);
    }

    /// Computes at most `limit` more tokens of `sequence`, and gives the logits that are wanted.
    pub fn pass(
        &mut self,
        model: &Model,
        sequence: &[u32],
        reading: Reading<'_>,
        limit: usize,
    ) -> Result<Vec<f32>> {
        let (start, len) = (self.tokens.len(), sequence.len());
        let whole = len.min(start + limit);
        let cut = reading.next_snapshot(start, len).min(whole);
        let end = if self.is_recurrent { cut } else { whole };
        let rows = (end + reading.rows).saturating_sub(len).min(end - start);
        let tokens = &sequence[start..end];

        self.begin_pass(tokens.len());
        let pass = Pass { tokens, starts: &[start], long: self.long };
        let hidden = pass.record(model, &mut self.cache)?;
        // Only a recorded pass shows that a model keeps state, and nothing is computed yet.
        if !self.is_recurrent && self.cache.has_state() {
            self.is_recurrent = true;
            if start == 0 && cut < end {
                drop(hidden);
                self.cache = self.cache.emptied();
                return self.pass(model, sequence, reading, limit);
            }
        }
        // A generation from a prefilled prompt could not step back for its last token's logits.
        let computed = rows.max(usize::from(self.is_recurrent && end == len));
        let wanted =
            (computed > 0).then(move || hidden.narrow(1, tokens.len() - computed, computed));
        let logits = pass::evaluate(model, [&self.cache], wanted, reading.cancel)?;

        self.add_tokens(model, tokens);
        if self.is_recurrent {
            let last = logits.rchunks(model.module().vocab_size().max(1)).next();
            self.snapshots.push(&self.cache, end, last);
        }
        Ok(if rows > 0 { logits } else { Vec::new() })
    }

    /// Takes note of `tokens`, which a pass with other sequences has added to the cache.
    ///
    /// The state is now a row of theirs, so a snapshot takes a copy, and only if it is to be kept.
    pub fn end_packed_pass(&mut self, model: &Model, tokens: &[u32], logits: Option<&[f32]>) {
        self.add_tokens(model, tokens);
        self.is_recurrent |= self.cache.has_state();
        if self.is_recurrent && self.snapshots.is_due(self.len()) {
            let mut copy = self.cache.clone();
            copy.unshare_states();
            // Without it, a rewind only replays more.
            if model.context().eval(copy.states()).is_ok() {
                self.snapshots.push(&copy, self.tokens.len(), logits);
            }
        }
    }

    /// The sequence that they come from keeps their soft tokens valid until then.
    fn add_tokens(&mut self, model: &Model, tokens: &[u32]) {
        let (soft, start) = (model.soft_tokens_in(tokens).unwrap_or_default(), self.len());
        self.soft_tokens.extend(soft.into_iter().map(|(at, soft)| (start + at, soft)));
        self.tokens.extend(tokens);
    }

    /// Undoes a pass that was cancelled, or that failed for another sequence's sake.
    pub fn recover(&mut self, model: &Model, sequence: &[u32]) {
        self.is_recurrent |= self.cache.has_state();
        self.rewind(model, sequence, 1);
    }

    /// Makes the last state its own and a snapshot, after passes with other sequences.
    pub fn settle(&mut self, model: &Model) -> Result<()> {
        if self.is_recurrent && self.snapshots.latest() == self.len() {
            self.snapshots.restore(&mut self.cache, self.tokens.len());
        } else if self.is_recurrent {
            self.cache.unshare_states();
            model.context().eval(self.cache.states())?;
            self.snapshots.push(&self.cache, self.tokens.len(), None);
        }
        Ok(())
    }

    /// Copies the tokens that it holds, so that the cache that it is a clone of is not copied whole.
    pub fn unshare(&mut self, model: &Model) -> Result<()> {
        self.cache.unshare();
        model.context().eval(self.cache.tensors())
    }
}

impl Reading<'_> {
    /// The first length after `start` at which recurrent state is worth a pass of its own.
    fn next_snapshot(&self, start: usize, len: usize) -> usize {
        let tail = len.saturating_sub(TAIL);
        match self.shared {
            Some(shared) if (start + LONG_REPLAY..tail).contains(&shared) => shared,
            Some(_) if start + TAIL <= tail => tail,
            _ => len,
        }
    }
}

fn appending_to(all: &mut Vec<f32>) -> impl FnMut(Vec<f32>) -> Result<()> {
    |logits| {
        if all.is_empty() {
            *all = logits;
        } else {
            fallible::reserve(all, logits.len())?;
            all.extend(logits);
        }
        Ok(())
    }
}
