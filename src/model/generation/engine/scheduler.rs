//! What each step reads, and where a new sequence's cache comes from.

use std::cmp::Reverse;
use std::time::Instant;

use super::EngineStats;
use super::finished::FinishedCaches;
use super::packing::{Member, Packer};
use super::sequence::Sequence;
use crate::error::caught;
use crate::model::generation::prefix_cache::PrefixCache;
use crate::model::{Completion, GenerateOptions, Model, Step};
use crate::{Error, Result};

/// A prompt is compared with this many of the sequences before it.
const NEIGHBOURS: usize = 64;
/// A prompt waits for an earlier one that is about to compute this many more of its tokens.
const WORTH_WAITING: usize = 32;

/// The most sequences in one pass. More would only enlarge its graph.
const MAX_MEMBERS: usize = 128;

/// Who a sequence is for.
pub(super) trait Client: Clone {
    fn has_left(&self) -> bool;
}

/// What a step of the scheduler has for one client.
pub(super) struct Event {
    pub step: Option<Step>,
    /// It is there once the sequence has ended.
    pub outcome: Option<Result<Completion>>,
}

pub(super) struct Policy<'a> {
    pub prefill_chunk: usize,
    pub prefix_cache_bytes: usize,
    /// The options of a batch. No one waits for its steps, so it reads every prompt first.
    pub batch: Option<&'a GenerateOptions>,
}

pub(super) struct Scheduler<'a, C> {
    model: &'a Model,
    policy: Policy<'a>,
    /// What a sequence starts from if no other has more of its prompt.
    base: PrefixCache,
    /// Oldest first.
    running: Vec<Sequence<C>>,
    finished: FinishedCaches,
    packer: Packer,
    /// Only its counters mean anything.
    pub totals: EngineStats,
}

impl<'a, C: Client> Scheduler<'a, C> {
    pub fn new(model: &'a Model, base: PrefixCache, policy: Policy<'a>) -> Self {
        let finished = FinishedCaches::new(policy.prefix_cache_bytes);
        let (running, packer, totals) = (Vec::new(), Packer::new(), EngineStats::default());
        Self { model, policy, base, running, finished, packer, totals }
    }

