//! The bytes of one dense value.

use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ggml_torch_sys as sys;

use super::buffer::{Buffer, Memory};
use super::graph::{dense_strides, extents};
use super::memory::Home;
use super::{Backend, Bytes, Repacking};
use crate::cpu::prefetch::prefetch_bytes;
use crate::{DType, Result};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
/// About what a storage takes, without its value.
const OVERHEAD: usize = 384;

/// A dense value in a buffer. Clones share it.
///
/// It is written when it is made, and later only by a graph that found it
/// [exclusive](Self::is_exclusive).
#[derive(Clone)]
pub(crate) struct Storage(Arc<Placed>);

struct Placed {
    buffer: Arc<Buffer>,
    data: *mut u8,
    len: usize,
    /// Device memory is reached through a header that the device has initialised.
    header: Option<Box<sys::ggml_tensor>>,
    repacked: OnceLock<(Repacking, Storage)>,
    home: Option<Home>,
}

// SAFETY: the fields never change, and the rule above keeps writers apart from readers.
unsafe impl Send for Placed {}
// SAFETY: as above.
unsafe impl Sync for Placed {}

impl Drop for Placed {
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.len + OVERHEAD, Relaxed);
        if let Some(home) = &self.home {
            home.give_back(&self.buffer, self.len);
        }
    }
}

impl Storage {
    /// What all the values of this process take, on any device.
    #[inline]
    pub fn live_bytes() -> usize {
        LIVE_BYTES.load(Relaxed)
    }

    fn new(
        buffer: Arc<Buffer>,
        data: *mut u8,
        len: usize,
        header: Option<Box<sys::ggml_tensor>>,
        home: Option<Home>,
    ) -> Self {
        LIVE_BYTES.fetch_add(len + OVERHEAD, Relaxed);
        Self(Arc::new(Placed { buffer, data, len, header, repacked: OnceLock::new(), home }))
    }

    /// All of a host buffer, which goes `home` afterwards.
    pub(super) fn lent(buffer: Arc<Buffer>, len: usize, home: Home) -> Self {
        let data = buffer.base;
        Self::new(buffer, data, len, None, Some(home))
    }

