//! What a generation gives.

use std::time::Duration;

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The token. It is an end token if `stop` is [`StopReason::EndToken`].
    pub token: u32,
    /// The text that has become certain with this token. It is empty without a tokenizer.
    pub text: String,
    /// The probabilities, if they were asked for.
    pub log_probs: Option<LogProbs>,
    /// Why the generation ends, on its last step.
    pub stop: Option<StopReason>,
}

/// Natural logarithms of the model's own probabilities, before any step of sampling.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbs {
    /// That of the chosen token.
    pub chosen: f32,
    /// The likeliest tokens and theirs, best first.
    pub likeliest: Vec<(u32, f32)>,
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// It has as many tokens as were asked for, or a constraint has
    /// [ended it](super::Constraint::steer) for lack of more.
    MaxTokens,
    /// The session can hold no more tokens.
    ContextFull,
    /// The model ended its text or its turn.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// The [`Constraint`](super::Constraint) allows nothing more.
    Complete,
}

/// A whole generation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The new tokens, without an end token.
    pub tokens: Vec<u32>,
    /// Their text, up to a stop string. It is empty without a tokenizer.
    pub text: String,
    /// One entry for each token, if they were asked for.
    pub log_probs: Vec<LogProbs>,
    /// Why the generation ended.
    pub stop: StopReason,
    /// After a [`BeamSearch`](super::BeamSearch), what it ranked the text by: transformers'
    /// `sequences_scores`.
    pub score: Option<f32>,
    /// How many of the prompt's tokens were in the session's cache already. The last never counts.
    pub reused_tokens: usize,
    /// The time taken to reach the first token.
    pub prefill_time: Duration,
    /// The time taken by the tokens after the first.
    pub decode_time: Duration,
}
