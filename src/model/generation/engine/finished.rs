//! The caches of finished requests, for later prompts to start from.

use std::collections::VecDeque;

use crate::model::generation::prefix_cache::PrefixCache;

/// Each is compared with every new prompt, and takes some memory that its tokens do not count.
const MAX_COUNT: usize = 256;

pub(super) struct FinishedCaches {
    /// With their bytes. The least recently used is first.
    entries: VecDeque<(PrefixCache, usize)>,
    budget: usize,
}

impl FinishedCaches {
    pub fn new(budget: usize) -> Self {
        Self { entries: VecDeque::new(), budget }
    }

    pub fn has_budget(&self) -> bool {
        self.budget > 0
    }

    /// Keeps `cache` if it fits the budget, at the cost of the least recently used.
    pub fn keep(&mut self, cache: PrefixCache) {
        let bytes = cache.bytes();
        if cache.len() == 0 || bytes > self.budget {
            return;
        }
        self.entries.push_back((cache, bytes));
        while self.entries.len() > MAX_COUNT || self.bytes() > self.budget {
            self.entries.pop_front();
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &PrefixCache> {
        self.entries.iter().map(|(cache, _)| cache)
    }

    /// Hands over the cache at a position of [`iter`](Self::iter).
    pub fn take(&mut self, at: usize) -> Option<PrefixCache> {
        self.entries.remove(at).map(|(cache, _)| cache)
    }

    pub fn bytes(&self) -> usize {
        self.entries.iter().map(|(_, bytes)| bytes).sum()
    }
}
