//! Runs graphs on a list of backends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ggml_torch_sys as sys;

use super::cpu::CpuState;
use super::custom::{Stop, should_stop};
use super::device::Busy;
use super::graph_cache::{GraphCache, Loaded};
use super::memory::{DeviceLoad, Footprint, Lifetimes, Slack, Workspace, unchecked_bytes};
use super::stopwatch::Stopwatch;
use super::storage::header;
use super::{Backend, CancelToken, Graph, GraphId, GraphInfo, Handle, Storage, lock};
use crate::cpu::Workers;
use crate::{DType, Error, Result, fallible};

/// ggml's limit.
const MAX_BACKENDS: usize = 16;
/// Below this much arithmetic, waking ggml's threads costs more than it saves.
const THREADED_WORK: usize = 1 << 18;

/// The graphs that are ready to run, and the working memory that they share.
pub(crate) struct Scheduler {
    graphs: GraphCache,
    /// How many have been loaded.
    loads: u64,
    workspace: Workspace,
    slack: Slack,
    backends: Arc<[Backend]>,
    workers: Arc<Workers>,
    /// While this is set, the labelled nodes of each run are timed into it.
    pub(crate) timings: Option<super::Timings>,
}

// SAFETY: it owns what its pointers reach, and uses them only through `&mut self`.
unsafe impl Send for Scheduler {}
// SAFETY: as above.
unsafe impl Sync for Scheduler {}

impl Drop for Scheduler {
    fn drop(&mut self) {
        let _busy = Backend::lock_all(&self.backends);
        self.graphs.clear();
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
            graphs: GraphCache::default(),
            loads: 0,
            workspace: Workspace::default(),
            slack: Slack::new(),
            backends: backends.into(),
            workers,
            timings: None,
        })
    }

    /// The backends in order of priority, ending with the CPU.
    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    pub(crate) fn new_graph(&self) -> Graph {
        Graph::new(self.backends.clone(), self.workers.clone())
    }

    /// Makes `graph` ready to [`run`](Self::run), and gives its intermediates their memory. Others
    /// may be unloaded for it.
    ///
    /// It gives `None` if a device would hold too many values at once.
    pub(crate) fn load(&mut self, mut graph: Graph, slots: &[Storage]) -> Result<Option<GraphId>> {
        let _busy = Backend::lock_all(&self.backends);
        let nodes = graph.finish()?;
        // SAFETY: the graph has just given the nodes.
        let lifetimes = unsafe { Lifetimes::of(&graph, nodes) };
        let on_devices = DeviceLoad::of(&graph, &lifetimes);
        if on_devices.is_crowded() {
            return Ok(None);
        }
        graph.bind(slots, false);
        let on_cpu = self.workspace.place(&mut graph, &lifetimes, || self.graphs.unload())?;
        let needed = Footprint { bytes: on_cpu + on_devices.bytes, tensors: graph.entries.len() };
        let (id, unchecked) = (GraphId(self.loads), unchecked_bytes(&graph, &lifetimes));
        self.loads += 1;
        let loaded = Loaded { id, graph, nodes, needed, frees_at_last_run: None };
        self.graphs.insert(loaded, on_devices.bytes)?;
        fallible::probe(unchecked).inspect_err(|_| self.graphs.unload())?;
        Ok(Some(id))
    }

    /// Unloads graphs ahead of building one with about so many `tensors`.
    pub(crate) fn make_room(&mut self, tensors: usize) {
        self.graphs.make_room(tensors);
    }

    pub(crate) fn unload_graph(&mut self, id: GraphId) {
        self.graphs.select(id).into_iter().for_each(|scheduler| scheduler.loaded = None);
    }

    pub(crate) fn is_loaded(&self, id: GraphId) -> bool {
        self.graphs.contains(id)
    }

    /// Frees every graph, and what ggml holds for them. Says whether there was any.
    pub(crate) fn free_graphs(&mut self) -> bool {
        let _busy = Backend::lock_all(&self.backends);
        self.graphs.clear()
    }

    /// Forgets every graph, and keeps the working memory.
    pub(crate) fn unload_graphs(&mut self) {
        self.graphs.unload();
    }

    /// Makes a loaded graph the latest, and keeps its working memory however many small ones follow.
    pub(crate) fn reserve(&mut self, id: GraphId) {
        if let Some(loaded) = self.graphs.select(id).and_then(|found| found.loaded.as_ref()) {
            self.slack.reserve(loaded.needed);
            self.graphs.reserve();
        }
    }

    /// The graph that was last loaded or run.
    fn latest(&self) -> Option<&Loaded> {
        self.graphs.latest()?.loaded.as_ref()
    }

    /// The bytes of working memory that each backend holds.
    fn memory(&self) -> impl Iterator<Item = usize> {
        self.backends.iter().enumerate().map(|(device, backend)| {
            self.graphs.bytes_on(device) + if backend.is_cpu() { self.workspace.size() } else { 0 }
        })
    }

    /// The splits of the latest graph, and the working memory that each backend holds.
    pub(crate) fn describe(&self) -> Option<GraphInfo> {
        let (raw, nodes) = (self.graphs.latest()?.raw, self.latest()?.nodes);
        // SAFETY: the scheduler has allocated this graph.
        Some(unsafe { GraphInfo::of(raw, nodes, &self.backends, self.memory()) })
    }

    /// Runs a loaded graph. It writes to the slots of its results, which must have no reader.
    ///
    /// The storages on devices must be the ones that the graph was loaded with. It gives `false`,
    /// having only unloaded the graph, if that must be loaded anew.
    pub(crate) fn run(
        &mut self,
        id: GraphId,
        slots: &[Storage],
        cancel: Option<&CancelToken>,
    ) -> Result<bool> {
        let mut busy = Backend::lock_all(&self.backends);
        let mut held = self.graphs.footprint();
        held.bytes += self.workspace.size();
        let Some(scheduler) = self.graphs.select(id) else { return Ok(false) };
        let Some(Loaded { graph, nodes, needed, frees_at_last_run, .. }) = &mut scheduler.loaded
        else {
            unreachable!("the graph was found");
        };
        if self.slack.should_release(*needed, held) {
            self.graphs.clear();
            self.workspace = Workspace::default();
            return Ok(false);
        }
        // A worker forgets its graph when it frees any memory, and hangs up if asked to repeat it.
        let remote = self.backends.iter().filter(|backend| backend.is_remote());
        let frees = remote.map(Backend::frees).sum();
        if frees_at_last_run.replace(frees).is_some_and(|before| before != frees) {
            scheduler.loaded = None;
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
            Stopwatch::attach(stopwatch.as_mut(), scheduler.raw);
            cpu.set_stop_check(should_stop, (&raw mut stop).cast());
            sys::ggml_backend_sched_graph_compute(scheduler.raw, *nodes)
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
        let Some(Loaded { graph, .. }) = self.latest() else { unreachable!("no graph is loaded") };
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
