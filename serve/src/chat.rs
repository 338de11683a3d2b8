//! `/v1/chat/completions`.

use std::mem::take;
use std::sync::Arc;

use axum::response::Response;
use ggml_torch::model::{Grammar, LogProbs, Step, StopReason};
use ggml_torch::text::{Chat, Reply, ReplyFormat, ReplyParser, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::choices::{Choice, Choices, finite, random_id};
use crate::error::{ApiError, Result, at_most};
use crate::limits;
use crate::messages::{self, Message};
use crate::options::Options;
use crate::routes::{Admitted, Fields, Shared};
use crate::state::{Place, State, blocking};

/// Mistral's templates take ids of no other length.
const CALL_ID_LENGTH: usize = 9;

#[derive(Deserialize)]
struct ChatRequest {
    messages: Vec<Message>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    reasoning_effort: Option<String>,
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected \"none\", \"auto\", \"required\" or a function to call")]
enum ToolChoice {
    Mode(Mode),
    Named { function: Named },
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

pub async fn answer(state: Shared, Admitted(place, body): Admitted) -> Result<Response> {
    blocking(&place.clone(), move || submit(&state, place, &body)).await?.respond().await
}

fn submit(state: &Arc<State>, place: Place, body: &[u8]) -> Result<Choices<ChatChoice>> {
    let (generator, fields) = (state.generator()?, Fields::new(body)?);
    fields.refuse(&["audio", "function_call", "functions", "web_search_options"])?;
    let (request, options): (ChatRequest, Options) = (fields.parse()?, fields.parse()?);
    let (count, likeliest) = (options.choices(1)?, request.likeliest()?);

    generator.check_length("messages", request.messages.iter().map(Message::sure_bytes).sum())?;
    let chat = request.chat(&generator.variables)?;
    let format = ReplyFormat::new(&generator.tokenizer, &chat)?;
    let grammar = request.grammar(&format, options.schema())?;
    let each = options.each(count, generator, format.tokenizer(), grammar, usize::MAX)?;
    let each = each.into_iter().map(|options| {
        let options = match likeliest {
            Some(count) => options.log_probs(count),
            None => options,
        };
        (options.reply(true), ChatChoice::new(&format, &request))
    });
    let mut choices = Choices::new(state.clone(), place, &options);
    choices.submit("messages", &format.prompt()?, each)?;
    Ok(choices)
}

impl ChatRequest {
    fn chat(&self, variables: &Chat) -> Result<Chat> {
        let mut chat = variables.clone();
        if let Some(effort) = &self.reasoning_effort {
            chat.set("reasoning_effort", effort)?;
        }
        for (name, value) in self.chat_template_kwargs.iter().flatten() {
            chat.set(name, value)?;
        }
        chat.set("messages", messages::for_template(&self.messages)?)?;

        let tools = self.tools.as_deref().unwrap_or_default();
        at_most("tools", tools.len(), limits::TOOLS, "tools")?;
        if tools.iter().any(|tool| tool["type"] != "function" || !tool["function"].is_object()) {
            let why = r#"each tool must be {"type": "function", "function": {...}}"#;
            return Err(ApiError::invalid("tools", why));
        }
        if !tools.is_empty() && !matches!(self.tool_choice, Some(ToolChoice::Mode(Mode::None))) {
            chat.set("tools", tools)?;
        }
        Ok(chat)
    }

    fn grammar(&self, format: &ReplyFormat, schema: Option<String>) -> Result<Option<Grammar>> {
        let (param, source) = match (&self.tool_choice, schema) {
            (Some(ToolChoice::Named { function }), _) => {
                ("tool_choice", format.call_grammar(Some(&function.name), false))
            }
            (Some(ToolChoice::Mode(Mode::Required)), _) => {
                ("tool_choice", format.call_grammar(None, self.parallel_tool_calls != Some(false)))
            }
            (_, Some(schema)) => ("response_format", format.json_grammar(&schema)),
            (_, None) => return Ok(None),
        };
        let grammar = source.and_then(|source| Grammar::lark(format.tokenizer(), &source));
        // A client might run a call that was closed early.
        let has_no_calls = self.tools.as_ref().is_none_or(Vec::is_empty);
        Ok(Some(grammar.map_err(ApiError::blaming(param))?.close_at_limit(has_no_calls)))
    }

