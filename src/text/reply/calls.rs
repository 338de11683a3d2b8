//! Reading and writing a block of tool calls.

use serde_json::{Map, Value};

use super::ToolCall;
use super::cursor::Cursor;
use super::syntax::{Arguments, CallSyntax, Pairs, Repeat};
use super::tools::{self, Tool, function_of, is_name_char};

impl CallSyntax {
    /// The calls in what stands between `open` and `close`, if that is nothing else.
    pub(super) fn read(&self, body: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
        let (mut cursor, mut calls) = (Cursor(body), Vec::new());
        // Models put calls in a list where their templates do not, and the reverse.
        let is_listed = cursor.eat("[");
        loop {
            calls.push(self.read_call(&mut cursor, tools)?);
            if is_listed && cursor.eat("]") || !is_listed && cursor.is_at_end() {
                return cursor.is_at_end().then_some(calls);
            }
            let separator = if let Repeat::Calls(own) = self.repeat { own } else { "" };
            _ = cursor.eat(",") || cursor.eat(";") || cursor.eat(separator);
        }
    }

    fn read_call(&self, cursor: &mut Cursor, tools: &[Tool]) -> Option<ToolCall> {
        if let Arguments::Field = self.arguments {
            let object = cursor.value()?;
            let call = function_of(&object);
            let name = call.get("name").or(call.get("tool_name"))?.as_str()?;
            // Without markers, only a tool's name tells a call from an answer in JSON.
            if self.open.is_empty() && tools.iter().all(|tool| tool.name != name) {
                return None;
            }
            let arguments = call.get("arguments").or(call.get("parameters"));
            return ToolCall::new(name, arguments.cloned().unwrap_or_else(|| Map::new().into()));
        }
        cursor.expect(self.before_name)?;
        let name = cursor.take(is_name_char)?;
        if self.id.is_some_and(|[marker, _]| cursor.eat(marker)) {
            cursor.take(is_name_char)?;
        }
        cursor.expect(self.after_name)?;
        let arguments = match &self.arguments {
            Arguments::Pairs(pairs) => {
                let tool = tools.iter().find(|tool| tool.name == name);
                let schemas = tool.map_or(&Value::Null, |tool| &tool.parameters["properties"]);
                pairs.read(cursor, self.after, schemas)?
            }
            _ => cursor.value()?,
        };
        cursor.expect(self.after)?;
        ToolCall::new(name, arguments)
    }

    /// Calls, each a name and its arguments, as a model would write them.
    pub(super) fn write(&self, calls: &[(&str, &Value)]) -> String {
        let Self { open, close, list: [first, last], before_name, after_name, after, .. } = self;
        let calls = calls.iter().map(|(name, arguments)| {
            let arguments = match &self.arguments {
                Arguments::Pairs(pairs) => pairs.write(arguments),
                _ => arguments.to_string(),
            };
            format!("{before_name}{name}{after_name}{arguments}{after}")
        });
        let block = |calls: String| format!("{open}{first}{calls}{last}{close}");
        match self.repeat {
            Repeat::Calls(separator) => block(Vec::from_iter(calls).join(separator)),
            Repeat::Blocks(separator) => Vec::from_iter(calls.map(block)).join(separator),
            Repeat::Never => Vec::from_iter(calls.map(block)).join("\n"),
        }
    }
}

impl Pairs {
    /// Reads up to `end`. `schemas` has each argument's, by its key.
    fn read(&self, cursor: &mut Cursor, end: &str, schemas: &Value) -> Option<Value> {
        let mut arguments = Map::new();
        while !(cursor.is_at_end() || !end.is_empty() && cursor.clone().eat(end)) {
            cursor.expect(self.before_key)?;
            let key = cursor.take(|c| !self.value[0].starts_with(c))?;
            arguments.insert(key.to_owned(), self.read_value(cursor, &schemas[key])?);
            cursor.eat(self.separator);
        }
        Some(arguments.into())
    }

    fn read_value(&self, cursor: &mut Cursor, schema: &Value) -> Option<Value> {
        let Some([open, close]) = self.text.filter(|[open, _]| cursor.eat(open)) else {
            cursor.expect(self.value[0])?;
            let value = cursor.value()?;
            return cursor.expect(self.value[1]).map(|()| value);
        };
        let mut text = cursor.until(close.trim())?;
        if open.ends_with('\n') {
            text = text.strip_prefix('\n').unwrap_or(text);
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        // Where strings and other values have the same markers, only the schema tells `1` from "1".
        let is_text = open != self.value[0]
            || tools::is_any_string(schema)
            || tools::listed_strings(schema).is_some();
        let mut inside = Cursor(text);
        let value = inside.value().filter(|_| !is_text && inside.is_at_end());
        Some(value.filter(|value| tools::allows_type_of(schema, value)).unwrap_or(text.into()))
    }

    fn write(&self, arguments: &Value) -> String {
        let pair = |(key, value): (&String, &Value)| {
            let ([open, close], value) = match (self.text, value) {
                (Some(markers), Value::String(text)) => (markers, text.clone()),
                _ => (self.value, value.to_string()),
            };
            format!("{}{key}{open}{value}{close}", self.before_key)
        };
        Vec::from_iter(arguments.as_object().into_iter().flatten().map(pair)).join(self.separator)
    }
}

impl ToolCall {
    /// The arguments must be an object, or a string that holds one.
    pub(super) fn new(name: &str, arguments: Value) -> Option<Self> {
        let arguments = match arguments {
            Value::String(json) => serde_json::from_str(&json).ok()?,
            other => other,
        };
        arguments.is_object().then(|| Self { name: name.into(), arguments: arguments.to_string() })
    }
}
