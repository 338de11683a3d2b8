//! [`ReplyParser`]: a reply's parts, while it streams.

use super::cursor::Cursor;
use super::syntax::{HARMONY_BODY, HARMONY_CHANNEL, HARMONY_END, HARMONY_START};
use super::tools::is_name_char;
use super::{Opening, Reply, ReplyFormat, ToolCall};

const RECIPIENT: &str = "to=";

/// A block of calls may hold its closing marker in strings this often. Each costs a new reading.
const MAX_FALSE_ENDS: usize = 256;

/// Splits a reply into content, reasoning and tool calls as its text arrives. However the text is
/// cut, the parts add up to the same [`Reply`].
///
/// It holds back what may be the start of a marker, and gives each call whole. White space beside a
/// marker is dropped. What is marked as a call and is not one, or is cut short, becomes content.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    format: ReplyFormat,
    state: State,
    held: String,
    /// Whether the last thing was a marker, after which white space is dropped.
    is_after_marker: bool,
}

#[derive(Clone, Debug)]
enum State {
    /// Reasoning may yet begin.
    Start,
    Reasoning,
    /// A call without markers may yet begin.
    BeforeContent,
    Content,
    /// `held` starts with a block of calls, which does not end before `searched`.
    Calls {
        searched: usize,
        false_ends: usize,
    },
    /// Before the body of a Harmony message.
    Header,
    /// The body of a Harmony message to this tool.
    Arguments(String),
}

impl ReplyParser {
    pub(super) fn new(format: ReplyFormat) -> Self {
        let state = match format.opening {
            Opening::Begun => State::Reasoning,
            _ if format.reasoning.is_harmony() => State::Header,
            Opening::NotBegun => State::Start,
            Opening::Ended => State::BeforeContent,
        };
        let is_after_marker = format.opening == Opening::Begun;
        Self { format, state, held: String::new(), is_after_marker }
    }

    /// The parts that become certain with `text`.
    pub fn push(&mut self, text: &str) -> Reply {
        self.held += text;
        self.advance(false)
    }

    /// The parts that were held back, for when no more text comes.
    pub fn finish(&mut self) -> Reply {
        self.advance(true)
    }

    fn advance(&mut self, is_last: bool) -> Reply {
        let mut reply = Reply::default();
        loop {
            let next = match self.state.clone() {
                State::Start => self.start(is_last),
                State::Reasoning => self.reasoning(&mut reply, is_last),
                State::BeforeContent => self.before_content(is_last),
                State::Content => self.content(&mut reply, is_last),
                State::Calls { searched, false_ends } => {
                    self.calls(&mut reply, searched, false_ends, is_last)
                }
                State::Header => self.header(is_last),
                State::Arguments(name) => self.arguments(&mut reply, &name, is_last),
            };
            match next {
                Some(state) => self.state = state,
                None => return reply,
            }
        }
    }

    fn start(&mut self, is_last: bool) -> Option<State> {
        let (open, text) = (self.format.reasoning.open, self.held.trim_start());
        if text.starts_with(open) {
            self.pass(self.held.len() - text.len() + open.len());
            return Some(State::Reasoning);
        }
        (is_last || !open.starts_with(text)).then_some(State::BeforeContent)
    }

    fn reasoning(&mut self, reply: &mut Reply, is_last: bool) -> Option<State> {
        let syntax = self.format.reasoning;
        let end = self.release(&mut reply.reasoning, syntax.close, is_last)?;
        self.pass(end);
        Some(if syntax.is_harmony() { State::Header } else { State::BeforeContent })
    }

    fn before_content(&mut self, is_last: bool) -> Option<State> {
        if self.format.tools.is_empty() || !self.format.calls.open.is_empty() {
            return Some(State::Content);
        }
        let mut cursor = Cursor(&self.held);
        cursor.eat("[");
        if cursor.eat("{") {
            return Some(State::Calls { searched: 0, false_ends: 0 });
        }
        (is_last || !cursor.is_at_end()).then_some(State::Content)
    }

    fn content(&mut self, reply: &mut Reply, is_last: bool) -> Option<State> {
        let is_harmony = self.format.reasoning.is_harmony();
        let open = if self.format.tools.is_empty() { "" } else { self.format.calls.open };
        let marker = if is_harmony { HARMONY_END } else { open };
        let end = self.release(&mut reply.content, marker, is_last)?;
        if is_harmony {
            self.pass(end);
            return Some(State::Header);
        }
        Some(State::Calls { searched: 0, false_ends: 0 })
    }

