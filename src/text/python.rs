//! What chat templates expect of Python: its methods, and its spelling of JSON and of floats.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Serde, ValueKind, from_args};
use minijinja::{State, Value};
use serde_json::json;

use super::jinja::{Rendered, refusal};

const MAX_JSON_DEPTH: usize = 128;
const MAX_JSON_INDENT: usize = 64;

/// Python writes a float with an exponent below 1e-4 and from 1e16 on, where minijinja has none.
fn needs_exponent(x: f64) -> bool {
    x.is_finite() && x != 0.0 && !(1e-4..1e16).contains(&x.abs())
}

/// A float that prints with Python's exponent, as `1e-05`, wherever a template turns it into text.
#[derive(Debug)]
pub(super) struct Scientific(f64);

impl Scientific {
    pub fn of(value: &Value) -> Option<Self> {
        let is_float = value.is_number() && !value.is_integer();
        f64::try_from(value.clone()).ok().filter(|&x| is_float && needs_exponent(x)).map(Self)
    }

    pub fn occurs_in(value: &serde_json::Value) -> bool {
        match value {
            serde_json::Value::Array(items) => items.iter().any(Self::occurs_in),
            serde_json::Value::Object(fields) => fields.values().any(Self::occurs_in),
            _ => value.is_f64() && value.as_f64().is_some_and(needs_exponent),
        }
    }

    /// `value`, with each float that needs an exponent as a `Scientific`.
    pub fn wrap_all(value: &serde_json::Value) -> Value {
        match value {
            serde_json::Value::Array(items) => {
                Value::from(Vec::from_iter(items.iter().map(Self::wrap_all)))
            }
            serde_json::Value::Object(fields) => Value::from_pairs(
                fields.iter().map(|(key, field)| (key.as_str(), Self::wrap_all(field))),
            ),
            _ => {
                let plain = Value::from(Serde(value));
                Self::of(&plain).map_or(plain, Value::from_object)
            }
        }
    }
}

impl fmt::Display for Scientific {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = format!("{:e}", self.0);
        let (digits, exponent) = short.split_once('e').ok_or(fmt::Error)?;
        write!(f, "{digits}e{:+03}", exponent.parse::<i32>().map_err(|_| fmt::Error)?)
    }
}

impl Object for Scientific {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Python's methods: minijinja's own set, and some that it lacks.
pub(super) fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Rendered<Value> {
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
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(args)?;
            let parts = match name {
                "partition" => text.split_once(separator).ok_or([text, "", ""]),
                _ => text.rsplit_once(separator).ok_or(["", "", text]),
            };
            let parts = parts.map_or_else(|whole| whole, |(head, tail)| [head, separator, tail]);
            Ok(parts.into_iter().map(Value::from).collect())
        }
        (text, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let index = match text.zip(wanted.as_str()) {
                Some((text, part)) => text.find(part).map(|at| text[..at].chars().count()),
                None => value.try_iter()?.position(|item| item == *wanted),
            };
            index.map(Value::from).ok_or_else(|| refusal(format!("index cannot find {wanted}")))
        }
        // Nothing can change a value, so it serves as its own copy.
        (None, "copy") if matches!(value.kind(), ValueKind::Seq | ValueKind::Map) => {
            Ok(value.clone())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// Python's `json.dumps`, which spaces its output and, unlike Jinja's filter, leaves HTML alone.
pub(super) fn tojson(value: &Value, options: Kwargs) -> Rendered<String> {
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
            ValueKind::Number => {
                Ok(Scientific::of(value).map_or(value.to_string(), |x| x.to_string()))
            }
            ValueKind::Plain if value.downcast_object_ref::<Scientific>().is_some() => {
                Ok(value.to_string())
            }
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
