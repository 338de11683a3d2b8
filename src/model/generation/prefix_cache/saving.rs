//! A [`PrefixCache`] as named tensors, and back.

use serde::{Deserialize, Serialize};

use super::{PrefixCache, Reading};
use crate::Result;
use crate::model::Model;
use crate::model::generation::pass::Pass;
use crate::model::generation::snapshots::Snapshots;
use crate::nn::{Snapshot, StateDict};

/// All of a saved cache that is no tensor.
#[derive(Deserialize, Serialize)]
pub(in crate::model::generation) struct Outline {
    /// How many tokens it holds.
    len: usize,
    snapshots: Vec<usize>,
    prompt_marks: [usize; 3],
    prefill_mark: usize,
}

impl PrefixCache {
    /// Adds to `saved` as much as it holds of `sequence`.
    pub fn save(&self, model: &Model, sequence: &[u32], saved: &mut StateDict) -> Result<Outline> {
        // It may run ahead, after a draft or a cancelled pass.
        let mut own = self.clone();
        let len = own.rewind(model, sequence, 0);
        let mut snapshots = Vec::new();
        if len > 0 {
            own.cache.save(saved);
            for (snapshot, logits) in own.snapshots.worth_saving(&own.cache) {
                let name = format!("snapshot.{}", snapshot.len());
                snapshot.save(&name, saved);
                if let Some(logits) = logits {
                    saved.insert(name + ".logits", model.context().tensor(logits, logits.len())?);
                }
                snapshots.push(snapshot.len());
            }
        }
        let Snapshots { prompt_marks, prefill_mark, .. } = own.snapshots;
        Ok(Outline { len, snapshots, prompt_marks, prefill_mark })
    }

    /// The cache that was saved, with the type of this one. `None` if it does not fit `model`.
    pub fn load(
        &self,
        model: &Model,
        sequence: &[u32],
        outline: &Outline,
        mut saved: StateDict,
    ) -> Result<Option<Self>> {
        let mut like = Self { long: model.is_long(sequence.len()), ..self.emptied() };
        let Some(held @ [first, ..]) = sequence.get(..outline.len) else {
            return Ok((outline.len == 0).then_some(like));
        };
        // Recording a pass shows what a model keeps, and only computing it shows on which devices.
        if model.context().backends().len() > 1 {
            like.pass(model, &[*first], Reading { rows: 0, shared: None, cancel: None }, 1)?;
        } else {
            let pass = Pass { tokens: &[*first], starts: &[0], long: like.long };
            drop(pass.record(model, &mut like.cache)?);
            like.is_recurrent |= like.cache.has_state();
        }
        let loaded = like.refilled(model, held, outline, &mut saved).filter(|_| saved.is_empty());
        model.context().eval(loaded.iter().flat_map(|loaded| loaded.cache.tensors()))?;
        Ok(loaded)
    }

    fn refilled(
        self,
        model: &Model,
        tokens: &[u32],
        outline: &Outline,
        saved: &mut StateDict,
    ) -> Option<Self> {
        let mut snapshots = Snapshots::default();
        (snapshots.prompt_marks, snapshots.prefill_mark) =
            (outline.prompt_marks, outline.prefill_mark);
        for &len in &outline.snapshots {
            let name = format!("snapshot.{len}");
            let logits = match saved.remove(&format!("{name}.logits")) {
                Some(row) if row.sizes() == [model.module().vocab_size()] => {
                    Some(row.to_vec().ok()?)
                }
                Some(_) => return None,
                None => None,
            };
            if len <= snapshots.latest() || len > tokens.len() {
                return None;
            }
            snapshots.add(Snapshot::load_like(&self.cache, len, &name, saved)?, logits.as_deref());
        }
        let mut cache = self.cache.load_like(tokens.len(), saved)?;
        if self.is_recurrent && snapshots.restore(&mut cache, tokens.len()) < tokens.len() {
            return None;
        }
        let soft_tokens = model.soft_tokens_in(tokens).ok()?;
        Some(Self { cache, tokens: tokens.to_vec(), soft_tokens, snapshots, ..self })
    }
}
