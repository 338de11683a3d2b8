//! Sharing tasks out among the threads.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytemuck::cast;
use smallvec::SmallVec;

use crate::Result;
use crate::cpu::Workers;

/// What a thread does with its tasks.
type Work<'a, Task> = dyn Fn(&mut dyn Iterator<Item = Task>) -> Result<()> + Sync + 'a;

/// Like [`Workers::for_each`], and returns one of the errors if there were any.
pub(crate) fn try_for_each(
    workers: &Workers,
    count: usize,
    task: &(dyn Fn(usize) -> Result<()> + Sync),
) -> Result<()> {
    let failure = OnceLock::new();
    workers.for_each(count, |index| {
        if let Err(error) = task(index) {
            let _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Runs `work` on up to `threads` threads, each with its tasks among `0..count`.
///
/// A thread starts on the same consecutive share each time, and then takes the far half of what
/// another has left. So prefetching past one task serves the next.
pub(crate) fn share_out(
    workers: &Workers,
    threads: usize,
    count: usize,
    work: &Work<'_, usize>,
) -> Result<()> {
    share_out_runs(workers, threads, [count, 1], &|runs| work(&mut runs.flatten()))
}

/// As [`share_out`], in runs of up to `longest` tasks, which shorten as the end comes near.
pub(crate) fn share_out_runs(
    workers: &Workers,
    threads: usize,
    [count, longest]: [usize; 2],
    work: &Work<'_, Range<usize>>,
) -> Result<()> {
    let len = threads.min(count);
    if len <= 1 || u32::try_from(count).is_err() {
        return work(
            &mut (0..count).step_by(longest).map(|start| start..count.min(start + longest)),
        );
    }
    let edge = |share: usize| (count as u64 * share as u64 / len as u64) as u32;
    let shares: SmallVec<[Share; 8]> =
        (0..len).map(|at| Share::new(edge(at), edge(at + 1))).collect();
    try_for_each(workers, len, &|_| {
        let (before, after) = shares.split_at(Workers::thread_index() % len);
        let all = || after.iter().chain(before);
        let mine = all().find(|share| !share.is_owned.swap(true, Relaxed));
        let mine = mine.expect("there is a share for each call");
        work(&mut std::iter::from_fn(|| {
            loop {
                if let Some(run) = mine.take_front(longest as u32) {
                    return Some(run);
                }
                all().find_map(|other| mine.steal_from(other))?;
            }
        }))
    })
}

/// Consecutive tasks that no thread has begun.
#[repr(align(128))]
struct Share {
    /// The start and the end.
    tasks: AtomicU64,
    is_owned: AtomicBool,
}

impl Share {
    fn new(start: u32, end: u32) -> Self {
        Self { tasks: AtomicU64::new(cast([start, end])), is_owned: AtomicBool::new(false) }
    }

    /// Shrinks the share to `rest` of it, unless it is empty. Gives what it was before.
    fn shrink(&self, rest: impl Fn(u32, u32) -> [u32; 2]) -> Option<[u32; 2]> {
        let update = |tasks| {
            let [start, end]: [u32; 2] = cast(tasks);
            (start < end).then(|| cast(rest(start, end)))
        };
        self.tasks.fetch_update(Relaxed, Relaxed, update).ok().map(cast)
    }

    fn take_front(&self, longest: u32) -> Option<Range<usize>> {
        let cut = |start: u32, end: u32| start + (end - start).div_ceil(3).min(longest);
        let [start, end] = self.shrink(|start, end| [cut(start, end), end])?;
        Some(start as usize..cut(start, end) as usize)
    }

    /// For the owner of an empty share: fills it with the far half of `other`.
    fn steal_from(&self, other: &Self) -> Option<()> {
        let [start, end] = other.shrink(|start, end| [start, start.midpoint(end)])?;
        self.tasks.store(cast([start.midpoint(end), end]), Relaxed);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_task_runs_once_in_runs_that_are_not_too_long() {
        for threads in 1..=5 {
            let workers = Workers::new(threads);
            for count in 0..300 {
                let (longest, calls) =
                    (1 + count % 9, Vec::from_iter((0..count).map(|_| AtomicUsize::new(0))));
                let outcome = share_out_runs(&workers, threads, [count, longest], &|runs| {
                    for run in runs {
                        assert!((1..=longest).contains(&run.len()));
                        calls[run].iter().for_each(|calls| _ = calls.fetch_add(1, Relaxed));
                        // Lets the others take from this share.
                        std::thread::yield_now();
                    }
                    Ok(())
                });
                assert!(outcome.is_ok() && calls.iter().all(|calls| calls.load(Relaxed) == 1));
            }
        }
    }
}
