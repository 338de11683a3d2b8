//! The flags that say how a model runs.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::Result;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{LoadOptions, Model, Session};
use ggml_torch::{Backend, BackendScheduler, Context, DType};

use crate::lora::LoraArgs;
use crate::placement::PlacementArgs;

#[derive(clap::Args)]
#[command(next_help_heading = "Running")]
pub struct RuntimeArgs {
    /// Threads to compute with [default: one for each core]
    #[arg(short, long)]
    threads: Option<NonZeroUsize>,

    /// The most tokens to hold; 0 is the model's context length
    #[arg(short, long = "ctx-size", visible_alias = "context", value_name = "TOKENS")]
    context: Option<usize>,

    /// The type of the KV cache
    #[arg(long, value_enum, ignore_case = true, default_value = "f16")]
    cache_type: CacheType,

    /// Read the weights into memory instead of mapping the file
    #[arg(long)]
    no_mmap: bool,

    #[command(flatten)]
    placement: PlacementArgs,

    #[command(flatten)]
    lora: LoraArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CacheType {
    F16,
    F32,
}

impl RuntimeArgs {
    pub fn load(&self, checkpoint: &Checkpoint) -> Result<Model> {
        let cpu = self.threads.map(|threads| Backend::cpu(threads.get())).transpose()?;
        let context =
            Context::new(BackendScheduler::new(self.placement.devices()?.into_iter().chain(cpu))?);
        let options = LoadOptions::new().placement(self.placement.placement());
        let mut model = Model::from_checkpoint(&context, checkpoint, &options)?;
        self.lora.apply(&mut model)?;
        Ok(model)
    }

    pub fn open(&self, path: &Path) -> Result<Checkpoint> {
        Ok(Checkpoint::open(path)?.with_mmap(!self.no_mmap))
    }

    /// A session of the capacity that `-c` gives, or else `usual`, or else the model's.
    pub fn session<'a>(
        &self,
        model: &'a Model,
        usual: Option<usize>,
    ) -> Result<Session<&'a Model>> {
        let session = Session::new(model).with_cache_dtype(match self.cache_type {
            CacheType::F16 => DType::F16,
            CacheType::F32 => DType::F32,
        })?;
        Ok(match self.context.or(usual) {
            None | Some(0) => session,
            Some(capacity) => session.with_capacity(capacity),
        })
    }
}
