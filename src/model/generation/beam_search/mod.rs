//! Beam search: the likeliest continuations so far, each with a fork of the cache.

mod options;
mod passes;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub use options::{BeamSearch, EarlyStopping};

use super::prefix_cache::PrefixCache;
use super::progress::Progress;
use super::session::SessionState;
use super::{Completion, GenerateOptions, Sampler, Step};
use crate::model::Model;
use crate::{CancelToken, Error, Result};

/// A text that is being generated, or has ended.
#[derive(Clone)]
struct Hypothesis {
    progress: Progress,
    log_prob: f32,
    /// Those that the caller has not had yet.
    steps: VecDeque<Step>,
}

struct Beam {
    text: Hypothesis,
    /// The prompt, and what was generated after it.
    tokens: Vec<u32>,
    prefix: PrefixCache,
    /// Whether its cache is still another's too.
    is_fork: bool,
    /// Those of its last token, or none before the pass.
    logits: Vec<f32>,
}

/// A token that may follow a beam.
struct Candidate {
    beam: usize,
    token: u32,
    log_prob: f32,
    /// The best of these are taken. Without sampling it is the log-probability.
    priority: f64,
}

pub(super) struct Search {
    settings: BeamSearch,
    sampler: Sampler,
    cancel: Option<CancelToken>,
    /// The start of every text.
    root: Progress,
    /// Best first.
    running: Vec<Beam>,
    /// Best first, with their scores.
    finished: Vec<(f32, Hypothesis)>,
    /// How many tokens each running beam has generated.
    length: usize,
    may_pack: bool,
    reused_tokens: usize,
    /// Of the first token, and of the others.
    times: [Duration; 2],
}

impl Search {
    pub fn new(settings: BeamSearch, root: Progress, options: &GenerateOptions) -> Result<Self> {
        settings.check()?;
        Ok(Self {
            settings,
            sampler: Sampler::for_beams(&options.sampling)?,
            cancel: options.cancel.clone(),
            root,
            running: Vec::new(),
            finished: Vec::new(),
            length: 0,
            may_pack: true,
            reused_tokens: 0,
            times: [Duration::ZERO; 2],
        })
    }

    /// The best text's next step, once every text that could still be the best has it.
    pub fn next(&mut self, model: &Model, session: &mut SessionState) -> Result<Option<Step>> {
        loop {
            if let Some(step) = self.take_certain_step() {
                session.tokens.push(step.token);
                return Ok(Some(step));
            }
            let has_ended = self.running.is_empty() && self.length > 0;
            if has_ended || self.root.remaining() == 0 {
                return Ok(None);
            }
            if self.cancel.as_ref().is_some_and(CancelToken::is_cancelled) {
                return Err(Error::Cancelled);
            }
            let (start, is_later) = (Instant::now(), self.length > 0);
            if self.running.is_empty() {
                self.read_prompt(model, session)?;
            }
            passes::run(model, &mut self.running, &mut self.may_pack, self.cancel.as_ref())?;
            self.extend()?;
            self.times[usize::from(is_later)] += start.elapsed();
        }
    }

    /// The finished texts, best first. There is at least one once the search has ended.
    pub fn completions(&self) -> Vec<Completion> {
        let [prefill_time, decode_time] = self.times;
        let completion = |(score, text): &(f32, Hypothesis)| Completion {
            score: Some(*score),
            reused_tokens: self.reused_tokens,
            prefill_time,
            decode_time,
            ..text.progress.completion.clone()
        };
        match self.finished.is_empty() {
            true => vec![self.root.completion.clone()],
            false => self.finished.iter().map(completion).collect(),
        }
    }

    fn take_certain_step(&mut self) -> Option<Step> {
        let best = self.finished.first_mut().map(|(_, text)| text);
        let running = self.running.iter_mut().map(|beam| &mut beam.text);
        let contenders =
            Vec::from_iter(best.into_iter().chain(running).map(|text| &mut text.steps));
        let token = contenders.first()?.front()?.token;
        let agree = contenders.iter().all(|steps| steps.front().is_some_and(|s| s.token == token));
        agree.then(|| contenders.into_iter().filter_map(VecDeque::pop_front).last())?
    }

