//! Listing this machine's devices, and choosing one.

use std::fmt;

use ggml_torch_sys as sys;

use super::runtime::{registry, text};
use super::{Backend, CpuOptions};
use crate::{Error, Result};

/// What sort of device a [`Backend`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// This machine's processor.
    Cpu,
    /// A GPU with memory of its own.
    Gpu,
    /// A GPU that shares the processor's memory.
    IntegratedGpu,
    /// A helper to the processor, such as a BLAS library.
    Accelerator,
    /// A device of a worker. See [`Backend::connect`].
    Remote,
}

impl DeviceKind {
    /// # Safety
    /// `device` comes from ggml.
    pub(super) unsafe fn of(device: sys::ggml_backend_dev_t) -> Self {
        // SAFETY: the caller's promise.
        let (family, kind) = unsafe {
            let family = sys::ggml_backend_reg_name(sys::ggml_backend_dev_backend_reg(device));
            (text(family), sys::ggml_backend_dev_type(device))
        };
        match kind {
            _ if family == "RPC" => Self::Remote,
            sys::GGML_BACKEND_DEVICE_TYPE_CPU => Self::Cpu,
            sys::GGML_BACKEND_DEVICE_TYPE_GPU => Self::Gpu,
            sys::GGML_BACKEND_DEVICE_TYPE_IGPU => Self::IntegratedGpu,
            _ => Self::Accelerator,
        }
    }

    /// Whether it is a GPU of this machine, integrated or not.
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu | Self::IntegratedGpu)
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "CPU",
            Self::Gpu => "GPU",
            Self::IntegratedGpu => "integrated GPU",
            Self::Accelerator => "accelerator",
            Self::Remote => "remote",
        })
    }
}

/// What a device says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that [`Backend::by_name`] takes.
    pub name: String,
    /// The make and model, or the address of a worker.
    pub description: String,
    /// What sort of device it is.
    pub kind: DeviceKind,
    /// In bytes. A CPU reports all of its memory as free.
    pub free_memory: usize,
    /// In bytes.
    pub total_memory: usize,
    /// Whether it works while the host goes on.
    pub is_asynchronous: bool,
    /// Whether it can signal events.
    pub has_events: bool,
    /// Whether it offers pinned host memory for transfers.
    pub has_pinned_memory: bool,
    /// Whether it can compute on host memory where that lies.
    pub maps_host_memory: bool,
}

impl DeviceInfo {
    /// # Safety
    /// `device` comes from ggml.
    pub(super) unsafe fn of(device: sys::ggml_backend_dev_t) -> Self {
        // SAFETY: the caller's promise. The struct is plain data, and its strings are C strings.
        unsafe {
            let mut props: sys::ggml_backend_dev_props = std::mem::zeroed();
            sys::ggml_backend_dev_get_props(device, &mut props);
            Self {
                name: text(props.name),
                description: text(props.description).trim().to_owned(),
                kind: DeviceKind::of(device),
                free_memory: props.memory_free,
                total_memory: props.memory_total,
                is_asynchronous: props.caps.async_,
                has_events: props.caps.events,
                has_pinned_memory: props.caps.host_buffer,
                maps_host_memory: props.caps.buffer_from_host_ptr,
            }
        }
    }
}

/// A device of the registry, known without waking it.
struct Listed {
    raw: sys::ggml_backend_dev_t,
    name: String,
    kind: DeviceKind,
}

/// Calls `then` with the devices while the registry is locked. GPUs with their own memory are first.
fn with_devices<T>(then: impl FnOnce(&[Listed]) -> Result<T>) -> Result<T> {
    let _registry = registry()?;
    // SAFETY: the registry is locked, and never frees a device.
    let mut devices: Vec<_> = unsafe {
        let listed = |raw| {
            let name = text(sys::ggml_backend_dev_name(raw));
            Listed { raw, name, kind: DeviceKind::of(raw) }
        };
        (0..sys::ggml_backend_dev_count()).map(|at| listed(sys::ggml_backend_dev_get(at))).collect()
    };
    devices.sort_by_key(|device| (device.kind != DeviceKind::Gpu, !device.kind.is_gpu()));
    then(&devices)
}

impl Backend {
    /// The devices of this machine, GPUs first.
    pub fn devices() -> Result<Vec<DeviceInfo>> {
        // SAFETY: the registry gave the devices.
        with_devices(|all| Ok(all.iter().map(|each| unsafe { DeviceInfo::of(each.raw) }).collect()))
    }

    /// The GPU at `index` of [`devices`](Self::devices).
    pub fn gpu(index: usize) -> Result<Self> {
        Self::choose(&format!("GPU {index}"), |all| {
            all.get(index).filter(|each| each.kind.is_gpu())
        })
    }

    /// The first device of a kind.
    pub fn by_type(kind: DeviceKind) -> Result<Self> {
        Self::choose(&format!("{kind} device"), |all| all.iter().find(|each| each.kind == kind))
    }

    /// The device with this name, in any case, such as `CUDA0` or `Vulkan1`.
    pub fn by_name(name: &str) -> Result<Self> {
        Self::choose(&format!("device named {name:?}"), |all| {
            all.iter().find(|each| each.name.eq_ignore_ascii_case(name))
        })
    }

    /// The first GPU, or the CPU if there is none.
    pub fn best() -> Result<Self> {
        match with_devices(|all| Ok(all.iter().any(|each| each.kind.is_gpu())))? {
            true => Self::gpu(0),
            false => Self::cpu(0),
        }
    }

    fn choose(wanted: &str, pick: impl FnOnce(&[Listed]) -> Option<&Listed>) -> Result<Self> {
        with_devices(|all| match pick(all) {
            // SAFETY: the registry gave the device, and is locked.
            Some(device) => unsafe { Self::open(device.raw, &CpuOptions::new()) },
            None => {
                let names: Vec<_> = all.iter().map(|each| each.name.as_str()).collect();
                Err(Error::Backend(format!(
                    "there is no {wanted}, only {}. A GPU needs its driver, and either a build \
                     with the Cargo feature cuda, metal, vulkan or rocm, or a plugin named in \
                     GGML_BACKEND_PATH",
                    names.join(", ")
                )))
            }
        })
    }
}
