//! Devices, their memory and the scheduler: every call into ggml is made, and checked, here.

#![allow(unsafe_code)]

mod buffer;
mod bytes;
mod cancel;
mod cpu;
mod custom;
mod device;
mod graph;
mod ops;
pub(crate) mod quant;
mod runtime;
mod scheduler;
mod stopwatch;
mod storage;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use bytes::Bytes;
pub use cancel::CancelToken;
pub use cpu::{CpuOptions, Kernels};
pub(crate) use custom::Kernel;
pub use device::Backend;
pub(crate) use graph::{Graph, Handle};
pub(crate) use ops::{Arithmetic, Function};
pub use scheduler::BackendScheduler;
pub(crate) use stopwatch::Timings;
pub(crate) use storage::{HostData, Storage};
pub(crate) use workers::Workers;

/// Locks a mutex whose data stays consistent when its holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
