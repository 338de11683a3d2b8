//! [`Generation`]: tokens, one at a time.

use std::fmt;
use std::iter::FusedIterator;
use std::ops::Deref;
use std::time::Instant;

use super::beam_search::Search;
use super::draft::Drafter;
use super::progress::Progress;
use super::session::SessionState;
use super::{Completion, GenerateOptions, Session, Step};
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
    session: &'a mut SessionState,
    decoding: Strategy,
}

/// A [`Generation`] that owns its session, and so can be stored, returned or sent to a thread.
///
/// ```
/// use std::sync::Arc;
/// use ggml_torch::model::{GenerateOptions, Model, Session};
///
/// let model = Model::open(&ggml_torch::Context::cpu()?, "tests/data/generation/model.gguf")?;
/// let options = GenerateOptions::new().max_tokens(4).ignore_eos(true);
/// let mut generation = Session::new(Arc::new(model)).into_generation(&[1, 2], &options)?;
/// let thread = std::thread::spawn(move || generation.finish().map(|_| generation.into_session()));
/// assert_eq!(thread.join().unwrap()?.tokens().len(), 6);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[must_use = "a generation does nothing until it is iterated or finished"]
pub struct OwnedGeneration<M> {
    session: Session<M>,
    decoding: Strategy,
}

/// A generation, apart from its session.
pub(super) struct Strategy {
    kind: Kind,
    failed: bool,
}

enum Kind {
    Single(Box<Decoding>),
    Beams(Box<Search>),
}

/// The generation of one sequence, token by token.
pub(super) struct Decoding {
    progress: Progress,
    cancel: Option<CancelToken>,
    drafter: Option<Drafter>,
    /// The last pass: its draft, and one row of logits before and one after each drafted token.
    draft: Vec<u32>,
    /// Whether the draft is a draft model's, and not a passage of the sequence.
    is_from_model: bool,
    logits: Vec<f32>,
    /// The row for the next token, if the draft has held so far.
    next_row: Option<usize>,
}

impl<'a> Generation<'a> {
    pub(super) fn new(model: &'a Model, session: &'a mut SessionState, decoding: Strategy) -> Self {
        Self { model, session, decoding }
    }

    /// Generates what is left, and returns the whole generation, steps already taken included.
    /// After an error it tries again from where that happened.
    pub fn finish(mut self) -> Result<Completion> {
        Ok(self.decoding.finish(self.model, self.session)?.swap_remove(0))
    }
}

impl<M: Deref<Target = Model>> OwnedGeneration<M> {
    pub(super) fn new(session: Session<M>, decoding: Strategy) -> Self {
        Self { session, decoding }
    }

    /// As [`Generation::finish`].
    pub fn finish(&mut self) -> Result<Completion> {
        Ok(self.decoding.finish(&self.session.model, &mut self.session.state)?.swap_remove(0))
    }

    /// Stops, and gives back the session with the tokens so far.
    pub fn into_session(self) -> Session<M> {
        self.session
    }
}

impl Strategy {
    pub fn single(decoding: Decoding) -> Self {
        Self { kind: Kind::Single(Box::new(decoding)), failed: false }
    }

    pub fn beams(search: Search) -> Self {
        Self { kind: Kind::Beams(Box::new(search)), failed: false }
    }

    fn next(&mut self, model: &Model, session: &mut SessionState) -> Option<Result<Step>> {
        let step = (!self.failed).then(|| self.step(model, session).transpose())??;
        self.failed = step.is_err();
        Some(step)
    }

    /// One text or more, best first.
    pub fn finish(&mut self, model: &Model, session: &mut SessionState) -> Result<Vec<Completion>> {
        while self.step(model, session)?.is_some() {}
        Ok(match &self.kind {
            Kind::Single(decoding) => vec![decoding.progress.completion.clone()],
            Kind::Beams(search) => search.completions(),
        })
    }

