//! Times the nodes of a graph, on any device.

use std::ffi::c_void;
use std::time::{Duration, Instant};

use ggml_torch_sys as sys;
use rustc_hash::FxHashMap;

use super::Graph;

/// The calls and the time of each label.
pub(crate) type Timings = FxHashMap<String, (usize, Duration)>;

/// The label of each node by its address, and whether the node counts as a call.
pub(super) type Labels = FxHashMap<usize, (String, bool)>;

impl Graph {
    /// Labels the nodes that were made since the last call, which together are one op.
    pub fn label(&mut self, label: &str) {
        let mut is_first = true;
        for entry in &self.entries[self.labels.len()..] {
            // SAFETY: the header is this graph's.
            let works =
                !matches!(unsafe { (*entry.raw).op }, sys::GGML_OP_NONE | sys::GGML_OP_VIEW);
            self.labels.insert(entry.raw.addr(), (label.into(), works && is_first));
            is_first &= !works;
        }
    }
}

pub(super) struct Stopwatch<'a> {
    labels: &'a Labels,
    timings: &'a mut Timings,
    started: Instant,
}

impl<'a> Stopwatch<'a> {
    pub fn new(labels: &'a Labels, timings: &'a mut Timings) -> Self {
        Self { labels, timings, started: Instant::now() }
    }

    /// Has `scheduler` run one node at a time and report it to `stopwatch`, if there is one.
    ///
    /// # Safety
    /// `stopwatch` stays where it is until the next graph has run.
    pub unsafe fn attach(stopwatch: Option<&mut Self>, scheduler: sys::ggml_backend_sched_t) {
        let callback = stopwatch.is_some().then_some(observe as _);
        let data = stopwatch.map_or(std::ptr::null_mut(), std::ptr::from_mut);
        // SAFETY: the caller's promise.
        unsafe { sys::ggml_backend_sched_set_eval_callback(scheduler, callback, data.cast()) }
    }
}

/// ggml calls this before each node, and again once the device has finished it.
unsafe extern "C" fn observe(node: *mut sys::ggml_tensor, before: bool, data: *mut c_void) -> bool {
    // SAFETY: `attach` passed a live stopwatch.
    let stopwatch = unsafe { &mut *data.cast::<Stopwatch<'_>>() };
    if before {
        stopwatch.started = Instant::now();
    } else if let Some((label, is_call)) = stopwatch.labels.get(&node.addr()) {
        let elapsed = stopwatch.started.elapsed();
        let (calls, time) = stopwatch.timings.entry(label.clone()).or_default();
        (*calls, *time) = (*calls + usize::from(*is_call), *time + elapsed);
    }
    true
}
