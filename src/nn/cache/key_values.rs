//! The keys and values of one attention layer.

use smallvec::SmallVec;

use super::shared_inputs::SharedInputs;
use crate::tensor::{must, trace};
use crate::{AttentionOptions, DType, Tensor};

/// Capacities and attended lengths are multiples of this, so that the plan seldom changes.
const STEP: usize = 256;
/// Tokens kept beyond a sliding window, so that a short truncation needs no recomputing.
const SLACK: usize = 64;

/// Keys and then values, or latent keys alone.
type Tensors = SmallVec<[Tensor; 2]>;

#[derive(Clone)]
pub(super) struct KeyValues {
    dtype: DType,
    /// Each is `[batch, kv_heads, capacity, head_dim]`. There are none before the first write.
    tensors: Tensors,
    /// The width of a value, which is the start of the last tensor's rows.
    value_dim: usize,
    /// In training, what the first write was given, which is read with no rounding and no copy.
    unrounded: Option<Tensors>,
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
    /// From this slot on there are only zeros.
    written: usize,
}

impl KeyValues {
    pub fn new(dtype: DType, inputs: SharedInputs) -> Self {
        Self {
            dtype,
            tensors: Tensors::new(),
            value_dim: 0,
            unrounded: None,
            rows: Vec::new(),
            before_write: Vec::new(),
            window: None,
            inputs,
        }
    }

    /// Adds `new`, which is keys and values or latent keys alone, and attends to all there is.
    #[track_caller]
    pub fn attend(
        &mut self,
        query: &Tensor,
        new: &[&Tensor],
        value_dim: usize,
        options: &AttentionOptions,
    ) -> Tensor {
        let [batch, _, tokens, _] = self.check(query, new, options);
        if self.len() == 0 && !self.holds_the_like_of(new) {
            let dtype = self.dtype_for(new.iter().map(|x| x.size(3)).chain([value_dim]));
            let empty =
                |x: &&Tensor| x.context().new_tensor(dtype, (batch, x.size(1), 0, x.size(3)));
            // The rows, and the few lists with a number for each.
            must(crate::fallible::probe(batch * 4 * size_of::<Row>()));
            (self.tensors, self.rows) =
                (new.iter().map(empty).collect(), vec![Row::default(); batch]);
        }
        (self.window, self.value_dim) = (options.window, value_dim);
        if self.used() + tokens > self.capacity() {
            self.make_room(tokens);
        }
        self.clear_forgotten(tokens);

        let options = causal_by_default(options);
        let ends: Vec<usize> = self.rows.iter().map(|row| row.used() + tokens).collect();
        let [slots, ranges] = self.inputs.get(query.context(), &ends, tokens, &options);
        let write = |(old, new): (&Tensor, &&Tensor)| old.set_rows(&slots, new);
        let written: Tensors = self.tensors.iter().zip(new).map(write).collect();
        let is_training =
            self.len() == 0 && written.iter().chain([query]).any(Tensor::requires_grad);
        let unrounded: Option<Tensors> =
            is_training.then(|| new.iter().map(|&x| x.clone()).collect());
        let mixed =
            self.read(query, unrounded.as_ref().unwrap_or(&written), options, &ends, &ranges);

        (self.tensors, self.unrounded) = (written, unrounded);
        self.before_write = if tokens > 0 { self.lengths() } else { Vec::new() };
        for row in &mut self.rows {
            row.len += tokens;
            row.written = row.written.max(row.used());
        }
        mixed
    }

    /// Attends to all there is, from the positions of the last tokens.
    #[track_caller]
    pub fn attend_shared(&self, query: &Tensor, options: &AttentionOptions) -> Tensor {
        let q = query.sizes();
        assert!(!self.tensors.is_empty(), "attend_shared: this layer has no keys and values");
        let fits = q.len() == 4
            && q[0] == self.rows.len()
            && self.rows.iter().all(|row| row.used() >= q[2]);
        assert!(
            fits,
            "attend_shared: queries {q:?} are not for the last tokens of rows of {:?} tokens",
            self.lengths()
        );
        assert!(
            self.rows.iter().all(|row| row.reaches_back(row.len - q[2], options.window)),
            "attend_shared: the window is wider than that of the layer that keeps the keys"
        );
        let options = causal_by_default(options);
        let ends: Vec<usize> = self.rows.iter().map(|row| row.used()).collect();
        let [_, ranges] = self.inputs.get(query.context(), &ends, q[2], &options);
        self.read(query, self.unrounded.as_ref().unwrap_or(&self.tensors), options, &ends, &ranges)
    }

