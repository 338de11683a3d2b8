//! The caches of several sequences, as one that a model cannot tell from a batch's.
//!
//! Every new token is a row of the batch. So the products see all the tokens at once, while
//! attention takes each sequence's rows to that sequence's own keys and values.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{KvCache, LayerCache, cross};
use crate::{AttentionOptions, Tensor};

/// Each sequence's cache, or one layer of it, with the number of its new tokens.
#[derive(Clone)]
pub(super) struct Packed<C> {
    parts: Vec<(C, usize)>,
    /// Whether the sequences have one length, and one new token each, as beams do.
    is_level: bool,
    /// Set once the model asks for what a packed pass cannot give. Its result is then void.
    refused: Arc<AtomicBool>,
    /// The latest result of a layer's attention.
    mixed: Option<Tensor>,
}

impl<C> Packed<C> {
    pub fn refuse(&self) {
        self.refused.store(true, Relaxed);
    }
}

impl Packed<KvCache> {
    /// Takes layer `index` out of every cache.
    pub fn take_layer(&mut self, index: usize) -> Packed<LayerCache> {
        let parts = self.parts.iter_mut().map(|(cache, tokens)| {
            let layer = cache.layer(index);
            (std::mem::replace(layer, LayerCache::new(layer.key_values.unused())), *tokens)
        });
        let (is_level, refused) = (self.is_level, self.refused.clone());
        Packed { parts: parts.collect(), is_level, refused, mixed: None }
    }

    /// The length that level sequences have, whose `taken` layers are no longer in their caches.
    pub fn len(&self, taken: &[LayerCache]) -> usize {
        let Some((first, _)) = self.parts.first().filter(|_| self.is_level) else {
            self.refuse();
            return 0;
        };
        let taken = taken.iter().flat_map(|layer| &layer.packed).map(|packed| &packed.parts[0].0);
        taken.map(|layer| layer.key_values.len()).fold(first.len(), usize::max)
    }
}

impl KvCache {
    /// One cache for a pass that adds so many tokens to each of these.
    pub(crate) fn pack(parts: Vec<(Self, usize)>) -> Self {
        let mut cache = Self::new();
        cache.packed =
            Some(Packed { parts, is_level: false, refused: Arc::default(), mixed: None });
        cache
    }

    /// One cache for a pass that adds a token to each of these, which have one length. So a model
    /// may ask for that length, and give attention a mask.
    pub(crate) fn pack_level(caches: Vec<Self>) -> Self {
        let mut cache = Self::pack(caches.into_iter().map(|cache| (cache, 1)).collect());
        cache.packed.iter_mut().for_each(|packed| packed.is_level = true);
        cache
    }

    /// What attention has given in each layer of a packed pass.
    pub(crate) fn attention_results(&self) -> Vec<Tensor> {
        self.layers.iter().filter_map(|layer| layer.packed.as_ref()?.mixed.clone()).collect()
    }

    /// The caches that were [packed](Self::pack), and whether the pass holds.
    pub(crate) fn unpack(self) -> (Vec<Self>, bool) {
        let Some(Packed { parts, refused, .. }) = self.packed else { return (Vec::new(), false) };
        let mut caches = Vec::from_iter(parts.into_iter().map(|(cache, _)| cache));
        for (index, layer) in self.layers.into_iter().enumerate() {
            let Some(packed) = layer.packed else { return (Vec::new(), false) };
            for (cache, (layer, _)) in caches.iter_mut().zip(packed.parts) {
                cache.layers[index] = layer;
            }
        }
        (caches, !refused.load(Relaxed))
    }
}

impl Packed<LayerCache> {
    #[track_caller]
    pub fn attend(
        &mut self,
        query: &Tensor,
        new: &[&Tensor],
        value_dim: usize,
        options: &AttentionOptions,
    ) -> Tensor {
        let (options, mut start) = (self.usable(query, options), 0);
        let mut mixed = Vec::with_capacity(self.parts.len());
        for (layer, tokens) in &mut self.parts {
            let own = |x: &Tensor| as_sequence(x, start, *tokens);
            let (keys, values) = (own(new[0]), own(new[new.len() - 1]));
            let new = &[&keys, &values][..new.len()];
            mixed.push(layer.key_values.attend(
                &own(query),
                new,
                value_dim,
                &for_row(&options, start),
            ));
            start += *tokens;
        }
        self.mixed.insert(as_batch(&mixed)).clone()
    }

