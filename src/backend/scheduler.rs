//! Runs graphs on a list of backends.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ggml_torch_sys as sys;

use super::cpu::CpuState;
use super::custom::{Stop, should_stop};
use super::device::Busy;
use super::memory::{DeviceLoad, Footprint, Lifetimes, Slack, Workspace, unchecked_bytes};
use super::stopwatch::Stopwatch;
use super::storage::header;
use super::{Backend, CancelToken, Graph, GraphInfo, Handle, Storage, lock};
use crate::cpu::Workers;
use crate::{DType, Error, Result, fallible};

/// ggml's limit.
const MAX_BACKENDS: usize = 16;
/// Below this much arithmetic, waking ggml's threads costs more than it saves.
const THREADED_WORK: usize = 1 << 18;
/// What ggml's scheduler reserves for each tensor that it has room for.
const BYTES_PER_TENSOR: usize = 22 << 10;

/// ggml's scheduler and the one graph that it has loaded.
pub(crate) struct Scheduler {
    // Declared first, so that it is freed before the graph and the backends that it points to.
    raw: Option<Raw>,
    loaded: Option<(Graph, *mut sys::ggml_cgraph)>,
    workspace: Workspace,
    slack: Slack,
    backends: Arc<[Backend]>,
    workers: Arc<Workers>,
    /// While this is set, the labelled nodes of each run are timed into it.
    pub(crate) timings: Option<super::Timings>,
    /// How often the workers had freed memory when the loaded graph last ran.
    frees_at_last_run: Option<u64>,
}

struct Raw {
    scheduler: sys::ggml_backend_sched_t,
    capacity: usize,
}

// SAFETY: it owns what its pointers reach, and uses them only through `&mut self`.
unsafe impl Send for Scheduler {}
// SAFETY: as above.
unsafe impl Sync for Scheduler {}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: no run is under way, and the backends are still alive.
        unsafe { sys::ggml_backend_sched_free(self.scheduler) }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        let _busy = Backend::lock_all(&self.backends);
        self.backends.iter().for_each(Backend::note_freed_memory);
        self.raw = None;
    }
}

impl Scheduler {
    /// A scheduler over `backends`, in order of priority.
    ///
    /// The CPU always goes last, and is added with its default settings if it is missing.
    pub fn new(backends: impl IntoIterator<Item = Backend>) -> Result<Self> {
        let mut backends: Vec<Backend> = backends.into_iter().collect();
        if !backends.iter().any(Backend::is_cpu) {
            backends.push(Backend::cpu(0)?);
        }
        backends.sort_by_key(Backend::is_cpu);
        if let Some(twice) = (1..backends.len()).find(|&at| backends[..at].contains(&backends[at]))
        {
            return Err(Error::InvalidArgument(format!(
                "{} is listed twice",
                backends[twice].name()
            )));
        }
        if backends.len() > MAX_BACKENDS {
            let reason =
                format!("a scheduler takes at most {MAX_BACKENDS} backends, the CPU included");
            return Err(Error::InvalidArgument(reason));
        }
        let workers = cpu_state(&mut Backend::lock_all(&backends)).workers.clone();
        Ok(Self {
            raw: None,
            loaded: None,
            workspace: Workspace::default(),
            slack: Slack::new(),
            backends: backends.into(),
            workers,
            timings: None,
            frees_at_last_run: None,
        })
    }

    /// The backends in order of priority, ending with the CPU.
    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    pub(crate) fn new_graph(&self) -> Graph {
        Graph::new(self.backends.clone(), self.workers.clone())
    }

