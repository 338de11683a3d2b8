//! [`TextStream`]: decoding one token at a time.

use std::ops::Range;

use super::Tokenizer;

/// Turns tokens into text as they arrive. It holds back the bytes of an unfinished character,
/// and text that may turn out to be a stop string.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    stop_strings: Vec<String>,
    unfinished: Vec<u8>,
    held: String,
    /// Where `held` spells control tokens for the stop strings alone.
    hidden: Vec<Range<usize>>,
    /// Whether the next token is the first of a text, whose leading space may not be text.
    at_start: bool,
    stopped: bool,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer) -> Self {
        let (stop_strings, unfinished, held, hidden) = Default::default();
        Self { tokenizer, stop_strings, unfinished, held, hidden, at_start: false, stopped: false }
    }

    /// Whether the tokens are a text of their own, and do not continue another.
    pub(crate) fn starts_text(self, at_start: bool) -> Self {
        Self { at_start, ..self }
    }

    /// Ends the text before the first `stop` in it, or before another stop string if that comes
    /// sooner. It can spell a control token, even one that is not shown. An empty string never
    /// stops it.
    #[must_use]
    pub fn stop_at(mut self, stop: impl Into<String>) -> Self {
        self.stop_strings.extend(Some(stop.into()).filter(|stop| !stop.is_empty()));
        self
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> String {
        if self.stopped {
            return String::new();
        }
        match self.tokenizer.hidden_spelling(token) {
            Some(spelling) if self.stop_strings.iter().any(|stop| names(stop, spelling)) => {
                self.held += &String::from_utf8_lossy(&std::mem::take(&mut self.unfinished));
                self.hidden.push(self.held.len()..self.held.len() + spelling.len());
                self.held += spelling;
            }
            Some(_) => {}
            None => self.hold(token),
        }

        let stop = self.stop_strings.iter().filter_map(|stop| self.held.find(stop)).min();
        if let Some(start) = stop {
            self.stopped = true;
            self.held.truncate(start);
            self.unfinished.clear();
            return self.flush();
        }
        let may_stop = |&start: &usize| {
            self.stop_strings.iter().any(|stop| stop.starts_with(&self.held[start..]))
        };
        let doubtful = self.held.char_indices().map(|(start, _)| start).find(may_stop);
        self.release(doubtful.unwrap_or(self.held.len()))
    }

    fn hold(&mut self, token: u32) {
        self.unfinished.extend(self.tokenizer.bytes(token, std::mem::take(&mut self.at_start)));
        let last_flaw = self.unfinished.utf8_chunks().last().map_or(&[][..], |c| c.invalid());
        let cut_off = str::from_utf8(last_flaw).is_err_and(|error| error.error_len().is_none());
        let whole = self.unfinished.len() - if cut_off { last_flaw.len() } else { 0 };
        self.held += &String::from_utf8_lossy(self.unfinished.drain(..whole).as_slice());
    }

    /// Takes the first `length` bytes that are held, and returns what is shown of them.
    fn release(&mut self, length: usize) -> String {
        let is_shown = |at: &usize| !self.hidden.iter().any(|range| range.contains(at));
        let shown = self.held[..length].char_indices().filter(|(at, _)| is_shown(at));
        let text = shown.map(|(_, c)| c).collect();
        self.held.drain(..length);
        self.hidden.retain_mut(|range| {
            *range = range.start.saturating_sub(length)..range.end.saturating_sub(length);
            range.start < self.held.len() && range.end > 0
        });
        text
    }

    /// Whether a stop string has appeared. No text follows it.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// The text held back, for when no more tokens come. A cut-off character becomes U+FFFD.
    pub fn flush(&mut self) -> String {
        self.release(self.held.len())
            + &String::from_utf8_lossy(&std::mem::take(&mut self.unfinished))
    }
}

/// Whether `stop` is meant for a control token: it holds its spelling, or the start of it, as `<|`
/// does. A word such as `user` is not meant for `<|user|>`.
fn names(stop: &str, spelling: &str) -> bool {
    stop.contains(spelling) || stop.len() > 1 && spelling.starts_with(stop)
}