    /// Attention over `tensors`, in which row `i` has `ends[i]` tokens.
    #[track_caller]
    fn read(
        &self,
        query: &Tensor,
        tensors: &[Tensor],
        mut options: AttentionOptions,
        ends: &[usize],
        ranges: &Tensor,
    ) -> Tensor {
        let used = ends.iter().copied().max().unwrap_or(0);
        let mut attended = used.next_multiple_of(STEP).min(tensors[0].size(2));
        if let Some(mask) = options.mask.as_mut().filter(|mask| mask.dim() > 0 && mask.size(-1) > 1)
        {
            let dropped = self.rows[0].dropped;
            assert!(
                self.rows.iter().all(|row| row.dropped == dropped),
                "attend: a mask needs rows of one length"
            );
            assert!(
                mask.size(-1) == dropped + used,
                "attend: a mask of shape {:?} does not cover {} keys",
                mask.sizes(),
                dropped + used
            );
            attended = used;
            *mask = mask.narrow(-1, dropped, attended);
        }
        let keys = tensors[0].narrow(2, 0, attended);
        let values = match tensors.get(1) {
            Some(values) => values.narrow(2, 0, attended),
            None => keys.narrow(3, 0, self.value_dim),
        };
        query.attend(&keys, &values, &options, ends, Some(ranges))
    }

    #[track_caller]
    fn check(&self, query: &Tensor, new: &[&Tensor], options: &AttentionOptions) -> [usize; 4] {
        let (q, k, v) = (query.sizes(), new[0].sizes(), new[new.len() - 1].sizes());
        let fits = [q, k, v].iter().all(|sizes| sizes.len() == 4)
            && (q[0], q[2]) == (k[0], k[2])
            && k[..3] == v[..3];
        assert!(
            fits,
            "attend: queries {q:?}, keys {k:?} and values {v:?} are not one [batch, heads, tokens, _]"
        );
        let continues = self.len() == 0 || self.holds_the_like_of(new);
        assert!(continues, "attend: keys {k:?} and values {v:?} differ from those in the cache");
        let reaches = self.rows.iter().all(|row| row.reaches_back(row.len, options.window));
        assert!(
            reaches,
            "attend: the window has grown, but this layer has forgotten the older tokens"
        );
        new[0].dims()
    }

    /// The type to keep rows of these widths in.
    pub fn dtype_for(&self, mut widths: impl Iterator<Item = usize>) -> DType {
        match widths.all(|width| width.is_multiple_of(self.dtype.block_size())) {
            // A comparison with PyTorch would report the cache's rounding as a mistake.
            _ if trace::is_on() => DType::F32,
            true => self.dtype,
            false => DType::F16,
        }
    }

    fn holds_the_like_of(&self, new: &[&Tensor]) -> bool {
        let alike = |(old, new): (&Tensor, &&Tensor)| {
            old.context() == new.context()
                && [0, 1, 3].iter().all(|&dim| old.size(dim) == new.size(dim))
        };
        self.tensors.len() == new.len() && self.tensors.iter().zip(new).all(alike)
    }

    /// Zeroes what was cut off, unless the next `tokens` overwrite it all. ggml's kernels multiply
    /// a hidden value by a weight of zero, which keeps NaN.
    fn clear_forgotten(&mut self, tokens: usize) {
        let forgotten = self.rows.iter().map(|row| row.written - row.used()).max().unwrap_or(0);
        if forgotten <= tokens || tokens == 0 {
            return;
        }
        let (ctx, last) = (self.tensors[0].context().clone(), self.capacity() - 1);
        let slots = self.rows.iter().flat_map(|row| row.used()..row.used() + forgotten);
        let slots: Vec<i32> = slots.map(|slot| slot.min(last) as i32).collect();
        let slots = must(ctx.tensor(&slots, (self.rows.len(), 1, forgotten)));
        for tensor in &mut self.tensors {
            *tensor = tensor.set_rows(&slots, &ctx.zeros(tensor.size(3)));
        }
        self.rows.iter_mut().for_each(|row| row.written = row.used());
    }

    /// The most tokens that a row needs to hold.
    fn kept(&self) -> usize {
        self.window.map_or(usize::MAX, |window| window.saturating_add(SLACK))
    }

    pub fn has_window(&self) -> bool {
        self.window.is_some()
    }

    /// Whether `tokens` more would make it move to new tensors, and leave some of its own behind.
    pub fn would_forget(&self, tokens: usize) -> bool {
        self.used() > self.kept() && self.used() + tokens > self.capacity()
    }

    /// Moves to new tensors with room for `tokens` more, leaving out what the window has passed.
    fn make_room(&mut self, tokens: usize) {
        let kept = self.kept();
        let needed = self.used().min(kept) + tokens;
        // Untouched capacity takes no memory, so doubling wastes none.
        let capacity =
            if self.used() > kept { needed + STEP } else { needed.max(2 * self.capacity()) };
        let was_computed = self.used() > 0 && !self.tensors.iter().any(Tensor::is_pending);
        if let Some(moved) = self.moved(kept, capacity) {
            *self = moved;
        }
        if was_computed {
            // At once, so that old and new exist together for one layer only. If it fails, they
            // stay pending and the evaluation that needs them reports why.
            let _ = self.tensors[0].context().eval(&self.tensors);
        }
    }