    fn step(&mut self, model: &Model, session: &mut SessionState) -> Result<Option<Step>> {
        match &mut self.kind {
            Kind::Single(decoding) if decoding.progress.remaining() == 0 => Ok(None),
            Kind::Single(decoding) => decoding.step(model, session).map(Some),
            Kind::Beams(search) => search.next(model, session),
        }
    }
}

impl Decoding {
    pub fn new(progress: Progress, options: &GenerateOptions) -> Self {
        Self {
            progress,
            cancel: options.cancel.clone(),
            drafter: options.speculate.then(Drafter::new),
            draft: Vec::new(),
            is_from_model: false,
            logits: Vec::new(),
            next_row: None,
        }
    }

    fn step(&mut self, model: &Model, session: &mut SessionState) -> Result<Step> {
        if self.cancel.as_ref().is_some_and(CancelToken::is_cancelled) {
            return Err(Error::Cancelled);
        }
        let (start, is_first) = (Instant::now(), self.progress.completion.tokens.is_empty());
        let row = match self.next_row.take() {
            Some(row) => row,
            None if is_first => self.read_prompt(model, session).map(|()| 0)?,
            None => self.run_pass(model, session).map(|()| 0)?,
        };
        let vocab_size = model.module().vocab_size();
        let logits = &self.logits[row * vocab_size..][..vocab_size];
        let step = self.progress.advance(&mut session.tokens, logits)?;

        if self.draft.get(row) == Some(&step.token) {
            self.next_row = Some(row + 1);
        } else if !self.draft.is_empty() {
            match (&mut session.draft_model, &mut self.drafter) {
                (Some(draft_model), _) if self.is_from_model => {
                    draft_model.record(row == self.draft.len())
                }
                (_, Some(drafter)) => drafter.record(row),
                _ => {}
            }
        }
        let Completion { prefill_time, decode_time, .. } = &mut self.progress.completion;
        *if is_first { prefill_time } else { decode_time } += start.elapsed();
        Ok(step)
    }

    fn read_prompt(&mut self, model: &Model, session: &mut SessionState) -> Result<()> {
        (self.progress.completion.reused_tokens, self.logits) =
            session.prefix.prompt(model, &session.tokens, self.cancel.as_ref())?;
        Ok(())
    }

    fn run_pass(&mut self, model: &Model, session: &mut SessionState) -> Result<()> {
        let SessionState { tokens: sequence, prefix, draft_model, .. } = session;
        let length = sequence.len();
        // A draft must not make a short sequence count as a long one.
        let short = model.module().short_length().and_then(|short| short.checked_sub(length));
        let limit = (self.progress.remaining() - 1).min(short.unwrap_or(usize::MAX));
        let may_draft = (self.drafter.is_some() || draft_model.is_some())
            && length - prefix.rewind(model, sequence, 1) <= MAX_REPLAY;
        let drafter = self.drafter.as_ref().filter(|_| may_draft);
        self.draft = drafter.map(|drafter| drafter.draft(sequence, limit)).unwrap_or_default();
        self.is_from_model = may_draft && self.draft.is_empty();
        if let Some(draft_model) = draft_model.as_mut().filter(|_| self.is_from_model) {
            self.draft = draft_model.draft(model, sequence, limit, self.cancel.as_ref())?;
        }

        sequence.extend(&self.draft);
        let logits = prefix.logits(model, sequence, self.draft.len() + 1, self.cancel.as_ref());
        sequence.truncate(length);
        self.logits = logits?;
        Ok(())
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Self::Item> {
        self.decoding.next(self.model, self.session)
    }
}

impl<M: Deref<Target = Model>> Iterator for OwnedGeneration<M> {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Self::Item> {
        self.decoding.next(&self.session.model, &mut self.session.state)
    }
}

impl<M: Deref<Target = Model>> FusedIterator for OwnedGeneration<M> {}

impl FusedIterator for Generation<'_> {}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tokens = self.session.tokens.len();
        f.debug_struct("Generation").field("tokens", &tokens).finish_non_exhaustive()
    }
}

impl<M> fmt::Debug for OwnedGeneration<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedGeneration").field("session", &self.session).finish_non_exhaustive()
    }
}
