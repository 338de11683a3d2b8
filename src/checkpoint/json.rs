//! JSON files as Python writes them.

use std::path::Path;

use serde_json::Value;

use super::stored::{Source, mistaken_download};
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 28;

/// Reads a file. Python's `NaN` becomes null, and its `Infinity` the largest float.
pub(crate) fn read_json(path: &Path) -> Result<Value> {
    let source = Source::open(path)?;
    if source.len > MAX_BYTES {
        return Err(Error::format(path, format!("past the limit of {MAX_BYTES} bytes for JSON")));
    }
    let bytes = source.read(0, source.len as usize)?;
    if let Some(why) = mistaken_download(&bytes) {
        return Err(Error::format(path, why));
    }
    let text =
        str::from_utf8(&bytes).map_err(|e| Error::format(path, format!("not UTF-8: {e}")))?;
    serde_json::from_slice(&standard_numbers(text.trim_start_matches('\u{feff}').as_bytes()))
        .map_err(|error| Error::format(path, format!("not valid JSON: {error}")))
}

fn standard_numbers(mut text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    let mut in_string = false;
    loop {
        let (taken, replacement): (usize, &[u8]) = match text {
            [] => return out,
            [b'\\', _, ..] => (2, &text[..2]),
            [b'N', b'a', b'N', ..] if !in_string => (3, b"null"),
            [b'I', ..] if !in_string && text.starts_with(b"Infinity") => (8, b"1.797e308"),
            [byte, ..] => {
                in_string ^= *byte == b'"';
                (1, &text[..1])
            }
        };
        out.extend_from_slice(replacement);
        text = &text[taken..];
    }
}
