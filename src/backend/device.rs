//! An opened device.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use ggml_torch_sys as sys;

use super::cpu::{CpuOptions, CpuState};
use super::runtime::{last_message, registry, text};
use super::watchdog::{Call, Watchdog};
use super::{DeviceInfo, DeviceKind, Kernels, lock};
use crate::{Error, Result};

/// An opened device that graphs run on. Clones share it.
///
/// ```
/// use ggml_torch::{Backend, BackendScheduler, Context};
///
/// let best = Backend::best()?;
/// let ctx = Context::new(BackendScheduler::new([best.clone()])?);
/// let x = ctx.ones((2, 3)).to_device(&best);
/// assert_eq!(x.sum(..).item::<f32>()?, 6.0);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Backend(Arc<Opened>);

struct Opened {
    /// Declared first, so that the thread pools go before the backend does.
    device_lock: Arc<DeviceLock>,
    raw: Raw,
    name: String,
    kind: DeviceKind,
    /// The address of the worker that has the device.
    worker: Option<String>,
}

/// Keeps the users of a device apart. All devices of a worker share one.
struct DeviceLock {
    /// Held while the backend is in use, since ggml's objects have no locks.
    busy: Mutex<Option<CpuState>>,
    frees: AtomicU64,
    watchdog: Option<Watchdog>,
}

impl DeviceLock {
    fn new(worker: Option<&str>) -> Result<Self> {
        let watchdog = worker.map(Watchdog::new).transpose()?;
        Ok(Self { busy: None.into(), frees: 0.into(), watchdog })
    }
}

/// The sole use of a device. For a worker it counts as one call, which must end in time.
pub(super) struct Busy<'a> {
    /// Declared first, so that it ends before the next user's begins.
    _call: Option<Call<'a>>,
    state: MutexGuard<'a, Option<CpuState>>,
}

impl Deref for Busy<'_> {
    type Target = Option<CpuState>;

    fn deref(&self) -> &Self::Target {
        &self.state
    }
}

impl DerefMut for Busy<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.state
    }
}

struct Raw(sys::ggml_backend_t);

// SAFETY: a ggml backend belongs to no thread, and `busy` keeps its users apart.
unsafe impl Send for Opened {}
// SAFETY: as above.
unsafe impl Sync for Opened {}
// SAFETY: as above.
unsafe impl Send for DeviceLock {}
// SAFETY: as above.
unsafe impl Sync for DeviceLock {}

