//! Grammars that hold a reply to its format, in llguidance's dialect of Lark.

use indexmap::IndexSet;
use serde_json::{Map, Value, json};

use super::syntax::{Arguments, HARMONY_ANSWER, HARMONY_START, Pairs, Repeat};
use super::tools::{self, Tool};
use super::{Opening, ReplyFormat};
use crate::{Error, Result};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
const ANY_TEXT: &str = "/(?s:.*)/";

/// What a schema may hold for its arguments to be written one by one.
const FLAT_KEYWORDS: [&str; 9] = [
    "$defs",
    "$schema",
    "additionalProperties",
    "definitions",
    "description",
    "properties",
    "required",
    "title",
    "type",
];

/// # Grammars
///
/// These are for `Grammar::lark`, of the `grammar` feature. A model whose vocabulary has the
/// markers of reasoning may reason first.
impl ReplyFormat {
    /// A reply that calls the tool `name`, or else any of the chat's, with valid arguments: OpenAI's
    /// `tool_choice`. It may make several calls if `parallel` is set and the format has a way to.
    pub fn call_grammar(&self, name: Option<&str>, parallel: bool) -> Result<String> {
        let is_chosen = |tool: &&Tool| name.is_none_or(|name| tool.name == name);
        let tools = Vec::from_iter(self.tools.iter().filter(is_chosen));
        if tools.is_empty() {
            return Err(Error::InvalidArgument(match name {
                Some(name) => format!("there is no tool named {name:?}"),
                None => "there are no tools to call".into(),
            }));
        }
        let mut rules = Rules::new(self);
        let calls = rules.calls(&tools, parallel)?;
        Ok(rules.finish(&calls))
    }

    /// A reply whose content is valid under a JSON schema, or that calls the chat's tools: OpenAI's
    /// `response_format`.
    pub fn json_grammar(&self, schema: &str) -> Result<String> {
        check_grammar_size(schema.len())?;
        let schema = serde_json::from_str(schema.trim_start_matches('\u{FEFF}'))
            .map_err(|error| Error::InvalidArgument(format!("the schema is not JSON: {error}")))?;
        let mut rules = Rules::new(self);
        let header = if self.reasoning.is_harmony() { HARMONY_ANSWER } else { "" };
        let mut reply = format!("{} {}", rules.literal(header), rules.json(schema, true));
        if !self.tools.is_empty() {
            reply += &format!(" | {}", rules.calls(&Vec::from_iter(&*self.tools), true)?);
        }
        Ok(rules.finish(&reply))
    }
}

/// A grammar's definitions so far. Its methods give expressions that refer to them.
struct Rules<'a> {
    format: &'a ReplyFormat,
    lines: Vec<String>,
}

impl<'a> Rules<'a> {
    fn new(format: &'a ReplyFormat) -> Self {
        Self { format, lines: Vec::new() }
    }

    /// The grammar of `reply` after any reasoning.
    fn finish(mut self, reply: &str) -> String {
        let ReplyFormat { reasoning, opening, tokenizer, .. } = self.format;
        let next = if reasoning.is_harmony() { self.literal(HARMONY_START) } else { gap() };
        let can_reason = tokenizer.token_id(reasoning.close).is_some();
        let before = match opening {
            Opening::Begun if can_reason => format!("{} {next}", self.text(reasoning.close)),
            Opening::Begun => self.literal(reasoning.close),
            Opening::NotBegun if can_reason => {
                let (open, thought) = (self.literal(reasoning.open), self.text(reasoning.close));
                let blank = if reasoning.is_harmony() { String::new() } else { gap() };
                format!("{blank} ({open} {thought} {next})?")
            }
            _ => String::new(),
        };
        format!("start: {before} ({reply})\n{}\n", self.lines.join("\n"))
    }

    fn calls(&mut self, tools: &[&Tool], parallel: bool) -> Result<String> {
        let syntax = self.format.calls;
        let each: Vec<String> = tools.iter().map(|tool| self.call(tool)).collect::<Result<_>>()?;
        let call = self.define(&each.join(" | "));
        let repeated =
            |item: &str, separator| format!("{item} ({} {item})*", self.literal(separator));
        let calls = match syntax.repeat {
            Repeat::Calls(separator) if parallel => repeated(&call, separator),
            _ => call,
        };
        let open = self.literal(&[syntax.open, syntax.list[0]].concat());
        let close = self.literal(&[syntax.list[1], syntax.close].concat());
        let block = format!("{open} {calls} {close}");
        Ok(match syntax.repeat {
            Repeat::Blocks(separator) if parallel => repeated(&block, separator),
            _ => block,
        })
    }

    fn call(&mut self, tool: &Tool) -> Result<String> {
        self.check_size(tool.parameters.to_string().len())?;
        let syntax = self.format.calls;
        let arguments = match &syntax.arguments {
            Arguments::Pairs(pairs) => self.pairs(pairs, tool)?,
            _ => {
                let mut schema = tool.parameters.clone();
                if schema.get("properties").is_some() && is_flat(&schema) {
                    // Most tools do not say so, and none wants arguments that it does not name.
                    schema = with_default(schema, "additionalProperties", false.into());
                }
                self.json(with_default(schema, "type", "object".into()), tool.strict)
            }
        };
        let name = [syntax.before_name, &tool.name].concat();
        let head = match syntax.id {
            Some([marker, pattern]) => {
                let (before, after) =
                    (self.literal(&(name + marker)), self.literal(syntax.after_name));
                format!("{before} /{pattern}/ {after}")
            }
            None => self.literal(&(name + syntax.after_name)),
        };
        Ok(format!("{head} {arguments} {}", self.literal(syntax.after)))
    }

