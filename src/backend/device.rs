//! An opened device.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use ggml_torch_sys as sys;

use super::cpu::{CpuOptions, CpuState};
use super::runtime::{registry, text};
use super::{Kernels, lock};
use crate::{Error, Result};

/// An opened device that graphs run on. Clones share it.
#[derive(Clone)]
pub struct Backend(Arc<Opened>);

struct Opened {
    /// Held while the backend is in use, since ggml's objects have no locks.
    /// Declared first, so that the thread pools go before the backend does.
    busy: Mutex<Option<CpuState>>,
    raw: Raw,
    name: String,
    is_cpu: bool,
}

struct Raw(sys::ggml_backend_t);

// SAFETY: a ggml backend belongs to no thread, and `busy` keeps its users apart.
unsafe impl Send for Opened {}
// SAFETY: as above.
unsafe impl Sync for Opened {}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: buffers and schedulers keep the `Backend` alive, so none is left.
        unsafe { sys::ggml_backend_free(self.0) }
    }
}

impl Backend {
    /// The CPU, given a thread count (0 for the default) or [`CpuOptions`].
    pub fn cpu(options: impl Into<CpuOptions>) -> Result<Self> {
        let _registry = registry()?;
        // SAFETY: the registry is locked.
        let device = unsafe { sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU) };
        if device.is_null() {
            return Err(Error::Backend("ggml's CPU backend was not found".into()));
        }
        // SAFETY: the registry gave the device.
        unsafe { Self::open(device, &options.into()) }
    }

    /// # Safety
    /// `device` comes from ggml's registry.
    unsafe fn open(device: sys::ggml_backend_dev_t, options: &CpuOptions) -> Result<Self> {
        // SAFETY: registered devices are never freed, and `Opened` drops the state first.
        unsafe {
            let name = text(sys::ggml_backend_dev_name(device));
            let raw = sys::ggml_backend_dev_init(device, std::ptr::null());
            if raw.is_null() {
                return Err(Error::Backend(format!("the device {name} could not be opened")));
            }
            let raw = Raw(raw);
            let is_cpu = sys::ggml_backend_dev_type(device) == sys::GGML_BACKEND_DEVICE_TYPE_CPU;
            let cpu = is_cpu.then(|| CpuState::new(raw.0, options)).transpose()?;
            Ok(Self(Arc::new(Opened { busy: Mutex::new(cpu), raw, name, is_cpu })))
        }
    }

    /// The device's name, such as `CPU` or `CUDA0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.0.is_cpu
    }

    /// Whether the device is in another process, and so may be a CPU that runs ggml's kernels.
    pub(crate) fn is_remote(&self) -> bool {
        self.0.name.starts_with("RPC")
    }

    pub(crate) fn kernels(&self) -> Kernels {
        self.lock().as_ref().map_or(Kernels::Ggml, |cpu| cpu.kernels)
    }

    pub(super) fn raw(&self) -> sys::ggml_backend_t {
        self.0.raw.0
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Option<CpuState>> {
        lock(&self.0.busy)
    }

    pub(super) fn out_of_memory(&self, what: String) -> Error {
        Error::OutOfMemory { device: self.name().to_owned(), what }
    }
}

/// Two backends are equal when they are the same device.
impl PartialEq for Backend {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Backend {}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Backend").field(&self.name()).finish()
    }
}
