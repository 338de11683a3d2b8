//! Generating several sequences together.

use std::time::Instant;

use super::Completion;
use super::pass::Pass;
use super::prefix_cache::PrefixCache;
use super::progress::Progress;
use crate::model::Model;
use crate::nn::KvCache;
use crate::{CancelToken, Result};

/// Continues each row's tokens. `prefix` holds what they may share.
pub(super) fn generate(
    model: &Model,
    prefix: &PrefixCache,
    mut rows: Vec<(Vec<u32>, Progress)>,
    cancel: Option<&CancelToken>,
) -> Result<Vec<Completion>> {
    // Short sequences go first: one that becomes long joins the long ones, and is read again.
    for long in [false, true] {
        let belongs = |(tokens, progress): &(Vec<u32>, Progress)| {
            progress.remaining() > 0 && model.is_long(tokens.len()) == long
        };

        // Prompts are read one at a time, which keeps the processor as busy and needs no padding.
        let mut started = Vec::new();
        for row in rows.iter_mut().filter(|row| belongs(row)) {
            let mut prefix = prefix.clone();
            let ((tokens, progress), start) = (&mut *row, Instant::now());
            progress.completion.reused_tokens = prefix.rewind(model, tokens, 1);
            let logits = prefix.logits(model, tokens, 1, cancel)?;
            progress.advance(tokens, &logits)?;
            progress.completion.prefill_time += start.elapsed();
            started.extend(belongs(row).then_some((row, prefix.cache)));
        }
        let mut cache = stack(model, started.iter().map(|(_, cache)| (cache, 0)))?;
        let mut active: Vec<_> = started.into_iter().map(|(row, _)| row).collect();

        while !active.is_empty() {
            let start = Instant::now();
            let last = |tokens: &[u32]| (tokens.len() - 1, tokens[tokens.len() - 1]);
            let (starts, tokens): (Vec<_>, Vec<_>) = active.iter().map(|row| last(&row.0)).unzip();
            let logits = Pass { tokens: &tokens, starts: &starts, rows: 1, long, cancel }
                .run(model, &mut cache)?;
            for ((tokens, progress), logits) in
                active.iter_mut().zip(logits.chunks(model.module().vocab_size()))
            {
                progress.advance(tokens, logits)?;
            }
            let elapsed = start.elapsed();
            active.iter_mut().for_each(|(_, progress)| progress.completion.decode_time += elapsed);

            if !active.iter().all(|row| belongs(row)) {
                cache = stack(
                    model,
                    (0..active.len()).filter(|&at| belongs(active[at])).map(|at| (&cache, at)),
                )?;
                active.retain(|row| belongs(row));
            }
        }
    }
    Ok(rows.into_iter().map(|(_, progress)| progress.completion).collect())
}

/// One cache that holds the given rows of others.
fn stack<'a>(model: &Model, rows: impl Iterator<Item = (&'a KvCache, usize)>) -> Result<KvCache> {
    let cache = KvCache::from_rows(&Vec::from_iter(rows));
    model.context().eval(cache.tensors())?;
    Ok(cache)
}
