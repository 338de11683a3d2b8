//! Printing a model's reply.

use std::io;

use ggml_torch::text::{Chat, Reply, ReplyFormat, ReplyParser, Tokenizer};

use crate::output;

/// The reply's format, if its reasoning could not be told from its answer without one. Reasoning
/// between markers that show, such as `<think>`, is printed as it comes.
pub fn hidden_format(tokenizer: &Tokenizer, chat: &Chat) -> Option<ReplyFormat> {
    ReplyFormat::new(tokenizer, chat).ok().filter(ReplyFormat::has_hidden_markers)
}

/// Sends the answer to stdout, and reasoning that a format sets apart to stderr.
pub struct Printer {
    parser: Option<ReplyParser>,
    is_reasoning: bool,
}

impl Printer {
    pub fn new(format: Option<&ReplyFormat>) -> Self {
        Self { parser: format.map(ReplyFormat::parser), is_reasoning: false }
    }

    pub fn push(&mut self, text: &str) -> io::Result<()> {
        match self.parser.as_mut().map(|parser| parser.push(text)) {
            Some(part) => self.print(&part),
            None => output::text(text),
        }
    }

    pub fn finish(&mut self) -> io::Result<()> {
        let rest = self.parser.as_mut().map(ReplyParser::finish).unwrap_or_default();
        self.print(&rest).map(|()| self.end_reasoning())
    }

    fn print(&mut self, part: &Reply) -> io::Result<()> {
        if !part.reasoning.is_empty() {
            output::aside(if self.is_reasoning { "" } else { "[thinking: " });
            output::aside(&part.reasoning);
            self.is_reasoning = true;
        }
        let answer = answer(part);
        if !answer.is_empty() {
            self.end_reasoning();
        }
        output::text(&answer)
    }

    fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.is_reasoning) {
            output::note("]");
        }
    }
}

/// The content, and a line for each call.
pub fn answer(reply: &Reply) -> String {
    let calls = reply.tool_calls.iter().map(|call| format!("\n{}({})", call.name, call.arguments));
    reply.content.clone() + &String::from_iter(calls)
}
