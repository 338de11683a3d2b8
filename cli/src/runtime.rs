//! The flags that say how a model runs.

use std::path::Path;

use anyhow::Result;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{Embedder, LoadOptions, Model, Session};
use ggml_torch::text::Tokenizer;
use ggml_torch::{Backend, BackendScheduler, Context, DType};

use crate::args::Threads;
use crate::lora::LoraArgs;
use crate::placement::PlacementArgs;

#[derive(clap::Args)]
#[command(next_help_heading = "Running")]
pub struct RuntimeArgs {
    /// Threads to compute with [default: one for each core]
    #[arg(short, long, allow_negative_numbers = true)]
    threads: Option<Threads>,

    /// The most tokens to hold; 0 is the model's context length
    #[arg(short, long = "ctx-size", visible_alias = "context", value_name = "TOKENS")]
    context: Option<usize>,

    /// The type of the KV cache
    #[arg(long, value_enum, ignore_case = true, default_value = "f16")]
    cache_type: CacheType,

    /// The same, by llama.cpp's name for the keys' type (also -ctk)
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_name = "TYPE",
        conflicts_with = "cache_type"
    )]
    cache_type_k: Option<CacheType>,

    /// And for the values' (also -ctv). If the two differ, both get the more precise
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_name = "TYPE",
        conflicts_with = "cache_type"
    )]
    cache_type_v: Option<CacheType>,

    /// Read the weights into memory instead of mapping the file
    #[arg(long)]
    no_mmap: bool,

    #[command(flatten)]
    placement: PlacementArgs,

    #[command(flatten)]
    lora: LoraArgs,
}

/// In the order of their precision.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum CacheType {
    #[value(name = "q8_0")]
    Q8_0,
    F16,
    F32,
}

impl RuntimeArgs {
    pub fn load(&self, checkpoint: &Checkpoint) -> Result<Model> {
        let mut model =
            Model::from_checkpoint(&self.new_context()?, checkpoint, &self.load_options())?;
        self.lora.apply(&mut model)?;
        Ok(model)
    }

    pub fn embedder(&self, checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Result<Embedder> {
        let embedder = if self.lora.is_given() {
            Embedder::from_model(self.load(checkpoint)?, checkpoint, tokenizer)?
        } else {
            let (context, options) = (self.new_context()?, self.load_options());
            Embedder::from_checkpoint(&context, checkpoint, tokenizer, &options)?
        };
        Ok(self.capacity().into_iter().fold(embedder, Embedder::with_max_tokens))
    }

    /// A second model, in the context of the first and without its adapters.
    pub fn load_beside(&self, model: &Model, checkpoint: &Checkpoint) -> Result<Model> {
        Ok(Model::from_checkpoint(model.context(), checkpoint, &self.load_options())?)
    }

    fn new_context(&self) -> Result<Context> {
        let cpu = self.threads.and_then(|threads| threads.0).map(Backend::cpu).transpose()?;
        let scheduler = BackendScheduler::new(self.placement.devices()?.into_iter().chain(cpu))?;
        Ok(Context::new(scheduler))
    }

    fn load_options(&self) -> LoadOptions {
        LoadOptions::new().placement(self.placement.placement())
    }

    pub fn open(&self, path: &Path) -> Result<Checkpoint> {
        Ok(Checkpoint::open(path)?.with_mmap(!self.no_mmap))
    }

    /// What `-c` gives, unless that is the model's own.
    pub fn capacity(&self) -> Option<usize> {
        self.context.filter(|&tokens| tokens > 0)
    }

    /// Keys and values have one type: the more precise, if two are given.
    pub fn cache_dtype(&self) -> DType {
        match self.cache_type_k.max(self.cache_type_v).unwrap_or(self.cache_type) {
            CacheType::Q8_0 => DType::Q8_0,
            CacheType::F16 => DType::F16,
            CacheType::F32 => DType::F32,
        }
    }

    /// A session of the capacity that `-c` gives, or else `usual`, or else the model's.
    pub fn session<'a>(
        &self,
        model: &'a Model,
        usual: Option<usize>,
    ) -> Result<Session<&'a Model>> {
        let session = Session::new(model).with_cache_dtype(self.cache_dtype())?;
        Ok(match self.context.or(usual) {
            None | Some(0) => session,
            Some(capacity) => session.with_capacity(capacity),
        })
    }
}