    pub fn admit(&mut self, sequence: Sequence<C>) {
        self.running.push(sequence);
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn stats(&self) -> EngineStats {
        let caches = || self.running.iter().map(|sequence| &sequence.prefix);
        EngineStats {
            running: self.running(),
            kv_tokens: caches().map(PrefixCache::len).sum(),
            kv_bytes: caches().map(PrefixCache::bytes).sum(),
            prefix_cache_tokens: self.finished.iter().map(PrefixCache::len).sum(),
            prefix_cache_bytes: self.finished.bytes(),
            ..self.totals
        }
    }

    /// Gives each sequence that has read its prompt a token, and reads a chunk of the others'.
    pub fn step(&mut self) -> Vec<(C, Event)> {
        for sequence in &mut self.running {
            if !sequence.has_ended() && sequence.is_cancelled() {
                sequence.error = Some(Error::Cancelled);
            }
        }
        let mut events = self.sweep();
        for at in 0..self.running.len() {
            if self.running[at].shared.is_none() && !self.waits_for_prefix(at) {
                self.start(at);
            }
        }
        self.run_passes();
        events.extend(self.sweep());
        events
    }

    fn neighbours(&self, at: usize) -> impl Iterator<Item = &Sequence<C>> {
        self.running[at.saturating_sub(NEIGHBOURS)..at]
            .iter()
            .filter(|other| other.shared.is_some())
    }

    fn waits_for_prefix(&self, at: usize) -> bool {
        let prompt = &self.running[at].tokens;
        self.neighbours(at).any(|other| {
            let coming = other.prefix.len() + WORTH_WAITING;
            coming <= prompt.len() && other.tokens.starts_with(&prompt[..coming])
        })
    }

    fn start(&mut self, at: usize) {
        let (model, began) = (self.model, Instant::now());
        let started = caught(|| self.longest_prefix(at));
        let sequence = &mut self.running[at];
        match started {
            Ok((prefix, shared)) => (sequence.prefix, sequence.shared) = (prefix, Some(shared)),
            Err(error) => return sequence.error = Some(error),
        }
        let len = sequence.tokens.len();
        sequence.progress.completion.reused_tokens = sequence.prefix.len().min(len - 1);
        self.totals.prompt_tokens += len as u64;
        self.totals.reused_tokens += sequence.progress.completion.reused_tokens as u64;
        if let Some(logits) = sequence.prefix.begin_prompt(len, sequence.shared, 1) {
            sequence.advance(model, &logits);
        }
        sequence.add_time(began.elapsed());
    }

    /// A cache with as much of a sequence's prompt as any other has, and how much that one shares.
    fn longest_prefix(&mut self, at: usize) -> Result<(PrefixCache, usize)> {
        let (model, prompt) = (self.model, &self.running[at].tokens);
        let others = self.neighbours(at).map(|other| &other.prefix).chain([&self.base]);
        let sources = self.finished.iter().enumerate().map(|(at, cache)| (cache, Some(at)));
        let sources = sources.chain(others.map(|cache| (cache, None)));
        let mut sources =
            Vec::from_iter(sources.map(|source| (source.0.shared_with(prompt), source)));
        sources.sort_by_key(|(shared, (cache, _))| (Reverse(*shared), cache.len()));

        // A window or recurrent state may not reach back to where the prompts part.
        let (mut prefix, mut origin) = (self.base.emptied(), None);
        prefix.rewind(model, prompt, 1);
        for &(shared, (source, finished)) in &sources {
            if shared <= prefix.len() {
                break;
            }
            let mut fork = source.clone();
            fork.rewind(model, prompt, 1);
            if fork.len() > prefix.len() {
                (prefix, origin) = (fork, Some((source, finished)));
            }
        }
        let shared = sources.first().map_or(0, |(shared, _)| *shared);
        let Some((source, finished)) = origin else { return Ok((prefix, shared)) };

        // The next turn of a conversation takes over its cache, unless it would leave much unused.
        let continued = finished.filter(|_| source.is_continued_by(prompt));
        let fits = 4 * (source.len() - prefix.len()) <= prefix.len();
        if let Some(source) = finished.and_then(|at| self.finished.take(at))
            && continued.is_none()
        {
            self.finished.keep(source);
        }
        if continued.is_none() || !fits {
            prefix.unshare(model)?;
        }
        Ok((prefix, shared))
    }

    /// How many tokens each sequence reads in this step.
    fn shares(&self) -> Vec<usize> {
        let unread = Vec::from_iter(self.running.iter().map(|sequence| {
            let is_ready = sequence.shared.is_some() && sequence.step.is_none();
            if is_ready && !sequence.has_ended() { sequence.unread().len() } else { 0 }
        }));
        let mut reading = Vec::from_iter((0..unread.len()).filter(|&at| unread[at] > 1));
        let is_held_back = self.policy.batch.is_some()
            && self.running.iter().any(|sequence| sequence.is_in_prompt() && !sequence.has_ended());
        let decodes = |(sequence, &unread): (&Sequence<C>, &usize)| {
            usize::from(unread == 1 && (!is_held_back || sequence.is_in_prompt()))
        };
        let mut shares = Vec::from_iter(self.running.iter().zip(&unread).map(decodes));

        // Half is the oldest prompt's, so that it cannot starve. Then the shortest go first.
        let mut left = self.policy.prefill_chunk;
        if let Some(&oldest) = reading.first() {
            shares[oldest] = unread[oldest].min(left.div_ceil(2));
            left -= shares[oldest];
        }
        reading.sort_by_key(|&at| unread[at]);
        for at in reading {
            let more = left.min(unread[at] - shares[at]);
            (shares[at], left) = (shares[at] + more, left - more);
        }
        shares
    }

    fn run_passes(&mut self) {
        let (model, shares) = (self.model, self.shares());
        let cancel = self.policy.batch.and_then(|options| options.cancel.as_ref());
        if self.running.iter().any(|sequence| sequence.prefix.is_recurrent()) {
            self.packer.note_state();
        }
        // Short and long sequences go through different functions of the model.
        let [mut short, mut long, mut alone]: [Vec<Member<'_, C>>; 3] = Default::default();
        for member in self.running.iter_mut().zip(shares).filter(|(_, count)| *count > 0) {
            match (self.packer.takes(member.0), member.0.prefix.is_long()) {
                (true, false) => short.push(member),
                (true, true) => long.push(member),
                (false, _) => alone.push(member),
            }
        }
        let packed = short.chunks_mut(MAX_MEMBERS).chain(long.chunks_mut(MAX_MEMBERS));
        for members in packed.chain(alone.chunks_mut(1)) {
            let began = Instant::now();
            if members.len() > 1 && self.packer.run(model, members, cancel) {
                let time = began.elapsed();
                members.iter_mut().for_each(|(sequence, _)| sequence.add_time(time));
                self.totals.passes += 1;
                continue;
            }
            // Alone, each sequence meets only an error of its own.
            for (sequence, count) in members {
                let began = Instant::now();
                sequence.run_alone(model, *count);
                sequence.add_time(began.elapsed());
                self.totals.passes += 1;
                // A batch ends with its first error, and memory may be spent.
                if self.policy.batch.is_some() && sequence.error.is_some() {
                    return;
                }
            }
        }
    }

    /// Collects what has happened, and retires the sequences that have ended.
    fn sweep(&mut self) -> Vec<(C, Event)> {
        let mut events = Vec::new();
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.has_ended()) {
            if let step @ Some(_) = sequence.step.take() {
                events.push((sequence.client.clone(), Event { step, outcome: None }));
            }
        }
        for ended in self.running.extract_if(.., |sequence| sequence.has_ended()) {
            let Sequence { client, progress, mut prefix, step, error, .. } = ended;
            if self.finished.has_budget() && caught(|| prefix.settle(self.model)).is_ok() {
                self.finished.keep(prefix);
            }
            let outcome = Some(error.map_or(Ok(progress.completion), Err));
            events.push((client, Event { step, outcome }));
        }
        let steps = events.iter().filter(|(_, event)| event.step.is_some());
        self.totals.generated_tokens += steps.count() as u64;
        events
    }
}
