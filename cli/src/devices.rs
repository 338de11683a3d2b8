//! `devices`, and the flags that choose devices.

use anyhow::Result;
use ggml_torch::Backend;
use ggml_torch::device::{DeviceInfo, DeviceKind};

use crate::output;

/// List the devices that were found
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workers: WorkersArg,
}

pub fn run(args: Args) -> Result<()> {
    let remote = args.workers.connect()?;
    let mut devices: Vec<_> = remote.iter().map(Backend::info).collect();
    devices.extend(Backend::devices()?);
    let has_gpu = devices.iter().any(|device| device.kind.is_gpu());
    for device in devices {
        let DeviceInfo { name, kind, description, free_memory, total_memory, .. } = &device;
        let abilities = [
            (device.is_asynchronous, ", asynchronous"),
            (device.has_events, ", events"),
            (device.has_pinned_memory, ", pinned memory"),
            (device.maps_host_memory, ", maps host memory"),
        ];
        let abilities: String = abilities.iter().filter(|(has, _)| *has).map(|x| x.1).collect();
        let kernels = match kind {
            DeviceKind::Cpu => format!(", {} kernels", Backend::cpu(1)?.kernels()),
            _ => String::new(),
        };
        let (free, total) = (free_memory >> 20, total_memory >> 20);
        output::line(format_args!(
            "{name}: {description} ({kind}, {free} of {total} MiB free{abilities}{kernels})"
        ))?;
    }
    if has_gpu {
        output::note("Models run on the GPUs. `--device none` keeps them on the CPU.");
    }
    Ok(())
}

/// `--rpc`.
#[derive(clap::Args)]
pub struct WorkersArg {
    /// Workers to use, as started by `ggml-torch worker`
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    rpc: Vec<String>,
}

impl WorkersArg {
    pub fn connect(&self) -> Result<Vec<Backend>> {
        let each = self.rpc.iter().map(|address| Backend::connect(address.trim()));
        Ok(each.collect::<ggml_torch::Result<Vec<_>>>()?.concat())
    }
}

/// `--device`.
#[derive(clap::Args)]
pub struct DeviceArg {
    /// The devices to use, by the names that `devices` lists, or none for the CPU alone (also -dev) [default: all GPUs]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    device: Vec<String>,
}

impl DeviceArg {
    pub fn is_given(&self) -> bool {
        !self.device.is_empty()
    }

    /// The devices that were named, or else `remote` and the GPUs. The CPU is never among them.
    pub fn open(&self, remote: Vec<Backend>) -> Result<Vec<Backend>> {
        let find = |name: &str| match remote.iter().find(|x| x.name().eq_ignore_ascii_case(name)) {
            Some(device) => Ok(device.clone()),
            None => Backend::by_name(name),
        };
        if self.is_given() {
            let is_cpu = |name: &&str| ["none", "cpu"].contains(&&*name.to_lowercase());
            let names = self.device.iter().map(|name| name.trim()).filter(|name| !is_cpu(name));
            return Ok(names.map(find).collect::<ggml_torch::Result<_>>()?);
        }
        // An integrated GPU would only hold the others back.
        let local = Backend::devices()?;
        let best = local.first().map(|device| device.kind).filter(|kind| kind.is_gpu());
        let gpus = local.iter().filter(|device| Some(device.kind) == best);
        let gpus = gpus.map(|gpu| find(&gpu.name)).collect::<ggml_torch::Result<_>>()?;
        Ok([remote, gpus].concat())
    }

    pub fn names_the_cpu(&self) -> bool {
        self.device.iter().any(|name| name.eq_ignore_ascii_case(&DeviceKind::Cpu.to_string()))
    }
}
