//! The threads that share out the work of a Rust kernel.
//!
//! ggml's barriers wait for every thread and never yield, so one descheduled thread stalls the
//! rest. Here tasks are claimed one by one and the caller waits only for claimed tasks, which
//! keeps a busy machine merely slower.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
#[cfg(not(loom))]
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

// `make loom` checks the memory orderings of this file.
#[cfg(loom)]
use loom::{
    sync::atomic::{AtomicBool, AtomicUsize},
    thread::{self, JoinHandle},
};

use super::readahead;

/// Spins before each yield: about ten microseconds, which outlasts a small op.
const SPINS: usize = if cfg!(loom) { 1 } else { 512 };

type Task<'a> = dyn Fn(usize) + Sync + 'a;

thread_local! {
    static THREAD_INDEX: Cell<usize> = const { Cell::new(0) };
}

/// A pool of `threads - 1` threads beside the caller, started on first use.
pub(crate) struct Workers {
    shared: Arc<Shared>,
    threads: usize,
    handles: OnceLock<Vec<JoinHandle<()>>>,
    on_start: Option<Arc<dyn Fn() + Send + Sync>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// What each caller writes, on a cache line apart from the flags that idle threads poll.
#[derive(Default)]
#[repr(align(128))]
struct Caller {
    in_use: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

struct Shared {
    unclaimed: Counter,
    unfinished: Counter,
    /// The task and how often to run it. Valid while `unfinished` is above zero.
    job: UnsafeCell<Option<(*const Task<'static>, usize)>>,
    caller: Caller,
    sleepers: AtomicUsize,
    /// How long an idle thread looks for work before it sleeps.
    poll: Duration,
    /// Set while ggml's threads do the helping, so that ours stay asleep.
    assisted: AtomicBool,
    paused: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `job` is written only by the holder of `in_use` while no task is claimed, and read only
// by a thread that has claimed a task. The closure that it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above; nothing in it belongs to one thread.
unsafe impl Send for Shared {}

impl Workers {
    /// Long enough to bridge the gap between two decoding steps.
    pub const DEFAULT_POLL: Duration = Duration::from_millis(2);

    #[cfg(test)]
    pub fn new(threads: usize) -> Self {
        Self::with_poll(threads, Self::DEFAULT_POLL)
    }

    pub fn with_poll(threads: usize, poll: Duration) -> Self {
        let shared = Arc::new(Shared {
            unclaimed: Counter::default(),
            unfinished: Counter::default(),
            job: UnsafeCell::new(None),
            caller: Caller::default(),
            sleepers: AtomicUsize::new(0),
            poll,
            assisted: AtomicBool::new(false),
            paused: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        Self { shared, threads: threads.max(1), handles: OnceLock::new(), on_start: None }
    }

    /// Has each of the pool's threads call `first` when it starts.
    pub fn on_start(mut self, first: Option<Arc<dyn Fn() + Send + Sync>>) -> Self {
        self.on_start = first;
        self
    }

    /// While paused, idle threads sleep at once. Afterwards they poll again.
    pub fn set_paused(&self, paused: bool) {
        if self.shared.paused.swap(paused, SeqCst) && !paused {
            self.handles.get().into_iter().flatten().for_each(|handle| handle.thread().unpark());
        }
    }

    /// The most threads that run tasks at once, the caller included.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The calling thread's number in its pool, or 0 outside one.
    pub fn thread_index() -> usize {
        THREAD_INDEX.get()
    }

    /// Runs `task(0..count)`, claimed in ascending order, and returns when all are done.
    ///
    /// One task, or a call from inside a task, runs on the calling thread alone.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.run(count, &task);
    }

    /// Runs `task(start, chunk)` on consecutive chunks of `out`, of `size` elements but the last.
    pub fn for_each_chunk<T: Send>(
        &self,
        out: &mut [T],
        size: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        struct Base<T>(*mut T);
        // SAFETY: the threads use it to reach disjoint chunks of a slice of `Send` elements.
        unsafe impl<T: Send> Sync for Base<T> {}

        let (base, len, size) = (&Base(out.as_mut_ptr()), out.len(), size.max(1));
        self.run(len.div_ceil(size), &|index| {
            let start = index * size;
            // SAFETY: each index runs once, so the chunks are disjoint, and `out` is borrowed.
            task(start, unsafe {
                std::slice::from_raw_parts_mut(base.0.add(start), size.min(len - start))
            });
        });
    }

    /// Says whether other threads will call [`assist`](Self::assist) in place of the pool's own.
    pub fn set_assisted(&self, assisted: bool) {
        self.shared.assisted.store(assisted, Relaxed);
    }

    /// Lends the calling thread to the pool until `done`.
    pub fn assist(&self, done: impl Fn() -> bool) {
        wait_until(|| {
            self.shared.work();
            done()
        });
    }

    fn run(&self, count: usize, task: &Task<'_>) {
        let shared = &*self.shared;
        if count <= 1 || self.threads == 1 || shared.caller.in_use.swap(true, Acquire) {
            return (0..count).for_each(task);
        }
        let job = Job(shared);
        // SAFETY: no task is claimed, and `job` outlives every use of the erased lifetime.
        unsafe {
            let task = std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task);
            *shared.job.get() = Some((task, count));
        }
        shared.unfinished.0.store(count, Relaxed);
        shared.unclaimed.0.store(count, SeqCst);
        if !shared.assisted.load(Relaxed) {
            let handles = self.handles.get_or_init(|| self.spawn());
            if shared.sleepers.load(SeqCst) > 0 {
                handles.iter().take(count - 1).for_each(|handle| handle.thread().unpark());
            }
        }
        shared.work();
        wait_until(|| shared.unfinished.0.load(Acquire) == 0);
        let panic = shared.take_panic();
        drop(job);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    /// A thread that cannot be started is left out: the others do its share.
    fn spawn(&self) -> Vec<JoinHandle<()>> {
        let spawn_one = |index| {
            let (shared, on_start) = (self.shared.clone(), self.on_start.clone());
            let serve = move || {
                THREAD_INDEX.set(index);
                on_start.inspect(|first| first());
                shared.serve();
            };
            thread::Builder::new().name("ggml-torch".into()).spawn(serve).ok()
        };
        (1..self.threads).map_while(spawn_one).collect()
    }
}

/// The caller's hold on the pool. It ends only when no thread can still reach the caller's closure.
struct Job<'a>(&'a Shared);

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let Self(shared) = self;
        if shared.unfinished.0.load(Acquire) > 0 {
            // The caller is unwinding, so no more tasks begin, and those that have begun must end.
            shared.unfinished.0.fetch_sub(shared.unclaimed.0.swap(0, SeqCst), Relaxed);
            while shared.unfinished.0.load(Acquire) > 0 {
                thread::yield_now();
            }
        }
        if thread::panicking() {
            // It must not reach the next caller, and dropping it could panic again.
            std::mem::forget(shared.take_panic());
        }
        shared.caller.in_use.store(false, Release);
    }
}

impl Shared {
    fn take_panic(&self) -> Option<Box<dyn Any + Send>> {
        self.caller.panic.lock().ok()?.take()
    }

