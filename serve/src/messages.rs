//! OpenAI's messages, in the form that chat templates expect.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{ApiError, Result};

#[derive(Deserialize)]
pub struct Message {
    role: Role,
    content: Option<Content>,
    name: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Call>>,
    tool_call_id: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of parts")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
}

#[derive(Deserialize)]
struct Call {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

pub fn for_template(messages: &[Message]) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "there must be at least one message"));
    }
    let (mut converted, mut last_calls) = (Vec::new(), &[][..]);
    for (at, message) in messages.iter().enumerate() {
        let text = message.text().map_err(|why| {
            ApiError::invalid(format!("messages[{at}].content"), format!("messages[{at}]: {why}"))
        })?;
        last_calls = message.tool_calls.as_deref().unwrap_or(last_calls);
        converted.push(message.to_json(text, last_calls));
    }
    Ok(converted)
}

impl Message {
    /// The bytes that every template renders. One may drop the reasoning in a past reply.
    pub fn sure_bytes(&self) -> usize {
        let bytes = |text: &String| text.trim().len();
        match self.content.as_ref().filter(|_| self.role != Role::Assistant) {
            None => 0,
            Some(Content::Text(text)) => bytes(text),
            Some(Content::Parts(parts)) => {
                parts.iter().flat_map(|part| &part.text).map(bytes).sum()
            }
        }
    }

    fn text(&self) -> std::result::Result<String, String> {
        let text = |part: &Part| {
            part.text.clone().ok_or_else(|| format!("a part of type {:?} has no text", part.kind))
        };
        match &self.content {
            None if self.role == Role::Assistant => Ok(String::new()),
            None => Err("it has no content".into()),
            Some(Content::Text(text)) => Ok(text.clone()),
            Some(Content::Parts(parts)) => {
                Ok(parts.iter().map(text).collect::<std::result::Result<Vec<_>, _>>()?.join("\n"))
            }
        }
    }

    /// `calls` are the latest that the assistant made.
    fn to_json(&self, text: String, calls: &[Call]) -> Value {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = json!({ "role": role, "content": text });
        let answered = calls.iter().find(|call| call.id.is_some() && call.id == self.tool_call_id);
        let optional = [
            ("name", self.name.as_ref().or(answered.map(|call| &call.function.name))),
            ("tool_call_id", self.tool_call_id.as_ref()),
            ("reasoning_content", self.reasoning_content.as_ref()),
            // This is gpt-oss's name for it, whose template refuses it beside content.
            ("thinking", self.reasoning_content.as_ref().filter(|_| text.is_empty())),
        ];
        for (key, value) in optional.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            message[key] = value.as_str().into();
        }
        if let Some(calls) = self.tool_calls.as_ref().filter(|calls| !calls.is_empty()) {
            message["tool_calls"] = calls.iter().map(Call::to_json).collect();
        }
        message
    }
}

impl Call {
    /// The API holds arguments as JSON in a string, and templates as an object.
    fn to_json(&self) -> Value {
        let Function { name, arguments } = &self.function;
        let arguments = match arguments {
            Value::Null => json!({}),
            Value::String(json) if json.is_empty() => json!({}),
            Value::String(json) => serde_json::from_str(json).unwrap_or_else(|_| arguments.clone()),
            other => other.clone(),
        };
        json!({ "id": self.id, "type": "function", "function": { "name": name, "arguments": arguments } })
    }
}
