//! `/v1/completions`.

use std::mem::take;
use std::sync::Arc;

use axum::response::Response;
use ggml_torch::model::{Grammar, LogProbs, Step, StopReason};
use ggml_torch::text::Tokenizer;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::choices::{Choice, Choices, finite};
use crate::error::{ApiError, Result, at_most};
use crate::limits;
use crate::options::{Input, Inputs, Options};
use crate::routes::{Admitted, Fields, Shared};
use crate::state::{Place, State, blocking};

/// OpenAI's default for `max_tokens` at this path.
const USUAL_LENGTH: usize = 16;

#[derive(Deserialize)]
struct CompletionRequest {
    prompt: Inputs,
    logprobs: Option<usize>,
    echo: Option<bool>,
    best_of: Option<usize>,
}

pub async fn answer(state: Shared, Admitted(place, body): Admitted) -> Result<Response> {
    blocking(&place.clone(), move || submit(&state, place, &body)).await?.respond().await
}

fn submit(state: &Arc<State>, place: Place, body: &[u8]) -> Result<Choices<TextChoice>> {
    let (generator, fields) = (state.generator()?, Fields::new(body)?);
    fields.refuse(&["suffix"])?;
    let (CompletionRequest { prompt, logprobs, echo, best_of }, options): (_, Options) =
        (fields.parse()?, fields.parse()?);
    let (prompts, echo, tokenizer) = (prompt.into_list(), echo == Some(true), &generator.tokenizer);
    let count = options.choices(prompts.len())?;
    at_most("logprobs", logprobs.unwrap_or(0), limits::TOP_LOGPROBS, "tokens")?;
    if best_of.is_some_and(|best_of| best_of > count) {
        return Err(ApiError::invalid("best_of", "a best_of above n is not supported"));
    }
    if echo && logprobs.is_some() {
        return Err(ApiError::invalid(
            "echo",
            "the log-probabilities of a prompt are not supported",
        ));
    }

    let grammar = options.schema().map(|schema| Grammar::json_schema(tokenizer, &schema));
    let grammar = grammar.transpose().map_err(ApiError::blaming("response_format"))?;
    let mut each = options.each(count, generator, tokenizer, grammar, USUAL_LENGTH)?;
    if let Some(likeliest) = logprobs {
        each = each.into_iter().map(|options| options.log_probs(likeliest)).collect();
    }
    let mut choices = Choices::new(state.clone(), place, &options);
    for prompt in prompts {
        let (tokens, text) = match prompt {
            Input::Text(text) => {
                generator.check_length("prompt", text.len())?;
                (tokenizer.encode(&text, true)?, text)
            }
            Input::Tokens(tokens) => (tokens.clone(), tokenizer.decode(&tokens)?),
        };
        let choice = || TextChoice {
            tokenizer: tokenizer.clone(),
            text: if echo { text.clone() } else { String::new() },
            log_probs: logprobs.map(|_| Vec::new()),
            offset: text.chars().count(),
        };
        choices.submit(
            "prompt",
            &tokens,
            each.iter().map(|options| (options.clone(), choice())),
        )?;
    }
    Ok(choices)
}

struct TextChoice {
    tokenizer: Tokenizer,
    /// These two hold what has not been sent. Each token has its offset.
    text: String,
    log_probs: Option<Vec<(u32, usize, LogProbs)>>,
    /// The characters of the prompt and of the tokens so far.
    offset: usize,
}

impl TextChoice {
    fn take_log_probs(&mut self) -> Value {
        let Some(steps) = self.log_probs.as_mut().map(take) else { return Value::Null };
        let likeliest = steps.iter().map(|(token, _, LogProbs { chosen, likeliest, .. })| {
            let mut by_text = Map::new();
            for &(token, log_prob) in likeliest.iter().chain([&(*token, *chosen)]) {
                by_text.entry(self.spell(token)).or_insert(finite(log_prob).into());
            }
            by_text
        });
        json!({
            "tokens": Value::from_iter(steps.iter().map(|(token, ..)| self.spell(*token))),
            "token_logprobs": Value::from_iter(steps.iter().map(|(.., each)| finite(each.chosen))),
            "top_logprobs": Value::from_iter(likeliest),
            "text_offset": Value::from_iter(steps.iter().map(|(_, offset, _)| *offset)),
        })
    }

    /// A token's text, or OpenAI's `bytes:\xe6` for a part of a character.
    fn spell(&self, token: u32) -> String {
        String::from_utf8(self.tokenizer.token_bytes(token)).unwrap_or_else(|error| {
            let escapes = error.as_bytes().iter().map(|byte| format!("\\x{byte:02x}"));
            format!("bytes:{}", String::from_iter(escapes))
        })
    }
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn push(&mut self, step: &Step) {
        self.text += &step.text;
        if let (Some(all), Some(log_probs)) = (&mut self.log_probs, &step.log_probs)
            && step.stop != Some(StopReason::EndToken)
        {
            all.push((step.token, self.offset, log_probs.clone()));
            // A character counts at its first byte.
            let bytes = self.tokenizer.token_bytes(step.token);
            self.offset += bytes.iter().filter(|byte| !matches!(byte, 0x80..=0xBF)).count();
        }
    }

    fn end(&mut self, is_cut_short: bool) -> &'static str {
        if is_cut_short { "length" } else { "stop" }
    }

    fn take_delta(&mut self) -> Option<Value> {
        let has_log_probs = self.log_probs.as_ref().is_some_and(|all| !all.is_empty());
        (has_log_probs || !self.text.is_empty()).then(|| self.take_whole())
    }

    fn empty_delta(&self) -> Value {
        json!({ "text": "", "logprobs": null })
    }

    fn take_whole(&mut self) -> Value {
        json!({ "text": take(&mut self.text), "logprobs": self.take_log_probs() })
    }
}