    /// Runs tasks until none is unclaimed.
    fn work(&self) {
        let claim = || self.unclaimed.0.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1));
        while let Ok(left) = claim() {
            // SAFETY: the claimed task keeps `unfinished` above zero, and so the job alive.
            let outcome = catch_unwind(AssertUnwindSafe(|| unsafe {
                if let Some((task, count)) = *self.job.get() {
                    (*task)(count - left);
                }
            }));
            if let Err(panic) = outcome
                && let Ok(mut slot) = self.caller.panic.lock()
            {
                // Dropping the earlier one could panic, and this task would never be finished.
                std::mem::forget(slot.replace(panic));
            }
            self.unfinished.0.fetch_sub(1, Release);
        }
    }

    fn serve(&self) {
        let called = || self.unclaimed.0.load(SeqCst) > 0 || self.stop.load(SeqCst);
        while !self.stop.load(SeqCst) {
            self.work();
            let idle_since = Instant::now();
            let tired = || {
                self.assisted.load(Relaxed)
                    || self.paused.load(Relaxed)
                    || idle_since.elapsed() >= self.poll
            };
            while !spin_until(called) && !tired() {
                thread::yield_now();
            }
            if !called() || self.assisted.load(Relaxed) {
                self.sleepers.fetch_add(1, SeqCst);
                if !called() || self.assisted.load(Relaxed) {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

fn wait_until(done: impl Fn() -> bool) {
    while !spin_until(&done) {
        thread::yield_now();
    }
}

/// Waits a little, and says whether that was enough.
fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        let is_done = done();
        if !is_done && !readahead::advance() {
            std::hint::spin_loop();
        }
        is_done
    })
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        for handle in self.handles.take().into_iter().flatten() {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_chunk_is_written_once_whether_threads_poll_or_sleep() {
        for (threads, poll) in [(1, 0), (2, 0), (3, 1), (5, 0)] {
            let workers = Workers::with_poll(threads, Duration::from_millis(poll));
            for len in 0..200 {
                let mut out = vec![0; len];
                workers.for_each_chunk(&mut out, 7, |start, chunk| {
                    chunk.iter_mut().zip(start..).for_each(|(slot, index)| *slot += index);
                });
                assert!(out.into_iter().eq(0..len));
            }
        }
    }

    #[test]
    fn threads_start_only_for_work_to_share_and_sleep_when_there_is_none() {
        let workers = Workers::new(3);
        workers.for_each(1, |_| ());
        assert!(workers.handles.get().is_none());
        workers.for_each(8, |_| ());
        let deadline = Instant::now() + Duration::from_secs(30);
        while workers.shared.sleepers.load(SeqCst) < 2 {
            assert!(Instant::now() < deadline, "an idle thread is still polling");
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn a_paused_pool_sleeps_however_long_it_would_poll_and_wakes_on_resuming() {
        let workers = Workers::with_poll(2, Duration::MAX);
        let sleepers_become = |count: usize| {
            let deadline = Instant::now() + Duration::from_secs(30);
            while workers.shared.sleepers.load(SeqCst) != count {
                assert!(Instant::now() < deadline, "the pool never had {count} sleepers");
                thread::sleep(Duration::from_millis(1));
            }
        };
        workers.for_each(8, |_| ());
        workers.set_paused(true);
        sleepers_become(1);
        workers.set_paused(false);
        sleepers_become(0);
    }

    #[test]
    fn a_caller_that_unwinds_waits_for_the_tasks_that_have_begun() {
        let workers = Workers::new(2);
        let (shared, ended) = (&*workers.shared, AtomicBool::new(false));
        // As `run` leaves it with one task under way elsewhere, and two to come.
        shared.caller.in_use.store(true, SeqCst);
        shared.unfinished.0.store(3, SeqCst);
        shared.unclaimed.0.store(2, SeqCst);
        thread::scope(|scope| {
            scope.spawn(|| {
                wait_until(|| shared.unclaimed.0.load(SeqCst) == 0);
                ended.store(true, SeqCst);
                shared.unfinished.0.fetch_sub(1, SeqCst);
            });
            let unwinding = || {
                let _job = Job(shared);
                panic!("while waiting");
            };
            assert!(catch_unwind(AssertUnwindSafe(unwinding)).is_err());
            assert!(ended.load(SeqCst) && !shared.caller.in_use.load(SeqCst));
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let workers = Workers::new(3);
        let failing = || workers.for_each(8, |index| assert_ne!(index, 5));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let total = AtomicUsize::new(0);
        workers.for_each(4, |_| workers.for_each(3, |_| _ = total.fetch_add(1, Relaxed)));
        assert_eq!(total.into_inner(), 12);
    }
}
