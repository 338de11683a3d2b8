//! One allocation, on the host or on a device, as a ggml buffer.

use std::alloc::{self, Layout};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ggml_torch_sys as sys;
use memmap2::MmapMut;

use super::{Backend, Bytes, Storage};
use crate::{Error, Result, fallible};

/// A cache line, and a multiple of what ggml asks of a host buffer.
pub(super) const HOST_ALIGNMENT: usize = 64;

pub(super) struct Buffer {
    pub raw: sys::ggml_backend_buffer_t,
    /// The first usable byte. On a device it is an address that only ggml can use.
    pub base: *mut u8,
    pub memory: Memory,
    /// Whether a `BackendBuffer` shares it out.
    pub is_arena: bool,
}

pub(super) enum Memory {
    Heap(*mut u8, Layout),
    /// Unmapped when it is dropped.
    Pages(#[expect(dead_code)] MmapMut),
    /// Never written.
    Shared(Bytes),
    /// Host memory that ggml owns and has rearranged.
    Repacked,
    Device(Backend),
}

// SAFETY: the fields never change, and `Storage` says who may write to the memory.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Zeros, which take no pages until they are written. Host memory is never left uninitialised,
    /// since kernels see it as slices.
    pub fn host(size: usize) -> Result<Self> {
        // Aligned by hand, since only plain `calloc` leaves fresh pages untouched.
        let layout = Layout::array::<u8>(size.saturating_add(HOST_ALIGNMENT))
            .map_err(|_| Error::out_of_host_memory(size))?;
        // SAFETY: the layout is not empty, and has room for the alignment.
        let buffer = unsafe {
            let start = alloc::alloc_zeroed(layout);
            if start.is_null() {
                return Err(Error::out_of_host_memory(size));
            }
            let base = start.add(start.align_offset(HOST_ALIGNMENT));
            Self::wrap(base, size, Memory::Heap(start, layout))
        };
        HEAP_BUFFERS.fetch_add(1, Relaxed);
        if has_headroom(size) { Ok(buffer) } else { Err(Error::out_of_host_memory(size)) }
    }

    /// Zeros in pages of their own. The heap clears all of a block that it has lent before, while
    /// these take memory only where they are written, and give it back to the system.
    pub fn pages(size: usize) -> Result<Self> {
        match MmapMut::map_anon(size) {
            Ok(mut pages) if has_headroom(size) => {
                Ok(Self::wrap(pages.as_mut_ptr(), size, Memory::Pages(pages)))
            }
            _ => Self::host(size),
        }
    }

    pub fn shared(bytes: Bytes) -> Self {
        let (base, size) = (bytes.as_ptr().cast_mut(), bytes.len());
        Self::wrap(base, size, Memory::Shared(bytes))
    }

    fn wrap(base: *mut u8, size: usize, memory: Memory) -> Self {
        // ggml insists on an aligned start, though not on aligned tensors.
        let slack = base.addr() % HOST_ALIGNMENT;
        // SAFETY: ggml only records the range; tensors are placed from `base` on.
        let raw = unsafe {
            sys::ggml_backend_cpu_buffer_from_ptr(base.wrapping_sub(slack).cast(), size + slack)
        };
        Self { raw, base, memory, is_arena: false }
    }

    /// Memory of `backend`, with unspecified contents.
    pub fn on(backend: &Backend, size: usize) -> Result<Self> {
        if backend.is_cpu() {
            return Self::host(size);
        }
        if size > isize::MAX as usize {
            return Err(backend.out_of_memory(format!("{size} bytes")));
        }
        let _busy = backend.lock();
        // SAFETY: the backend is alive and locked. An empty buffer would have no base.
        unsafe {
            let raw = sys::ggml_backend_alloc_buffer(backend.raw(), size.max(1));
            if raw.is_null() {
                return Err(backend.out_of_memory(format!("{size} bytes")));
            }
            let base = sys::ggml_backend_buffer_get_base(raw).cast();
            Ok(Self { raw, base, memory: Memory::Device(backend.clone()), is_arena: false })
        }
    }

    /// `None` for host memory.
    pub fn backend(&self) -> Option<&Backend> {
        match &self.memory {
            Memory::Device(backend) => Some(backend),
            _ => None,
        }
    }
}

static HEAP_BUFFERS: AtomicUsize = AtomicUsize::new(0);

/// Whether there is headroom after `size` more bytes of values. Many small tensors must end in an
/// error just as one large one does.
fn has_headroom(size: usize) -> bool {
    /// Steady work never asks the system, and growth asks once for so many bytes.
    const STEP: usize = 4 << 20;
    static PROVEN: AtomicUsize = AtomicUsize::new(0);
    /// Near the limit, glibc maps a page for each of a tensor's several small allocations.
    const BUFFER_COST: usize = 16 << 10;
    let live = Storage::live_bytes() + HEAP_BUFFERS.load(Relaxed) * BUFFER_COST;
    let (total, proven) = (live.saturating_add(size), PROVEN.load(Relaxed));
    let is_free = total <= proven || fallible::check_headroom().is_ok();
    // What values have given back, something else may take.
    if is_free && (total > proven || total + 2 * STEP < proven) {
        PROVEN.store(total + STEP, Relaxed);
    }
    is_free
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _busy = self.backend().map(Backend::lock);
        self.backend().inspect(|backend| backend.note_freed_memory());
        // SAFETY: every storage holds its buffer, so nothing points into it any more.
        unsafe {
            sys::ggml_backend_buffer_free(self.raw);
            if let Memory::Heap(start, layout) = self.memory {
                alloc::dealloc(start, layout);
                HEAP_BUFFERS.fetch_sub(1, Relaxed);
            }
        }
    }
}
