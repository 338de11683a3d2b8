//! [`Generation`]: tokens, one at a time.

use std::fmt;
use std::iter::FusedIterator;
use std::time::Instant;

use super::draft::Drafter;
use super::prefix_cache::PrefixCache;
use super::progress::Progress;
use super::{Completion, GenerateOptions, Step};
use crate::model::Model;
use crate::{CancelToken, Error, Result};

/// After a draft that misses, a recurrent model's next pass reads the accepted tokens again. Once
/// they are more than this, it has no draft, so that its state can be kept.
const MAX_REPLAY: usize = 8;

/// The tokens that continue a prompt. Nothing is computed until it is asked for, and dropping the
/// iterator stops the generation. An error is its last item, and leaves the session usable.
#[must_use = "a generation does nothing until it is iterated or finished"]
pub struct Generation<'a> {
    model: &'a Model,
    prefix: &'a mut PrefixCache,
    sequence: &'a mut Vec<u32>,
    progress: Progress,
    cancel: Option<CancelToken>,
    drafter: Option<Drafter>,
    /// The last pass: its draft, and one row of logits before and one after each drafted token.
    draft: Vec<u32>,
    logits: Vec<f32>,
    /// The row for the next token, if the draft has held so far.
    next_row: Option<usize>,
    failed: bool,
}

impl<'a> Generation<'a> {
    pub(super) fn new(
        model: &'a Model,
        prefix: &'a mut PrefixCache,
        sequence: &'a mut Vec<u32>,
        progress: Progress,
        options: &GenerateOptions,
    ) -> Self {
        Self {
            model,
            prefix,
            sequence,
            progress,
            cancel: options.cancel.clone(),
            drafter: options.speculate.then(Drafter::new),
            draft: Vec::new(),
            logits: Vec::new(),
            next_row: None,
            failed: false,
        }
    }

    /// Generates what is left, and returns the whole generation, steps already taken included.
    /// After an error it tries again from where that happened.
    pub fn finish(mut self) -> Result<Completion> {
        while self.progress.remaining() > 0 {
            self.step()?;
        }
        Ok(self.progress.completion)
    }

    fn step(&mut self) -> Result<Step> {
        if self.cancel.as_ref().is_some_and(CancelToken::is_cancelled) {
            return Err(Error::Cancelled);
        }
        let (start, is_first) = (Instant::now(), self.progress.completion.tokens.is_empty());
        let row = match self.next_row.take() {
            Some(row) => row,
            None if is_first => self.read_prompt().map(|()| 0)?,
            None => self.run_pass().map(|()| 0)?,
        };
        let vocab_size = self.model.module().vocab_size();
        let step =
            self.progress.advance(self.sequence, &self.logits[row * vocab_size..][..vocab_size])?;

        if self.draft.get(row) == Some(&step.token) {
            self.next_row = Some(row + 1);
        } else if let Some(drafter) = self.drafter.as_mut().filter(|_| !self.draft.is_empty()) {
            drafter.record(row);
        }
        let Completion { prefill_time, decode_time, .. } = &mut self.progress.completion;
        *if is_first { prefill_time } else { decode_time } += start.elapsed();
        Ok(step)
    }

    fn read_prompt(&mut self) -> Result<()> {
        (self.progress.completion.reused_tokens, self.logits) =
            self.prefix.prompt(self.model, self.sequence, self.cancel.as_ref())?;
        Ok(())
    }

    fn run_pass(&mut self) -> Result<()> {
        let length = self.sequence.len();
        // A draft must not make a short sequence count as a long one.
        let short = self.model.module().short_length().and_then(|short| short.checked_sub(length));
        let limit = (self.progress.remaining() - 1).min(short.unwrap_or(usize::MAX));
        let drafter = (self.drafter.as_ref())
            .filter(|_| length - self.prefix.rewind(self.model, self.sequence, 1) <= MAX_REPLAY);
        self.draft = drafter.map(|drafter| drafter.draft(self.sequence, limit)).unwrap_or_default();

        self.sequence.extend(&self.draft);
        let rows = self.draft.len() + 1;
        let logits = self.prefix.logits(self.model, self.sequence, rows, self.cancel.as_ref());
        self.sequence.truncate(length);
        self.logits = logits?;
        Ok(())
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Self::Item> {
        let step = (!self.failed && self.progress.remaining() > 0).then(|| self.step())?;
        self.failed = step.is_err();
        Some(step)
    }
}

impl FusedIterator for Generation<'_> {}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("tokens", &self.sequence.len()).finish_non_exhaustive()
    }
}
