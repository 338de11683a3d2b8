//! The flags that say where a model runs.

use anyhow::Result;
use ggml_torch::Backend;
use ggml_torch::model::Placement;

use crate::devices::{DeviceArg, WorkersArg};
use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub struct PlacementArgs {
    /// Layers to put on devices: a number, all, or auto for as many as fit (also -ngl)
    #[arg(long, visible_alias = "n-gpu-layers", value_name = "N", default_value = "auto")]
    #[arg(value_parser = layers, allow_negative_numbers = true)]
    gpu_layers: Layers,

    /// Each device's share of those layers, such as 3,1 (also -ts) [default: by free memory]
    #[arg(long, value_name = "SHARE,...", value_delimiter = ',')]
    tensor_split: Vec<f32>,

    #[command(flatten)]
    device: DeviceArg,

    #[command(flatten)]
    workers: WorkersArg,
}

/// `None` is as many as fit.
#[derive(Clone, Copy)]
struct Layers(Option<usize>);

fn layers(text: &str) -> Result<Layers, &'static str> {
    match text {
        "auto" | "-1" => Ok(Layers(None)),
        "all" => Ok(Layers(Some(usize::MAX))),
        _ => text.parse().map(|count| Layers(Some(count))).or(Err("give a number, all or auto")),
    }
}

impl PlacementArgs {
    /// The devices beside the CPU.
    pub fn devices(&self) -> Result<Vec<Backend>> {
        let devices = self.device.open(self.workers.connect()?)?;
        if let (Layers(Some(1..)), true) = (self.gpu_layers, devices.is_empty())
            && !self.device.is_given()
            && let Err(missing) = Backend::gpu(0)
        {
            output::note(format_args!("warning: every layer stays on the CPU, as {missing}"));
        }
        Ok(devices)
    }

    pub fn placement(&self) -> Placement {
        let placement = self.gpu_layers.0.into_iter().fold(Placement::new(), Placement::gpu_layers);
        match &self.tensor_split[..] {
            [] => placement,
            shares => placement.tensor_split(shares),
        }
    }
}