    /// The schema's properties in their order, those that are not required left out at will.
    fn pairs(&mut self, syntax: &Pairs, tool: &Tool) -> Result<String> {
        let schema = &tool.parameters;
        if !is_flat(schema) {
            return Err(Error::InvalidArgument(format!(
                "this model writes arguments one by one, so the parameters of {:?} must be a \
                 plain object of properties",
                tool.name
            )));
        }
        let required = schema["required"].as_array().into_iter().flatten();
        let required = IndexSet::<_>::from_iter(required.filter_map(Value::as_str));
        let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
        for &key in &required {
            properties.entry(key).or_insert_with(|| json!({}));
        }
        // The pairs from some property on: where one is the first, and where each has a separator.
        let (mut first, mut later) = (String::from("\"\""), String::from("\"\""));
        let separator = self.literal(syntax.separator);
        for (key, property) in properties.iter().rev() {
            // Each pair repeats the schema's definitions.
            self.check_size(0)?;
            let pair = self.pair(syntax, key, property, tool);
            let is_required = required.contains(key.as_str());
            let (skipped, count) =
                if is_required { (String::new(), "") } else { (format!(" | {first}"), "?") };
            first = self.define(&format!("{pair} {later}{skipped}"));
            later = self.define(&format!("({separator} {pair}){count} {later}"));
        }
        Ok(first)
    }

    fn pair(&mut self, syntax: &Pairs, key: &str, schema: &Value, tool: &Tool) -> String {
        let (open, value) = match (syntax.text, tools::listed_strings(schema)) {
            (Some([open, close]), _) if tools::is_any_string(schema) => (open, self.text(close)),
            (Some([open, close]), Some(strings)) => {
                let strings = Vec::from_iter(strings.into_iter().map(quoted)).join(" | ");
                (open, format!("({strings}) {}", self.literal(close)))
            }
            _ => {
                let mut schema = schema.clone();
                for key in ["$defs", "definitions"] {
                    if let Some(definitions) = tool.parameters.get(key) {
                        schema = with_default(schema, key, definitions.clone());
                    }
                }
                let ([open, close], value) = (syntax.value, self.json(schema, tool.strict));
                (open, format!("{value} {}", self.literal(close)))
            }
        };
        let (before, open) = (self.literal(syntax.before_key), self.literal(open));
        self.define(&format!("{before} {} {open} {value}", quoted(key)))
    }

    /// A value under `schema`, on one line. Unless it is `strict`, what cannot be enforced is not.
    fn json(&mut self, schema: Value, strict: bool) -> String {
        let mut schema = if schema == true { Map::new().into() } else { schema };
        if let Some(keywords) = schema.as_object_mut() {
            let options = json!({
                "item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false,
                "lenient": !strict, "coerce_one_of": !strict,
            });
            keywords.insert("x-guidance".into(), options);
        }
        self.define(&format!("%json {schema}"))
    }

    /// Any text, and then `marker`.
    fn text(&mut self, marker: &str) -> String {
        let Some((control, _)) = self.format.tokenizer.control_tokens_in(marker).first().cloned()
        else {
            let (end, blank) = marker.split_at(marker.trim_end().len());
            // A parser finds the marker without its white space, so that must not come sooner.
            let (space, end) = end.split_at(end.len() - end.trim_start().len());
            let inside = format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", quoted(end));
            let name = format!("TEXT_{}", self.lines.len());
            self.lines.push(format!("{name}: ({inside}) {}", quoted(&[space, end].concat())));
            return format!("{name} {}", self.literal(blank));
        };
        let (plain, rest) = marker.split_at(control.start);
        let name = format!("TEXT_{}", self.lines.len());
        self.lines.push(format!("{name}: {ANY_TEXT} {}", quoted(plain)));
        format!("{name} {}", self.literal(rest))
    }

    /// `marker` itself, in which the spelling of a control token is that token.
    fn literal(&self, marker: &str) -> String {
        let (mut parts, mut done) = (Vec::new(), 0);
        for (span, id) in self.format.tokenizer.control_tokens_in(marker) {
            parts.extend([quoted(&marker[done..span.start]), format!("<[{id}]>")]);
            done = span.end;
        }
        parts.push(quoted(&marker[done..]));
        parts.join(" ")
    }

    fn check_size(&self, more: usize) -> Result<()> {
        check_grammar_size(more + self.lines.iter().map(String::len).sum::<usize>())
    }

    fn define(&mut self, expression: &str) -> String {
        let name = format!("rule_{}", self.lines.len());
        self.lines.push(format!("{name}: {expression}"));
        name
    }
}

pub(crate) fn check_grammar_size(bytes: usize) -> Result<()> {
    if bytes > MAX_GRAMMAR_BYTES {
        let limit = MAX_GRAMMAR_BYTES >> 20;
        return Err(Error::InvalidArgument(format!(
            "the schema or grammar is past the limit of {limit} MiB"
        )));
    }
    Ok(())
}

/// The line breaks that models put around reasoning.
fn gap() -> String {
    r"/\n{1,2}/?".into()
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn is_flat(schema: &Value) -> bool {
    let mut keywords = schema.as_object().into_iter().flat_map(Map::keys);
    keywords.all(|keyword| FLAT_KEYWORDS.contains(&keyword.as_str()))
}

fn with_default(mut schema: Value, keyword: &str, value: Value) -> Value {
    if let Some(keywords) = schema.as_object_mut() {
        keywords.entry(keyword).or_insert(value);
    }
    schema
}