    /// Makes `graph` the one to [`run`](Self::run), and gives its intermediates their memory.
    ///
    /// It gives `false`, with no graph loaded, if a device would hold too many values at once.
    pub(crate) fn load(&mut self, mut graph: Graph, slots: &[Storage]) -> Result<bool> {
        let backends = self.backends.clone();
        let _busy = Backend::lock_all(&backends);
        (self.loaded, self.frees_at_last_run) = (None, None);
        let nodes = graph.finish()?;
        // SAFETY: the graph has just given the nodes.
        let lifetimes = unsafe { Lifetimes::of(&graph, nodes) };
        let on_devices = DeviceLoad::of(&graph, &lifetimes);
        if on_devices.is_crowded() {
            return Ok(false);
        }
        graph.bind(slots, false);
        let bytes = self.workspace.place(&mut graph, &lifetimes)? + on_devices.bytes;
        let scheduler = self.assign(&graph)?;
        // SAFETY: `assign` has prepared the scheduler for this graph.
        if !unsafe { sys::ggml_backend_sched_alloc_graph(scheduler, nodes) } {
            // Its allocator now has a plan without buffers.
            self.raw = None;
            let device = backends.iter().map(Backend::name).collect::<Vec<_>>().join(" or ");
            return Err(Error::OutOfMemory {
                device,
                what: "the intermediate values of a graph".into(),
            });
        }
        fallible::probe(unchecked_bytes(&graph, &lifetimes))?;
        let room = self.raw.as_ref().map_or(0, |raw| raw.capacity);
        let held = Footprint { bytes: self.memory().sum(), tensors: room };
        self.slack.note_graph(Footprint { bytes, tensors: graph.entries.len() }, held);
        self.loaded = Some((graph, nodes));
        Ok(true)
    }

    /// Keeps the working memory of the loaded graph, however many small ones follow.
    pub(crate) fn reserve(&mut self) {
        self.slack.reserve();
    }

    /// The bytes of working memory that each backend holds.
    fn memory(&self) -> impl Iterator<Item = usize> {
        self.backends.iter().map(|backend| {
            // SAFETY: the backend is one of the scheduler's.
            let of_ggml = |raw: &Raw| unsafe {
                sys::ggml_backend_sched_get_buffer_size(raw.scheduler, backend.raw())
            };
            let own = if backend.is_cpu() { self.workspace.size() } else { 0 };
            own + self.raw.as_ref().map_or(0, of_ggml)
        })
    }

    /// The splits of the loaded graph, and the working memory that each backend holds.
    pub(crate) fn describe(&self) -> Option<GraphInfo> {
        let (raw, (_, nodes)) = (self.raw.as_ref()?, self.loaded.as_ref()?);
        // SAFETY: the scheduler has allocated this graph.
        Some(unsafe { GraphInfo::of(raw.scheduler, *nodes, &self.backends, self.memory()) })
    }

    /// Tells ggml's scheduler where each node of `graph` runs.
    fn assign(&mut self, graph: &Graph) -> Result<sys::ggml_backend_sched_t> {
        self.backends.iter().for_each(Backend::note_freed_memory);
        let scheduler = self.emptied(graph.entries.len())?;
        for entry in &graph.entries {
            // SAFETY: the scheduler is reset and has room for the graph, whose ops were each
            // placed on a backend that supports them.
            unsafe {
                if !matches!((*entry.raw).op, sys::GGML_OP_NONE | sys::GGML_OP_VIEW) {
                    let backend = self.backends[entry.device].raw();
                    sys::ggml_backend_sched_set_tensor_backend(scheduler, entry.raw, backend);
                }
            }
        }
        Ok(scheduler)
    }

    /// ggml's scheduler, with room for `tensors` and no memory of the graph before.
    fn emptied(&mut self, tensors: usize) -> Result<sys::ggml_backend_sched_t> {
        if let Some(raw) = self.raw.as_ref().filter(|raw| raw.capacity >= tensors) {
            // ggml reuses its last memory plan for any graph with as many nodes, whatever their
            // wiring. Planning an empty graph in between rules that out, and keeps the buffers.
            let mut empty = self.new_graph();
            let nodes = empty.finish()?;
            // SAFETY: an empty graph fits any scheduler.
            if unsafe {
                sys::ggml_backend_sched_reset(raw.scheduler);
                sys::ggml_backend_sched_reserve(raw.scheduler, nodes)
            } {
                return Ok(raw.scheduler);
            }
        }
        self.raw = None;
        let capacity = tensors.next_power_of_two().max(256);
        fallible::probe(capacity * BYTES_PER_TENSOR)?;
        let mut list: Vec<_> = self.backends.iter().map(Backend::raw).collect();
        // SAFETY: the list is within the limit and ends with the CPU. The copies that it makes
        // between backends are entered in its table too, hence the doubled size.
        let scheduler = unsafe {
            let size = capacity * list.len().min(2);
            sys::ggml_backend_sched_new(
                list.as_mut_ptr(),
                null_mut(),
                list.len() as _,
                size,
                false,
                false,
            )
        };
        self.raw = Some(Raw { scheduler, capacity });
        Ok(scheduler)
    }

