//! A ggml graph under construction: its headers, their order and their devices.

use std::ptr::null_mut;
use std::sync::Arc;

use ggml_torch_sys as sys;

use super::custom::{CustomNode, RunState};
use super::{Backend, Storage};
use crate::cpu::Workers;
use crate::layout::Layout;
use crate::{DType, Error, Result};

/// The memory of one ggml context, in units that have the alignment it needs.
const ARENA_UNITS: usize = 1 << 12;

/// A tensor of a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Handle(usize);

impl Handle {
    /// Its position among the graph's entries.
    pub(super) fn index(self) -> usize {
        self.0
    }
}

pub(super) struct Entry {
    pub raw: *mut sys::ggml_tensor,
    pub dtype: DType,
    /// The tensor that owns the memory: itself, unless it is a view or is written in place.
    pub root: Handle,
    /// The position of its backend in the scheduler's list.
    pub device: usize,
    /// For a root that lives outside the scheduler's buffers, where its storage is given.
    pub binding: Option<Binding>,
    /// Whether it has the same bytes as its only source.
    pub is_duplicate: bool,
}

#[derive(Clone)]
pub(super) enum Binding {
    /// The storage at this position of the list that each run is given.
    Slot(usize),
    Constant(Storage),
}

pub(crate) struct Graph {
    arenas: Vec<Arena>,
    pub(super) backends: Arc<[Backend]>,
    pub(super) entries: Vec<Entry>,
    /// Nodes to run ahead of the rest, so that they do not interrupt another device's work.
    pub(super) early: Vec<Handle>,
    // The boxes keep the addresses that ggml was given.
    #[allow(clippy::vec_box)]
    pub(super) custom_nodes: Vec<Box<CustomNode>>,
    pub(super) run: Arc<RunState>,
    pub(super) workers: Arc<Workers>,
    /// Roughly the arithmetic that ggml's own CPU kernels will do.
    pub(super) ggml_cpu_work: usize,
    pub(super) slots: usize,
    pub(super) labels: super::stopwatch::Labels,
    /// Where new ops are placed, if that device can run them.
    pub device: usize,
}

// SAFETY: the graph owns all that its pointers reach, apart from the storages of a run.
unsafe impl Send for Graph {}

struct Arena {
    context: *mut sys::ggml_context,
    _memory: Vec<u128>,
}

impl Arena {
    fn new(mut memory: Vec<u128>) -> Self {
        let params = sys::ggml_init_params {
            mem_size: memory.capacity() * size_of::<u128>(),
            mem_buffer: memory.as_mut_ptr().cast(),
            no_alloc: true,
        };
        // SAFETY: the memory is aligned, and is kept beside the context.
        Self { context: unsafe { sys::ggml_init(params) }, _memory: memory }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the graph that used the context is going too.
        unsafe { sys::ggml_free(self.context) }
    }
}

/// Sizes in ggml's order, innermost first, with those past the fourth folded into it.
pub(super) fn extents(sizes: &[usize]) -> [i64; 4] {
    let mut extents = [1; 4];
    sizes.iter().rev().enumerate().for_each(|(dim, &size)| extents[dim.min(3)] *= size as i64);
    extents
}

pub(super) fn dense_strides(dtype: DType, extents: [i64; 4]) -> [usize; 4] {
    let row = dtype.bytes(extents[0] as usize);
    let matrix = row * extents[1] as usize;
    [dtype.type_size(), row, matrix, matrix * extents[2] as usize]
}

impl Graph {
    pub(super) fn new(backends: Arc<[Backend]>, workers: Arc<Workers>) -> Self {
        Self {
            arenas: Vec::new(),
            device: backends.len() - 1,
            backends,
            entries: Vec::new(),
            early: Vec::new(),
            custom_nodes: Vec::new(),
            run: Arc::default(),
            workers,
            ggml_cpu_work: 0,
            slots: 0,
            labels: Default::default(),
        }
    }

    /// The position of the CPU, which is always last.
    pub fn cpu(&self) -> usize {
        self.backends.len() - 1
    }

    /// The backend that new ops are placed on.
    pub fn backend(&self) -> &Backend {
        &self.backends[self.device]
    }

    pub fn dtype(&self, tensor: Handle) -> DType {
        self.entry(tensor).dtype
    }

    pub fn device_of(&self, tensor: Handle) -> usize {
        self.entry(tensor).device
    }

    /// A dense tensor in memory of `device` that each run supplies, in the next slot.
    pub fn input(&mut self, dtype: DType, sizes: &[usize], device: usize) -> Handle {
        let tensor = self.leaf(dtype, sizes, device);
        self.bind_to_slot(tensor);
        tensor
    }

