//! The bytes of one dense value.

use std::ops::{Deref, Range};
use std::sync::Arc;

use ggml_torch_sys as sys;

use super::buffer::{Buffer, Memory};
use super::graph::{dense_strides, extents};
use super::{Backend, Bytes};
use crate::{DType, Result};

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
}

// SAFETY: the fields never change, and the rule above keeps writers apart from readers.
unsafe impl Send for Placed {}
// SAFETY: as above.
unsafe impl Sync for Placed {}

impl Storage {
    /// Host memory with unspecified contents, for a graph to write.
    pub fn uninitialized(len: usize) -> Result<Self> {
        Ok(Self::on_host(Buffer::host(len, false)?, len))
    }

    /// Host memory that takes no pages until it is written.
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self::on_host(Buffer::host(len, true)?, len))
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
        Self(Arc::new(Placed { data: buffer.base, len, buffer: Arc::new(buffer), header: None }))
    }

    /// Device memory with unspecified contents.
    pub(super) fn on_device(backend: &Backend, dtype: DType, sizes: &[usize]) -> Result<Self> {
        let mut header = Box::new(header(dtype, sizes));
        // SAFETY: the header is complete, and the buffer has the size that the device asks for it.
        unsafe {
            let kind = sys::ggml_backend_get_default_buffer_type(backend.raw());
            let size = sys::ggml_backend_buft_get_alloc_size(kind, &*header);
            let buffer = Arc::new(Buffer::device(backend, size)?);
            let _busy = backend.lock();
            let data = buffer.base;
            sys::ggml_backend_tensor_alloc(buffer.raw, &mut *header, data.cast());
            let len = sys::ggml_nbytes(&*header);
            Ok(Self(Arc::new(Placed { buffer, data, len, header: Some(header) })))
        }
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
        Arc::strong_count(&self.0) == 1 && !matches!(self.0.buffer.memory, Memory::Shared { .. })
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
        let storage = Self::uninitialized(range.len())?;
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

impl Deref for HostData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range was checked, and this handle keeps the storage from being exclusive.
        unsafe {
            std::slice::from_raw_parts(self.storage.0.data.add(self.range.start), self.range.len())
        }
    }
}