    fn calls(
        &mut self,
        reply: &mut Reply,
        searched: usize,
        false_ends: usize,
        is_last: bool,
    ) -> Option<State> {
        let syntax = self.format.calls;
        let start = self.held.len() - self.held.trim_start().len() + syntax.open.len();
        let read = |end: usize| syntax.read(&self.held[start..end], &self.format.tools);
        let from = searched.max(start);
        let may_close = !syntax.close.is_empty() && false_ends < MAX_FALSE_ENDS;
        if may_close && let Some(at) = self.held[from..].find(syntax.close) {
            let after = from + at + syntax.close.len();
            let Some(calls) = read(from + at) else {
                return Some(State::Calls { searched: after, false_ends: false_ends + 1 });
            };
            reply.tool_calls.extend(calls);
            self.pass(after);
            return Some(State::Content);
        }
        if !is_last {
            let searched = from + doubtful_from(&self.held[from..], syntax.close);
            self.state = State::Calls { searched, false_ends };
            return None;
        }
        match read(self.held.len()) {
            Some(calls) => reply.tool_calls.extend(calls),
            None if self.is_after_marker => reply.content += self.held.trim_start(),
            None => reply.content += &self.held,
        }
        self.held.clear();
        Some(State::Content)
    }

    fn header(&mut self, is_last: bool) -> Option<State> {
        let text = self.held.trim_start();
        let starts = [HARMONY_START, HARMONY_CHANNEL, HARMONY_BODY, RECIPIENT];
        if !starts.iter().any(|start| text.starts_with(start)) {
            let may_start = !is_last && starts.iter().any(|start| start.starts_with(text));
            return (!may_start).then_some(State::Content);
        }
        let (header, _) = self.held.split_once(HARMONY_BODY)?;
        let recipient = header.split_once(RECIPIENT).filter(|_| !self.format.tools.is_empty());
        let state = match recipient.and_then(|(_, rest)| Cursor(rest).take(is_name_char)) {
            Some(name) => State::Arguments(name.strip_prefix("functions.").unwrap_or(name).into()),
            None if header.contains("analysis") => State::Reasoning,
            None => State::Content,
        };
        self.pass(header.len() + HARMONY_BODY.len());
        Some(state)
    }

    fn arguments(&mut self, reply: &mut Reply, name: &str, is_last: bool) -> Option<State> {
        // The token that ends a call also ends the reply.
        if !is_last {
            return None;
        }
        let mut cursor = Cursor(&self.held);
        let Some(call) = cursor.value().and_then(|arguments| ToolCall::new(name, arguments)) else {
            return Some(State::Content);
        };
        reply.tool_calls.push(call);
        cursor.eat(HARMONY_END);
        self.pass(self.held.len() - cursor.0.len());
        Some(State::Header)
    }

    /// Drops the first `length` bytes, which end with a marker.
    fn pass(&mut self, length: usize) {
        self.held.drain(..length);
        self.is_after_marker = true;
    }

    /// Moves to `out` the text that is sure to come before `marker` and its white space. If the
    /// marker has come, gives where it ends in what is still held.
    fn release(&mut self, out: &mut String, marker: &str, is_last: bool) -> Option<usize> {
        if self.is_after_marker {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
        }
        let found = self.held.find(marker).filter(|_| !marker.is_empty());
        let length = match found {
            Some(at) => self.held[..at].trim_end().len(),
            None if is_last || marker.is_empty() => self.held.len(),
            None => self.held[..doubtful_from(&self.held, marker)].trim_end().len(),
        };
        self.is_after_marker &= length == 0;
        out.extend(self.held.drain(..length));
        found.map(|at| at + marker.len() - length)
    }
}

/// Where the end of `text` may be the start of `marker`.
fn doubtful_from(text: &str, marker: &str) -> usize {
    let mut starts = text.len().saturating_sub(marker.len())..text.len();
    starts
        .find(|&at| text.get(at..).is_some_and(|end| marker.starts_with(end)))
        .unwrap_or(text.len())
}
