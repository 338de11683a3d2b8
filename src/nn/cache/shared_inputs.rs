//! The index tensors that the attention layers of one step have in common.

use std::sync::{Arc, Mutex};

use crate::backend::lock;
use crate::tensor::must;
use crate::{AttentionOptions, Context, Tensor};

/// The index tensors of the latest step. Layers share them, so that each is prepared only once.
#[derive(Clone, Default)]
pub(super) struct SharedInputs(Arc<Mutex<Vec<KnownInputs>>>);

type KnownInputs = (InputsKey, [Tensor; 2]);

/// The context, the rows' ends, the new tokens, causality and the window.
type InputsKey = (Context, Vec<usize>, usize, Option<bool>, Option<usize>);

impl SharedInputs {
    /// Where the new tokens are written, and the keys that each of them sees.
    #[track_caller]
    pub fn get(
        &self,
        ctx: &Context,
        ends: &[usize],
        tokens: usize,
        options: &AttentionOptions,
    ) -> [Tensor; 2] {
        /// Enough for full and sliding layers side by side.
        const KEPT: usize = 3;
        let key = (ctx.clone(), ends.to_vec(), tokens, options.causal, options.window);
        let mut known = lock(&self.0);
        if let Some((_, inputs)) = known.iter().find(|(other, _)| *other == key) {
            return inputs.clone();
        }
        let ranges = options.visible_ranges(ctx, ends, tokens);
        let mut slots = must(crate::fallible::with_capacity(ends.len() * tokens));
        slots.extend(ends.iter().flat_map(|&end| end - tokens..end).map(|slot| slot as i32));
        let inputs = [must(ctx.tensor(&slots, (ends.len(), 1, tokens))), ranges];
        known.truncate(KEPT - 1);
        known.insert(0, (key, inputs.clone()));
        inputs
    }
}
