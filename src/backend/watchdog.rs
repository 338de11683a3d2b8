//! Ends the process when a worker stalls, since ggml would wait for it for good.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ggml_torch_sys as sys;

use super::custom::RunState;
use super::remote::give_up;
use super::{Graph, lock};
use crate::{Error, Result};

const VARIABLE: &str = "GGML_TORCH_WORKER_TIMEOUT";
const DEFAULT_SECONDS: u64 = 60;
/// A worker says nothing while it computes. Even a slow one does this many multiply-adds a second.
const WORK_PER_SECOND: u64 = 10_000_000_000;
/// Time is counted in ticks, so that none passes while this process is suspended.
const TICKS_PER_SECOND: u64 = 4;

/// Watches the calls to one worker, from a thread that ends soon after this is dropped.
pub(super) struct Watchdog(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// How long the call that is under way has lasted.
    ticks: Option<u64>,
    /// For the largest graph so far. A later call may be the one that waits for it.
    extra_seconds: u64,
    /// A graph's time in our own kernels is not the worker's.
    graph: Weak<RunState>,
}

/// A call to the worker, which ends when this is dropped.
pub(super) struct Call<'a>(&'a Mutex<State>);

impl Watchdog {
    pub fn new(worker: &str) -> Result<Self> {
        let (seconds, state) = (timeout_seconds()?, Arc::new(Mutex::new(State::default())));
        let (worker, watched) = (worker.to_owned(), Arc::downgrade(&state));
        let watch = move || {
            while let Some(waited) = watched.upgrade().map(|state| lock(&state).tick(seconds)) {
                if let Some(waited) = waited {
                    give_up(&format!(
                        "the worker at {worker} has not answered for {waited} seconds \
                         ({VARIABLE} sets how long to wait)"
                    ));
                }
                std::thread::sleep(Duration::from_secs(1) / TICKS_PER_SECOND as u32);
            }
        };
        let thread = std::thread::Builder::new().name("ggml-torch-watchdog".into()).spawn(watch);
        thread.map_err(|cause| Error::Backend(format!("no new thread: {cause}")))?;
        Ok(Self(state))
    }

    /// Only one call may be under way.
    pub fn call(&self) -> Call<'_> {
        lock(&self.0).ticks = Some(0);
        Call(&self.0)
    }

    /// Allows for the time that `graph`, which is about to run, may take.
    pub fn expect(&self, graph: &Graph) {
        let mut state = lock(&self.0);
        if state.graph.as_ptr() != Arc::as_ptr(&graph.run) {
            state.extra_seconds = state.extra_seconds.max(work(graph) / WORK_PER_SECOND);
            state.graph = Arc::downgrade(&graph.run);
        }
    }
}

impl State {
    /// The seconds that were allowed, once they are over.
    fn tick(&mut self, seconds: u64) -> Option<u64> {
        let is_local = self.graph.upgrade().is_some_and(|run| run.in_kernel.load(Relaxed));
        let (ticks, allowed) = (self.ticks.as_mut()?, seconds.saturating_add(self.extra_seconds));
        *ticks = if is_local { 0 } else { *ticks + 1 };
        (*ticks > allowed.saturating_mul(TICKS_PER_SECOND)).then_some(allowed)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        lock(self.0).ticks = None;
    }
}

fn timeout_seconds() -> Result<u64> {
    let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_SECONDS);
    };
    text.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0).ok_or_else(
        || {
            Error::InvalidArgument(format!(
                "{VARIABLE} is {text:?}, but must be whole seconds above 0"
            ))
        },
    )
}

/// About the multiply-adds of a graph's ggml ops.
fn work(graph: &Graph) -> u64 {
    /// What an element of any other op costs, since it waits for memory.
    const ELEMENTWISE: i64 = 32;
    let of_node = |node| {
        let header = graph.header(node);
        // SAFETY: these ops have two sources, which are headers of the same graph.
        let source = |at: usize| unsafe { (*header.src[at]).ne };
        let terms = match header.op {
            sys::GGML_OP_NONE | sys::GGML_OP_VIEW | sys::GGML_OP_CUSTOM => 0,
            sys::GGML_OP_MUL_MAT | sys::GGML_OP_MUL_MAT_ID => source(0)[0],
            sys::GGML_OP_FLASH_ATTN_EXT => 2 * source(1)[1],
            _ => ELEMENTWISE,
        };
        (header.ne.iter().product::<i64>() as u64).saturating_mul(terms as u64)
    };
    graph.handles().map(of_node).fold(0, u64::saturating_add)
}
