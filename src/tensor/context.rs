//! What tensors share: where they are evaluated, and the random generator.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rand::{RngCore, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::backlog::Backlog;
use super::{BackendScheduler, Tensor};
use crate::Result;
use crate::backend::{Backend, CancelToken, lock};
use crate::graph::{Executor, Node, Request};

/// Makes tensors and evaluates them. Clones share it, and it may be used from any thread.
///
/// A context runs one evaluation at a time, on all of its threads.
///
/// ```
/// use ggml_torch::{Backend, BackendScheduler, Context};
///
/// let two_threads = Context::new(BackendScheduler::new([Backend::cpu(2)?])?);
/// assert_eq!(two_threads.arange(5).sum(..).item::<i64>()?, 10);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    scheduler: BackendScheduler,
    leaves: Mutex<Vec<Weak<Node>>>,
    backlog: Backlog,
    seeds: Mutex<Pcg64Mcg>,
    detects_anomalies: AtomicBool,
}

impl Context {
    /// A context on the CPU with its default settings.
    pub fn cpu() -> Result<Self> {
        BackendScheduler::new([]).map(Self::new)
    }

    /// A context whose tensors `scheduler` evaluates.
    pub fn new(scheduler: BackendScheduler) -> Self {
        Self(Arc::new(Shared {
            scheduler,
            leaves: Mutex::default(),
            backlog: Backlog::new(),
            seeds: Mutex::new(Pcg64Mcg::from_os_rng()),
            detects_anomalies: AtomicBool::new(false),
        }))
    }

    /// The backends in order of priority, ending with the CPU.
    pub fn backends(&self) -> &[Backend] {
        self.0.scheduler.backends()
    }

    /// What evaluates this context's tensors, for explicit control.
    pub fn scheduler(&self) -> &BackendScheduler {
        &self.0.scheduler
    }

    pub(super) fn backlog(&self) -> &Backlog {
        &self.0.backlog
    }

    pub(super) fn leaves(&self) -> &Mutex<Vec<Weak<Node>>> {
        &self.0.leaves
    }

    /// Makes the random tensors that follow repeatable. They are not PyTorch's for the same seed.
    pub fn manual_seed(&self, seed: u64) {
        *lock(&self.0.seeds) = Pcg64Mcg::seed_from_u64(seed);
    }

    /// Makes evaluation stop at the first op that gives NaN or infinity, with an
    /// [`Error::Anomaly`](crate::Error) that names the op and the line that called it.
    ///
    /// An infinity that is only passed on, as a mask's is, does not count. Ops then run one at a
    /// time, which is slow.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// ctx.set_detect_anomaly(true);
    /// let error = (ctx.ones(3) - 2.0).sqrt().sum(..).eval().unwrap_err();
    /// assert!(error.to_string().starts_with("sqrt f32 [3] gave NaN at "));
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn set_detect_anomaly(&self, enabled: bool) {
        self.0.detects_anomalies.store(enabled, Ordering::Relaxed);
    }

    pub(super) fn detects_anomalies(&self) -> bool {
        self.0.detects_anomalies.load(Ordering::Relaxed)
    }

    /// Computes several tensors in one run, so that they share the work that they have in common.
    pub fn eval<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        self.0.scheduler.compute(tensors)
    }

    /// Like [`eval`](Self::eval), but stops with [`Error::Cancelled`](crate::Error) once `cancel`
    /// is. The tensors stay valid, and can be evaluated later.
    pub fn eval_until<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        cancel: &CancelToken,
    ) -> Result<()> {
        self.evaluate(
            &Vec::from_iter(tensors),
            Request { cancel: Some(cancel), ..Request::default() },
        )
    }

    pub(crate) fn evaluate(&self, tensors: &[&Tensor], request: Request<'_>) -> Result<()> {
        self.0.scheduler.evaluate(tensors, request)
    }

    pub(super) fn executor(&self) -> std::sync::MutexGuard<'_, Executor> {
        self.0.scheduler.executor()
    }

    pub(super) fn next_seed(&self) -> u64 {
        lock(&self.0.seeds).next_u64()
    }
}

/// Two contexts are equal when one is a clone of the other.
impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("backends", &self.backends()).finish_non_exhaustive()
    }
}
