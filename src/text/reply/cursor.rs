//! Reads markers and values from a model's text. Values may be spelled as in JSON, Python or
//! Gemma 4, since models mix them.

use serde_json::{Map, Value};

use super::tools::is_name_char;

const GEMMA_QUOTE: &str = "<|\"|>";

/// Lists and objects nest no deeper, so that reading cannot overflow the stack.
const MAX_DEPTH: usize = 64;

/// The text that is left. After a `None`, where it stands is unspecified.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn is_at_end(self) -> bool {
        self.0.trim_start().is_empty()
    }

    /// Passes `marker`, whatever white space is before it or in it, or else stays where it is.
    pub fn eat(&mut self, marker: &str) -> bool {
        let mut symbols = marker.chars().filter(|c| !c.is_whitespace());
        let rest = symbols.try_fold(self.0, |rest, c| rest.trim_start().strip_prefix(c));
        rest.map(|rest| self.0 = rest).is_some()
    }

    pub fn expect(&mut self, marker: &str) -> Option<()> {
        self.eat(marker).then_some(())
    }

    /// The text before `marker`, which is passed.
    pub fn until(&mut self, marker: &str) -> Option<&'a str> {
        let (before, after) = self.0.split_once(marker)?;
        self.0 = after;
        Some(before)
    }

    /// The characters that `belongs` accepts, without white space around them, if there are any.
    pub fn take(&mut self, belongs: impl Fn(char) -> bool) -> Option<&'a str> {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
        self.0 = rest;
        Some(taken.trim_end()).filter(|taken| !taken.is_empty())
    }

    pub fn value(&mut self) -> Option<Value> {
        self.nested(MAX_DEPTH)
    }

    fn nested(&mut self, depth: usize) -> Option<Value> {
        let depth = depth.checked_sub(1)?;
        if self.eat("[") {
            return self.items("]", |cursor| cursor.nested(depth)).map(Value::Array);
        }
        if self.eat("{") {
            let fields = self.items("}", |cursor| {
                let key = if cursor.is_at_string() {
                    cursor.string()?
                } else {
                    cursor.take(|c| !":,{}".contains(c))?.to_owned()
                };
                cursor.expect(":")?;
                Some((key, cursor.nested(depth)?))
            });
            return Some(Map::from_iter(fields?).into());
        }
        if self.is_at_string() {
            return self.string().map(Value::String);
        }
        match self.take(|c| is_name_char(c) || c == '+')? {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            word => serde_json::from_str(word).ok(),
        }
    }

    fn items<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(end)?;
                break;
            }
        }
        Some(items)
    }

    fn is_at_string(self) -> bool {
        ["\"", "'", GEMMA_QUOTE].iter().any(|quote| self.0.trim_start().starts_with(quote))
    }

    fn string(&mut self) -> Option<String> {
        if self.eat(GEMMA_QUOTE) {
            return self.until(GEMMA_QUOTE).map(str::to_owned);
        }
        // It is respelled as JSON, whose reader knows the other escapes.
        let (mut chars, mut json) = (self.0.trim_start().chars(), String::from('"'));
        let quote = chars.next()?;
        loop {
            match chars.next()? {
                c if c == quote => break,
                '"' => json += "\\\"",
                '\\' => match chars.next()? {
                    '\'' => json.push('\''),
                    'x' => json += "\\u00",
                    escape => json.extend(['\\', escape]),
                },
                c @ '\0'..' ' => json += &format!("\\u{:04x}", u32::from(c)),
                c => json.push(c),
            }
        }
        self.0 = chars.as_str();
        serde_json::from_str(&(json + "\"")).ok()
    }
}