    /// A dense host tensor that lives as long as the graph.
    pub fn constant(
        &mut self,
        dtype: DType,
        sizes: &[usize],
        values: &[impl bytemuck::Pod],
    ) -> Result<Handle> {
        let storage = Storage::copy_of(bytemuck::cast_slice(values))?;
        let tensor = self.leaf(dtype, sizes, self.cpu());
        self.entries[tensor.0].binding = Some(Binding::Constant(storage));
        Ok(tensor)
    }

    fn leaf(&mut self, dtype: DType, sizes: &[usize], device: usize) -> Handle {
        let [a, b, c, d] = checked_extents(dtype, sizes);
        // SAFETY: the extents were checked, and the context has room.
        let raw = unsafe { sys::ggml_new_tensor_4d(self.context(), ggml_type(dtype), a, b, c, d) };
        self.record(raw, dtype, None, device)
    }

    /// The slot that holds `tensor`'s memory, if one does.
    pub fn slot_of(&self, tensor: Handle) -> Option<usize> {
        match self.entry(self.entry(tensor).root).binding {
            Some(Binding::Slot(slot)) => Some(slot),
            _ => None,
        }
    }

    /// Has `tensor` computed into a storage that each run supplies, in the next slot.
    pub fn bind_to_slot(&mut self, tensor: Handle) -> usize {
        let root = self.entry(tensor).root;
        let earlier = self.entries[root.0].binding.replace(Binding::Slot(self.slots));
        assert!(earlier.is_none(), "a tensor has one storage");
        self.slots += 1;
        self.slots - 1
    }

    /// Keeps the scheduler from reusing `tensor`'s memory, so that it can be fetched after a run.
    pub fn keep(&mut self, tensor: Handle) {
        // SAFETY: the header is this graph's.
        unsafe { sys::ggml_set_output(self.raw(tensor)) }
    }

    /// Says that `tensor` has the same bytes as its only source. If that is an intermediate value
    /// of the CPU with no later reader, `tensor` takes over its memory and nothing is copied.
    pub fn mark_as_duplicate(&mut self, tensor: Handle) {
        self.entries[tensor.0].is_duplicate = true;
    }

    /// Runs `tensor`, and what it needs, before the other nodes.
    pub fn run_early(&mut self, tensor: Handle) {
        self.early.push(tensor);
    }

    /// The elements that `layout` picks from the dense `base`, if ggml can describe them.
    pub fn view(&mut self, base: Handle, layout: &Layout) -> Option<Handle> {
        let dtype = self.dtype(base);
        let available = self.extents(base).iter().product::<i64>() as usize;
        assert!(self.is_dense(base) && layout.numel() > 0 && layout.end() <= available);
        let repeats = layout.dims().any(|(size, stride)| size > 1 && stride == 0);
        // ggml checks a view's size as if it were dense, which overlapping windows can fail.
        let too_large = layout.offset + layout.numel() > available;
        if layout.rank() > 4 || repeats || too_large || !layout.has_whole_blocks(dtype.block_size())
        {
            return None;
        }
        let ne = extents(&layout.sizes);
        if ne == self.extents(base) && layout.is_contiguous() {
            return Some(base);
        }
        let mut nb = [dtype.type_size(); 4];
        let mut dims = layout.dims().rev();
        let mut dense = dtype.type_size();
        for dim in 0..4 {
            // Kernels read the stride of a dimension of size 1, so it gets the dense one.
            nb[dim] = match dims.next() {
                Some((size, stride)) if size > 1 && !(dim == 0 && stride == 1) => {
                    dtype.bytes(stride)
                }
                _ => dense,
            };
            dense = nb[dim] * ne[dim] as usize / if dim == 0 { dtype.block_size() } else { 1 };
        }
        let (context, from, offset) = (self.context(), self.raw(base), dtype.bytes(layout.offset));
        // SAFETY: the view lies inside its base, by ggml's measure and by the true one.
        let raw = unsafe {
            let [a, b, c, d] = ne;
            let raw = sys::ggml_view_4d(context, from, a, b, c, d, nb[1], nb[2], nb[3], offset);
            (*raw).nb[0] = nb[0];
            raw
        };
        Some(self.record(raw, dtype, Some(base), self.device_of(base)))
    }

    pub(super) fn handles(&self) -> impl Iterator<Item = Handle> + use<> {
        (0..self.entries.len()).map(Handle)
    }

    pub(super) fn entry(&self, tensor: Handle) -> &Entry {
        &self.entries[tensor.0]
    }

