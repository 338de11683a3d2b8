//! The logits of each beam's last token, from one pass over the weights where the model allows it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Beam;
use crate::model::Model;
use crate::model::generation::pass::{self, Pass};
use crate::model::generation::prefix_cache::{CHUNK, Reading};
use crate::nn::KvCache;
use crate::{CancelToken, Error, Result};

/// The most beams in one pass. More would only enlarge its graph.
const MAX_ROWS: usize = 128;

/// Gives logits to the beams that have none. `may_pack` is cleared if the model takes no batch.
pub(super) fn run(
    model: &Model,
    beams: &mut [Beam],
    may_pack: &mut bool,
    cancel: Option<&CancelToken>,
) -> Result<()> {
    let mut waiting = Vec::from_iter(beams.iter_mut().filter(|beam| beam.logits.is_empty()));
    // Forks copy first, so that the beam which they came from can write in place.
    for beam in waiting.iter_mut().filter(|beam| beam.is_fork) {
        beam.prefix.unshare(model).inspect_err(|_| beam.prefix.discard())?;
        beam.is_fork = false;
    }
    for beam in &mut waiting {
        if model.is_long(beam.tokens.len()) != beam.prefix.is_long() {
            beam.prefix.rewind(model, &beam.tokens, 1);
        }
    }
    for beams in waiting.chunks_mut(MAX_ROWS) {
        let are_level = beams.iter().all(|beam| beam.prefix.len() + 1 == beam.tokens.len());
        if *may_pack && are_level && beams.len() > 1 {
            let Err(error) = together(model, beams, cancel) else { continue };
            beams.iter_mut().for_each(|beam| beam.prefix.recover(model, &beam.tokens));
            match error {
                Error::Shape(_) => *may_pack = false,
                other => return Err(other),
            }
        }
        beams.iter_mut().try_for_each(|beam| alone(model, beam, cancel))?;
    }
    Ok(())
}

fn together(model: &Model, beams: &mut [&mut Beam], cancel: Option<&CancelToken>) -> Result<()> {
    let (position, long) = (beams[0].prefix.len(), beams[0].prefix.is_long());
    let tokens = Vec::from_iter(beams.iter().map(|beam| beam.tokens[position]));
    let mut cache = KvCache::pack_level(Vec::from_iter(beams.iter_mut().map(|beam| {
        beam.prefix.begin_pass(1);
        std::mem::take(&mut beam.prefix.cache)
    })));
    let pass = Pass { tokens: &tokens, starts: &vec![position; tokens.len()], long };
    let hidden = catch_unwind(AssertUnwindSafe(|| pass.record(model, &mut cache)));

    let (caches, holds) = cache.unpack();
    let mut caches = caches.into_iter();
    for beam in beams.iter_mut() {
        match caches.next() {
            Some(cache) => beam.prefix.cache = cache,
            None => beam.prefix.discard(),
        }
    }
    // A panic that is not the batch's fault comes again, when the beams run alone.
    let Some(hidden) = hidden.ok().filter(|_| holds) else {
        return Err(Error::Shape("the model takes one sequence at a time".into()));
    };
    let caches = beams.iter().map(|beam| &beam.prefix.cache);
    let logits = pass::evaluate(model, caches, Some(hidden?), cancel)?;
    let vocab_size = model.module().vocab_size();
    if logits.len() != beams.len() * vocab_size {
        return Err(Error::Shape("the model gives no row for each sequence".into()));
    }
    for ((beam, token), row) in beams.iter_mut().zip(tokens).zip(logits.chunks(vocab_size)) {
        beam.prefix.end_packed_pass(model, &[token], Some(row));
        beam.logits = row.into();
    }
    Ok(())
}

fn alone(model: &Model, beam: &mut Beam, cancel: Option<&CancelToken>) -> Result<()> {
    let reading = Reading { rows: 1, shared: None, cancel };
    while beam.prefix.len() < beam.tokens.len() {
        let logits = beam.prefix.pass(model, &beam.tokens, reading, CHUNK);
        beam.logits = logits.inspect_err(|_| beam.prefix.discard())?;
    }
    Ok(())
}
