//! The tools of a chat, and what their schemas say about the spelling of arguments.

use serde_json::{Value, json};

use crate::text::Chat;
use crate::{Error, Result};

/// The keywords that say nothing about which strings are valid.
const ANNOTATIONS: [&str; 6] =
    ["default", "deprecated", "description", "examples", "title", "type"];

#[derive(Debug)]
pub(super) struct Tool {
    pub name: String,
    /// A JSON schema of the arguments.
    pub parameters: Value,
    /// Whether a keyword of the schema that cannot be enforced is an error.
    pub strict: bool,
}

impl Tool {
    pub fn all_in(chat: &Chat) -> Result<Vec<Self>> {
        let tools = chat.tools().and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        tools.iter().map(|tool| Self::new(function_of(tool))).collect()
    }

    fn new(function: &Value) -> Result<Self> {
        let name = function["name"].as_str().unwrap_or_default();
        if name.is_empty() || !name.chars().all(is_name_char) {
            return Err(Error::InvalidArgument(format!(
                "a tool's name is made of letters, digits, '_', '-' and '.', unlike {}",
                function["name"]
            )));
        }
        let parameters = match &function["parameters"] {
            Value::Null => json!({ "type": "object", "properties": {} }),
            schema @ Value::Object(_) => schema.clone(),
            _ => {
                let why = format!("the parameters of the tool {name:?} are not a JSON schema");
                return Err(Error::InvalidArgument(why));
            }
        };
        Ok(Self { name: name.to_owned(), parameters, strict: function["strict"] == true })
    }
}

/// OpenAI wraps a tool, and a call, in an object that gives its type.
pub(super) fn function_of(item: &Value) -> &Value {
    item.get("function").unwrap_or(item)
}

pub(super) fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || "_-.".contains(c)
}

/// Whether every string, and nothing else, is valid.
pub(super) fn is_any_string(schema: &Value) -> bool {
    let mut keywords = schema.as_object().into_iter().flat_map(|schema| schema.keys());
    schema["type"] == "string" && keywords.all(|keyword| ANNOTATIONS.contains(&keyword.as_str()))
}

/// The valid values, if they are a list of strings.
pub(super) fn listed_strings(schema: &Value) -> Option<Vec<&str>> {
    schema["enum"].as_array().filter(|all| !all.is_empty())?.iter().map(Value::as_str).collect()
}

/// Whether the schema allows the type of `value`.
pub(super) fn allows_type_of(schema: &Value, value: &Value) -> bool {
    let names: &[&str] = match value {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(_) => &["number", "integer"],
        Value::String(_) => &["string"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
    };
    let is_named = |name: &Value| names.iter().any(|known| name == known);
    match (&schema["type"], schema["anyOf"].as_array().or(schema["oneOf"].as_array())) {
        (Value::Null, Some(options)) => options.iter().any(|each| allows_type_of(each, value)),
        (Value::Null, None) => true,
        (Value::Array(types), _) => types.iter().any(is_named),
        (name, _) => is_named(name),
    }
}