    pub(super) fn raw(&self, tensor: Handle) -> *mut sys::ggml_tensor {
        self.entry(tensor).raw
    }

    pub(super) fn header(&self, tensor: Handle) -> &sys::ggml_tensor {
        // SAFETY: the header is in one of this graph's arenas.
        unsafe { &*self.raw(tensor) }
    }

    pub(super) fn extents(&self, tensor: Handle) -> [i64; 4] {
        self.header(tensor).ne
    }

    /// Stricter than `ggml_is_contiguous`, which ignores strides that kernels read.
    pub fn is_dense(&self, tensor: Handle) -> bool {
        self.header(tensor).nb == dense_strides(self.dtype(tensor), self.extents(tensor))
    }

    /// Whether its rows are apart, or its matrices unevenly so.
    pub fn has_gaps(&self, tensor: Handle) -> bool {
        let &sys::ggml_tensor { ne, nb, .. } = self.header(tensor);
        nb[..2] != dense_strides(self.dtype(tensor), ne)[..2] || nb[3] != nb[2] * ne[2] as usize
    }

    /// A context with room for the few headers that one call makes.
    pub(super) fn context(&mut self) -> *mut sys::ggml_context {
        // SAFETY: the contexts are alive.
        let has_room = |arena: &Arena| unsafe {
            let needed = sys::ggml_used_mem(arena.context) + 4 * sys::ggml_tensor_overhead();
            needed <= sys::ggml_get_mem_size(arena.context)
        };
        if !self.arenas.last().is_some_and(has_room) {
            self.arenas.push(Arena::new(Vec::with_capacity(ARENA_UNITS)));
        }
        self.arenas.last().map_or(null_mut(), |arena| arena.context)
    }

    pub(super) fn record(
        &mut self,
        raw: *mut sys::ggml_tensor,
        dtype: DType,
        view_of: Option<Handle>,
        device: usize,
    ) -> Handle {
        let handle = Handle(self.entries.len());
        let root = view_of.map_or(handle, |base| self.entry(base).root);
        // SAFETY: the header is new. A name saves ggml from formatting one.
        unsafe { (*raw).name[0] = b't' as _ };
        self.entries.push(Entry { raw, dtype, root, device, binding: None, is_duplicate: false });
        handle
    }

    /// Orders the nodes as they were made, which keeps ggml's recursion one level deep.
    pub(super) fn finish(&mut self) -> Result<*mut sys::ggml_cgraph> {
        let size = self.entries.len();
        // SAFETY: the arena has ggml's own figure for a graph with room for every entry.
        unsafe {
            let bytes = sys::ggml_graph_overhead_custom(size, false);
            let mut memory = Vec::new();
            let units = bytes.div_ceil(size_of::<u128>());
            memory.try_reserve_exact(units).map_err(|_| Error::out_of_host_memory(bytes))?;
            let arena = Arena::new(memory);
            let graph = sys::ggml_new_graph_custom(arena.context, size, false);
            self.arenas.push(arena);
            let early = self.early.iter().map(|&tensor| self.entry(tensor));
            early
                .chain(&self.entries)
                .for_each(|entry| sys::ggml_build_forward_expand(graph, entry.raw));
            Ok(graph)
        }
    }

    /// Points the headers of external memory, and their views, at the storages of a run.
    pub(super) fn bind(&mut self, slots: &[Storage], views_too: bool) {
        for (index, entry) in self.entries.iter().enumerate() {
            let is_root = entry.root.0 == index;
            let storage = match &self.entry(entry.root).binding {
                Some(Binding::Slot(slot)) => &slots[*slot],
                Some(Binding::Constant(storage)) => storage,
                None => continue,
            };
            // SAFETY: the header is this graph's, and no run is under way.
            let header = unsafe { &mut *entry.raw };
            if is_root {
                assert_eq!(header.nb[3] * header.ne[3] as usize, storage.len());
                let expected =
                    Some(&self.backends[entry.device]).filter(|backend| !backend.is_cpu());
                assert!(storage.backend() == expected, "a storage is on the wrong device");
            }
            if is_root || views_too {
                storage.attach(header);
            }
        }
    }
}

pub(super) fn ggml_type(dtype: DType) -> sys::ggml_type {
    dtype.ggml_id() as sys::ggml_type
}

/// The extents of a new tensor: not empty, whole blocks, and of a size that fits.
pub(super) fn checked_extents(dtype: DType, sizes: &[usize]) -> [i64; 4] {
    assert!(crate::layout::checked_numel(sizes).is_some_and(|numel| numel > 0));
    let extents = extents(sizes);
    assert!((extents[0] as usize).is_multiple_of(dtype.block_size()));
    extents
}
