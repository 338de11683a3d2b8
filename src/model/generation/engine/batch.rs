//! A batch whose prompts are all known at the start, on the caller's thread.

use super::scheduler::{Client, Policy, Scheduler};
use super::sequence::Sequence;
use crate::model::generation::prefix_cache::{CHUNK, PrefixCache};
use crate::model::generation::progress::Progress;
use crate::model::{Completion, GenerateOptions, Model};
use crate::{Error, Result, fallible};

/// More than a sequence takes outside its tokens and its tensors.
const BOOKKEEPING: usize = 4 << 10;

/// A row's number.
impl Client for usize {
    fn has_left(&self) -> bool {
        false
    }
}

/// Continues each prompt. `prefix` holds what they may share.
pub(in crate::model::generation) fn generate_batch(
    model: &Model,
    prefix: &PrefixCache,
    prompts: &[impl AsRef<[u32]>],
    options: &GenerateOptions,
    capacity: usize,
) -> Result<Vec<Completion>> {
    let prompts = prompts.iter().map(AsRef::as_ref);
    let bytes = |prompt: &[u32]| size_of_val(prompt) + BOOKKEEPING;
    fallible::probe(prompts.clone().map(bytes).fold(0, usize::saturating_add))?;

    let policy = Policy { prefill_chunk: CHUNK, prefix_cache_bytes: 0, batch: Some(options) };
    let mut scheduler = Scheduler::new(model, prefix.clone(), policy);
    for (row, prompt) in prompts.clone().enumerate() {
        let progress = Progress::new(model, prompt, options, capacity)?;
        scheduler.admit(Sequence::new(row, prompt, progress, options));
    }
    let mut rows = Vec::with_capacity(prompts.len());
    while scheduler.running() > 0 {
        for (row, event) in scheduler.step() {
            match event.outcome.transpose() {
                Err(Error::Panicked(message)) => std::panic::resume_unwind(Box::new(message)),
                outcome => rows.extend(outcome?.map(|completion| (row, completion))),
            }
        }
    }
    rows.sort_by_key(|(row, _)| *row);
    // What one row took from another was not in the session's cache.
    let completion = |((_, done), prompt): ((usize, Completion), &[u32])| Completion {
        reused_tokens: done.reused_tokens.min(prefix.shared_with(prompt)),
        ..done
    };
    Ok(rows.into_iter().zip(prompts).map(completion).collect())
}
