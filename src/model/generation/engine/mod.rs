//! [`Engine`]: continuous batching.

mod batch;
mod finished;
mod options;
mod packing;
mod request;
mod scheduler;
mod sequence;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use crate::error::caught;
pub(super) use batch::generate_batch;
pub use options::{EngineOptions, EngineStats};
pub use request::Request;
use request::Sender;
use scheduler::{Event, Policy, Scheduler};
use sequence::Sequence;

use super::GenerateOptions;
use super::prefix_cache::PrefixCache;
use super::progress::Progress;
use crate::backend::lock;
use crate::model::Model;
use crate::nn::KvCache;
use crate::{Error, Result};

/// As much as a main thread has, where the same model may have run before.
const STACK_BYTES: usize = 8 << 20;

/// Generates for many requests at once, on a thread of its own, with any model.
///
/// Requests arrive and leave at any time. Each step gives every running one a token and reads a
/// chunk of the new prompts. A prompt reuses the longest prefix that a running or finished request
/// has computed. One request's error or panic spoils no other.
///
/// Dropping the engine waits for the requests that are still held.
///
/// ```
/// use ggml_torch::model::{Engine, EngineOptions, GenerateOptions, Model};
///
/// let model = Model::open(&ggml_torch::Context::cpu()?, "tests/data/generation/model.gguf")?;
/// let engine = Engine::new(model, &EngineOptions::new().parallel(4))?;
/// let options = GenerateOptions::new().max_tokens(8).ignore_eos(true);
///
/// let (first, second) = (engine.submit(&[1, 2], &options)?, engine.submit(&[3], &options)?);
/// for step in first {
///     println!("{}", step?.token);
/// }
/// assert_eq!(second.finish()?.tokens.len(), 8);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub struct Engine {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    model: Arc<Model>,
    options: EngineOptions,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Sequence<Arc<Sender>>>,
    stats: EngineStats,
    is_closed: bool,
}

impl Engine {
    /// Starts the engine's thread.
    pub fn new(model: impl Into<Arc<Model>>, options: &EngineOptions) -> Result<Self> {
        if options.parallel == 0 || options.prefill_chunk == 0 {
            let reason = "an engine needs `parallel` and `prefill_chunk` of 1 or more";
            return Err(Error::InvalidArgument(reason.into()));
        }
        let empty = PrefixCache::new(KvCache::with_dtype(options.cache_dtype)?);
        let (model, options) = (model.into(), options.clone());
        let shared =
            Arc::new(Shared { model, options, queue: Mutex::default(), changed: Condvar::new() });
        let own = shared.clone();
        // A panic that no request answers for costs those that run, and the engine starts afresh.
        let work = move || while caught(|| own.run(empty.clone())).is_err() {};
        let thread = (thread::Builder::new()
            .name("engine".into())
            .stack_size(STACK_BYTES)
            .spawn(work))
        .map_err(|why| Error::Backend(format!("cannot start the engine's thread: {why}")))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Asks for the tokens that continue `prompt`. It never waits for the model.
    ///
    /// It refuses what [`Session::generate`](super::Session::generate) would, and gives
    /// [`Error::QueueFull`] if too many requests wait. Requests do not speculate.
    pub fn submit(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Request> {
        let progress = Progress::new(self.model(), prompt, options, self.capacity())?;
        let (request, sender) = Request::new();
        let sequence = Sequence::new(Arc::new(sender), prompt, progress, options);

        let EngineOptions { parallel, max_waiting: limit, .. } = self.shared.options;
        let is_full = |queue: &Queue| {
            queue.stats.running + queue.waiting.len() >= parallel.saturating_add(limit)
        };
        let mut queue = lock(&self.shared.queue);
        let cancelled = if is_full(&queue) { queue.take_cancelled() } else { VecDeque::new() };
        let outcome = match is_full(&queue) {
            true => Err(Error::QueueFull { limit }),
            false => {
                queue.waiting.push_back(sequence);
                Ok(request)
            }
        };
        drop(queue);
        self.shared.changed.notify_one();
        report_cancelled(cancelled);
        outcome
    }

    /// The model that it runs.
    pub fn model(&self) -> &Arc<Model> {
        &self.shared.model
    }

    /// The most tokens in one sequence.
    pub fn capacity(&self) -> usize {
        self.model().capacity(self.shared.options.capacity)
    }

    /// Its figures, as of the last step.
    pub fn stats(&self) -> EngineStats {
        let queue = lock(&self.shared.queue);
        EngineStats { waiting: queue.waiting.len(), ..queue.stats }
    }
}

impl Shared {
    /// Takes steps until the engine is closed and has no work left.
    fn run(&self, empty: PrefixCache) -> Result<()> {
        let EngineOptions { parallel, prefill_chunk, prefix_cache_bytes, .. } = self.options;
        let policy = Policy { prefill_chunk, prefix_cache_bytes, batch: None };
        let mut scheduler = Scheduler::new(&self.model, empty, policy);
        {
            let mut queue = lock(&self.queue);
            scheduler.totals = queue.stats;
            queue.stats = scheduler.stats();
        }
        loop {
            let is_idle = |queue: &Queue| scheduler.running() == 0 && queue.waiting.is_empty();
            let queue = lock(&self.queue);
            let queue = self.changed.wait_while(queue, |queue| is_idle(queue) && !queue.is_closed);
            let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
            if is_idle(&queue) {
                return Ok(());
            }
            let cancelled = queue.take_cancelled();
            let admitted = queue.waiting.len().min(parallel - scheduler.running());
            queue.waiting.drain(..admitted).for_each(|sequence| scheduler.admit(sequence));
            queue.stats.running = scheduler.running();
            drop(queue);
            report_cancelled(cancelled);

            let (events, stats) = (scheduler.step(), scheduler.stats());
            // Whoever sees a request end finds its place free.
            lock(&self.queue).stats = stats;
            events.into_iter().for_each(|(sender, event)| sender.send(event));
        }
    }
}

impl Queue {
    fn take_cancelled(&mut self) -> VecDeque<Sequence<Arc<Sender>>> {
        if !self.waiting.iter().any(Sequence::is_cancelled) {
            return VecDeque::new();
        }
        let cancelled;
        (cancelled, self.waiting) = self.waiting.drain(..).partition(Sequence::is_cancelled);
        cancelled
    }
}

/// It runs the callers' code, so the queue must not be locked.
fn report_cancelled(sequences: VecDeque<Sequence<Arc<Sender>>>) {
    for sequence in sequences {
        sequence.client.send(Event { step: None, outcome: Some(Err(Error::Cancelled)) });
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        lock(&self.shared.queue).is_closed = true;
        self.shared.changed.notify_one();
        // A request's own processor may have held the last handle.
        if let Some(other) = self.thread.take_if(|own| own.thread().id() != thread::current().id())
        {
            let _ = other.join();
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
