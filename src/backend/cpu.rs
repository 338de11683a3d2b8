//! The CPU backend's settings and threads.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, RwLock};
use std::thread::ThreadId;

use ggml_torch_sys as sys;

use super::Kernels;
use super::runtime::exported;
use super::threading::{MAX_THREADS, Threading};
use crate::cpu::Workers;
use crate::{Error, Result};

/// Settings for [`Backend::cpu`](crate::Backend::cpu). A thread count converts into one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CpuOptions {
    threads: usize,
    kernels: Option<Kernels>,
    pub(super) threading: Threading,
}

impl CpuOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of threads, at most 512.
    ///
    /// The default, 0, is one for each physical core that affinity and cgroup limits leave.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// Whose kernels run. The default is read from `GGML_TORCH_KERNELS`, which takes the names
    /// that [`Kernels`] displays.
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels = Some(kernels);
        self
    }
}

impl From<usize> for CpuOptions {
    fn from(threads: usize) -> Self {
        Self::new().threads(threads)
    }
}

fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    allowed.min(num_cpus::get_physical()).clamp(1, MAX_THREADS)
}

type Pool = *mut sys::ggml_threadpool;
type NewPool = unsafe extern "C" fn(*mut sys::ggml_threadpool_params) -> Pool;
pub(super) type StopCheck = unsafe extern "C" fn(*mut c_void) -> bool;

/// What the CPU backend has beyond any other.
pub(super) struct CpuState {
    pub kernels: Kernels,
    pub workers: Arc<Workers>,
    backend: sys::ggml_backend_t,
    threading: Threading,
    /// Gives the calling thread the affinity and the priority, if any were chosen.
    settle: Option<Arc<dyn Fn() + Send + Sync>>,
    settled: Option<ThreadId>,
    /// ggml's pools, of one thread and of all. The second is made when first needed.
    pools: [Pool; 2],
    new_pool: NewPool,
    free_pool: unsafe extern "C" fn(Pool),
    set_pool: unsafe extern "C" fn(sys::ggml_backend_t, Pool),
    set_threads: unsafe extern "C" fn(sys::ggml_backend_t, c_int),
    set_stop_check: unsafe extern "C" fn(sys::ggml_backend_t, Option<StopCheck>, *mut c_void),
}

impl CpuState {
    /// # Safety
    /// `backend` is a CPU backend that outlives the result.
    pub unsafe fn new(backend: sys::ggml_backend_t, options: &CpuOptions) -> Result<Self> {
        let threads = match options.threads {
            0 => options.threading.core_count().unwrap_or_else(default_threads),
            threads @ ..=MAX_THREADS => threads,
            threads => {
                let reason =
                    format!("{threads} threads were asked for, but the limit is {MAX_THREADS}");
                return Err(Error::InvalidArgument(reason));
            }
        };
        // SAFETY: the field types repeat the declarations in ggml-cpu.h.
        unsafe {
            let cpu = sys::ggml_backend_dev_backend_reg(sys::ggml_backend_get_device(backend));
            let threading = options.threading.clone();
            threading.start(cpu)?;
            let new_pool: NewPool = exported(cpu, c"ggml_threadpool_new")?;
            let free_pool: unsafe extern "C" fn(Pool) = exported(cpu, c"ggml_threadpool_free")?;
            // A pool of one thread applies its settings to its maker, on any system.
            let alone = threading.pool(1);
            let settle = move || free_pool(new_pool(&mut { alone }));
            let settle = threading.changes_threads().then(|| Arc::new(settle) as _);
            let workers = Workers::with_poll(threads, threading.poll()).on_start(settle.clone());
            Ok(Self {
                kernels: options.kernels.map_or_else(Kernels::from_environment, Ok)?.resolve()?,
                workers: Arc::new(workers),
                backend,
                threading,
                settle,
                settled: None,
                pools: [null_mut(); 2],
                new_pool,
                free_pool,
                set_pool: exported(cpu, c"ggml_backend_cpu_set_threadpool")?,
                set_threads: exported(cpu, c"ggml_backend_set_n_threads")?,
                set_stop_check: exported(cpu, c"ggml_backend_set_abort_callback")?,
            })
        }
    }

    /// Chooses who has the cores in the next graph: ggml's threads, or else our workers.
    pub fn use_ggml_threads(&mut self, wanted: bool) -> Result<()> {
        if let Some(settle) = &self.settle {
            let caller = Some(std::thread::current().id());
            if std::mem::replace(&mut self.settled, caller) != caller {
                settle();
            }
        }
        self.workers.set_paused(false);
        // Only ggml's threads follow a NUMA strategy.
        let wanted = wanted || self.threading.numa.is_some();
        let threads = if wanted { self.workers.threads() } else { 1 };
        let pool = &mut self.pools[usize::from(threads > 1)];
        // SAFETY: the count is within ggml's limit, and the pool lives as long as `self`.
        unsafe {
            if pool.is_null() {
                probe_threads(threads - 1)?;
                *pool = (self.new_pool)(&mut self.threading.pool(threads));
            }
            (self.set_pool)(self.backend, *pool);
            (self.set_threads)(self.backend, threads as c_int);
        }
        self.workers.set_assisted(threads > 1);
        Ok(())
    }

    pub fn pause(&mut self) {
        // SAFETY: the backend is alive. It pauses the pool that it lets go of.
        unsafe { (self.set_pool)(self.backend, null_mut()) };
        self.workers.set_paused(true);
    }

    pub fn resume(&mut self) {
        self.workers.set_paused(false);
    }

    /// # Safety
    /// `data` suits `check`, and lives until the next graph has run.
    pub unsafe fn set_stop_check(&mut self, check: StopCheck, data: *mut c_void) {
        // SAFETY: the caller's promise.
        unsafe { (self.set_stop_check)(self.backend, Some(check), data) }
    }
}

/// ggml ends the process when it cannot start a thread, so try first.
fn probe_threads(count: usize) -> Result<()> {
    let gate = RwLock::new(());
    std::thread::scope(|scope| {
        let _closed = gate.write();
        (0..count).try_for_each(|_| {
            let builder = std::thread::Builder::new().stack_size(8 << 20);
            builder.spawn_scoped(scope, || drop(gate.read())).map(drop)
        })
    })
    .map_err(|cause| Error::Backend(format!("cannot start {count} threads: {cause}")))
}

impl Drop for CpuState {
    fn drop(&mut self) {
        // SAFETY: the backend is still alive, and lets go of the pools before they are freed.
        unsafe {
            (self.set_pool)(self.backend, null_mut());
            self.pools
                .iter()
                .filter(|pool| !pool.is_null())
                .for_each(|&pool| (self.free_pool)(pool));
        }
    }
}
