//! Chooses and applies a tokenizer's chat templates.

use std::sync::{Arc, Once};

use super::conventions::{DEFAULT_TEMPLATE, TOOL_TEMPLATE};
use super::guard::Guarded;
use super::tokenizer::Parts;
use super::{Chat, Tokenizer, jinja};
use crate::{Error, Result};

impl Tokenizer {
    /// This tokenizer with one chat template for every chat: Jinja source, or the name of one of
    /// the checkpoint's templates, such as `rag`.
    #[must_use]
    pub fn with_chat_template(mut self, template: impl Into<String>) -> Self {
        let (parts, template) = (Arc::make_mut(&mut self.0), template.into());
        let templates = &mut parts.conventions.chat_templates;
        let source = templates.get(&template).cloned().unwrap_or(template);
        templates.remove(TOOL_TEMPLATE);
        templates.insert(DEFAULT_TEMPLATE.to_owned(), source);
        parts.tools_warning = Arc::new(Once::new());
        parts.reserve_markers();
        self
    }

    /// The prompt that asks for the next reply in `chat`, as transformers'
    /// `apply_chat_template` tokenizes it. Only the template can produce a control token: where a
    /// message spells one, it stays text.
    ///
    /// A chat with `tools` takes the checkpoint's `tool_use` template, if it has one. If the
    /// template ignores the tools, a warning is logged, once.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        Guarded::chat(self, chat)?.ids(self)
    }

    /// The text of the prompt that [`encode_chat`](Self::encode_chat) encodes, for display.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let text = self.render(chat)?;
        if let Some(without) = chat.without_tools().filter(|_| !self.0.tools_warning.is_completed())
            && self.render(&without).is_ok_and(|other| other == text)
        {
            self.0.tools_warning.call_once(|| {
                log::warn!("the chat template ignores `tools`, so the model is not told of them");
            });
        }
        Ok(text)
    }

    pub(super) fn render(&self, chat: &Chat) -> Result<String> {
        jinja::render(self.template_for(chat)?, &self.0.conventions.roles, chat)
    }

    /// The source of the template that renders `chat`.
    pub(super) fn template_for(&self, chat: &Chat) -> Result<&str> {
        let templates = &self.0.conventions.chat_templates;
        let for_tools = templates.get(TOOL_TEMPLATE).filter(|_| chat.tools().is_some());
        let source = for_tools.or(templates.get(DEFAULT_TEMPLATE)).ok_or_else(|| {
            Error::ChatTemplate(match Vec::from_iter(templates.keys()) {
                names if names.is_empty() => "the checkpoint has none".into(),
                names => format!("the checkpoint has no default one, only {names:?}"),
            })
        })?;
        Ok(source)
    }
}

impl Parts {
    /// Reserves the control tokens, and the markers that the templates build turns from, which
    /// some checkpoints do not call special.
    pub fn reserve_markers(&mut self) {
        let is_turn_marker = |text: &str| {
            (["<|", "<\u{FF5C}"].iter().any(|opener| text.starts_with(opener))
                || text.ends_with("|>"))
                && self.conventions.chat_templates.values().any(|source| source.contains(text))
        };
        let reserved = (self.added_tokens().iter())
            .filter(|(id, token)| self.control.contains(id) || is_turn_marker(&token.content));
        self.reserved = reserved.map(|(&id, _)| id).collect();
    }
}
