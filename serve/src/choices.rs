//! Runs a request's choices on the engine, and answers with them whole or as a stream of events.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use ggml_torch::model::{GenerateOptions, Request, Step, StopReason};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};

use crate::error::Result;
use crate::options::Options;
use crate::routes::json_response;
use crate::state::{Place, State, unix_time};

/// How an endpoint spells one of its choices.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole answer, and of a chunk.
    const OBJECTS: [&str; 2];

    fn push(&mut self, step: &Step);

    /// Ends the choice, and gives its `finish_reason`.
    fn end(&mut self, is_cut_short: bool) -> &'static str;

    /// The fields of a chunk with what is new since the last, if anything is.
    fn take_delta(&mut self) -> Option<Value>;

    /// The fields of a chunk with nothing new.
    fn empty_delta(&self) -> Value;

    /// The fields of the whole choice, if no chunk was taken.
    fn take_whole(&mut self) -> Value;
}

/// A request that the engine is working on. Dropping it cancels the work.
pub struct Choices<C> {
    /// Before `state`, whose engine would wait for them.
    running: Vec<Running<C>>,
    state: Arc<State>,
    _place: Place,
    id: String,
    created: u64,
    streams: bool,
    streams_usage: bool,
    /// When the first choice was submitted, until the first token.
    submitted: Option<Instant>,
    usage: Usage,
}

struct Running<C> {
    index: usize,
    request: Request,
    /// A prompt's tokens count once, however many choices it has.
    counts_prompt: bool,
    choice: C,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
}

impl<C: Choice> Choices<C> {
    pub fn new(state: Arc<State>, place: Place, options: &Options) -> Self {
        Self {
            running: Vec::new(),
            state,
            _place: place,
            id: format!("{}-{}", C::ID_PREFIX, random_id(24)),
            created: unix_time(),
            streams: options.streams(),
            streams_usage: options.streams_usage(),
            submitted: None,
            usage: Usage::default(),
        }
    }

    /// Submits `prompt` once for each choice. `param` is the field that it came from.
    pub fn submit(
        &mut self,
        param: &'static str,
        prompt: &[u32],
        choices: impl IntoIterator<Item = (GenerateOptions, C)>,
    ) -> Result<()> {
        self.submitted.get_or_insert_with(Instant::now);
        self.usage.prompt += prompt.len();
        for (nth, (options, choice)) in choices.into_iter().enumerate() {
            let request = self.state.generator()?.engine.submit(prompt, &options);
            let request = request.map_err(crate::error::ApiError::blaming(param))?;
            let index = self.running.len();
            self.running.push(Running { index, request, counts_prompt: nth == 0, choice });
        }
        Ok(())
    }

    pub async fn respond(mut self) -> Result<Response> {
        if self.streams {
            return Ok(self.into_events());
        }
        let mut whole = vec![Value::Null; self.running.len()];
        while !self.running.is_empty() {
            if let Progress::Ended(index, mut choice, reason) = self.advance().await? {
                whole[index] = indexed(choice.take_whole(), index, Some(reason));
            }
        }
        let mut answer = self.envelope(whole);
        answer["usage"] = self.usage.to_json();
        Ok(json_response(&answer))
    }

    fn into_events(self) -> Response {
        let events = stream::unfold(Some(self), async |choices| {
            let mut choices = choices?;
            Some(match choices.next_events().await {
                Ok(events) if choices.running.is_empty() => (events + "data: [DONE]\n\n", None),
                Ok(events) => (events, Some(choices)),
                Err(error) => (event(&error.report()), None),
            })
        });
        let headers =
            [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        (headers, Body::from_stream(events.map(Ok::<_, Infallible>))).into_response()
    }

    /// At least one event.
    async fn next_events(&mut self) -> Result<String> {
        let mut deltas = Vec::new();
        while deltas.is_empty() {
            match self.advance().await? {
                Progress::Stepped => {
                    let Some(Running { index, choice, .. }) = self.running.last_mut() else {
                        break;
                    };
                    deltas.extend(choice.take_delta().map(|delta| indexed(delta, *index, None)));
                }
                Progress::Ended(index, mut choice, reason) => {
                    deltas.extend(choice.take_delta().map(|delta| indexed(delta, index, None)));
                    deltas.push(indexed(choice.empty_delta(), index, Some(reason)));
                }
            }
        }
        let mut chunks = Vec::from_iter(deltas.into_iter().map(|delta| self.envelope(vec![delta])));
        if self.streams_usage {
            chunks.iter_mut().for_each(|chunk| chunk["usage"] = Value::Null);
            if self.running.is_empty() {
                let mut last = self.envelope(Vec::new());
                last["usage"] = self.usage.to_json();
                chunks.push(last);
            }
        }
        Ok(chunks.iter().map(event).collect())
    }

    /// Waits for any choice to move on. There must be one that runs.
    async fn advance(&mut self) -> Result<Progress<C>> {
        let (at, step) = poll_fn(|context| {
            for (at, each) in self.running.iter_mut().enumerate() {
                if let Poll::Ready(step) = each.request.poll_next(context) {
                    return Poll::Ready((at, step));
                }
            }
            Poll::Pending
        })
        .await;
        let mut running = self.running.remove(at);
        if let Some(step) = step.transpose()? {
            if let Some(start) = self.submitted.take() {
                self.state.metrics.time_first_token(start.elapsed());
            }
            self.usage.completion += 1;
            running.choice.push(&step);
            self.running.push(running);
            return Ok(Progress::Stepped);
        }
        let Running { index, request, counts_prompt, mut choice } = running;
        let completion = request.finish()?;
        self.usage.cached += if counts_prompt { completion.reused_tokens } else { 0 };
        let reason =
            choice.end(matches!(completion.stop, StopReason::MaxTokens | StopReason::ContextFull));
        Ok(Progress::Ended(index, choice, reason))
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        json!({
            "id": self.id, "object": C::OBJECTS[usize::from(self.streams)], "created": self.created,
            "model": self.state.name, "choices": choices,
        })
    }
}

enum Progress<C> {
    /// A choice has another token. It is now the last that runs, so that the others get their turn.
    Stepped,
    /// The choice with this index has ended, for this reason.
    Ended(usize, C, &'static str),
}

impl Usage {
    fn to_json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt, "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": { "cached_tokens": self.cached },
        })
    }
}

fn indexed(mut fields: Value, index: usize, finish_reason: Option<&str>) -> Value {
    fields["index"] = index.into();
    fields["finish_reason"] = finish_reason.into();
    fields
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

pub fn random_id(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

/// JSON has no infinity, so OpenAI gives this for a token that is all but impossible.
pub fn finite(log_prob: f32) -> f32 {
    log_prob.max(-9999.0)
}
