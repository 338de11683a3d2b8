//! One pass over the new tokens of several sequences.

use std::ops::Range;

use super::scheduler::Client;
use super::sequence::Sequence;
use crate::error::caught;
use crate::graph::Request;
use crate::model::Model;
use crate::model::generation::pass::{self, Pass};
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result, Tensor};

/// A sequence, and how many tokens it reads in this step.
pub(super) type Member<'a, C> = (&'a mut Sequence<C>, usize);

/// After so many passes in a row that a model could not record, it is not asked again.
const MAX_FAILURES: usize = 3;

/// A pass of so many sequences is computed [layer by layer](evaluate_layers).
const MANY_MEMBERS: usize = 8;

/// What a model has shown that it can take in one pass.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Everything,
    /// With recurrent state: one token of each sequence that has begun.
    Decoding,
    /// It uses the length of its cache, or a mask, or takes no batch.
    Nothing,
}

pub(super) struct Packer {
    level: Level,
    failures: usize,
}

enum Failure {
    Refused,
    Recording,
    Evaluation,
}

impl Packer {
    pub fn new() -> Self {
        Self { level: Level::Everything, failures: 0 }
    }

    /// Spares the pass that would show that the model keeps state.
    pub fn note_state(&mut self) {
        if self.level == Level::Everything {
            self.level = Level::Decoding;
        }
    }

    /// Whether `sequence` may share a pass.
    pub fn takes<C: Client>(&self, sequence: &Sequence<C>) -> bool {
        match self.level {
            Level::Everything => true,
            Level::Decoding => sequence.prefix.len() > 0 && sequence.unread().len() == 1,
            Level::Nothing => false,
        }
    }

    /// Runs the pass, and advances the members that it brings to their ends. Returns false, with
    /// their caches rewound, if it failed.
    pub fn run<C: Client>(
        &mut self,
        model: &Model,
        members: &mut [Member<'_, C>],
        cancel: Option<&CancelToken>,
    ) -> bool {
        // Logits are wanted of the last rows, so that the last layer can leave out the others.
        members.sort_by_key(|(sequence, count)| (sequence.unread().len() == *count, *count == 1));
        let logits = match logits(model, members, cancel) {
            Ok(logits) => logits,
            Err(failure) => {
                self.learn(failure);
                for (sequence, _) in members {
                    sequence.prefix.recover(model, &sequence.tokens);
                }
                return false;
            }
        };
        self.failures = 0;
        // One row at a time, since all of them take megabytes.
        let mut rows =
            logits.iter().flat_map(|all| (0..all.size(0)).map(|row| all.narrow(0, row, 1)));
        for (sequence, count) in members {
            let row = if sequence.unread().len() == *count { rows.next() } else { None };
            let logits = row.and_then(|row| {
                row.to_vec::<f32>().map_err(|error| sequence.error = Some(error)).ok()
            });
            let tokens = &sequence.tokens[sequence.prefix.len()..][..*count];
            sequence.prefix.end_packed_pass(model, tokens, logits.as_deref());
            logits.into_iter().for_each(|logits| sequence.advance(model, &logits));
        }
        true
    }

    fn learn(&mut self, failure: Failure) {
        self.failures = match failure {
            Failure::Refused => MAX_FAILURES,
            Failure::Recording => self.failures + 1,
            Failure::Evaluation => 0,
        };
        if self.failures == MAX_FAILURES {
            let is_first = self.level == Level::Everything;
            *self = Self {
                level: if is_first { Level::Decoding } else { Level::Nothing },
                failures: 0,
            };
        }
    }
}

/// A row of logits for each member that has no token left after this pass.
fn logits<C: Client>(
    model: &Model,
    members: &mut [Member<'_, C>],
    cancel: Option<&CancelToken>,
) -> Result<Option<Tensor>, Failure> {
    let (mut tokens, mut starts, mut caches) = (Vec::new(), Vec::new(), Vec::new());
    let mut wanted: Vec<Range<usize>> = Vec::new();
    for (sequence, count) in members.iter_mut() {
        tokens.extend(&sequence.unread()[..*count]);
        starts.extend(sequence.prefix.len()..sequence.prefix.len() + *count);
        match wanted.last_mut() {
            _ if sequence.unread().len() > *count => {}
            Some(rows) if *count == 1 => rows.end += 1,
            _ => wanted.push(tokens.len() - 1..tokens.len()),
        }
        sequence.prefix.begin_pass(*count);
        caches.push((std::mem::take(&mut sequence.prefix.cache), *count));
    }
    let pass = Pass { tokens: &tokens, starts: &starts, long: members[0].0.prefix.is_long() };
    let mut cache = KvCache::pack(caches);
    let hidden = caught(|| {
        let hidden = pass.record(model, &mut cache)?;
        let rows = wanted.iter().map(|rows| hidden.try_narrow(0, rows.start, rows.len()));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        Ok((!rows.is_empty()).then(|| Tensor::cat(&rows, 0)))
    });

    let layers = cache.attention_results();
    let (caches, holds) = cache.unpack();
    let mut caches = caches.into_iter();
    for (sequence, _) in members.iter_mut() {
        match caches.next() {
            Some(cache) => sequence.prefix.cache = cache,
            None => sequence.prefix.discard(),
        }
    }
    if !holds {
        return Err(Failure::Refused);
    }
    let hidden = hidden.map_err(|error| match error {
        Error::OutOfMemory { .. } => Failure::Evaluation,
        _ => Failure::Recording,
    })?;
    let caches = members.iter().map(|(sequence, _)| &sequence.prefix.cache);
    // A scan's state would be computed apart from its results, and a device's plan has addresses.
    let by_layers = members.len() >= MANY_MEMBERS
        && !caches.clone().any(KvCache::has_state)
        && model.context().scheduler().backends().len() == 1;
    let evaluate = || {
        if by_layers {
            evaluate_layers(model, layers, cancel)?
        } else {
            drop(layers)
        }
        pass::evaluate_in_place(model, caches, hidden, cancel)
    };
    caught(evaluate).map_err(|error| match error {
        Error::Shape(_) | Error::Panicked(_) => Failure::Recording,
        _ => Failure::Evaluation,
    })
}

/// Computes a pass up to each result of attention in turn, but for the last, which may go unread.
///
/// One small plan then serves layer after layer. That of a whole pass takes kilobytes for each
/// sequence in each layer, and is made anew whenever one joins or leaves.
fn evaluate_layers(
    model: &Model,
    mut results: Vec<Tensor>,
    cancel: Option<&CancelToken>,
) -> Result<()> {
    results.pop();
    let request = Request { cancel, ..Request::default() };
    results.into_iter().try_for_each(|mixed| model.context().evaluate(&[&mixed], request))
}
