//! The keys and values of one attention layer.

use std::sync::{Arc, Mutex};

use crate::backend::lock;
use crate::tensor::must;
use crate::{AttentionOptions, Context, DType, Tensor};

/// Capacities and attended lengths are multiples of this, so that the plan seldom changes.
const STEP: usize = 256;
/// Tokens kept beyond a sliding window, so that a short truncation needs no recomputing.
const SLACK: usize = 64;

/// The part of a [`KvCache`](crate::nn::KvCache) that belongs to one attention layer.
#[derive(Clone)]
pub struct LayerCache {
    dtype: DType,
    /// Keys and values, `[batch, kv_heads, capacity, head_dim]`.
    tensors: Option<[Tensor; 2]>,
    rows: Vec<Row>,
    /// The length of each row before the last write, which may still be pending.
    before_write: Vec<usize>,
    window: Option<usize>,
    inputs: SharedInputs,
}

/// The tensors hold this sequence's tokens from position `dropped` up to `len`.
#[derive(Clone, Copy, Default)]
struct Row {
    len: usize,
    dropped: usize,
}

/// The index tensors of the latest step. Layers share them, so that each is prepared only once.
#[derive(Clone, Default)]
pub(super) struct SharedInputs(Arc<Mutex<Vec<KnownInputs>>>);

type KnownInputs = (InputsKey, [Tensor; 2]);

/// The context, the rows' ends, the new tokens, causality and the window.
type InputsKey = (Context, Vec<usize>, usize, Option<bool>, Option<usize>);

impl SharedInputs {
    /// Where the new tokens are written, and the keys that each of them sees.
    #[track_caller]
    fn get(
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
        let slots: Vec<i32> =
            ends.iter().flat_map(|&end| end - tokens..end).map(|slot| slot as i32).collect();
        let inputs = [must(ctx.tensor(&slots, (ends.len(), 1, tokens))), ranges];
        known.truncate(KEPT - 1);
        known.insert(0, (key, inputs.clone()));
        inputs
    }
}

impl LayerCache {
    pub(super) fn new(dtype: DType, inputs: SharedInputs) -> Self {
        Self {
            dtype,
            tensors: None,
            rows: Vec::new(),
            before_write: Vec::new(),
            window: None,
            inputs,
        }
    }

    /// Adds `key` and `value` to the cache, and gives the causal attention of `query` over it.
    ///
    /// All are `[batch, heads, tokens, head_dim]`, and the keys and values may have fewer heads.
    #[track_caller]
    pub fn attend(&mut self, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        self.attend_with(query, key, value, &AttentionOptions::new())
    }

    /// [`attend`](Self::attend) with options. It is causal unless they say otherwise.
    ///
    /// A mask has a column for every token so far, the new ones included. With a window, the layer
    /// forgets the tokens that have left it.
    #[track_caller]
    pub fn attend_with(
        &mut self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: &AttentionOptions,
    ) -> Tensor {
        let [batch, _, tokens, _] = self.check(query, key, value, options);
        if self.len() == 0 && !self.holds_the_like_of(key, value) {
            let empty =
                |x: &Tensor| x.context().new_tensor(self.dtype, (batch, x.size(1), 0, x.size(3)));
            (self.tensors, self.rows) =
                (Some([empty(key), empty(value)]), vec![Row::default(); batch]);
        }
        self.window = options.window;
        if self.used() + tokens > self.capacity() {
            self.make_room(tokens);
        }

        let mut options = options.clone().causal(options.causal.unwrap_or(true));
        let ends: Vec<usize> = self.rows.iter().map(|row| row.len - row.dropped + tokens).collect();
        let [slots, ranges] = self.inputs.get(query.context(), &ends, tokens, &options);
        let mut attended = (self.used() + tokens).next_multiple_of(STEP);
        if let Some(mask) = options.mask.as_mut().filter(|mask| mask.dim() > 0 && mask.size(-1) > 1)
        {
            let (dropped, total) = (self.rows[0].dropped, self.len() + tokens);
            assert!(
                mask.size(-1) == total,
                "attend: a mask of shape {:?} does not cover {total} keys",
                mask.sizes()
            );
            assert!(
                self.rows.iter().all(|row| row.dropped == dropped),
                "attend: a mask needs rows of one length"
            );
            attended = total - dropped;
            *mask = mask.narrow(-1, dropped, attended);
        }

        let [keys, values] = self.tensors.as_ref().expect("they were made above");
        let written = [keys.set_rows(&slots, key), values.set_rows(&slots, value)];
        let [keys, values] =
            written.each_ref().map(|all| all.narrow(2, 0, attended.min(all.size(2))));
        // Training reads the new keys as they are, so the cache costs it no rounding and no copy.
        let is_training =
            self.len() == 0 && written.iter().chain([query]).any(Tensor::requires_grad);
        let (keys, values) = if is_training { (key, value) } else { (&keys, &values) };
        let mixed = query.attend(keys, values, &options, &ends, Some(&ranges));
        self.tensors = Some(written);
        self.before_write = self.lengths();
        self.rows.iter_mut().for_each(|row| row.len += tokens);
        mixed
    }

