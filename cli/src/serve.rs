//! `serve`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ggml_torch::Error;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{Embedder, EngineOptions, Sampler};
use ggml_torch_serve::Server;

use crate::args::{ModelArg, TokenizerArg, read_text};
use crate::embed::PoolingArgs;
use crate::output;
use crate::runtime::RuntimeArgs;
use crate::sampling::SamplingArgs;
use crate::template::TemplateArgs;

/// Serve a model through OpenAI's HTTP API
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port; 0 is any free one
    #[arg(long, default_value = "8080")]
    port: u16,

    /// Sequences that run at once, each of up to -c tokens (also -np) [default: 16]
    #[arg(long, value_name = "N")]
    parallel: Option<i64>,

    /// Requests that may run or wait; more get status 429 [default: 256]
    #[arg(long, value_name = "N")]
    max_requests: Option<NonZeroUsize>,

    /// Memory for the caches of finished requests; -1 is no limit (also -cram) [default: 1024]
    #[arg(long, value_name = "MIB")]
    cache_ram: Option<i64>,

    /// A key that clients must send; may be given several times
    #[arg(long, value_name = "KEY", value_delimiter = ',', allow_hyphen_values = true)]
    api_key: Vec<String>,

    /// A file with a key on each line, which other users cannot see as they can a flag
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,

    /// The model's name in the API [default: as it was named here]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,

    /// The most tokens of any answer; -1 is no limit
    #[arg(short = 'n', long, alias = "predict", value_name = "N", default_value = "-1")]
    n_predict: i64,

    #[command(flatten)]
    tokenizer: TokenizerArg,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    pooling: PoolingArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let keys = args.keys()?;
    let mut server = args.server(&args.runtime.open(&args.model.path()?)?)?;
    server = server.name(args.alias.clone().unwrap_or_else(|| args.model.name()));
    server = keys.iter().fold(server, Server::api_key);
    if let Some(count) = args.max_requests {
        server = server.max_requests(count.get());
    }
    let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
    let server =
        server.start((host, port)).with_context(|| format!("cannot serve at {host}:{port}"))?;
    if keys.is_empty() && !server.address().ip().is_loopback() {
        output::note("warning: anyone who reaches this machine can use the model: set --api-key");
    }
    output::note(format_args!("listening on http://{}", server.address()));
    Ok(server.wait()?)
}

impl Args {
    fn keys(&self) -> Result<Vec<String>> {
        let mut keys = self.api_key.clone();
        if let Some(path) = &self.api_key_file {
            let text = read_text(path)?;
            let lines = text.split(['\r', '\n']).map(str::trim);
            keys.extend(
                lines.filter(|key| !key.is_empty() && !key.starts_with('#')).map(String::from),
            );
            ensure!(keys.len() > self.api_key.len(), "{} holds no key", path.display());
        }
        Ok(keys)
    }

    fn server(&self, checkpoint: &Checkpoint) -> Result<Server> {
        let (tokenizer, variables) = self.template.apply(self.tokenizer.of(checkpoint)?)?;
        let model = match self.runtime.load(checkpoint) {
            // An encoder, or a decoder that was saved without its head.
            Err(why)
                if matches!(
                    why.downcast_ref(),
                    Some(Error::Unsupported(_) | Error::StateDict(_))
                ) =>
            {
                let embedder = self.runtime.embedder(checkpoint, &tokenizer)?;
                output::note(format_args!("serving only embeddings: {why}"));
                return Ok(Server::for_embeddings(self.pooling.apply(embedder)));
            }
            model => Arc::new(model?),
        };
        let embedder = Embedder::from_model(model.clone(), checkpoint, &tokenizer)?;
        let sampling =
            self.sampling.apply(Server::openai_sampling().checkpoint_defaults(checkpoint)?);
        // Otherwise every request would be blamed for it.
        Sampler::new(&sampling)?;

        let mut engine = EngineOptions::new().cache_dtype(self.runtime.cache_dtype());
        if let Some(capacity) = self.runtime.capacity() {
            engine = engine.capacity(capacity);
        }
        if let Some(count) = self.parallel.and_then(|count| count.try_into().ok()) {
            engine = engine.parallel(count);
        }
        if let Some(size) = self.cache_ram.map(|size| size.try_into().unwrap_or(usize::MAX)) {
            engine = engine.prefix_cache_bytes(size.saturating_mul(1 << 20));
        }
        let server = Server::new(model, &tokenizer).engine(engine).sampling(sampling);
        let server = server.max_tokens(self.n_predict.try_into().unwrap_or(usize::MAX));
        Ok(server.template_variables(&variables).embedder(self.pooling.apply(embedder)))
    }
}
