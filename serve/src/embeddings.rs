//! `/v1/embeddings`.

use std::num::NonZeroUsize;

use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ggml_torch::model::Embedder;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{ApiError, Result, at_most};
use crate::limits;
use crate::options::{Input, Inputs};
use crate::routes::{Admitted, Fields, Shared, json_response};
use crate::state::blocking;

/// After about this many tokens other requests get a turn, and a client that has left is noticed.
const TURN_TOKENS: usize = 2048;

#[derive(Deserialize)]
struct EmbeddingRequest {
    input: Inputs,
    truncate: Option<bool>,
}

#[derive(Deserialize)]
struct Output {
    encoding_format: Option<Encoding>,
    dimensions: Option<NonZeroUsize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub async fn answer(state: Shared, Admitted(place, body): Admitted) -> Result<Response> {
    let embedder = state.embedder.clone();
    let (mut inputs, output) = blocking(&place, move || {
        let fields = Fields::new(&body)?;
        let output: Output = fields.parse()?;
        Ok((tokenize(&embedder, fields.parse()?)?, output))
    })
    .await?;

    let (tokens, mut data) = (inputs.iter().map(Vec::len).sum::<usize>(), Vec::new());
    while !inputs.is_empty() {
        let mut total = 0;
        let is_within = |ids: &&Vec<u32>| {
            total += ids.len();
            total <= TURN_TOKENS
        };
        let count = inputs.iter().take_while(is_within).count().max(1);
        let (batch, embedder) = (Vec::from_iter(inputs.drain(..count)), state.embedder.clone());
        let turn = state.embedder_turn.clone().acquire_owned().await;
        let embed =
            move || (embedder.embed_tokens(&batch), turn).0.map_err(ApiError::blaming("input"));
        for vector in blocking(&place, embed).await? {
            let embedding = output.encode(vector)?;
            data.push(
                json!({ "object": "embedding", "index": data.len(), "embedding": embedding }),
            );
        }
    }
    let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
    let mut answer = json!({ "object": "list", "model": state.name, "usage": usage });
    answer["data"] = data.into();
    blocking(&place, move || Ok(json_response(&answer))).await
}

fn tokenize(embedder: &Embedder, request: EmbeddingRequest) -> Result<Vec<Vec<u32>>> {
    let (inputs, truncate) = (request.input.into_list(), request.truncate == Some(true));
    at_most("input", inputs.len(), limits::EMBEDDING_INPUTS, "inputs")?;
    let (mut all, mut total, limit) = (Vec::new(), 0, embedder.max_tokens());
    for (at, input) in inputs.into_iter().enumerate() {
        let mut ids = match input {
            Input::Text(text) if text.is_empty() => Vec::new(),
            Input::Text(text) => embedder.tokenize(&text, truncate)?,
            Input::Tokens(ids) => ids,
        };
        if ids.is_empty() {
            return Err(ApiError::invalid("input", format!("input {at} is empty")));
        }
        if ids.len() > limit && !truncate {
            let why = format!(
                "input {at} has {} tokens, and the model takes {limit}: shorten it, or send \
                 \"truncate\": true",
                ids.len()
            );
            return Err(ApiError::invalid("input", why).code("context_length_exceeded"));
        }
        ids.truncate(limit);
        total += ids.len();
        at_most("input", total, limits::EMBEDDING_TOKENS, "tokens")?;
        all.push(ids);
    }
    Ok(all)
}

impl Output {
    fn encode(&self, mut vector: Vec<f32>) -> Result<Value> {
        if let Some(count) = self.dimensions.map(usize::from).filter(|&count| count != vector.len())
        {
            at_most("dimensions", count, vector.len(), "dimensions")?;
            vector.truncate(count);
            let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
            vector.iter_mut().for_each(|x| *x /= length);
        }
        Ok(match self.encoding_format {
            None | Some(Encoding::Float) => vector.into(),
            Some(Encoding::Base64) => {
                STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes()))).into()
            }
        })
    }
}
