//! [`TextStream`]: decoding one token at a time.

use super::Tokenizer;

/// Turns tokens into text as they arrive. It holds back the bytes of an unfinished character,
/// and text that may turn out to be a stop string.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    stop_strings: Vec<String>,
    unfinished: Vec<u8>,
    held: String,
    stopped: bool,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer) -> Self {
        let (stop_strings, unfinished, held) = Default::default();
        Self { tokenizer, stop_strings, unfinished, held, stopped: false }
    }

    /// Ends the text before the first `stop` in it, or before another stop string if that comes
    /// sooner. An empty string never stops it.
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
        self.unfinished.extend(self.tokenizer.bytes(token));
        let last_flaw = self.unfinished.utf8_chunks().last().map_or(&[][..], |c| c.invalid());
        let cut_off = str::from_utf8(last_flaw).is_err_and(|error| error.error_len().is_none());
        let whole = self.unfinished.len() - if cut_off { last_flaw.len() } else { 0 };
        self.held += &String::from_utf8_lossy(self.unfinished.drain(..whole).as_slice());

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
        self.held.drain(..doubtful.unwrap_or(self.held.len())).collect()
    }

    /// Whether a stop string has appeared. No text follows it.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// The text held back, for when no more tokens come. A cut-off character becomes U+FFFD.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
            + &String::from_utf8_lossy(&std::mem::take(&mut self.unfinished))
    }
}
