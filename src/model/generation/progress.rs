//! The state of one sequence that is being generated, apart from its cache.

use std::time::Duration;

use super::constraint::{ConstraintSource, Forkable};
use super::{Completion, GenerateOptions, LogProbs, Sampler, Step, StopReason, logits};
use crate::model::{Model, SoftTokens};
use crate::text::{TextStream, Tokenizer};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Progress {
    sampler: Sampler,
    constraint: Option<Box<dyn Forkable>>,
    stream: Option<TextStream>,
    end_tokens: Vec<u32>,
    log_probs: Option<usize>,
    /// Keeps those of the prompt valid.
    pub soft_tokens: Vec<(usize, SoftTokens)>,
    /// How many more tokens may come.
    remaining: usize,
    /// Whether the constraint has turned the text towards an end, for lack of tokens.
    is_steered: bool,
    /// Its `stop` starts as the limit that `remaining` counts down to.
    pub completion: Completion,
}

impl Progress {
    /// For a generation from `prompt`, in a sequence of at most `capacity` tokens.
    pub fn new(
        model: &Model,
        prompt: &[u32],
        options: &GenerateOptions,
        capacity: usize,
    ) -> Result<Self> {
        if options.beams.is_some() {
            return Err(Error::Unsupported("a beam search needs a session of its own".into()));
        }
        if prompt.is_empty() {
            return Err(Error::InvalidArgument("the prompt is empty".into()));
        }
        model.check_sequence(prompt, capacity)?;
        // The last token is never fed back, so it needs no room.
        let room = (capacity - prompt.len()).saturating_add(1);
        let tokenizer = options.tokenizer.as_ref();
        if tokenizer.is_none() && !options.stop_strings.is_empty() {
            return Err(Error::InvalidArgument("stop strings need a tokenizer".into()));
        }
        let stream = |tokenizer: &Tokenizer| {
            // A constraint has seen a space before the first word, so it belongs to the text.
            let stream =
                tokenizer.stream().starts_text(options.reply && options.constraint.is_none());
            options.stop_strings.iter().fold(stream, TextStream::stop_at)
        };
        let mut end_tokens =
            [model.end_tokens(), tokenizer.map_or(&[], Tokenizer::end_tokens)].concat();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let (remaining, stop) = match options.max_tokens {
            Some(wanted) if wanted <= room => (wanted, StopReason::MaxTokens),
            _ => (room, StopReason::ContextFull),
        };
        Ok(Self {
            sampler: Sampler::new(&options.sampling)?,
            constraint: options.constraint.as_ref().map(ConstraintSource::start),
            stream: tokenizer.map(stream),
            end_tokens: if options.ignore_eos { Vec::new() } else { end_tokens },
            log_probs: options.log_probs,
            soft_tokens: model.soft_tokens_in(prompt)?,
            remaining,
            is_steered: false,
            completion: Completion {
                tokens: Vec::new(),
                text: String::new(),
                log_probs: Vec::new(),
                stop,
                score: None,
                reused_tokens: 0,
                prefill_time: Duration::ZERO,
                decode_time: Duration::ZERO,
            },
        })
    }

    pub fn remaining(&self) -> usize {
        self.remaining
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    pub fn constraint(&mut self) -> Option<&mut Box<dyn Forkable>> {
        self.constraint.as_mut()
    }

    /// Chooses a token from `logits` and adds it to `sequence`.
    pub fn advance(&mut self, sequence: &mut Vec<u32>, logits: &[f32]) -> Result<Step> {
        let token = self.sampler.sample_within(sequence, logits, self.constraint.as_mut())?;
        let other = self.constraint.as_mut().and_then(|own| own.steer(token, self.remaining - 1));
        self.is_steered |= other.is_some();
        let token = other.unwrap_or(token);
        self.accept(token, logits).inspect(|_| sequence.push(token))
    }

    /// Moves past `token`, which was chosen from `logits`.
    pub fn accept(&mut self, token: u32, logits: &[f32]) -> Result<Step> {
        let log_probs = self.log_probs.map(|count| log_probs(logits, token, count)).transpose()?;
        self.constraint.as_mut().map_or(Ok(()), |constraint| constraint.accept(token))?;
        self.remaining -= 1;

        let mut text = String::new();
        if self.end_tokens.contains(&token) {
            self.end(StopReason::EndToken);
        } else {
            self.completion.tokens.push(token);
            self.completion.log_probs.extend(log_probs.clone());
            text.extend(self.stream.as_mut().map(|stream| stream.push(token)));
            if self.stream.as_ref().is_some_and(TextStream::is_stopped) {
                self.end(StopReason::StopString);
            } else if self.constraint.as_ref().is_some_and(|constraint| constraint.is_complete()) {
                self.end(StopReason::Complete);
            }
        }
        let stop = (self.remaining == 0).then_some(self.completion.stop);
        text.extend(stop.and(self.stream.as_mut()).map(TextStream::flush));
        self.completion.text += &text;
        Ok(Step { token, text, log_probs, stop })
    }

    fn end(&mut self, reason: StopReason) {
        self.remaining = 0;
        if !self.is_steered {
            self.completion.stop = reason;
        }
    }
}

fn log_probs(logits: &[f32], token: u32, count: usize) -> Result<LogProbs> {
    let excess = logits::log_sum_exp(logits)?;
    let mut likeliest = logits::top(logits, count, f32::MIN);
    likeliest.iter_mut().for_each(|(_, logit)| *logit -= excess);
    Ok(LogProbs { chosen: logits[token as usize] - excess, likeliest })
}
