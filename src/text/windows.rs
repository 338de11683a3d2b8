//! Encodes a long text a window at a time. The `tokenizers` crate holds over a hundred bytes for
//! each byte that it is given.
//!
//! No place is safe to cut for every tokenizer, so each cut is tried. It must fall between two
//! tokens, and the next window, which starts a little before it, must reach it with the same ids.

use std::ops::Range;

use crate::Result;

const WINDOW_BYTES: usize = 32 << 10;
const MIN_OVERLAP_BYTES: usize = 512;
/// The cuts that are tried before a window grows instead.
const TRIES: usize = 32;

pub(super) struct Windows<'a> {
    text: &'a str,
    length: usize,
    overlap: usize,
}

/// The end of a window.
struct Cut {
    /// The ids of the window.
    ids: Vec<u32>,
    next_start: usize,
    /// How many of the next window's ids lie before the cut.
    repeated: usize,
}

type Encode<'a> = &'a dyn Fn(&str) -> Result<Vec<u32>>;

impl<'a> Windows<'a> {
    /// `longest_marker` is the length in bytes of the longest added token.
    pub fn new(text: &'a str, longest_marker: usize) -> Self {
        let overlap = MIN_OVERLAP_BYTES.max(4 * longest_marker);
        Self { text, length: WINDOW_BYTES.max(8 * overlap), overlap }
    }

    /// Ranges that cover the text, such that every marker lies whole in one of them.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let range = |start| self.floor(start)..self.floor(start + self.length + self.overlap);
        (0..self.text.len()).step_by(self.length).map(range)
    }

    /// What `encode` would make of the whole text.
    pub fn ids(&self, encode: Encode) -> Result<Vec<u32>> {
        let (mut ids, mut start, mut repeated, mut length) = (Vec::new(), 0, 0, self.length);
        while start + length + self.overlap < self.text.len() {
            match self.cut(start, start + length, encode)? {
                Some(cut) => {
                    ids.extend(cut.ids.into_iter().skip(repeated));
                    (start, repeated, length) = (cut.next_start, cut.repeated, self.length);
                }
                None => length *= 2,
            }
        }
        ids.extend(encode(&self.text[start..])?.into_iter().skip(repeated));
        Ok(ids)
    }

    /// Ends the window that begins at `start`, soon after `earliest`.
    fn cut(&self, start: usize, earliest: usize, encode: Encode) -> Result<Option<Cut>> {
        for end in self.candidates(earliest).take(TRIES) {
            let next_start = self.floor(end - self.overlap);
            let before = encode(&self.text[next_start..end])?;
            let around = encode(&self.text[next_start..self.floor(end + self.overlap)])?;
            if around.starts_with(&before) {
                let ids = encode(&self.text[start..end])?;
                let agree = !before.is_empty() && ids.ends_with(&before[before.len() / 2..]);
                return Ok(agree.then_some(Cut { ids, next_start, repeated: before.len() }));
            }
        }
        Ok(None)
    }

    /// How a word, a number or a run of spaces is split can depend on its far end, so no cut is
    /// tried inside one.
    fn candidates(&self, earliest: usize) -> impl Iterator<Item = usize> {
        let from = self.floor(earliest);
        let rest = &self.text[from..];
        let pairs = rest.chars().zip(rest.char_indices().skip(1));
        pairs.filter_map(move |(left, (at, right))| {
            let in_word = left.is_alphabetic() && right.is_alphabetic();
            let in_number = left.is_numeric() && right.is_numeric();
            (!left.is_whitespace() && !in_word && !in_number).then_some(from + at)
        })
    }

    /// The last boundary of a character that is not past `offset`.
    fn floor(&self, offset: usize) -> usize {
        (0..=offset.min(self.text.len())).rfind(|&at| self.text.is_char_boundary(at)).unwrap_or(0)
    }
}
