//! The state of one sequence that is being generated, apart from its cache.

use std::time::Duration;

use super::sampling::Sampler;
use super::{Completion, GenerateOptions, LogProbs, Step, StopReason, logits};
use crate::model::Model;
use crate::text::{TextStream, Tokenizer};
use crate::{Error, Result};

pub(super) struct Progress {
    sampler: Sampler,
    stream: Option<TextStream>,
    end_tokens: Vec<u32>,
    log_probs: Option<usize>,
    /// How many more tokens may come.
    remaining: usize,
    /// Its `stop` starts as the limit that `remaining` counts down to.
    pub completion: Completion,
}

impl Progress {
    /// `room` is the number of tokens that the session has room to generate.
    pub fn new(model: &Model, options: &GenerateOptions, room: usize) -> Result<Self> {
        let tokenizer = options.tokenizer.as_ref();
        if tokenizer.is_none() && !options.stop_strings.is_empty() {
            return Err(Error::InvalidArgument("stop strings need a tokenizer".into()));
        }
        let stream = |tokenizer: &Tokenizer| {
            let stream = tokenizer.stream().starts_text(options.reply);
            options.stop_strings.iter().fold(stream, TextStream::stop_at)
        };
        let end_tokens =
            [model.end_tokens(), tokenizer.map_or(&[], Tokenizer::end_tokens)].concat();
        let (remaining, stop) = match options.max_tokens {
            Some(wanted) if wanted <= room => (wanted, StopReason::MaxTokens),
            _ => (room, StopReason::ContextFull),
        };
        Ok(Self {
            sampler: Sampler::new(&options.sampling)?,
            stream: tokenizer.map(stream),
            end_tokens: if options.ignore_eos { Vec::new() } else { end_tokens },
            log_probs: options.log_probs,
            remaining,
            completion: Completion {
                tokens: Vec::new(),
                text: String::new(),
                log_probs: Vec::new(),
                stop,
                reused_tokens: 0,
                prefill_time: Duration::ZERO,
                decode_time: Duration::ZERO,
            },
        })
    }

    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Chooses a token from `logits` and adds it to `sequence`.
    pub fn advance(&mut self, sequence: &mut Vec<u32>, logits: &[f32]) -> Result<Step> {
        let token = self.sampler.sample(sequence, logits)?;
        let log_probs = self.log_probs.map(|count| log_probs(logits, token, count)).transpose()?;
        sequence.push(token);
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
            }
        }
        let stop = (self.remaining == 0).then_some(self.completion.stop);
        text.extend(stop.and(self.stream.as_mut()).map(TextStream::flush));
        self.completion.text += &text;
        Ok(Step { token, text, log_probs, stop })
    }

    fn end(&mut self, reason: StopReason) {
        (self.remaining, self.completion.stop) = (0, reason);
    }
}

fn log_probs(logits: &[f32], token: u32, count: usize) -> Result<LogProbs> {
    let excess = logits::log_sum_exp(logits)?;
    let mut likeliest = logits::top(logits, count, f32::MIN);
    likeliest.iter_mut().for_each(|(_, logit)| *logit -= excess);
    Ok(LogProbs { chosen: logits[token as usize] - excess, likeliest })
}
