//! A KV cache together with the tokens that it was computed from.

use super::pass::Pass;
use super::snapshots::Snapshots;
use crate::model::Model;
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result, fallible};

/// Tokens in one pass over a prompt. More would only enlarge the activations.
const CHUNK: usize = 512;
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
    snapshots: Snapshots,
    /// Whether the model has shown that it keeps state. Then each pass ends with a snapshot.
    is_recurrent: bool,
    /// Whether the cache comes from [`forward_long`](crate::model::CausalLm::forward_long).
    long: bool,
    /// What to start again from if the cache cannot be trusted.
    empty: KvCache,
}

/// What a sequence is read for.
#[derive(Clone, Copy)]
struct Reading<'a> {
    /// How many of its last tokens need logits.
    rows: usize,
    /// For a prompt that later ones may return to, how much it shares with the sequence before.
    shared: Option<usize>,
    cancel: Option<&'a CancelToken>,
}

type Sink<'a> = dyn FnMut(Vec<f32>) -> Result<()> + 'a;

impl PrefixCache {
    pub fn new(empty: KvCache) -> Self {
        let (cache, snapshots) = (empty.clone(), Snapshots::default());
        Self { cache, tokens: Vec::new(), snapshots, is_recurrent: false, long: false, empty }
    }

    pub fn reset(&mut self) {
        self.tokens.clear();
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

    fn shared_with(&self, sequence: &[u32]) -> usize {
        self.tokens.iter().zip(sequence).take_while(|(a, b)| a == b).count()
    }

    /// Computes the rest of `sequence`, after a [`rewind`](Self::rewind).
    fn read(
        &mut self,
        model: &Model,
        sequence: &[u32],
        reading: Reading<'_>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let len = sequence.len();
        // A regeneration shares all of its prompt, and says nothing of where the last message began.
        let is_repeated = reading.shared == Some(len) && self.snapshots.prompt_marks[2] == len;
        if let Some(shared) = reading.shared.filter(|_| !is_repeated) {
            self.snapshots.prompt_marks = [shared, len.saturating_sub(TAIL), len];
        }
        if let Some(logits) = self.snapshots.logits_after(len).filter(|_| reading.rows == 1) {
            return sink(logits.to_vec());
        }
        while self.tokens.len() < len {
            let logits = self.pass(model, sequence, reading).inspect_err(|error| {
                if !matches!(error, Error::Cancelled) {
                    *self = Self::new(self.empty.clone());
                }
            })?;
            sink(logits)?;
        }
        // Without state, the one place to keep is a prompt that a sliding window will pass.
        if reading.shared.is_some() && !self.is_recurrent && self.cache.has_window() {
            self.snapshots = Snapshots::default();
            self.snapshots.push(&self.cache, len, None);
        }
        Ok(())
    }

    /// Computes the next chunk of `sequence`, and gives the logits that are wanted of it.
    fn pass(&mut self, model: &Model, sequence: &[u32], reading: Reading<'_>) -> Result<Vec<f32>> {
        let (start, len) = (self.tokens.len(), sequence.len());
        let whole = len.min(start + CHUNK);
        let cut = reading.next_snapshot(start, len).min(whole);
        let end = if self.is_recurrent { cut } else { whole };
        let rows = (end + reading.rows).saturating_sub(len).min(end - start);
        let (tokens, cancel) = (&sequence[start..end], reading.cancel);
        let mut pass = Pass { tokens, starts: &[start], rows, long: self.long, cancel };

        if self.is_recurrent && tokens.len() == 1 {
            self.snapshots.release_latest();
        }
        self.snapshots.keep_windows(&self.cache, tokens.len());
        let hidden = pass.record(model, &mut self.cache)?;
        // Only a recorded pass shows that a model keeps state, and nothing is computed yet.
        if !self.is_recurrent && self.cache.has_state() {
            self.is_recurrent = true;
            if start == 0 && cut < end {
                drop(hidden);
                self.cache = self.empty.clone();
                return self.pass(model, sequence, reading);
            }
        }
        // A generation from a prefilled prompt could not step back for its last token's logits.
        pass.rows = rows.max(usize::from(self.is_recurrent && end == len));
        let logits = pass.evaluate(model, &self.cache, hidden)?;

        self.tokens.extend(tokens);
        if self.is_recurrent {
            let last = logits.rchunks(model.module().vocab_size().max(1)).next();
            self.snapshots.push(&self.cache, end, last);
        }
        Ok(if rows > 0 { logits } else { Vec::new() })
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