/// The open devices other than CPUs. Each is opened once, so that one lock guards it.
static OPEN: Mutex<Vec<Weak<Opened>>> = Mutex::new(Vec::new());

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
            let reason =
                "ggml's CPU plugin was not found: put the libggml-cpu files beside the program";
            return Err(Error::Backend(reason.into()));
        }
        // SAFETY: the registry gave the device.
        unsafe { Self::open(device, &options.into()) }
    }

    /// # Safety
    /// `device` comes from ggml's registry, which is locked.
    pub(super) unsafe fn open(device: sys::ggml_backend_dev_t, cpu: &CpuOptions) -> Result<Self> {
        let others = Self::all_open();
        if let Some(same) = others.iter().find(|other| other.device() == device) {
            return Ok(same.clone());
        }
        // SAFETY: registered devices are never freed, and `Opened` drops the state first.
        unsafe {
            let (name, kind) = (text(sys::ggml_backend_dev_name(device)), DeviceKind::of(device));
            let raw = sys::ggml_backend_dev_init(device, std::ptr::null());
            if raw.is_null() {
                return Err(Error::Backend(format!("cannot open {name}: {}", last_message())));
            }
            let raw = Raw(raw);
            let worker = (kind == DeviceKind::Remote)
                .then(|| text(sys::ggml_backend_dev_description(device)));
            let sibling = others.iter().find(|other| worker.is_some() && other.0.worker == worker);
            let device_lock = match sibling {
                Some(sibling) => sibling.0.device_lock.clone(),
                None => Arc::new(DeviceLock::new(worker.as_deref())?),
            };
            let opened = Arc::new(Opened { device_lock, raw, name, kind, worker });
            match kind {
                DeviceKind::Cpu => {
                    *lock(&opened.device_lock.busy) = Some(CpuState::new(opened.raw.0, cpu)?)
                }
                _ => lock(&OPEN).push(Arc::downgrade(&opened)),
            }
            Ok(Self(opened))
        }
    }

    pub(super) fn all_open() -> Vec<Self> {
        let mut open = lock(&OPEN);
        open.retain(|device| device.strong_count() > 0);
        open.iter().filter_map(Weak::upgrade).map(Self).collect()
    }

    /// The device's name, such as `CPU`, `CUDA0` or `RPC1`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What sort of device it is.
    pub fn kind(&self) -> DeviceKind {
        self.0.kind
    }

    /// The device's description and capabilities, and its free memory at this moment.
    pub fn info(&self) -> DeviceInfo {
        let _busy = self.lock();
        // SAFETY: the backend keeps its device, and any connection to it, alive.
        unsafe { DeviceInfo::of(self.device()) }
    }

    /// Waits until the device has done all the work that it was given.
    pub fn synchronize(&self) {
        let busy = self.lock();
        // SAFETY: the backend is alive and locked.
        unsafe { sys::ggml_backend_synchronize(self.raw()) };
        drop(busy);
        if self.is_remote() {
            // ggml only waits for the work to be sent. A worker answers questions in turn.
            self.info();
        }
    }

    /// Puts the CPU's idle threads to sleep, however long they are set to
    /// [poll](CpuOptions::poll), until [`resume`](Self::resume) or the next evaluation.
    pub fn pause(&self) {
        self.lock().iter_mut().for_each(CpuState::pause);
    }

    /// Wakes the CPU's threads, so that they are polling when the next evaluation comes.
    pub fn resume(&self) {
        self.lock().iter_mut().for_each(CpuState::resume);
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.0.kind == DeviceKind::Cpu
    }

    /// Whether the device is in another process, and so may be a CPU that runs ggml's kernels.
    pub(crate) fn is_remote(&self) -> bool {
        self.0.kind == DeviceKind::Remote
    }

    /// The kernels that run here, and so never [`Kernels::Auto`]. Only the local CPU has ours.
    pub fn kernels(&self) -> Kernels {
        self.lock().as_ref().map_or(Kernels::Ggml, |cpu| cpu.kernels)
    }

    pub(super) fn worker(&self) -> Option<&str> {
        self.0.worker.as_deref()
    }

    pub(super) fn raw(&self) -> sys::ggml_backend_t {
        self.0.raw.0
    }

    pub(super) fn device(&self) -> sys::ggml_backend_dev_t {
        // SAFETY: the backend is alive.
        unsafe { sys::ggml_backend_get_device(self.raw()) }
    }

    pub(super) fn lock(&self) -> Busy<'_> {
        Busy { state: lock(&self.0.device_lock.busy), _call: self.watchdog().map(Watchdog::call) }
    }

    /// Locks in one global order, since another scheduler may share some of the backends.
    pub(super) fn lock_all(backends: &[Self]) -> Vec<Busy<'_>> {
        let address = |backend: &&Self| Arc::as_ptr(&backend.0.device_lock);
        let mut ordered: Vec<&Self> = backends.iter().collect();
        ordered.sort_by_key(address);
        ordered.dedup_by_key(|backend| address(backend));
        let states = ordered.iter().map(|backend| lock(&backend.0.device_lock.busy));
        let mut all: Vec<_> = states.map(|state| Busy { _call: None, state }).collect();
        // The wait for one device's lock is no other device's fault.
        for (busy, backend) in all.iter_mut().zip(ordered) {
            busy._call = backend.watchdog().map(Watchdog::call);
        }
        all
    }

    pub(super) fn watchdog(&self) -> Option<&Watchdog> {
        self.0.device_lock.watchdog.as_ref()
    }

    /// Rises whenever memory of the device, or of another on the same worker, may have been freed.
    pub(super) fn frees(&self) -> u64 {
        self.0.device_lock.frees.load(Relaxed)
    }

    pub(super) fn note_freed_memory(&self) {
        self.0.device_lock.frees.fetch_add(1, Relaxed);
    }

    /// In bytes. The RPC protocol has 32 bits for a stride.
    pub(super) fn largest_tensor(&self) -> usize {
        if self.is_remote() { u32::MAX as usize } else { usize::MAX }
    }

    pub(super) fn out_of_memory(&self, what: String) -> Error {
        Error::OutOfMemory { device: self.name().to_owned(), what }
    }
}

/// Two backends are equal when they are the same device.
impl PartialEq for Backend {
    fn eq(&self, other: &Self) -> bool {
        self.device() == other.device()
    }
}

impl Eq for Backend {}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Backend").field(&self.name()).finish()
    }
}