    fn read_prompt(&mut self, model: &Model, session: &mut SessionState) -> Result<()> {
        let logits;
        (self.reused_tokens, logits) =
            session.prefix.prompt(model, &session.tokens, self.cancel.as_ref())?;
        let text =
            Hypothesis { progress: self.root.clone(), log_prob: 0.0, steps: VecDeque::new() };
        let (tokens, prefix) = (session.tokens.clone(), session.prefix.clone());
        self.running.push(Beam { text, tokens, prefix, is_fork: true, logits });
        Ok(())
    }

    /// Adds a token to the beams. After an error they are as they were.
    fn extend(&mut self) -> Result<()> {
        let (width, mut children, mut ended) = (self.settings.width, Vec::new(), Vec::new());
        for (rank, Candidate { beam, token, log_prob, .. }) in
            self.candidates()?.into_iter().enumerate()
        {
            // Only a text among the best may end.
            if rank >= width && (children.len() == width || self.is_last_step()) {
                break;
            }
            let parent = &self.running[beam];
            let mut text = Hypothesis { log_prob, ..parent.text.clone() };
            let step = text.progress.accept(token, &parent.logits)?;
            let has_ended = step.stop.is_some();
            text.steps.push_back(step);
            match has_ended {
                false => children.push((beam, token, text)),
                true if rank < width => ended.push(text),
                true => {}
            }
        }
        if children.is_empty() && ended.is_empty() && self.finished.is_empty() {
            return Err(Error::NonFiniteLogits);
        }

        self.length += 1;
        let scored = |text: Hypothesis| (self.settings.score(text.log_prob, self.length), text);
        self.finished.extend(ended.into_iter().map(scored));
        self.finished.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.finished.truncate(width);

        // A beam's first child takes its cache over.
        let mut parents = std::mem::take(&mut self.running);
        for (beam, token, text) in children {
            let parent = &mut parents[beam];
            let (tokens, prefix) = ([&parent.tokens[..], &[token]].concat(), parent.prefix.clone());
            let is_fork = std::mem::replace(&mut parent.is_fork, true);
            self.running.push(Beam { text, tokens, prefix, is_fork, logits: Vec::new() });
        }
        if self.is_settled() {
            self.running.clear();
        }
        Ok(())
    }

    /// Best first, and so many that a full set of beams is left if every end token is among them.
    fn candidates(&mut self) -> Result<Vec<Candidate>> {
        let count = self.settings.width.saturating_mul(1 + self.root.end_tokens().len().max(1));
        let mut all = Vec::new();
        for (beam, Beam { text, tokens, logits, .. }) in self.running.iter_mut().enumerate() {
            let constraint = text.progress.constraint();
            let found = self.sampler.continuations(tokens, logits, constraint, count)?;
            all.extend(found.into_iter().map(|((token, log_prob), noise)| {
                let log_prob = text.log_prob + log_prob;
                Candidate { beam, token, log_prob, priority: f64::from(log_prob) + noise }
            }));
        }
        all.sort_by(|a, b| b.priority.total_cmp(&a.priority));
        all.truncate(count);
        all.sort_by(|a, b| b.log_prob.total_cmp(&a.log_prob));
        Ok(all)
    }

    fn is_last_step(&self) -> bool {
        self.length + 1 == self.root.remaining()
    }

    /// Whether the running beams are given up.
    fn is_settled(&self) -> bool {
        let BeamSearch { width, length_penalty, early_stopping } = self.settings;
        let (Some((worst, _)), Some(best)) = (self.finished.get(width - 1), self.running.first())
        else {
            return false;
        };
        let length = match early_stopping {
            EarlyStopping::Always => return true,
            // One beam is greedy decoding.
            _ if width == 1 => return true,
            EarlyStopping::Never if length_penalty > 0.0 => self.root.remaining(),
            _ => self.length,
        };
        self.settings.score(best.text.log_prob, length) <= *worst
    }
}