    /// How many of the likeliest tokens to report, if log-probabilities are wanted.
    fn likeliest(&self) -> Result<Option<usize>> {
        let (count, is_wanted) = (self.top_logprobs.unwrap_or(0), self.logprobs == Some(true));
        at_most("top_logprobs", count, limits::TOP_LOGPROBS, "tokens")?;
        if count > 0 && !is_wanted {
            return Err(ApiError::invalid(
                "top_logprobs",
                "top_logprobs needs logprobs to be true",
            ));
        }
        Ok(is_wanted.then_some(count))
    }
}

struct ChatChoice {
    parser: ReplyParser,
    tokenizer: Tokenizer,
    /// These two hold what has not been sent.
    reply: Reply,
    log_probs: Option<Vec<(u32, LogProbs)>>,
    has_begun: bool,
    calls_sent: usize,
    max_calls: usize,
}

impl ChatChoice {
    fn new(format: &ReplyFormat, request: &ChatRequest) -> Self {
        Self {
            parser: format.parser(),
            tokenizer: format.tokenizer().clone(),
            reply: Reply::default(),
            log_probs: (request.logprobs == Some(true)).then(Vec::new),
            has_begun: false,
            calls_sent: 0,
            max_calls: if request.parallel_tool_calls == Some(false) { 1 } else { usize::MAX },
        }
    }

    /// What has not been sent, without the parts that are empty.
    fn take_message(&mut self, is_delta: bool) -> Value {
        let (mut message, reply) = (json!({}), take(&mut self.reply));
        if !self.has_begun {
            let is_only_calls = !is_delta && !reply.tool_calls.is_empty();
            let content = if is_only_calls { Value::Null } else { "".into() };
            message = json!({ "role": "assistant", "content": content, "refusal": null });
            self.has_begun = true;
        }
        for (key, text) in [("content", reply.content), ("reasoning_content", reply.reasoning)] {
            if !text.is_empty() {
                message[key] = text.into();
            }
        }
        let mut calls = Vec::new();
        for call in reply.tool_calls.iter().take(self.max_calls - self.calls_sent) {
            let function = json!({ "name": call.name, "arguments": call.arguments });
            let id = random_id(CALL_ID_LENGTH);
            let mut call = json!({ "id": id, "type": "function", "function": function });
            if is_delta {
                call["index"] = self.calls_sent.into();
            }
            self.calls_sent += 1;
            calls.push(call);
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    fn take_log_probs(&mut self) -> Value {
        let Some(steps) = self.log_probs.as_mut().map(take) else { return Value::Null };
        let describe = |&(token, log_prob): &(u32, f32)| {
            let bytes = self.tokenizer.token_bytes(token);
            json!({ "token": String::from_utf8_lossy(&bytes), "logprob": finite(log_prob), "bytes": bytes })
        };
        let entries = steps.iter().map(|(token, log_probs)| {
            let mut entry = describe(&(*token, log_probs.chosen));
            entry["top_logprobs"] = log_probs.likeliest.iter().map(describe).collect();
            entry
        });
        json!({ "content": Value::from_iter(entries), "refusal": null })
    }
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn push(&mut self, step: &Step) {
        self.reply.append(self.parser.push(&step.text));
        if let Some(all) =
            self.log_probs.as_mut().filter(|_| step.stop != Some(StopReason::EndToken))
        {
            all.extend(step.log_probs.clone().map(|log_probs| (step.token, log_probs)));
        }
    }

    fn end(&mut self, is_cut_short: bool) -> &'static str {
        self.reply.append(self.parser.finish());
        match (is_cut_short, self.calls_sent + self.reply.tool_calls.len()) {
            (true, _) => "length",
            (false, 0) => "stop",
            (false, _) => "tool_calls",
        }
    }

    fn take_delta(&mut self) -> Option<Value> {
        let has_log_probs = self.log_probs.as_ref().is_some_and(|all| !all.is_empty());
        let is_new = !self.has_begun || has_log_probs || self.reply != Reply::default();
        is_new
            .then(|| json!({ "delta": self.take_message(true), "logprobs": self.take_log_probs() }))
    }

    fn empty_delta(&self) -> Value {
        json!({ "delta": {}, "logprobs": null })
    }

    fn take_whole(&mut self) -> Value {
        json!({ "message": self.take_message(false), "logprobs": self.take_log_probs() })
    }
}
