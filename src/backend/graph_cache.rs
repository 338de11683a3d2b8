//! The graphs that are kept ready to run, each in a ggml scheduler of its own.
//!
//! A ggml scheduler owns the working memory of devices. So that only one has much of it, graphs
//! that need much take turns in the same one.

use std::ptr::null_mut;
use std::sync::Arc;

use ggml_torch_sys as sys;

use super::heap::trim_heap;
use super::memory::Footprint;
use super::{Backend, Graph};
use crate::{Error, Result, fallible};

/// Enough for a model, its draft model, and each number of tokens that they check at once.
const MOST_GRAPHS: usize = 16;
/// In all graphs together, unless one has more. A tensor takes about 2 kB, with its part of the plan.
const MOST_TENSORS: usize = 12_000;
/// The most working memory that a graph may have on devices for itself alone.
const OWN_DEVICE_BYTES: usize = 8 << 20;
/// The address space that ggml's scheduler reserves for each tensor that it has room for.
const BYTES_PER_TENSOR: usize = 22 << 10;

/// Names a loaded graph, and never another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GraphId(pub(super) u64);

pub(super) struct Loaded {
    pub id: GraphId,
    pub graph: Graph,
    pub nodes: *mut sys::ggml_cgraph,
    pub needed: Footprint,
    /// How often the workers had freed memory when it last ran.
    pub frees_at_last_run: Option<u64>,
}

/// The backends must be locked while this is changed or dropped.
#[derive(Default)]
pub(super) struct GraphCache {
    /// The most recently used comes first.
    schedulers: Vec<GgmlScheduler>,
    /// Whether the user has reserved memory on devices, which every graph should then use.
    is_reserved: bool,
}

impl GraphCache {
    pub fn latest(&self) -> Option<&GgmlScheduler> {
        self.schedulers.first()
    }

    pub fn contains(&self, id: GraphId) -> bool {
        self.schedulers.iter().any(|scheduler| scheduler.holds(id))
    }

    /// Makes the scheduler of `id` the latest.
    pub fn select(&mut self, id: GraphId) -> Option<&mut GgmlScheduler> {
        let at = self.schedulers.iter().position(|scheduler| scheduler.holds(id))?;
        self.schedulers[..=at].rotate_right(1);
        self.schedulers.first_mut()
    }

    /// Unloads the oldest graphs that would be too many beside a new one of so many `tensors`.
    pub fn make_room(&mut self, mut tensors: usize) {
        for scheduler in &mut self.schedulers {
            tensors += scheduler.loaded.as_ref().map_or(0, |loaded| loaded.needed.tensors);
            scheduler.loaded.take_if(|_| tensors > MOST_TENSORS);
        }
    }

    /// Gives `loaded` a scheduler, and `device_bytes` of memory there. Older graphs make way.
    pub fn insert(&mut self, loaded: Loaded, device_bytes: usize) -> Result<()> {
        let (backends, tensors) = (&loaded.graph.backends, loaded.needed.tensors);
        let reused = self.place_for(device_bytes).map(|at| self.schedulers.remove(at));
        let mut scheduler = match reused.and_then(|old| old.emptied_for(&loaded.graph)) {
            Some(scheduler) => scheduler,
            None => GgmlScheduler::new(backends, tensors)?,
        };
        scheduler.allocate(loaded)?;
        self.schedulers.insert(0, scheduler);
        let largest = self.largest().map(|at| self.schedulers[at].raw);
        self.schedulers.retain(|old| old.loaded.is_some() || Some(old.raw) == largest);
        Ok(())
    }

    /// The scheduler that a new graph should take over, if any.
    fn place_for(&self, device_bytes: usize) -> Option<usize> {
        let shares = device_bytes > if self.is_reserved { 0 } else { OWN_DEVICE_BYTES };
        let unused = || self.schedulers.iter().position(|scheduler| scheduler.loaded.is_none());
        let oldest = (self.schedulers.len() >= MOST_GRAPHS).then_some(MOST_GRAPHS - 1);
        self.largest().filter(|_| shares).or_else(unused).or(oldest)
    }

    /// The scheduler with the most working memory, if any has some.
    fn largest(&self) -> Option<usize> {
        let bytes = |&at: &usize| self.schedulers[at].bytes.iter().sum::<usize>();
        (0..self.schedulers.len()).filter(|at| bytes(at) > 0).max_by_key(bytes)
    }

    /// Has later graphs use the devices' memory that is held now.
    pub fn reserve(&mut self) {
        self.is_reserved |= self.largest().is_some();
    }

    /// Forgets every graph, and keeps the memory of devices.
    pub fn unload(&mut self) {
        self.schedulers.iter_mut().for_each(|scheduler| scheduler.loaded = None);
    }

    /// Frees everything, and says whether there was anything.
    pub fn clear(&mut self) -> bool {
        !std::mem::take(&mut self.schedulers).is_empty()
    }

