//! Devices, their memory and the scheduler: every call into ggml is made, and checked, here.

#![allow(unsafe_code)]

mod arena;
mod buffer;
mod bytes;
mod cancel;
mod cpu;
mod custom;
mod device;
mod discovery;
mod graph;
mod graph_cache;
mod graph_info;
mod heap;
mod kernel_sets;
mod memory;
mod ops;
mod plugins;
pub(crate) mod quant;
mod remote;
mod repack;
mod runtime;
mod scheduler;
mod stopwatch;
mod storage;
mod threading;
mod watchdog;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use arena::{BackendBuffer, BufferUsage};
pub(crate) use bytes::Bytes;
pub use cancel::CancelToken;
pub use cpu::CpuOptions;
pub(crate) use custom::Kernel;
pub use device::Backend;
pub use discovery::{DeviceInfo, DeviceKind};
pub(crate) use graph::{Graph, Handle};
pub(crate) use graph_cache::GraphId;
pub use graph_info::{GraphInfo, Split};
pub use kernel_sets::Kernels;
pub(crate) use memory::ResultPool;
pub(crate) use ops::{Arithmetic, Function};
pub(crate) use repack::Repacking;
pub(crate) use scheduler::Scheduler;
pub(crate) use stopwatch::Timings;
pub(crate) use storage::{HostData, Storage};
pub use threading::{Numa, Priority};

/// Locks a mutex whose data stays consistent when its holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
