//! [`GenerateOptions`].

use super::constraint::ConstraintSource;
use super::sampling::setters;
use super::{BeamSearch, Constraint, Sampling};
use crate::CancelToken;
use crate::text::Tokenizer;

/// What to generate. The default is greedy, until an end token or a full context, with no text.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    pub(super) max_tokens: Option<usize>,
    pub(super) sampling: Sampling,
    pub(super) beams: Option<BeamSearch>,
    pub(super) constraint: Option<ConstraintSource>,
    pub(super) tokenizer: Option<Tokenizer>,
    pub(super) stop_strings: Vec<String>,
    pub(super) reply: bool,
    pub(super) ignore_eos: bool,
    pub(super) log_probs: Option<usize>,
    pub(super) speculate: bool,
    pub(super) cancel: Option<CancelToken>,
}

impl GenerateOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stops after this many tokens.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// Turns the tokens into text, and stops at the tokenizer's end tokens as well as the model's.
    pub fn tokenizer(self, tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: Some(tokenizer.clone()), ..self }
    }

    /// Adds a string to stop at, which is left out of the text. It can spell a control token. It
    /// needs a [`tokenizer`](Self::tokenizer).
    pub fn stop_at(mut self, stop: impl Into<String>) -> Self {
        self.stop_strings.push(stop.into());
        self
    }

    /// Allows only the tokens that `constraint` does. Each sequence starts from a clone of it.
    pub fn constraint(self, constraint: impl Constraint + Clone + 'static) -> Self {
        Self { constraint: Some(ConstraintSource::new(constraint)), ..self }
    }

    /// Generates the best text that `search` finds. A step comes once all the beams agree on it.
    ///
    /// Processors, penalties and a constraint apply to each beam's log-probabilities. With a
    /// temperature above 0, continuations are drawn, as in transformers' beam sampling. Beams do not
    /// speculate, and an [`Engine`](super::Engine) refuses them.
    pub fn beams(self, search: BeamSearch) -> Self {
        Self { beams: Some(search), ..self }
    }

    /// Reports the log-probability of each token, and of this many of the likeliest ones.
    pub fn log_probs(self, likeliest: usize) -> Self {
        Self { log_probs: Some(likeliest), ..self }
    }

    /// Ends the generation with [`Error::Cancelled`](crate::Error::Cancelled) once `token` is
    /// cancelled, even in the middle of a long prompt.
    pub fn cancel_on(self, token: &CancelToken) -> Self {
        Self { cancel: Some(token.clone()), ..self }
    }

    setters! {
        /// How each token is chosen.
        sampling: Sampling,
        /// Decodes the tokens as a text of their own, as a chat's reply is, and not as the rest of
        /// the prompt. SentencePiece's space before the first word is then left out, unless there
        /// is a constraint.
        reply: bool,
        /// Treats end tokens as any other.
        ignore_eos: bool,
        /// Guesses the next tokens where the sequence repeats an earlier passage, and checks the
        /// guess in one pass. The tokens are the same but for near-ties. Batches do not speculate.
        speculate: bool,
    }
}
