//! The few points of a sequence that a cache can return to, where it cannot be cut back.

use std::sync::Arc;

use crate::nn::{KvCache, Snapshot};

const MAX_COUNT: usize = 10;
const MAX_BYTES: usize = 1 << 30;
/// While tokens come one at a time, the state is kept after every so many.
const INTERVAL: usize = 32;
/// Far from the end of a sequence, snapshots aim to divide it into this many parts.
const PARTS: usize = 8;

#[derive(Clone, Default)]
pub(super) struct Snapshots {
    /// In the order of their lengths.
    entries: Vec<Entry>,
    /// Where a later prompt is likely to differ from the latest one. The last snapshot up to each
    /// of these lengths is among the last to go.
    pub prompt_marks: [usize; 3],
    /// The same for the end of the latest prefill.
    pub prefill_mark: usize,
}

#[derive(Clone)]
struct Entry {
    snapshot: Snapshot,
    /// Those of the last token, so that the same prompt again needs no pass.
    logits: Option<Arc<[f32]>>,
}

impl Snapshots {
    /// Adds the state of `cache` after `len` tokens, which are more than at any other snapshot.
    pub fn push(&mut self, cache: &KvCache, len: usize, logits: Option<&[f32]>) {
        self.add(Snapshot::of(cache, len), logits);
    }

    pub fn add(&mut self, snapshot: Snapshot, logits: Option<&[f32]>) {
        self.entries.push(Entry { snapshot, logits: logits.map(Arc::from) });
        // The last is the cache's own state, and a draft that misses returns to the one before.
        self.thin_out(2, MAX_BYTES);
    }

    /// Lets go of the cache's own state before one more token, unless it is marked or due to be kept.
    /// The new state can then take over its memory, and on a device its place in the plan.
    pub fn release_latest(&mut self) {
        let mut lengths = self.entries.iter().rev().map(|entry| entry.snapshot.len());
        let (Some(latest), before) = (lengths.next(), lengths.next().unwrap_or(0)) else { return };
        if !self.is_marked(latest) && latest - before < INTERVAL {
            self.entries.pop();
        }
    }

    /// Whether a snapshot after `len` tokens would outlast [`release_latest`](Self::release_latest).
    pub fn is_due(&self, len: usize) -> bool {
        self.is_marked(len) || len - self.latest() >= INTERVAL
    }

    fn is_marked(&self, len: usize) -> bool {
        self.prompt_marks.contains(&len) || self.prefill_mark == len
    }

    /// The last, and those that a next turn or a regeneration would return to.
    pub fn worth_saving(
        &self,
        cache: &KvCache,
    ) -> impl Iterator<Item = (&Snapshot, Option<&[f32]>)> {
        let wanted = self.entries.iter().enumerate().filter(move |(at, Entry { snapshot, .. })| {
            (at + 1 == self.entries.len() || self.worth(*at).0)
                && snapshot.reaches(cache, snapshot.len())
        });
        wanted.map(|(_, entry)| (&entry.snapshot, entry.logits.as_deref()))
    }

