//! Finds a short way to complete a JSON text, by asking its parser byte after byte.

use llguidance::Matcher;
use llguidance::toktrie::{TokEnv, TokTrie};

use super::position::Position;

/// A search gives up past so many bytes.
const MAX_BYTES: usize = 4096;
/// Bytes that a pattern is likely to wait for come first.
const LIKELY: &[u8] = b"0a\"@.:-/123456789";

pub(super) struct Search {
    vocabulary: TokEnv,
    /// The token of each byte alone, which the trie is slow to find.
    byte_tokens: [Option<u32>; 256],
}

impl Search {
    pub fn new(vocabulary: TokEnv) -> Self {
        let byte_tokens = std::array::from_fn(|byte| vocabulary.tok_trie().token_id(&[byte as u8]));
        Self { vocabulary, byte_tokens }
    }

    pub fn trie(&self) -> &TokTrie {
        self.vocabulary.tok_trie()
    }

    /// Tokens that complete the text which `matcher` has taken. It may miss a shorter way, or all.
    pub fn ending(&self, mut matcher: Matcher, mut position: Position) -> Option<Vec<u32>> {
        let is_opener = |byte: &u8| b"[{\\".contains(byte);
        let ends_a_value = |byte: &u8| b"\",}]".contains(byte);
        let others = (b'!'..=b'~').filter(|byte| !LIKELY.contains(byte) && !is_opener(byte));
        let mut fillers = Vec::from_iter(LIKELY.iter().copied().chain(others).chain(0xc2..0xf5));
        let mut text = Vec::new();
        // The latest filler, with the text's length and depth before it.
        let mut latest: Option<(usize, usize, usize)> = None;
        while !matcher.is_accepting().ok()? {
            let mut bytes = matcher.compute_ff_bytes();
            if bytes.is_empty() {
                let mut first = |among: &[u8]| {
                    among.iter().copied().find(|&byte| self.allows(&mut matcher, byte))
                };
                let closer = first(if position.is_in_string() { b"\"" } else { b"}],:" });
                let mut byte = closer.or_else(|| first(&fillers));
                if let (None, Some(_)) = (closer, byte) {
                    // A filler that has led deeper, or not out of its value, lets the others go
                    // first. That leads out of a schema's recursion, and out of a pattern's loop.
                    if let Some((filler, start, depth)) = latest
                        && (position.depth > depth || !text[start..].iter().any(ends_a_value))
                    {
                        fillers[filler..].rotate_left(1);
                        byte = first(&fillers);
                    }
                    let filler = fillers.iter().position(|&filler| Some(filler) == byte);
                    latest = filler.map(|filler| (filler, text.len(), position.depth));
                }
                let byte = byte.or_else(|| first(b"[{ \\\n"));
                let byte = byte.or_else(|| first(&Vec::from_iter(0x80..0xc0)))?;
                bytes.push(byte);
            }
            if text.len() + bytes.len() > MAX_BYTES {
                return None;
            }
            matcher.consume_tokens(&self.spelled(&bytes)?).ok()?;
            position.advance(&bytes);
            text.extend(bytes);
        }
        self.spelled(&text)
    }

    /// `token` and what it leaves of an `ending`, if those complete the text as well.
    ///
    /// That holds for most tokens, which add to a value or spell what had to come.
    pub fn ending_through(
        &self,
        matcher: &mut Matcher,
        token: u32,
        ending: &[u32],
    ) -> Option<Vec<u32>> {
        let text = self.trie().decode_raw(ending);
        let mut rest = &text[..];
        for &byte in self.trie().token(token) {
            rest = rest.strip_prefix(&[byte]).unwrap_or(rest);
        }
        let mut tokens = [&[token], &self.spelled(rest)?[..], &[self.trie().eos_token()]].concat();
        (matcher.validate_tokens(&tokens).ok()? == tokens.len()).then_some(())?;
        tokens.pop();
        Some(tokens)
    }

    /// JSON has no place for a control character that is not white space.
    pub fn is_in_free_text(&self, matcher: &mut Matcher) -> bool {
        let known = (1..9).find(|&byte| self.byte_tokens[usize::from(byte)].is_some());
        known.is_some_and(|byte| self.allows(matcher, byte))
    }

    fn allows(&self, matcher: &mut Matcher, byte: u8) -> bool {
        let token = self.byte_tokens[usize::from(byte)];
        token.is_some_and(|token| matches!(matcher.validate_tokens(&[token]), Ok(1)))
    }

    /// `None` if the vocabulary lacks a byte, or one stands for a control token.
    fn spelled(&self, bytes: &[u8]) -> Option<Vec<u32>> {
        let tokens = self.trie().greedy_tokenize(bytes);
        let len: usize = tokens.iter().map(|&token| self.trie().token(token).len()).sum();
        (len == bytes.len() && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER)).then_some(tokens)
    }
}
