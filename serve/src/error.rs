//! Errors, in the form that OpenAI gives them.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use ggml_torch::Error;
use serde_json::{Value, json};

use crate::routes::json_response;

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// The request's field `param` is at fault.
    pub fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// For `map_err`: blames `param` for the library's error, if that is the client's fault.
    pub fn blaming(param: &'static str) -> impl Fn(Error) -> Self {
        move |error| {
            let error = Self::from(error);
            Self { param: (error.status == StatusCode::BAD_REQUEST).then(|| param.into()), ..error }
        }
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// The body of the answer. An error of the server's own is logged too.
    pub fn report(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        if self.status.is_server_error() {
            log::warn!("a request failed: {}", self.message);
        }
        let Self { message, param, code, .. } = self;
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::ContextFull { .. } => (StatusCode::BAD_REQUEST, Some("context_length_exceeded")),
            Error::InvalidArgument(_) | Error::UnknownToken { .. } | Error::ChatTemplate(_) => {
                (StatusCode::BAD_REQUEST, None)
            }
            Error::QueueFull { .. } => (StatusCode::TOO_MANY_REQUESTS, Some("queue_full")),
            Error::OutOfMemory { .. } => (StatusCode::SERVICE_UNAVAILABLE, None),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        Self { code, ..Self::new(status, error.to_string()) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(&self.report())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// Refuses more than `limit` of something in the field `param`.
pub fn at_most(param: &str, count: usize, limit: usize, noun: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(ApiError::invalid(param, format!("{param}: {count} {noun} are past the limit of {limit}")))
}