    /// A copy in new tensors, with the last `kept` tokens of each row at most. `None` if it has no rows.
    fn moved(&self, kept: usize, capacity: usize) -> Option<Self> {
        self.rows.first()?;
        let copy = |old: &Tensor| {
            let (ctx, [_, heads, _, width]) = (old.context(), old.dims());
            let sizes = (1, heads, capacity.next_multiple_of(STEP), width);
            let copy_row = |(at, row): (usize, &Row)| {
                let (count, empty) = (row.used().min(kept), ctx.new_tensor(old.dtype(), sizes));
                let tokens = old.narrow(0, at, 1).narrow(2, row.used() - count, count);
                if count == 0 { empty } else { empty.set_rows(&ctx.arange(count), &tokens) }
            };
            Tensor::cat(&Vec::from_iter(self.rows.iter().enumerate().map(copy_row)), 0)
        };
        let shortened = |row: &Row| {
            let written = row.used().min(kept);
            Row { len: row.len, dropped: row.len - written, written }
        };
        Some(Self {
            tensors: self.tensors.iter().map(copy).collect(),
            rows: self.rows.iter().map(shortened).collect(),
            window: self.window,
            value_dim: self.value_dim,
            ..self.unused()
        })
    }

    /// One like this, which has one row, for a sequence of `len` tokens that ends with `saved`.
    /// `None` if they do not fit it.
    pub fn refilled(&self, saved: &[Tensor], len: usize) -> Option<Self> {
        let Some(keys) = saved.first() else { return Some(self.clone()) };
        let used = *keys.sizes().get(2)?;
        let row = Row { len, dropped: len.checked_sub(used)?, written: used };
        let fits = saved.iter().all(|x| x.dim() == 4 && x.size(2) == used)
            && self.holds_the_like_of(&Vec::from_iter(saved))
            && row.reaches_back(len, self.window);
        // A token that has been computed leads the new tensors to its device.
        let kept = usize::from(!self.tensors.iter().any(Tensor::is_pending));
        let mut own = self.moved(kept, used + STEP).filter(|_| fits)?;
        for (tensor, saved) in own.tensors.iter_mut().zip(saved) {
            let saved = if saved.dtype() == tensor.dtype() { saved } else { &saved.float() };
            *tensor = tensor.set_rows(&keys.context().arange(used), saved);
        }
        own.rows = vec![Row { written: used.max(1), ..row }];
        Some(own)
    }

    /// An empty one for the same cache.
    pub fn unused(&self) -> Self {
        Self::new(self.dtype, self.inputs.clone())
    }

    pub fn can_truncate(&self, len: usize) -> bool {
        self.rows.iter().all(|row| row.reaches_back(len.min(row.len), self.window))
    }

    pub fn truncate(&mut self, len: usize) {
        self.unrounded = None;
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
            for tensor in &mut self.tensors {
                *tensor = tensor.before_pending_write().unwrap_or_else(|| tensor.clone());
            }
        }
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn lengths(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.len).collect()
    }

    pub fn len(&self) -> usize {
        self.rows.iter().map(|row| row.len).max().unwrap_or(0)
    }

    /// The most tokens that a row holds.
    pub fn used(&self) -> usize {
        self.rows.iter().map(|row| row.used()).max().unwrap_or(0)
    }

    pub fn capacity(&self) -> usize {
        self.tensors.first().map_or(0, |keys| keys.size(2))
    }

    /// Moves to new tensors, for a sequence with these `inputs`. The copying is pending.
    pub fn unshare(&mut self, inputs: SharedInputs) {
        self.inputs = inputs;
        *self = self.moved(usize::MAX, self.used() + STEP).unwrap_or_else(|| self.unused());
    }

    /// The memory that it takes. On the host, slots that were never written take none.
    pub fn bytes(&self) -> usize {
        let written = self.rows.iter().map(|row| row.written).max().unwrap_or(0);
        let bytes = |tensor: &Tensor| {
            let [batch, heads, capacity, width] = tensor.dims();
            let slots = if tensor.is_on_a_device() { capacity } else { written };
            tensor.dtype().bytes(batch * heads * slots * width)
        };
        self.tensors.iter().map(bytes).sum()
    }
}

fn causal_by_default(options: &AttentionOptions) -> AttentionOptions {
    options.clone().causal(options.causal.unwrap_or(true))
}

impl Row {
    fn used(self) -> usize {
        self.len - self.dropped
    }

    /// Whether the row still has all that a token at `position` sees.
    fn reaches_back(self, position: usize, window: Option<usize>) -> bool {
        position == 0
            || self.dropped <= window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}