    #[track_caller]
    fn check(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: &AttentionOptions,
    ) -> [usize; 4] {
        let (q, k, v) = (query.sizes(), key.sizes(), value.sizes());
        let fits = [q, k, v].iter().all(|sizes| sizes.len() == 4)
            && (q[0], q[2]) == (k[0], k[2])
            && k[..3] == v[..3];
        assert!(
            fits,
            "attend: queries {q:?}, keys {k:?} and values {v:?} are not one [batch, heads, tokens, _]"
        );
        let continues = self.len() == 0 || self.holds_the_like_of(key, value);
        assert!(continues, "attend: keys {k:?} and values {v:?} differ from those in the cache");
        let reaches = self.rows.iter().all(|row| row.reaches_back(row.len, options.window));
        assert!(
            reaches,
            "attend: the window has grown, but this layer has forgotten the older tokens"
        );
        key.dims()
    }

    fn holds_the_like_of(&self, key: &Tensor, value: &Tensor) -> bool {
        let alike = |(old, new): (&Tensor, &Tensor)| {
            old.context() == new.context()
                && [0, 1, 3].iter().all(|&dim| old.size(dim) == new.size(dim))
        };
        self.tensors.as_ref().is_some_and(|tensors| tensors.iter().zip([key, value]).all(alike))
    }

    /// Moves to new tensors with room for `tokens` more, leaving out what the window has passed.
    fn make_room(&mut self, tokens: usize) {
        let kept = self.window.map_or(usize::MAX, |window| window.saturating_add(SLACK));
        let rows: Vec<_> = (0..self.rows.len()).map(|row| (&*self, row)).collect();
        let needed = self.used().min(kept) + tokens;
        // Untouched capacity takes no memory, so doubling wastes none.
        let capacity =
            if self.used() > kept { needed + STEP } else { needed.max(2 * self.capacity()) };
        let was_computed = self.used() > 0 && !self.tensors().any(Tensor::is_pending);
        if let Some(moved) = Self::from_rows(&rows, kept, capacity) {
            *self = moved;
        }
        if let (true, Some([keys, values])) = (was_computed, &self.tensors) {
            // At once, so that old and new exist together for one layer only. If it fails, they
            // stay pending and the evaluation that needs them reports why.
            let _ = keys.context().eval([keys, values]);
        }
    }

    /// A cache of the given rows, each with its last `kept` tokens at most. `None` if one is unused.
    pub(super) fn from_rows(
        sources: &[(&Self, usize)],
        kept: usize,
        capacity: usize,
    ) -> Option<Self> {
        let (mut rows, mut parts) = (Vec::new(), [Vec::new(), Vec::new()]);
        for &(source, at) in sources {
            let Row { len, dropped } = *source.rows.get(at)?;
            let count = (len - dropped).min(kept);
            for (parts, old) in parts.iter_mut().zip(source.tensors.as_ref()?) {
                let (ctx, [_, heads, _, width]) = (old.context(), old.dims());
                let new =
                    ctx.new_tensor(old.dtype(), (1, heads, capacity.next_multiple_of(STEP), width));
                let tokens = old.narrow(0, at, 1).narrow(2, len - dropped - count, count);
                parts.push(new.set_rows(&ctx.arange(count), &tokens));
            }
            rows.push(Row { len, dropped: len - count });
        }
        let first = sources.first()?.0;
        let tensors = Some(parts.map(|parts| Tensor::cat(&parts, 0)));
        Some(Self {
            tensors,
            rows,
            window: first.window,
            ..Self::new(first.dtype, first.inputs.clone())
        })
    }

    pub(super) fn can_truncate(&self, len: usize) -> bool {
        self.rows.iter().all(|row| row.reaches_back(len.min(row.len), self.window))
    }

    pub(super) fn truncate(&mut self, len: usize) {
        for row in &mut self.rows {
            row.len = row.len.min(len);
            row.dropped = row.dropped.min(row.len);
        }
        // A write that is cut off whole need never run, and must not if it was what failed.
        let before = &self.before_write;
        if !before.is_empty()
            && self.rows.iter().zip(before).all(|(row, &before)| row.len <= before)
        {
            self.before_write.clear();
            for tensor in self.tensors.iter_mut().flatten() {
                *tensor = tensor.before_pending_write().unwrap_or_else(|| tensor.clone());
            }
        }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.iter().flatten()
    }

    pub(super) fn lengths(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.len).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.rows.iter().map(|row| row.len).max().unwrap_or(0)
    }

    /// The most tokens that a row holds.
    pub(super) fn used(&self) -> usize {
        self.rows.iter().map(|row| row.len - row.dropped).max().unwrap_or(0)
    }

    pub(super) fn capacity(&self) -> usize {
        self.tensors().next().map_or(0, |keys| keys.size(2))
    }
}

impl Row {
    /// Whether the row still has all that a token at `position` sees.
    fn reaches_back(self, position: usize, window: Option<usize>) -> bool {
        position == 0
            || self.dropped <= window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}
