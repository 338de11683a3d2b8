//! Fetching the next weights while a thread has nothing else to do.
//!
//! Decoding is limited by memory, which small ops leave idle. Products come in the same order for
//! every token, so each thread remembers what it read first after each of them, and asks for that
//! again while it waits. A wrong guess only wastes the wait.

use std::cell::RefCell;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::prefetch::prefetch_bytes;

/// Well within a second-level cache, and more than most waits have time for.
const MOST_BYTES: usize = 384 << 10;
/// So few that a waiting thread still notices new work at once.
const BYTES_AT_ONCE: usize = 1 << 10;
/// Enough for 200 layers. Training moves its weights in every step, and would never stop adding.
const MOST_PRODUCTS: usize = 850;

thread_local! {
    static HISTORY: RefCell<History> = RefCell::default();
}

/// A thread that is ending may have lost its history, and then does without.
fn with_history<T: Default>(body: impl FnOnce(&mut History) -> T) -> T {
    HISTORY.try_with(|history| body(&mut history.borrow_mut())).unwrap_or_default()
}

#[derive(Default)]
struct History {
    /// What was read after the product that is named by the key.
    after: FxHashMap<usize, Reads>,
    last_product: usize,
    expected: Reads,
}

/// The addresses of the first weights that one thread reads in one product.
#[derive(Clone, Default)]
pub(crate) struct Reads([Range<usize>; 3]);

impl Reads {
    #[inline]
    pub fn note(&mut self, start: *const u8, len: usize) {
        let room = MOST_BYTES.saturating_sub(self.0.iter().map(Range::len).sum());
        let start = start.expose_provenance();
        match self.0.iter_mut().find(|run| run.end == start || run.end == 0) {
            Some(run) if run.end == 0 => *run = start..start + len.min(room),
            Some(run) => run.end += len.min(room),
            None => {}
        }
    }

    /// Ends this thread's part in the product with the weights at `product`.
    pub fn remember(self, product: *const u8) {
        with_history(|history| {
            if history.after.len() >= MOST_PRODUCTS {
                history.after.clear();
            }
            let before = std::mem::replace(&mut history.last_product, product.addr());
            history.after.insert(before, self);
            history.expected = history.after.get(&product.addr()).cloned().unwrap_or_default();
        });
    }
}

/// Asks for a little of what this thread expects to read next. Says whether any was left.
pub(super) fn advance() -> bool {
    with_history(|history| {
        let Some(run) = history.expected.0.iter_mut().find(|run| run.start < run.end) else {
            return false;
        };
        let start = std::ptr::with_exposed_provenance::<u8>(run.start);
        prefetch_bytes(start, BYTES_AT_ONCE);
        run.start += BYTES_AT_ONCE;
        true
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_fetches_what_followed_the_same_product_before() {
        let weights = vec![0u8; 2 * MOST_BYTES];
        let bytes_fetched_after = |start: usize, len: usize| {
            let mut reads = Reads::default();
            weights[start..][..len].chunks(512).for_each(|run| reads.note(run.as_ptr(), run.len()));
            reads.remember(&raw const weights[start]);
            BYTES_AT_ONCE * std::iter::from_fn(|| advance().then_some(())).count()
        };
        let products = [(0, 4096), (4096, 2048), (8192, MOST_BYTES + 4096)];
        let token = || products.map(|(start, len)| bytes_fetched_after(start, len));
        assert_eq!(token(), [0, 0, 0]);
        assert_eq!(token(), [2048, MOST_BYTES, 4096]);
    }
}