    /// Runs the loaded graph. It writes to the slots of its results, which must have no reader.
    ///
    /// The storages on devices must be the ones that the graph was loaded with. It gives `false`,
    /// having done nothing, if the graph must be loaded anew.
    pub(crate) fn run(&mut self, slots: &[Storage], cancel: Option<&CancelToken>) -> Result<bool> {
        let mut busy = Backend::lock_all(&self.backends);
        if self.slack.should_release() {
            self.backends.iter().for_each(Backend::note_freed_memory);
            (self.raw, self.loaded, self.workspace) = (None, None, Workspace::default());
            return Ok(false);
        }
        let (Some(raw), Some((graph, nodes))) = (&self.raw, &mut self.loaded) else {
            unreachable!("no graph is loaded");
        };
        // A worker forgets its graph when it frees any memory, and hangs up if asked to repeat it.
        let remote = self.backends.iter().filter(|backend| backend.is_remote());
        let frees = remote.map(Backend::frees).sum();
        if self.frees_at_last_run.replace(frees).is_some_and(|before| before != frees) {
            return Ok(false);
        }
        self.backends.iter().filter_map(Backend::watchdog).for_each(|dog| dog.expect(graph));
        let cpu = cpu_state(&mut busy);
        cpu.use_ggml_threads(graph.ggml_cpu_work >= THREADED_WORK)?;
        graph.bind(slots, true);
        graph.run.number.fetch_add(1, Relaxed);
        graph.run.failed.store(false, Relaxed);
        let mut stop = Stop { run: &graph.run, cancel };
        let mut stopwatch = self.timings.as_mut().map(|to| Stopwatch::new(&graph.labels, to));
        // SAFETY: every header is bound to live memory, and the call returns when all is done.
        let status = unsafe {
            Stopwatch::attach(stopwatch.as_mut(), raw.scheduler);
            cpu.set_stop_check(should_stop, (&raw mut stop).cast());
            sys::ggml_backend_sched_graph_compute(raw.scheduler, *nodes)
        };
        match (lock(&graph.run.error).take(), status) {
            (Some(error), _) => Err(error),
            (None, sys::GGML_STATUS_SUCCESS) => Ok(true),
            (None, sys::GGML_STATUS_ABORTED) => Err(Error::Cancelled),
            (None, status) => {
                Err(Error::Backend(format!("a device failed with ggml's status {status}")))
            }
        }
    }

    /// New memory on `device`, to [`fetch`](Self::fetch) into.
    pub(crate) fn room_for(&self, dtype: DType, sizes: &[usize], device: usize) -> Result<Storage> {
        Storage::on(&self.backends[device], dtype, sizes)
    }

    /// Copies a [kept](Graph::keep) dense tensor of the last run to `storage`, which must have no
    /// reader.
    pub(crate) fn fetch(&mut self, tensor: Handle, storage: &Storage) {
        let Some((graph, _)) = &self.loaded else { unreachable!("no graph is loaded") };
        let mut target = header(graph.dtype(tensor), &[]);
        storage.attach(&mut target);
        let source = graph.header(tensor);
        assert!(graph.is_dense(tensor) && source.nb[3] * source.ne[3] as usize == storage.len());
        (target.type_, target.ne, target.nb) = (source.type_, source.ne, source.nb);
        let _busy = Backend::lock_all(&self.backends);
        // SAFETY: both headers have memory of the same layout, and the target has no other user.
        unsafe { sys::ggml_backend_tensor_copy(source, &mut target) };
    }
}

fn cpu_state<'a>(locked: &'a mut [Busy<'_>]) -> &'a mut CpuState {
    locked.iter_mut().find_map(|state| state.as_mut()).expect("every scheduler has the CPU")
}
