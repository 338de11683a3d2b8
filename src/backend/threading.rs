//! Where and how eagerly the CPU's threads run.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::Duration;

use ggml_torch_sys as sys;

use super::CpuOptions;
use super::runtime::exported;
use crate::cpu::Workers;
use crate::{Error, Result};

/// ggml's limit on threads, and on the numbers of cores.
pub(super) const MAX_THREADS: usize = 512;

/// How the system schedules the CPU's threads. Those above `Normal` need privileges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// Gives way to interactive programs.
    Low,
    /// Leaves the threads as they are.
    #[default]
    Normal,
    /// Runs ahead of ordinary programs.
    Medium,
    /// Runs ahead of `Medium`.
    High,
    /// Runs ahead of nearly everything.
    Realtime,
}

/// How threads are placed on a machine with several memory nodes, as in llama.cpp's `--numa`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Numa {
    /// Evenly over all nodes.
    Distribute,
    /// On the node where the program started.
    Isolate,
    /// On the cores that `numactl` allowed.
    Numactl,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Threading {
    cores: Vec<usize>,
    priority: Priority,
    poll: Option<Duration>,
    pub numa: Option<Numa>,
}

impl CpuOptions {
    /// The cores that the threads may run on, by the system's numbers, which must be below 512.
    ///
    /// A thread that evaluates is one of them: it takes on this and the priority, and keeps both.
    pub fn affinity(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        // Enough to hold every core, or else one that is refused, even of an endless range.
        self.threading.cores = cores.into_iter().take(MAX_THREADS * MAX_THREADS).collect();
        self.threading.cores.sort_unstable();
        self.threading.cores.dedup();
        self
    }

    /// The threads' priority. If the system refuses it, ggml prints a warning and they run as usual.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.threading.priority = priority;
        self
    }

    /// About how long an idle thread looks for work before it sleeps. The default is 2 ms.
    pub fn poll(mut self, poll: Duration) -> Self {
        self.threading.poll = Some(poll);
        self
    }

    /// The NUMA strategy. A process can choose only one.
    pub fn numa(mut self, numa: Numa) -> Self {
        self.threading.numa = Some(numa);
        self
    }
}

impl Threading {
    /// Checks the settings, and applies those of the whole process.
    ///
    /// # Safety
    /// `cpu` is the registration of ggml's CPU backend.
    pub unsafe fn start(&self, cpu: sys::ggml_backend_reg_t) -> Result<()> {
        static CHOSEN: OnceLock<Numa> = OnceLock::new();
        if let Some(core) = self.cores.iter().find(|&&core| core >= MAX_THREADS) {
            let reason = format!("core {core} was asked for, but cores are below {MAX_THREADS}");
            return Err(Error::InvalidArgument(reason));
        }
        let Some(numa) = self.numa else { return Ok(()) };
        // SAFETY: the type repeats the declaration in ggml-cpu.h.
        let init: unsafe extern "C" fn(sys::ggml_numa_strategy) =
            unsafe { exported(cpu, c"ggml_backend_cpu_numa_init")? };
        let strategy = match numa {
            Numa::Distribute => sys::GGML_NUMA_STRATEGY_DISTRIBUTE,
            Numa::Isolate => sys::GGML_NUMA_STRATEGY_ISOLATE,
            Numa::Numactl => sys::GGML_NUMA_STRATEGY_NUMACTL,
        };
        let chosen = *CHOSEN.get_or_init(|| {
            // SAFETY: it runs once.
            unsafe { init(strategy) };
            numa
        });
        if chosen != numa {
            let reason = format!("this process has already chosen the NUMA strategy {chosen:?}");
            return Err(Error::InvalidArgument(reason));
        }
        Ok(())
    }

    /// The most threads that have a core each, if the cores were chosen.
    pub fn core_count(&self) -> Option<usize> {
        Some(self.cores.len()).filter(|&count| count > 0)
    }

    pub fn changes_threads(&self) -> bool {
        !self.cores.is_empty() || self.priority != Priority::Normal
    }

    pub fn poll(&self) -> Duration {
        self.poll.unwrap_or(Workers::DEFAULT_POLL)
    }

    /// The settings for one of ggml's pools.
    pub fn pool(&self, threads: usize) -> sys::ggml_threadpool_params {
        // SAFETY: it only fills in a struct.
        let mut params = unsafe { sys::ggml_threadpool_params_default(threads as c_int) };
        self.cores.iter().for_each(|&core| params.cpumask[core] = true);
        // Each of ggml's levels is a few milliseconds.
        params.poll = self.poll().as_micros().div_ceil(4000).min(u32::MAX.into()) as u32;
        params.prio = match self.priority {
            Priority::Low => sys::GGML_SCHED_PRIO_LOW,
            Priority::Normal => sys::GGML_SCHED_PRIO_NORMAL,
            Priority::Medium => sys::GGML_SCHED_PRIO_MEDIUM,
            Priority::High => sys::GGML_SCHED_PRIO_HIGH,
            Priority::Realtime => sys::GGML_SCHED_PRIO_REALTIME,
        };
        params
    }
}
