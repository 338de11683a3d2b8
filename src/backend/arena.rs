//! Memory that a user allocates, and shares out among tensors.

use std::fmt;
use std::sync::{Arc, Mutex};

use ggml_torch_sys as sys;

use super::buffer::{Buffer, HOST_ALIGNMENT};
use super::{Backend, Storage, lock};
use crate::{DType, Error, Result};

/// What a [`BackendBuffer`] is for. It is a hint, which some devices use to arrange the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BufferUsage {
    /// Anything, such as a cache.
    #[default]
    Any,
    /// A model's weights.
    Weights,
    /// Intermediate values.
    Compute,
}

/// One allocation on a device, which holds the tensors that are
/// [assigned](crate::Tensor::assign_buffer) to it.
///
/// The memory is freed when the buffer and all of those tensors are gone, in any order.
///
/// ```
/// use ggml_torch::device::BufferUsage;
/// use ggml_torch::{Backend, BackendBuffer, Context};
///
/// let ctx = Context::cpu()?;
/// let mut buffer = BackendBuffer::new(&Backend::cpu(0)?, 1024, BufferUsage::Weights)?;
/// let weight = ctx.randn((8, 8));
/// weight.assign_buffer(&buffer)?;
/// assert_eq!(buffer.used(), 256);
/// assert!(buffer.reset().is_err());
/// drop(weight);
/// buffer.reset()?;
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub struct BackendBuffer {
    buffer: Arc<Buffer>,
    backend: Backend,
    usage: BufferUsage,
    size: usize,
    used: Mutex<usize>,
}

impl BackendBuffer {
    /// An empty buffer of `size` bytes.
    pub fn new(backend: &Backend, size: usize, usage: BufferUsage) -> Result<Self> {
        let mut buffer = Buffer::on(backend, size)?;
        buffer.is_arena = true;
        let hint = match usage {
            BufferUsage::Any => sys::GGML_BACKEND_BUFFER_USAGE_ANY,
            BufferUsage::Weights => sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS,
            BufferUsage::Compute => sys::GGML_BACKEND_BUFFER_USAGE_COMPUTE,
        };
        // Given host weights, ggml's scheduler would copy only the experts that one run chose.
        if !backend.is_cpu() {
            // SAFETY: the buffer is new.
            unsafe { sys::ggml_backend_buffer_set_usage(buffer.raw, hint) };
        }
        Ok(Self { buffer: Arc::new(buffer), backend: backend.clone(), usage, size, used: 0.into() })
    }

    /// The device that has the memory.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// Whether it is in this process's own memory.
    pub fn is_host(&self) -> bool {
        self.backend.is_cpu()
    }

    /// What it was made for.
    pub fn usage(&self) -> BufferUsage {
        self.usage
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes that were given out since the last [`reset`](Self::reset).
    pub fn used(&self) -> usize {
        *lock(&self.used)
    }

    /// Each tensor starts at a multiple of this many bytes.
    pub fn alignment(&self) -> usize {
        alignment(&self.backend)
    }

    /// Makes all of the memory available again. It is an error while a tensor still lives in it.
    pub fn reset(&mut self) -> Result<()> {
        let Some(buffer) = Arc::get_mut(&mut self.buffer) else {
            return Err(Error::InvalidArgument("reset: tensors still live in the buffer".into()));
        };
        let _busy = self.backend.lock();
        // SAFETY: no tensor points into the buffer.
        unsafe { sys::ggml_backend_buffer_reset(buffer.raw) };
        *lock(&self.used) = 0;
        Ok(())
    }

    /// The size of a buffer of `backend` for one such value, if others are to follow it.
    pub(crate) fn room_for(backend: &Backend, dtype: DType, sizes: &[usize]) -> Result<usize> {
        Ok(Storage::footprint(backend, dtype, sizes)?.next_multiple_of(alignment(backend)))
    }

    /// Copies a dense value, which is not empty, into the next free place.
    pub(crate) fn store(&self, dtype: DType, sizes: &[usize], bytes: &[u8]) -> Result<Storage> {
        let needed = Storage::footprint(&self.backend, dtype, sizes)?;
        let mut used = lock(&self.used);
        let start = used.next_multiple_of(self.alignment());
        if start + needed > self.size {
            let left = self.size.saturating_sub(start);
            let what = format!("{needed} bytes of a buffer that has {left} left");
            return Err(self.backend.out_of_memory(what));
        }
        // SAFETY: the place is aligned, lies in the buffer, and was not given out before.
        let storage = unsafe { Storage::inside(self.buffer.clone(), start, dtype, sizes)? };
        *used = start + needed;
        Ok(storage.written(bytes))
    }
}

fn alignment(backend: &Backend) -> usize {
    // SAFETY: the backend is alive, and the call reads a constant.
    unsafe { sys::ggml_backend_get_alignment(backend.raw()) }.max(HOST_ALIGNMENT)
}

impl fmt::Debug for BackendBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("BackendBuffer").field("backend", &self.backend))
            .field("usage", &self.usage)
            .field("size", &self.size)
            .field("used", &self.used())
            .finish()
    }
}
