//! Keeps users' text from becoming control tokens.
//!
//! Encoding the messages apart from the template would change the ids of ordinary text, since
//! merges cross the joins. So the prompt is encoded whole, with a guard character inside each
//! control token that a user spelled. The guard hides the token from the search for markers, and
//! is removed before the text is split and merged.

use rustc_hash::FxHashSet;

use super::{Chat, Tokenizer};
use crate::{Error, Result};

pub(super) struct Guarded {
    text: String,
    guard: Option<char>,
}

impl Guarded {
    /// A text that comes from a user as a whole.
    pub fn text(tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        let guard = Guard::new(tokenizer, text)?;
        Ok(Self { text: guard.hide_spelled(text), guard: Some(guard.mark) })
    }

    /// The rendering of a chat, whose strings all come from users.
    pub fn chat(tokenizer: &Tokenizer, chat: &Chat) -> Result<Self> {
        let text = tokenizer.render_chat(chat)?;
        let guard = Guard::new(tokenizer, &text)?;
        let traced = chat.map_strings(&|text| guard.mark_openers(text));
        if traced == *chat {
            return Ok(Self { text, guard: None });
        }
        // Tracing every character that could open a token also catches one that the template
        // puts together, by joining messages or by removing a word from one.
        let text = match tokenizer.render(&traced) {
            Ok(traced) if traced.replace(guard.mark, "") == text => guard.hide(&text, &traced),
            // The template looks for markup such as `</think>`, which the tracing broke up.
            _ => tokenizer.render(&chat.map_strings(&|text| guard.hide_spelled(text)))?,
        };
        Ok(Self { text, guard: Some(guard.mark) })
    }

    pub fn ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        tokenizer.ids(&self.text, self.guard)
    }
}

struct Guard<'a> {
    tokenizer: &'a Tokenizer,
    /// A private-use character that the text does not contain.
    mark: char,
    /// The first characters of the control tokens.
    openers: FxHashSet<char>,
}

impl<'a> Guard<'a> {
    fn new(tokenizer: &'a Tokenizer, text: &str) -> Result<Self> {
        let mut private = '\u{F0000}'..=char::MAX;
        let taken: FxHashSet<char> = text.chars().filter(|c| private.contains(c)).collect();
        let mark = private.find(|c| !taken.contains(c)).ok_or_else(|| {
            Error::InvalidArgument("the text contains every private-use character".into())
        })?;
        let opener = |id: &u32| tokenizer.0.added_tokens().get(id)?.content.chars().next();
        Ok(Self {
            tokenizer,
            mark,
            openers: tokenizer.0.reserved.iter().filter_map(opener).collect(),
        })
    }

    fn mark_openers(&self, text: &str) -> String {
        let marked = |c| [Some(c), self.openers.contains(&c).then_some(self.mark)];
        text.chars().flat_map(marked).flatten().collect()
    }

    /// `traced`, which is `text` with marks, with only the marks that lie inside control tokens.
    fn hide(&self, text: &str, traced: &str) -> String {
        let mut spans = self.tokenizer.reserved_spans(text).into_iter().peekable();
        let mut offset = 0;
        let keep = |&c: &char| {
            if c != self.mark {
                offset += c.len_utf8();
                return true;
            }
            while spans.next_if(|span| span.end <= offset).is_some() {}
            spans.peek().is_some_and(|span| span.start < offset)
        };
        traced.chars().filter(keep).collect()
    }

    fn hide_spelled(&self, text: &str) -> String {
        self.hide(text, &self.mark_openers(text))
    }
}
