//! What all requests share.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use axum::http::StatusCode;
use ggml_torch::model::{Embedder, Engine, Sampling};
use ggml_torch::text::{Chat, Tokenizer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};
use crate::limits;
use crate::metrics::Metrics;

pub struct State {
    pub name: String,
    pub started: u64,
    pub generator: Option<Generator>,
    pub embedder: Embedder,
    /// Embeddings take turns, so that they leave threads for preparing other requests.
    pub embedder_turn: Arc<Semaphore>,
    pub api_keys: Vec<String>,
    pub metrics: Metrics,
    max_requests: usize,
    places: Arc<Semaphore>,
}

pub struct Generator {
    pub engine: Engine,
    pub tokenizer: Tokenizer,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub variables: Chat,
    /// The bytes of the longest token, once a long text has made them matter.
    pub longest_token: OnceLock<usize>,
}

impl Generator {
    /// Refuses a text of so many bytes that it cannot fit, before it takes seconds to tokenize.
    pub fn check_length(&self, param: &str, bytes: usize) -> Result<()> {
        let longest = || {
            let tokenizer = self.tokenizer.clone().show_control_tokens(true);
            let ids = (0..).take(self.engine.model().module().vocab_size());
            ids.map(|id| tokenizer.token_bytes(id).len()).fold(1, usize::max)
        };
        let capacity = self.engine.capacity();
        if bytes > limits::QUICK_TEXT_BYTES
            && bytes / self.longest_token.get_or_init(longest) > capacity
        {
            let why = format!("{bytes} bytes of text do not fit in a context of {capacity} tokens");
            return Err(ApiError::invalid(param, why).code("context_length_exceeded"));
        }
        Ok(())
    }
}

/// A request's place in the queue, which is free again once this is dropped.
pub type Place = Arc<OwnedSemaphorePermit>;

impl State {
    pub fn new(
        name: String,
        generator: Option<Generator>,
        embedder: Embedder,
        api_keys: Vec<String>,
        max_requests: usize,
    ) -> Self {
        let max_requests = max_requests.min(Semaphore::MAX_PERMITS);
        Self {
            name,
            started: unix_time(),
            generator,
            embedder,
            embedder_turn: Arc::new(Semaphore::new(1)),
            api_keys,
            metrics: Metrics::default(),
            max_requests,
            places: Arc::new(Semaphore::new(max_requests)),
        }
    }

    pub fn generator(&self) -> Result<&Generator> {
        self.generator.as_ref().ok_or_else(|| {
            ApiError::invalid("model", "this server gives only embeddings, at /v1/embeddings")
        })
    }

    pub fn admit(&self) -> Result<Place> {
        self.places.clone().try_acquire_owned().map(Arc::new).map_err(|_| {
            let why = format!("{} requests are running or waiting: try again", self.max_requests);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, why).code("queue_full")
        })
    }

    pub fn open_requests(&self) -> usize {
        self.max_requests - self.places.available_permits()
    }

    pub fn is_computing(&self) -> bool {
        let stats = self.generator.as_ref().map(|generator| generator.engine.stats());
        stats.is_some_and(|stats| stats.running + stats.waiting > 0)
            || self.embedder_turn.available_permits() == 0
    }
}

/// Does `work` off the thread that serves connections. It keeps the place even if the client
/// leaves, since it cannot be interrupted.
pub async fn blocking<T: Send + 'static>(
    place: &Place,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let place = place.clone();
    let task = tokio::task::spawn_blocking(move || (work(), place).0);
    task.await.map_err(|panic| {
        // An op that cannot be recorded for lack of memory has only a panic to say so.
        let message = panic.to_string();
        let status = match message.contains("out of memory on ") {
            true => StatusCode::SERVICE_UNAVAILABLE,
            false => StatusCode::INTERNAL_SERVER_ERROR,
        };
        ApiError::new(status, message)
    })?
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