    /// Host memory that takes no pages until it is written.
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self::on_host(Buffer::host(len)?, len))
    }

    /// [`zeroed`](Self::zeroed) for a value of which much may never be written, as a KV cache.
    pub fn sparse(len: usize) -> Result<Self> {
        const SMALLEST: usize = 32 << 10;
        if len < SMALLEST { Self::zeroed(len) } else { Ok(Self::on_host(Buffer::pages(len)?, len)) }
    }

    /// Host memory that `fill` writes.
    pub fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Result<Self> {
        let storage = Self::zeroed(len)?;
        // SAFETY: the new memory has that length and no other user.
        fill(unsafe { std::slice::from_raw_parts_mut(storage.0.data, len) });
        Ok(storage)
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        Self::filled(bytes.len(), |out| out.copy_from_slice(bytes))
    }

    /// Uses `bytes` where they are, unless they are misaligned for `dtype`.
    pub fn sharing(bytes: Bytes, dtype: DType) -> Result<Self> {
        let len = bytes.len();
        if len > 0 && bytes.as_ptr().addr().is_multiple_of(dtype.alignment()) {
            return Ok(Self::on_host(Buffer::shared(bytes), len));
        }
        Self::copy_of(&bytes).inspect(|_| bytes.release())
    }

    fn on_host(buffer: Buffer, len: usize) -> Self {
        Self::at_start_of(Arc::new(buffer), len, None)
    }

    pub(super) fn at_start_of(
        buffer: Arc<Buffer>,
        len: usize,
        header: Option<Box<sys::ggml_tensor>>,
    ) -> Self {
        let data = buffer.base;
        Self::new(buffer, data, len, header, None)
    }

    /// The copy of this matrix for ggml's products, which is made once.
    pub fn repacked(&self, repacking: Repacking) -> Result<Self> {
        if let Some((_, copy)) = self.0.repacked.get().filter(|(made, _)| *made == repacking) {
            return Ok(copy.clone());
        }
        let original = self.read(0..self.len())?;
        let copy = repacking.apply(&original)?;
        original.release();
        let _ = self.0.repacked.set((repacking, copy.clone()));
        Ok(copy)
    }

    /// Memory of `backend` with unspecified contents.
    pub(super) fn on(backend: &Backend, dtype: DType, sizes: &[usize]) -> Result<Self> {
        let buffer = Buffer::on(backend, Self::footprint(backend, dtype, sizes)?)?;
        // SAFETY: the buffer is new, and has the size that the value needs.
        unsafe { Self::inside(Arc::new(buffer), 0, dtype, sizes) }
    }

    /// Zeros on `backend`.
    pub fn zeroed_on(backend: &Backend, dtype: DType, sizes: &[usize]) -> Result<Self> {
        let len = dtype.bytes(sizes.iter().product());
        if backend.is_cpu() || len == 0 {
            return Self::zeroed(len);
        }
        let storage = Self::on(backend, dtype, sizes)?;
        let _busy = backend.lock();
        // SAFETY: the buffer holds only this value, which has no user yet.
        unsafe { sys::ggml_backend_buffer_clear(storage.0.buffer.raw, 0) };
        Ok(storage)
    }

    /// A copy of the dense `bytes` on `backend`.
    pub fn copy_on(backend: &Backend, dtype: DType, sizes: &[usize], bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Self::zeroed(0);
        }
        Ok(Self::on(backend, dtype, sizes)?.written(bytes))
    }

    /// The bytes that a value takes in a buffer of `backend`, which may pad it.
    pub(super) fn footprint(backend: &Backend, dtype: DType, sizes: &[usize]) -> Result<usize> {
        let len = dtype.bytes(sizes.iter().product());
        if backend.is_cpu() || len == 0 {
            return Ok(len);
        }
        let (limit, _busy) = (backend.largest_tensor(), backend.lock());
        if len > limit {
            let what = format!("a tensor of {len} bytes, where the largest can have {limit}");
            return Err(backend.out_of_memory(what));
        }
        // SAFETY: the backend is alive and locked, and the header is complete.
        Ok(unsafe {
            let kind = sys::ggml_backend_get_default_buffer_type(backend.raw());
            sys::ggml_backend_buft_get_alloc_size(kind, &header(dtype, sizes))
        })
    }

    /// # Safety
    /// The value's [footprint](Self::footprint) from the aligned `offset` on lies in `buffer`, and
    /// has no other user.
    pub(super) unsafe fn inside(
        buffer: Arc<Buffer>,
        offset: usize,
        dtype: DType,
        sizes: &[usize],
    ) -> Result<Self> {
        let (data, len) = (buffer.base.wrapping_add(offset), dtype.bytes(sizes.iter().product()));
        let initialize = |backend: &Backend| {
            let (mut header, _busy) = (Box::new(header(dtype, sizes)), backend.lock());
            // SAFETY: the caller's promise.
            match unsafe { sys::ggml_backend_tensor_alloc(buffer.raw, &mut *header, data.cast()) } {
                sys::GGML_STATUS_SUCCESS => Ok(header),
                _ => Err(backend.out_of_memory(format!("{len} bytes"))),
            }
        };
        let header = buffer.backend().map(initialize).transpose()?;
        Ok(Self::new(buffer, data, len, header, None))
    }

    /// Fills a storage that was just made.
    pub(super) fn written(self, bytes: &[u8]) -> Self {
        /// ggml copies each message to a worker whole, and hashes the larger ones.
        const MESSAGE: usize = 8 << 20;
        assert!(self.is_exclusive() && bytes.len() == self.len());
        let (Some(backend), Some(header)) = (self.backend(), &self.0.header) else {
            // SAFETY: the memory has that length and no other user.
            unsafe { self.0.data.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            return self;
        };
        // Some devices rearrange a tensor as it arrives, and need it in one piece.
        let piece = if backend.is_remote() { MESSAGE } else { bytes.len() };
        let mut header = **header;
        for (index, part) in bytes.chunks(piece).enumerate() {
            let (from, offset, _busy) = (part.as_ptr().cast(), index * piece, backend.lock());
            // SAFETY: the part lies in the tensor, which has no other user.
            unsafe { sys::ggml_backend_tensor_set(&mut header, from, offset, part.len()) };
        }
        self
    }

    /// Whether it lies in a [`BackendBuffer`](super::BackendBuffer).
    pub fn is_assigned(&self) -> bool {
        self.0.buffer.is_arena
    }

    /// Asks for the handle's own memory, with its counts of references, and not for the value.
    pub fn prefetch(&self) {
        prefetch_bytes(Arc::as_ptr(&self.0).wrapping_byte_sub(16), size_of::<Placed>() + 64);
    }

    pub fn len(&self) -> usize {
        self.0.len
    }

    /// `None` for host memory.
    pub fn backend(&self) -> Option<&Backend> {
        self.0.buffer.backend()
    }

    /// Whether it may be overwritten: it is writable, and this is the only handle.
    pub fn is_exclusive(&self) -> bool {
        Arc::strong_count(&self.0) == 1
            && self.0.repacked.get().is_none()
            && !matches!(self.0.buffer.memory, Memory::Shared(_))
    }

    /// Equal for two live storages only if they are the same memory.
    pub fn address(&self) -> [usize; 2] {
        [self.0.buffer.raw.addr(), self.0.data.addr()]
    }

    /// The bytes at `range`, which are fetched if they are on a device.
    pub fn read(&self, range: Range<usize>) -> Result<HostData> {
        assert!(range.start <= range.end && range.end <= self.len());
        let (Some(backend), Some(header)) = (self.backend(), &self.0.header) else {
            return Ok(HostData { storage: self.clone(), range });
        };
        let storage = Self::zeroed(range.len())?;
        let _busy = backend.lock();
        // SAFETY: the range lies in the tensor, and the new memory has its length.
        unsafe {
            sys::ggml_backend_tensor_get(
                &**header,
                storage.0.data.cast(),
                range.start,
                range.len(),
            );
        }
        Ok(HostData { storage, range: 0..range.len() })
    }

    /// Points a graph's header at this memory.
    pub(super) fn attach(&self, header: &mut sys::ggml_tensor) {
        header.buffer = self.0.buffer.raw;
        header.data = self.0.data.wrapping_add(header.view_offs).cast();
        if let Some(own) = self.0.header.as_ref().filter(|_| header.view_src.is_null()) {
            header.extra = own.extra;
        }
    }
}

/// A dense header that belongs to no ggml context.
pub(super) fn header(dtype: DType, sizes: &[usize]) -> sys::ggml_tensor {
    // SAFETY: the struct is plain data, and zeros are what ggml starts from.
    let mut header: sys::ggml_tensor = unsafe { std::mem::zeroed() };
    header.type_ = dtype.ggml_id() as sys::ggml_type;
    header.ne = extents(sizes);
    header.nb = dense_strides(dtype, header.ne);
    header
}

/// Bytes of a value in host memory, aligned for its dtype.
pub(crate) struct HostData {
    storage: Storage,
    range: Range<usize>,
}

impl HostData {
    /// Says that the bytes will not be read again soon, so that mapped pages need not stay resident.
    pub fn release(&self) {
        if let Memory::Shared(bytes) = &self.storage.0.buffer.memory {
            bytes.slice(self.range.clone()).inspect(Bytes::release);
        }
    }
}

impl Deref for HostData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range was checked, and this handle keeps the storage from being exclusive.
        unsafe {
            std::slice::from_raw_parts(self.storage.0.data.add(self.range.start), self.range.len())
        }
    }
}
