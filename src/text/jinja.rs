//! Renders chat templates in the Jinja environment that transformers gives them.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind, from_args};
use minijinja::{Environment, ErrorKind, State, Value};
use serde_json::json;

use super::Chat;
use crate::{Error, Result};

/// Steps that a template may take; 64 bytes of text count as one. Real ones take a few hundred for each message.
const FUEL: u64 = 5_000_000;
const MAX_JSON_DEPTH: usize = 128;
const MAX_JSON_INDENT: usize = 64;

type Rendered<T> = std::result::Result<T, minijinja::Error>;

pub(super) fn render(
    template: &str,
    roles: &BTreeMap<&str, String>,
    chat: &Chat,
) -> Result<String> {
    let mut context = json!({
        "messages": chat.messages, "tools": null, "documents": null, "add_generation_prompt": true,
    });
    for (&role, text) in roles {
        context[role] = text.as_str().into();
    }
    for (name, value) in &chat.variables {
        context[name] = value.clone();
    }
    let source = without_generation_tags(&template.replace("\r\n", "\n"));
    environment()
        .and_then(|environment| environment.render_named_str("chat", &source, Serde(&context)))
        .map_err(|error| Error::ChatTemplate(error.to_string()))
}

fn environment() -> Rendered<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", tojson);
    // In Python strings and dictionaries are sequences, and `None` is not iterable.
    for test in ["iterable", "sequence"] {
        environment.add_test(test, |value: &Value| !value.is_none() && value.try_iter().is_ok());
    }
    environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
    environment.add_function("strftime_now", |format: &str| {
        let mut date = String::new();
        write!(date, "{}", chrono::Local::now().format(format))
            .map(|()| date)
            .map_err(|_| refusal(format!("{format:?} is not a date format")))
    });
    Ok(environment)
}

fn refusal(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.into())
}

/// transformers' `{% generation %}` block marks text for training, and renders as its content.
fn without_generation_tags(template: &str) -> String {
    let tags = template.split("{%").enumerate().map(|(index, rest)| {
        let tag = rest.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some(name @ "generation") => rest.replacen(name, "if true", 1),
            Some(name @ "endgeneration") => rest.replacen(name, "endif", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// Python's methods: minijinja's own set, and the string methods that it lacks.
fn python_method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Rendered<Value> {
    match (value.as_str(), name) {
        (Some(text), "removeprefix" | "removesuffix") => {
            let (affix,): (&str,) = from_args(args)?;
            let rest = match name {
                "removeprefix" => text.strip_prefix(affix),
                _ => text.strip_suffix(affix),
            };
            Ok(rest.unwrap_or(text).into())
        }
        (Some(text), "rsplit") => {
            let (separator, limit): (&str, Option<i64>) = from_args(args)?;
            let limit = limit.and_then(|n| usize::try_from(n).ok()).unwrap_or(text.len());
            let parts: Vec<&str> = text.rsplitn(limit.saturating_add(1), separator).collect();
            Ok(parts.into_iter().rev().map(Value::from).collect())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// Python's `json.dumps`, which spaces its output and, unlike Jinja's filter, leaves HTML alone.
fn tojson(value: &Value, options: Kwargs) -> Rendered<String> {
    let indent: Option<usize> = options.get("indent")?;
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(refusal("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    if indent > Some(MAX_JSON_INDENT) {
        return Err(refusal(format!("tojson indents by at most {MAX_JSON_INDENT}")));
    }
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sort_keys, ascii) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;
    JsonStyle { indent, comma, colon, sort_keys, ascii }.dump(value, 0)
}

struct JsonStyle {
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
    ascii: bool,
}

impl JsonStyle {
    fn dump(&self, value: &Value, depth: usize) -> Rendered<String> {
        if depth > MAX_JSON_DEPTH {
            return Err(refusal("the value given to tojson is nested too deeply"));
        }
        match value.kind() {
            ValueKind::None => Ok("null".to_owned()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => Ok(value.to_string()),
            ValueKind::String => Ok(self.quote(value)),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                Ok(format!("[{}]", self.join(&items.collect::<Rendered<Vec<_>>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let fields = keys.iter().map(|key| {
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok(self.quote(key) + &self.colon + &item)
                });
                Ok(format!("{{{}}}", self.join(&fields.collect::<Rendered<Vec<_>>>()?, depth)))
            }
            kind => Err(refusal(format!("tojson cannot write a value that is {kind}"))),
        }
    }

    fn join(&self, items: &[String], depth: usize) -> String {
        let Some(indent) = self.indent.filter(|_| !items.is_empty()) else {
            return items.join(&self.comma);
        };
        let [outer, inner] = [depth, depth + 1].map(|n| format!("\n{}", " ".repeat(n * indent)));
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
    }

    fn quote(&self, text: &Value) -> String {
        let quoted = json!(text.to_string()).to_string();
        if !self.ascii {
            return quoted;
        }
        let escape = |unit| match u8::try_from(unit) {
            Ok(byte @ ..0x7F) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
