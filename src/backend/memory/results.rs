//! Reusing the host memory of results that a loop makes and drops again and again.
//!
//! New memory must be cleared, which would take a tenth of a training step.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use crate::Result;
use crate::backend::buffer::Buffer;
use crate::backend::{Storage, lock};

/// A smaller buffer is cleared in no time, and a larger one comes cleared from the system.
const SIZES: Range<usize> = 16 << 10..32 << 20;
/// Buffers of a size that so many runs have not asked for are freed.
const RECENT_RUNS: u64 = 16;

#[derive(Default)]
pub(crate) struct ResultPool(Arc<Mutex<Pool>>);

/// Where a result's memory goes when the result is dropped.
pub(in crate::backend) struct Home(Weak<Mutex<Pool>>);

#[derive(Default)]
struct Pool {
    run: u64,
    by_size: FxHashMap<usize, Class>,
}

#[derive(Default)]
struct Class {
    free: Vec<Arc<Buffer>>,
    last_run: u64,
    /// How many the last two runs that asked have taken. Only what both did is worth keeping.
    taken: [usize; 2],
}

impl ResultPool {
    /// Host memory for a graph to write. It may hold an earlier result.
    pub fn take(&self, len: usize) -> Result<Storage> {
        if !SIZES.contains(&len) {
            return Storage::zeroed(len);
        }
        let buffer = match lock(&self.0).take(len) {
            Some(buffer) => buffer,
            None => Arc::new(Buffer::host(len)?),
        };
        Ok(Storage::lent(buffer, len, Home(Arc::downgrade(&self.0))))
    }

    pub fn end_run(&self) {
        let Pool { run, by_size } = &mut *lock(&self.0);
        *run += 1;
        by_size.retain(|_, class| *run - class.last_run <= RECENT_RUNS);
    }
}

impl Pool {
    fn take(&mut self, len: usize) -> Option<Arc<Buffer>> {
        let class = self.by_size.entry(len).or_default();
        if std::mem::replace(&mut class.last_run, self.run) != self.run {
            class.taken = [class.taken[1], 0];
        }
        class.taken[1] += 1;
        class.free.pop()
    }
}

impl Home {
    /// Takes back a buffer of `len` bytes that has no user any more.
    pub fn give_back(&self, buffer: &Arc<Buffer>, len: usize) {
        if let Some(pool) = self.0.upgrade()
            && let Some(class) = lock(&pool).by_size.get_mut(&len)
            && class.free.len() < class.taken[0].min(class.taken[1])
        {
            class.free.push(buffer.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sizes_that_come_back_are_kept_and_only_while_they_do() {
        let pool = ResultPool::default();
        let kept_after_a_run_of = |count: usize| {
            let results = Vec::from_iter((0..count).map(|_| pool.take(SIZES.start).unwrap()));
            let places = rustc_hash::FxHashSet::from_iter(results.iter().map(Storage::address));
            assert_eq!(places.len(), count);
            pool.end_run();
            drop(results);
            lock(&pool.0).by_size.values().map(|class| class.free.len()).sum::<usize>()
        };
        assert_eq!([3, 3, 9, 3].map(kept_after_a_run_of), [0, 3, 3, 3]);
        assert_eq!((0..RECENT_RUNS).map(|_| kept_after_a_run_of(0)).min(), Some(0));
    }
}