    /// The length of the last snapshot.
    pub fn latest(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.snapshot.len())
    }

    /// Their memory, beyond that of `cache`, which has `len` tokens.
    pub fn bytes(&self, cache: &KvCache, len: usize) -> usize {
        let bytes = |entry: &Entry| {
            let is_own = entry.snapshot.len() == len && cache.has_state();
            let logits = entry.logits.as_deref().map_or(0, size_of_val);
            logits + if is_own { 0 } else { entry.snapshot.bytes() }
        };
        self.entries.iter().map(bytes).sum()
    }

    /// To be called before `cache` is given `tokens` more.
    pub fn keep_windows(&mut self, cache: &KvCache, tokens: usize) {
        if !self.entries.is_empty() && cache.would_forget(tokens) {
            self.entries.iter_mut().for_each(|entry| entry.snapshot.keep_windows(cache, tokens));
            self.thin_out(if cache.has_state() { 2 } else { 0 }, MAX_BYTES);
        }
    }

    /// The logits that follow the first `len` tokens, if they were kept.
    pub fn logits_after(&self, len: usize) -> Option<Arc<[f32]>> {
        self.entries.iter().rfind(|entry| entry.snapshot.len() == len)?.logits.clone()
    }

    /// Brings `cache` as near to `len` tokens as it can without passing them, and says how near.
    pub fn restore(&self, cache: &mut KvCache, len: usize) -> usize {
        let candidates = self.entries.iter().rev().map(|entry| &entry.snapshot);
        let mut candidates = candidates.map(|snapshot| (snapshot, snapshot.len().min(len)));
        let Some((snapshot, len)) =
            candidates.find(|(snapshot, len)| snapshot.reaches(cache, *len))
        else {
            cache.reset();
            return 0;
        };
        snapshot.restore(cache, len);
        len
    }

    /// Drops those of more than `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.entries.retain(|entry| entry.snapshot.len() <= len);
        self.prefill_mark = self.prefill_mark.min(len);
    }

    /// Drops snapshots until they are within the limits, but never the last `spared`.
    fn thin_out(&mut self, spared: usize, max_bytes: usize) {
        let bytes = |entries: &[Entry]| entries.iter().map(|entry| entry.snapshot.bytes()).sum();
        while self.entries.len() > MAX_COUNT || max_bytes < bytes(&self.entries) {
            let candidates = 0..self.entries.len().saturating_sub(spared);
            let Some(least) = candidates.min_by_key(|&at| self.worth(at)) else { return };
            self.entries.remove(least);
        }
    }

    /// Whether a snapshot is marked, and then the gap that it would leave, in proportion to what is
    /// tolerable there. Gaps may grow with the distance from the end, since most rewinds are short,
    /// but only so far, since an early message can be edited too.
    fn worth(&self, at: usize) -> (bool, usize) {
        let len = |at: usize| self.entries.get(at).map(|entry| entry.snapshot.len());
        let (own, next) = (self.entries[at].snapshot.len(), len(at + 1).unwrap_or(usize::MAX));
        let mut marks = self.prompt_marks.iter().chain([&self.prefill_mark]);
        let is_marked = marks.any(|mark| (own..next).contains(mark));

        let end = len(self.entries.len() - 1).unwrap_or(own);
        let gap = next.min(end) - at.checked_sub(1).and_then(len).unwrap_or(0);
        (is_marked, 100 * gap / (end - own).min(end / PARTS).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Context;

    fn lengths(snapshots: &Snapshots) -> Vec<usize> {
        snapshots.entries.iter().map(|entry| entry.snapshot.len()).collect()
    }

    #[test]
    fn a_few_snapshots_cover_the_whole_of_a_long_sequence() {
        let mut snapshots = Snapshots { prompt_marks: [0, 92, 100], ..Snapshots::default() };
        for len in 1..=20_000 {
            snapshots.push(&KvCache::new(), len, None);
            let kept = lengths(&snapshots);
            assert_eq!(kept.len(), len.min(MAX_COUNT));
            if len > 200 {
                assert!(kept.contains(&92) && kept.contains(&100), "{kept:?}");
                assert!(kept.windows(2).all(|pair| pair[1] - pair[0] <= len * 2 / 3), "{kept:?}");
                assert!(len - kept[MAX_COUNT - 3] < 16, "{kept:?}");
            }
        }
    }

    #[test]
    fn large_states_leave_fewer_snapshots_and_marked_ones_go_last() {
        let mut cache = KvCache::new();
        cache.layer(0).set_state(0, Context::cpu().unwrap().zeros((1, 250)));
        let mut snapshots = Snapshots { prefill_mark: 3, ..Snapshots::default() };
        (1..=9).for_each(|len| snapshots.push(&cache, len, None));
        snapshots.thin_out(2, 3500);
        assert_eq!(lengths(&snapshots), [3, 8, 9]);
        snapshots.thin_out(2, 0);
        assert_eq!(lengths(&snapshots), [8, 9]);
    }
}
