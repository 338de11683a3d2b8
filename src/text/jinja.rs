//! Renders chat templates in the Jinja environment that transformers gives them.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value, escape_formatter};
use serde_json::json;

use super::Chat;
use super::python::{self, Scientific};
use crate::{Error, Result};

/// Steps that a template may take; 64 bytes of text count as one. Real ones take a few hundred
/// for each message.
const FUEL: u64 = 5_000_000;

pub(super) type Rendered<T> = std::result::Result<T, minijinja::Error>;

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
    let failed = |error: minijinja::Error| Error::ChatTemplate(error.to_string());
    let environment = environment().map_err(failed)?;
    let text = environment.render_named_str("chat", &source, Serde(&context)).map_err(failed)?;
    if !Scientific::occurs_in(&context) {
        return Ok(text);
    }
    // minijinja's `~` and its lists spell floats their own way. A wrapped float is spelled right
    // everywhere but cannot be computed with, so it is used only if nothing else changes.
    let words = |text: &str| text.replace(|c: char| c.is_ascii_digit() || ".e+-".contains(c), "");
    let respelled = environment.render_named_str("chat", &source, Scientific::wrap_all(&context));
    Ok(respelled.ok().filter(|respelled| words(respelled) == words(&text)).unwrap_or(text))
}

fn environment() -> Rendered<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(python::method);
    environment.add_filter("tojson", python::tojson);
    environment.set_formatter(|out, state, value| match Scientific::of(value) {
        Some(float) => escape_formatter(out, state, &Value::from_object(float)),
        None => escape_formatter(out, state, value),
    });
    let is_wrapped = |value: &Value| value.downcast_object_ref::<Scientific>().is_some();
    environment.add_test("number", move |value: &Value| value.is_number() || is_wrapped(value));
    environment.add_test("float", move |value: &Value| {
        value.is_number() && !value.is_integer() || is_wrapped(value)
    });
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

pub(super) fn refusal(message: impl Into<String>) -> minijinja::Error {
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