    #[track_caller]
    pub fn attend_shared(&self, query: &Tensor, options: &AttentionOptions) -> Tensor {
        let (options, mut start) = (self.usable(query, options), 0);
        let mut mixed = Vec::with_capacity(self.parts.len());
        for (layer, tokens) in &self.parts {
            let own = as_sequence(query, start, *tokens);
            mixed.push(layer.attend_shared(&own, &for_row(&options, start)));
            start += tokens;
        }
        as_batch(&mixed)
    }

    /// The sequences of a pass are forks of one session, and so read one encoder's output.
    #[track_caller]
    pub fn attend_cross(&self, query: &Tensor, options: &AttentionOptions) -> Tensor {
        let mut all = self.parts.iter().map(|(layer, _)| layer.cross.as_ref());
        let first = cross::required(all.next().flatten());
        if !all.all(|other| other.is_some_and(|other| other.is(first))) {
            self.refuse();
        }
        // These go by a query's place among the tokens of its sequence.
        if options.causal == Some(true) || options.window.is_some() || options.alibi.is_some() {
            self.refuse();
        }
        match self.usable(query, options) {
            options if options.mask.is_some() => first.attend(query, &options),
            options => first.attend_rows(query, &options),
        }
    }

    /// A mask is made for rows of one length, and more queries than tokens have no place.
    fn usable(&self, query: &Tensor, options: &AttentionOptions) -> AttentionOptions {
        let mut options = options.clone();
        let rows: usize = self.parts.iter().map(|(_, tokens)| tokens).sum();
        let is_one_each = matches!(*query.sizes(), [batch, _, 1, _] if batch == rows);
        if options.mask.take_if(|_| !self.is_level).is_some() || !is_one_each {
            self.refuse();
        }
        options
    }

    /// While the same sequences run together, their states are still the rows of one tensor.
    pub fn state(&self, slot: usize) -> Option<Tensor> {
        let rows = Vec::from_iter(self.parts.iter().filter_map(|(layer, _)| layer.state(slot)));
        let first = rows.first()?;
        let is_alike = |row: &Tensor| (row.dtype(), row.sizes()) == (first.dtype(), first.sizes());
        if !self.has_one_token_each() || rows.len() < self.parts.len() || !rows.iter().all(is_alike)
        {
            self.refuse();
            return None;
        }
        Some(Tensor::cat_rows(&rows))
    }

    pub fn set_state(&mut self, slot: usize, state: &Tensor) {
        if !self.has_one_token_each() || state.size(0) != self.parts.len() {
            return self.refuse();
        }
        for (row, (layer, _)) in self.parts.iter_mut().enumerate() {
            *layer.slot(slot) = Some(state.narrow(0, row, 1));
        }
    }

    /// State cannot flow from one row of a batch to the next.
    fn has_one_token_each(&self) -> bool {
        self.parts.iter().all(|(_, tokens)| *tokens == 1)
    }
}

/// The options with the part of their mask that is for one row of the batch.
#[track_caller]
fn for_row(options: &AttentionOptions, row: usize) -> Cow<'_, AttentionOptions> {
    match &options.mask {
        Some(mask) if mask.dim() == 4 && mask.size(0) > 1 => {
            Cow::Owned(options.clone().mask(&mask.narrow(0, row, 1)))
        }
        _ => Cow::Borrowed(options),
    }
}

/// Some rows of `[batch, heads, 1, width]` as `[1, heads, tokens, width]`.
#[track_caller]
fn as_sequence(x: &Tensor, start: usize, tokens: usize) -> Tensor {
    x.narrow(0, start, tokens).transpose(0, 2)
}

/// Undoes [`as_sequence`] for all the sequences.
#[track_caller]
fn as_batch(sequences: &[Tensor]) -> Tensor {
    let rows = Vec::from_iter(sequences.iter().map(|x| x.transpose(1, 2)));
    Tensor::cat(&rows, 1).permute([1, 2, 0, 3])
}
