//! One request, as the scheduler holds it.

use std::time::Duration;

use super::scheduler::Client;
use crate::error::caught;
use crate::model::generation::prefix_cache::{PrefixCache, Reading};
use crate::model::generation::progress::Progress;
use crate::model::{GenerateOptions, Model, Step};
use crate::nn::KvCache;
use crate::{CancelToken, Error};

pub(super) struct Sequence<C> {
    pub client: C,
    /// The prompt, and what was generated after it.
    pub tokens: Vec<u32>,
    prompt_len: usize,
    pub progress: Progress,
    cancel: Option<CancelToken>,
    pub prefix: PrefixCache,
    /// How much the prompt shares with the sequence whose cache it started from, once it has.
    pub shared: Option<usize>,
    /// What this step of the scheduler has brought.
    pub step: Option<Step>,
    pub error: Option<Error>,
}

impl<C: Client> Sequence<C> {
    pub fn new(client: C, prompt: &[u32], progress: Progress, options: &GenerateOptions) -> Self {
        Self {
            client,
            tokens: prompt.to_vec(),
            prompt_len: prompt.len(),
            progress,
            cancel: options.cancel.clone(),
            prefix: PrefixCache::new(KvCache::new()),
            shared: None,
            step: None,
            error: None,
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.client.has_left() || self.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }

    pub fn has_ended(&self) -> bool {
        self.error.is_some() || self.progress.remaining() == 0
    }

    pub fn is_in_prompt(&self) -> bool {
        self.tokens.len() == self.prompt_len
    }

    /// The tokens that its cache lacks.
    pub fn unread(&self) -> &[u32] {
        &self.tokens[self.prefix.len()..]
    }

    /// Reads up to `limit` tokens in a pass of its own, and takes a step if they were the last.
    pub fn run_alone(&mut self, model: &Model, limit: usize) {
        let shared = self.shared.filter(|_| self.is_in_prompt());
        let reading = Reading { rows: 1, shared, cancel: self.cancel.as_ref() };
        match caught(|| self.prefix.pass(model, &self.tokens, reading, limit)) {
            Ok(logits) if logits.is_empty() => {}
            Ok(logits) => self.advance(model, &logits),
            Err(error) => {
                match error {
                    Error::Cancelled => self.prefix.recover(model, &self.tokens),
                    _ => self.prefix.discard(),
                }
                self.error = Some(error);
            }
        }
    }

    /// Chooses the token after the last.
    pub fn advance(&mut self, model: &Model, logits: &[f32]) {
        if self.is_in_prompt() {
            self.prefix.end_prompt();
        }
        match caught(|| self.progress.advance(&mut self.tokens, logits)) {
            Ok(step) => self.step = Some(step),
            Err(error) => self.error = Some(error),
        }
        if !self.has_ended() && model.is_long(self.tokens.len()) != self.prefix.is_long() {
            self.prefix.rewind(model, &self.tokens, 1);
        }
    }

    /// Counts the time of the pass that it has just been in.
    pub fn add_time(&mut self, time: Duration) {
        let completion = &mut self.progress.completion;
        match self.tokens.len() - usize::from(self.step.is_some()) <= self.prompt_len {
            true => completion.prefill_time += time,
            false => completion.decode_time += time,
        }
    }
}
