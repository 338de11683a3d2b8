//! A model's reply as content, reasoning and tool calls.

mod calls;
mod cursor;
mod fallback;
mod grammar;
mod parser;
mod syntax;
mod tools;

use std::sync::Arc;

#[cfg(feature = "grammar")]
pub(crate) use grammar::check_grammar_size;
pub use parser::ReplyParser;
use syntax::{CallSyntax, HARMONY_MARKERS, ReasoningSyntax};
use tools::Tool;

use super::{Chat, Tokenizer};
use crate::Result;

/// A reply, or the part of one that a [`ReplyParser`] has just become sure of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// What the model says to the user.
    pub content: String,
    /// What it thought first.
    pub reasoning: String,
    /// The tools that it calls.
    pub tool_calls: Vec<ToolCall>,
}

impl Reply {
    /// Adds the part that comes next.
    pub fn append(&mut self, next: Reply) {
        self.content += &next.content;
        self.reasoning += &next.reasoning;
        self.tool_calls.extend(next.tool_calls);
    }
}

/// A call of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name. Unless a grammar held the model to the tools, it may be any name.
    pub name: String,
    /// A JSON object, however the model spelled it.
    pub arguments: String,
}

/// How the next reply in a [`Chat`] marks its reasoning and its tool calls, which the chat template
/// tells. Calls are looked for only if the chat has `tools`.
///
/// ```
/// use ggml_torch::text::{Chat, ReplyFormat, Tokenizer};
///
/// let mut chat = Chat::new();
/// chat.push("user", "What time is it?").set("tools", [serde_json::json!({ "name": "now" })])?;
/// let format = ReplyFormat::new(&Tokenizer::open("tests/data/text/chat")?, &chat)?;
///
/// // Generate from `format.prompt()`, with `format.tokenizer()` in the options.
/// let reply = format.parse(r#"<think>Ask.</think>{"name": "now", "arguments": {}}"#);
/// assert_eq!((&*reply.reasoning, &*reply.tool_calls[0].name), ("Ask.", "now"));
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ReplyFormat {
    tokenizer: Tokenizer,
    chat: Arc<Chat>,
    tools: Arc<[Tool]>,
    calls: &'static CallSyntax,
    reasoning: &'static ReasoningSyntax,
    opening: Opening,
}

/// Where the prompt leaves the model's reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Opening {
    NotBegun,
    Begun,
    Ended,
}

impl ReplyFormat {
    /// The format of the reply to `chat`. Its `tools` are OpenAI's, or the `function` of each.
    pub fn new(tokenizer: &Tokenizer, chat: &Chat) -> Result<Self> {
        let (source, tools) = (tokenizer.template_for(chat)?, Tool::all_in(chat)?);
        let (calls, reasoning) = (CallSyntax::of(source), ReasoningSyntax::of(source));
        let chat = fallback::spell_out(tokenizer, chat, calls)?;
        let prompt = tokenizer.render(&chat)?;
        let opening = match prompt.trim_end() {
            end if end.ends_with(reasoning.open) => Opening::Begun,
            end if end.ends_with(reasoning.close) && !reasoning.is_harmony() => Opening::Ended,
            _ => Opening::NotBegun,
        };

        let mut markers = vec![reasoning.open, reasoning.close];
        markers.extend(HARMONY_MARKERS.iter().filter(|_| reasoning.is_harmony()));
        markers.extend(calls.markers().filter(|_| !tools.is_empty()));
        let tokenizer = tokenizer.showing(&markers);
        Ok(Self { tokenizer, chat: Arc::new(chat), tools: tools.into(), calls, reasoning, opening })
    }

    /// The prompt, as from [`Tokenizer::encode_chat`]. Tools, past calls and their results that
    /// the template would leave out are written into the messages.
    pub fn prompt(&self) -> Result<Vec<u32>> {
        self.tokenizer.encode_chat(&self.chat)
    }

    /// The tokenizer to decode the reply with. It shows the control tokens that the format uses.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Whether reasoning is marked by control tokens, as gpt-oss's is. In a text that is decoded as
    /// usual, it then runs into the content.
    pub fn has_hidden_markers(&self) -> bool {
        !self.tokenizer.control_tokens_in(self.reasoning.close).is_empty()
    }

    /// A parser for the reply as it streams.
    pub fn parser(&self) -> ReplyParser {
        ReplyParser::new(self.clone())
    }

    /// Parses a whole reply.
    pub fn parse(&self, text: &str) -> Reply {
        let mut parser = self.parser();
        let mut reply = parser.push(text);
        reply.append(parser.finish());
        reply
    }
}
