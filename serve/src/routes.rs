//! Paths, keys and request bodies.

use std::sync::Arc;

use axum::Router;
use axum::body::{Bytes, HttpBody};
use axum::extract::{self, DefaultBodyLimit, FromRequest, MatchedPath, Path, Request};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Result};
use crate::state::{Place, State};
use crate::{chat, completions, embeddings, limits};

pub type Shared = extract::State<Arc<State>>;

pub fn router(state: Arc<State>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(chat::answer))
        .route("/v1/completions", post(completions::answer))
        .route("/v1/embeddings", post(embeddings::answer))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        .route("/metrics", get(metrics))
        .route("/health", get(async || json_response(&json!({ "status": "ok" }))))
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is nothing at {}", uri.path()))
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method")
        })
        .layer(DefaultBodyLimit::max(limits::BODY_BYTES))
        .layer(middleware::from_fn_with_state(state.clone(), authorize_and_count))
        .with_state(state)
}

async fn authorize_and_count(state: Shared, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str);
    let route = route.to_owned();
    let response = if route == "/health" || has_a_key(request.headers(), &state.api_keys) {
        next.run(request).await
    } else {
        let why = "send the server's API key, as in 'Authorization: Bearer KEY'";
        ApiError::new(StatusCode::UNAUTHORIZED, why).code("invalid_api_key").into_response()
    };
    state.metrics.count_response(route, response.status().as_u16());
    response
}

fn has_a_key(headers: &HeaderMap, keys: &[String]) -> bool {
    let value = headers.get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    let (scheme, given) = value.split_at_checked(7).unwrap_or_default();
    let is_given = |key: &String| key.as_bytes().ct_eq(given.trim_ascii()).into();
    keys.is_empty() || scheme.eq_ignore_ascii_case(b"bearer ") && keys.iter().any(is_given)
}

async fn models(state: Shared) -> Response {
    json_response(&json!({ "object": "list", "data": [describe(&state)] }))
}

async fn model(state: Shared, Path(id): Path<String>) -> Result<Response> {
    if id != state.name {
        let why = format!("the only model is {:?}", state.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, why).code("model_not_found"));
    }
    Ok(json_response(&describe(&state)))
}

fn describe(state: &State) -> Value {
    let capacity = state.generator.as_ref().map(|generator| generator.engine.capacity());
    json!({
        "id": state.name, "object": "model", "created": state.started, "owned_by": "ggml-torch",
        "max_model_len": capacity.unwrap_or(state.embedder.max_tokens()),
    })
}

async fn metrics(state: Shared) -> Response {
    let kind = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (kind, state.metrics.render(&state)).into_response()
}

pub fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

/// The body of a request that has a place in the queue.
pub struct Admitted(pub Place, pub Bytes);

impl FromRequest<Arc<State>> for Admitted {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &Arc<State>) -> Result<Self> {
        let too_large = || {
            let why = format!("the body is past the limit of {} MiB", limits::BODY_BYTES >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, why)
        };
        if request.body().size_hint().lower() > limits::BODY_BYTES as u64 {
            return Err(too_large());
        }
        let place = state.admit()?;
        match tokio::time::timeout(limits::READ_TIME, Bytes::from_request(request, state)).await {
            Ok(Ok(body)) => Ok(Self(place, body)),
            Ok(Err(error)) if error.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
            Ok(Err(error)) => Err(ApiError::new(error.status(), error.body_text())),
            Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly")),
        }
    }
}

/// A request's JSON object, from which several structs can each take their fields.
pub struct Fields(Value);

impl Fields {
    pub fn new(body: &[u8]) -> Result<Self> {
        let refuse = |why| ApiError::new(StatusCode::BAD_REQUEST, why);
        match serde_json::from_slice(body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body)) {
            Ok(object @ Value::Object(_)) => Ok(Self(object)),
            Ok(_) => Err(refuse("the body is not a JSON object".into())),
            Err(error) => Err(refuse(format!("the body is not JSON in UTF-8: {error}"))),
        }
    }

    /// An error names the field.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| match error.path().iter().len() {
            0 => ApiError::new(StatusCode::BAD_REQUEST, error.inner().to_string()),
            _ => ApiError::invalid(error.path().to_string(), error.to_string()),
        })
    }

    /// Refuses the first of these fields that is given and not empty.
    pub fn refuse(&self, names: &[&str]) -> Result<()> {
        match names.iter().find(|&&name| !self.0[name].is_null() && self.0[name] != "") {
            Some(&name) => Err(ApiError::invalid(name, format!("{name} is not supported"))),
            None => Ok(()),
        }
    }
}
