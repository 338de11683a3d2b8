//! Serves any [`Model`] through OpenAI's HTTP API, to many clients at once.
//!
//! ```no_run
//! # use ggml_torch::{Context, model::Model, text::Tokenizer};
//! use ggml_torch_serve::Server;
//!
//! let model = Model::open(&Context::cpu()?, "model.gguf")?;
//! let tokenizer = Tokenizer::open("model.gguf")?;
//! Server::new(model, &tokenizer).start("127.0.0.1:8080")?.wait()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! It has `/v1/chat/completions`, `/v1/completions`, `/v1/embeddings`, `/v1/models`, `/health` and
//! `/metrics`. The server brings its own threads, so the caller needs no async runtime.

mod chat;
mod choices;
mod completions;
mod embeddings;
mod error;
mod limits;
mod listener;
mod messages;
mod metrics;
mod options;
mod routes;
mod state;

use std::net::ToSocketAddrs;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use ggml_torch::model::{Embedder, Engine, EngineOptions, Model, Sampling};
use ggml_torch::text::{Chat, Tokenizer};
pub use listener::RunningServer;
use state::{Generator, State};

/// A server's settings. [`start`](Self::start) runs it.
#[must_use]
pub struct Server {
    model: Option<(Arc<Model>, Tokenizer)>,
    embedder: Embedder,
    name: String,
    engine: EngineOptions,
    sampling: Sampling,
    max_tokens: Option<usize>,
    variables: Chat,
    api_keys: Vec<String>,
    max_requests: usize,
}

impl Server {
    /// Serves a language model. Chats need the tokenizer to have a chat template.
    pub fn new(model: impl Into<Arc<Model>>, tokenizer: &Tokenizer) -> Self {
        let model = model.into();
        let server = Self::for_embeddings(Embedder::new(model.clone(), tokenizer));
        Self { model: Some((model, tokenizer.clone())), ..server }
    }

    /// Serves embeddings alone, as of BERT.
    pub fn for_embeddings(embedder: Embedder) -> Self {
        Self {
            model: None,
            embedder,
            name: "model".into(),
            engine: EngineOptions::new(),
            sampling: Self::openai_sampling(),
            max_tokens: None,
            variables: Chat::new(),
            api_keys: Vec::new(),
            max_requests: limits::REQUESTS,
        }
    }

    /// OpenAI's defaults, and so the server's: temperature 1, with every token kept.
    pub fn openai_sampling() -> Sampling {
        Sampling::random().temperature(1.0).top_k(0).top_p(1.0).min_p(0.0)
    }

    /// The model's id in `/v1/models` and in answers. A request may name any model.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How many sequences run at once, how long each may be, and what cache they have.
    pub fn engine(self, engine: EngineOptions) -> Self {
        Self { engine, ..self }
    }

    /// The sampling that a request's fields change.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// The most tokens that an answer has, whatever its request asks for.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// Gives every chat the template variables of this one, such as `enable_thinking`.
    pub fn template_variables(self, variables: &Chat) -> Self {
        Self { variables: variables.clone(), ..self }
    }

    /// Answers `/v1/embeddings` with this, and not with the language model's last token.
    pub fn embedder(self, embedder: Embedder) -> Self {
        Self { embedder, ..self }
    }

    /// Adds a key. Once there is one, every path but `/health` needs `Authorization: Bearer KEY`.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.api_keys.push(key.into());
        self
    }

    /// The most requests that run or wait, 256 by default. Others get status 429 at once.
    pub fn max_requests(self, count: usize) -> Self {
        Self { max_requests: count, ..self }
    }

    /// Listens at `address`, such as `"127.0.0.1:8080"`. Port 0 is any free one.
    pub fn start(self, address: impl ToSocketAddrs) -> io::Result<RunningServer> {
        if self.api_keys.iter().any(|key| key.is_empty() || key.trim() != key) {
            let why = "an API key cannot be empty, or have white space around it";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        let socket = std::net::TcpListener::bind(address)?;
        let (mut embedder, mut generator) = (self.embedder, None);
        if let Some((model, tokenizer)) = self.model {
            let engine = Engine::new(model, &self.engine).map_err(io::Error::other)?;
            if embedder.model().is_some_and(|model| Arc::ptr_eq(model, engine.model())) {
                let count = embedder.max_tokens().min(engine.capacity());
                embedder = embedder.with_max_tokens(count);
            }
            let Self { sampling, max_tokens, variables, .. } = self;
            generator = Some(Generator {
                engine,
                tokenizer,
                sampling,
                max_tokens,
                variables,
                longest_token: OnceLock::new(),
            });
        }
        let state = State::new(self.name, generator, embedder, self.api_keys, self.max_requests);
        RunningServer::new(socket, Arc::new(state))
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("name", &self.name).finish_non_exhaustive()
    }
}
