//! [`Chat`]: what a chat template is given.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// A conversation, for [`Tokenizer::encode_chat`](super::Tokenizer::encode_chat).
///
/// ```
/// use ggml_torch::text::{Chat, Tokenizer};
///
/// let mut chat = Chat::new();
/// chat.push("system", "Be brief.").push("user", "Why is the sky blue?");
/// chat.set("enable_thinking", false)?;
/// let prompt = Tokenizer::open("tests/data/text/chat")?.encode_chat(&chat)?;
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    pub(super) messages: Vec<Value>,
    pub(super) variables: Map<String, Value>,
}

impl Chat {
    /// A conversation with no messages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a message. The usual roles are `system`, `user` and `assistant`.
    pub fn push(&mut self, role: &str, content: &str) -> &mut Self {
        self.messages.push(json!({ "role": role, "content": content }));
        self
    }

    /// Sets a variable of the template, such as `tools`, `enable_thinking` or
    /// `add_generation_prompt`. Messages with more than a role and a text, such as tool calls,
    /// are set whole as `messages`, in place of those pushed.
    pub fn set(&mut self, name: &str, value: impl Serialize) -> Result<&mut Self> {
        let invalid = |reason| Error::InvalidArgument(format!("cannot set {name}: {reason}"));
        match serde_json::to_value(value).map_err(|error| invalid(error.to_string()))? {
            Value::Array(messages) if name == "messages" => self.messages = messages,
            _ if name == "messages" => return Err(invalid("it must be a list".into())),
            value => drop(self.variables.insert(name.to_owned(), value)),
        }
        Ok(self)
    }

    pub(super) fn tools(&self) -> Option<&Value> {
        self.variables.get("tools").filter(|tools| !tools.is_null())
    }

    /// This chat with an empty list of tools, if it has any.
    pub(super) fn without_tools(&self) -> Option<Self> {
        self.tools().filter(|tools| **tools != json!([]))?;
        let mut chat = self.clone();
        chat.variables.insert("tools".to_owned(), json!([]));
        Some(chat)
    }

    /// This chat with `change` applied to every string in it.
    pub(super) fn map_strings(&self, change: &dyn Fn(&str) -> String) -> Self {
        Self {
            messages: self.messages.iter().map(|message| map_value(message, change)).collect(),
            variables: map_object(&self.variables, change),
        }
    }
}

fn map_value(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => items.iter().map(|item| map_value(item, change)).collect(),
        Value::Object(fields) => map_object(fields, change).into(),
        other => other.clone(),
    }
}

fn map_object(fields: &Map<String, Value>, change: &dyn Fn(&str) -> String) -> Map<String, Value> {
    fields.iter().map(|(key, value)| (change(key), map_value(value, change))).collect()
}
