//! Rust kernels as nodes of a ggml graph.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use ggml_torch_sys as sys;
use smallvec::SmallVec;

use super::graph::{checked_extents, ggml_type};
use super::{CancelToken, Graph, Handle, lock};
use crate::cpu::Workers;
use crate::{DType, Error, Result};

/// Computes a node's bytes from the bytes of its dense sources.
pub(crate) type Kernel = Box<dyn Fn(&Workers, &[&[u8]], &mut [u8]) -> Result<()> + Send + Sync>;

/// What the nodes of one graph share during a run.
#[derive(Default)]
pub(super) struct RunState {
    /// Counts the runs, so that a node can say that it is done with this one.
    pub number: AtomicU64,
    pub failed: AtomicBool,
    pub error: Mutex<Option<Error>>,
    pub in_kernel: AtomicBool,
}

pub(super) struct CustomNode {
    kernel: Kernel,
    workers: Arc<Workers>,
    run: Arc<RunState>,
    /// The sources before this one only order the node, and are not shown to the kernel.
    first_source: usize,
    finished_run: AtomicU64,
}

/// What ggml's stop check looks at.
pub(super) struct Stop<'a> {
    pub run: &'a RunState,
    pub cancel: Option<&'a CancelToken>,
}

impl Graph {
    /// The most sources that a kernel can have.
    pub const MAX_SOURCES: usize = 8;

    /// A node that `kernel` computes on the CPU. Its memory holds what was there before.
    pub fn custom(
        &mut self,
        dtype: DType,
        sizes: &[usize],
        sources: &[Handle],
        kernel: Kernel,
    ) -> Handle {
        let [a, b, c, d] = checked_extents(dtype, sizes);
        let (mut raws, node) = self.prepare(sources, kernel, 0);
        let (context, kind) = (self.context(), ggml_type(dtype));
        let (list, count) = (raws.as_mut_ptr(), raws.len() as c_int);
        // SAFETY: the extents and the sources were checked, and the graph owns `node`.
        let raw = unsafe {
            sys::ggml_custom_4d(context, kind, a, b, c, d, list, count, Some(run), -1, node)
        };
        self.record(raw, dtype, None, self.cpu())
    }

    /// A node whose memory is that of `target`, which nothing else may read.
    pub fn custom_in_place(
        &mut self,
        target: Handle,
        sources: &[Handle],
        kernel: Kernel,
    ) -> Handle {
        let root = self.entry(target).root;
        assert!(self.is_dense(target) && self.device_of(target) == self.cpu());
        assert!(sources.iter().all(|&source| self.entry(source).root != root));
        let (mut raws, node) = self.prepare(sources, kernel, 1);
        let (context, list, count) = (self.context(), raws.as_mut_ptr(), raws.len() as c_int);
        // SAFETY: the sources were checked, and the graph owns `node`.
        let raw = unsafe {
            sys::ggml_custom_inplace(context, self.raw(target), list, count, Some(run), -1, node)
        };
        self.record(raw, self.dtype(target), Some(target), self.cpu())
    }

    fn prepare(
        &mut self,
        sources: &[Handle],
        kernel: Kernel,
        first_source: usize,
    ) -> (Vec<*mut sys::ggml_tensor>, *mut c_void) {
        assert!(
            sources.len() <= Self::MAX_SOURCES
                && sources.iter().all(|&source| self.is_dense(source))
        );
        let node = Box::new(CustomNode {
            kernel,
            workers: self.workers.clone(),
            run: self.run.clone(),
            first_source,
            finished_run: AtomicU64::new(0),
        });
        self.custom_nodes.push(node);
        let address = std::ptr::from_ref(&*self.custom_nodes[self.custom_nodes.len() - 1]);
        (sources.iter().map(|&source| self.raw(source)).collect(), address.cast_mut().cast())
    }
}

/// ggml calls this on each of its threads. The first runs the kernel, and the rest take its tasks.
unsafe extern "C" fn run(out: *mut sys::ggml_tensor, thread: c_int, _: c_int, node: *mut c_void) {
    // SAFETY: `prepare` made the pointer, and the graph outlives its runs.
    let node = unsafe { &*node.cast::<CustomNode>() };
    let this_run = node.run.number.load(Relaxed);
    if thread != 0 {
        return node.workers.assist(|| node.finished_run.load(Acquire) == this_run);
    }
    node.run.in_kernel.store(true, Relaxed);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let len = |tensor: &sys::ggml_tensor| tensor.nb[3] * tensor.ne[3] as usize;
        // SAFETY: the tensors are dense and in host memory, where the scheduler has copied those
        // of other devices. The result lies in a `Buffer::host`, which is initialised, and the
        // workspace never lets it overlap a source.
        let (sources, out) = unsafe {
            let out = &*out;
            let sources = out.src[node.first_source..].iter().map_while(|source| source.as_ref());
            let bytes = |source| std::slice::from_raw_parts(data(source), len(source));
            let sources: SmallVec<[&[u8]; Graph::MAX_SOURCES]> = sources.map(bytes).collect();
            (sources, std::slice::from_raw_parts_mut(data(out), len(out)))
        };
        (node.kernel)(&node.workers, &sources, out)
    }));
    node.run.in_kernel.store(false, Relaxed);
    let failure = outcome.unwrap_or_else(|_| Err(Error::Backend("a CPU kernel panicked".into())));
    if let Err(error) = failure {
        *lock(&node.run.error) = Some(error);
        node.run.failed.store(true, Relaxed);
    }
    node.finished_run.store(this_run, Release);
}

fn data(tensor: &sys::ggml_tensor) -> *mut u8 {
    tensor.data.cast()
}

/// ggml calls this after every node, so nothing runs on the result of a failed kernel.
pub(super) unsafe extern "C" fn should_stop(stop: *mut c_void) -> bool {
    // SAFETY: the scheduler passes a `Stop` that outlives the run.
    let stop = unsafe { &*stop.cast::<Stop<'_>>() };
    stop.run.failed.load(Relaxed) || stop.cancel.is_some_and(CancelToken::is_cancelled)
}