    /// The working memory that ggml holds on the backend at `device`.
    pub fn bytes_on(&self, device: usize) -> usize {
        self.schedulers.iter().map(|scheduler| scheduler.bytes[device]).sum()
    }

    /// The most that one of ggml's schedulers holds.
    pub fn footprint(&self) -> Footprint {
        let held = |scheduler: &GgmlScheduler| Footprint {
            bytes: scheduler.bytes.iter().sum(),
            tensors: scheduler.capacity,
        };
        self.schedulers.iter().map(held).fold(Footprint::default(), Footprint::max)
    }
}

pub(super) struct GgmlScheduler {
    pub raw: sys::ggml_backend_sched_t,
    pub loaded: Option<Loaded>,
    backends: Arc<[Backend]>,
    capacity: usize,
    /// The size of its buffer on each backend.
    bytes: Vec<usize>,
}

impl GgmlScheduler {
    fn new(backends: &Arc<[Backend]>, tensors: usize) -> Result<Self> {
        let capacity = capacity_for(tensors);
        trim_heap();
        fallible::probe(capacity * BYTES_PER_TENSOR)?;
        let mut list: Vec<_> = backends.iter().map(Backend::raw).collect();
        let (count, size) = (list.len(), capacity * list.len().min(2));
        // SAFETY: the list is within the limit and ends with the CPU. The copies that it makes
        // between backends are entered in its table too, hence the doubled size.
        let raw = unsafe {
            sys::ggml_backend_sched_new(
                list.as_mut_ptr(),
                null_mut(),
                count as _,
                size,
                false,
                false,
            )
        };
        Ok(Self { raw, loaded: None, backends: backends.clone(), capacity, bytes: vec![0; count] })
    }

    fn holds(&self, id: GraphId) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.id == id)
    }

    /// Itself with no memory of the graph before, if its size suits `graph`.
    fn emptied_for(mut self, graph: &Graph) -> Option<Self> {
        // ggml clears its tables for each graph, which only a buffer makes worth a large one.
        let wanted = capacity_for(graph.entries.len());
        let is_wasteful = self.capacity >= 8 * wanted && self.bytes.iter().all(|&len| len == 0);
        if self.capacity < wanted || is_wasteful {
            return None;
        }
        self.loaded = None;
        // ggml reuses its last memory plan for any graph with as many nodes, whatever their
        // wiring. Planning an empty graph in between rules that out, and keeps the buffers.
        let mut empty = Graph::new(graph.backends.clone(), graph.workers.clone());
        let nodes = empty.finish().ok()?;
        // SAFETY: an empty graph fits any scheduler.
        let is_empty = unsafe {
            sys::ggml_backend_sched_reset(self.raw);
            sys::ggml_backend_sched_reserve(self.raw, nodes)
        };
        is_empty.then_some(self)
    }

    /// Plans `loaded`, for which it is empty and has room. After an error it must be dropped.
    fn allocate(&mut self, loaded: Loaded) -> Result<()> {
        for entry in &loaded.graph.entries {
            // SAFETY: the graph's ops were each placed on a backend that supports them.
            unsafe {
                if !matches!((*entry.raw).op, sys::GGML_OP_NONE | sys::GGML_OP_VIEW) {
                    let backend = self.backends[entry.device].raw();
                    sys::ggml_backend_sched_set_tensor_backend(self.raw, entry.raw, backend);
                }
            }
        }
        // SAFETY: every node has its backend, and the graph is kept beside the scheduler.
        if !unsafe { sys::ggml_backend_sched_alloc_graph(self.raw, loaded.nodes) } {
            self.backends.iter().for_each(Backend::note_freed_memory);
            let device = self.backends.iter().map(Backend::name).collect::<Vec<_>>().join(" or ");
            let what = "the intermediate values of a graph".into();
            return Err(Error::OutOfMemory { device, what });
        }
        for (backend, bytes) in self.backends.iter().zip(&mut self.bytes) {
            // SAFETY: the backend is one of the scheduler's.
            let now = unsafe { sys::ggml_backend_sched_get_buffer_size(self.raw, backend.raw()) };
            if ![0, now].contains(&std::mem::replace(bytes, now)) {
                backend.note_freed_memory();
            }
        }
        self.loaded = Some(loaded);
        Ok(())
    }
}

fn capacity_for(tensors: usize) -> usize {
    tensors.next_power_of_two().max(256)
}

impl Drop for GgmlScheduler {
    fn drop(&mut self) {
        let with_memory = self.backends.iter().zip(&self.bytes).filter(|(_, bytes)| **bytes > 0);
        with_memory.for_each(|(backend, _)| backend.note_freed_memory());
        // SAFETY: no run is under way, and the graph and the backends are still alive.
        unsafe { sys::ggml_backend_sched_free(self.raw) }
    }
}
