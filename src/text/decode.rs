//! Ids to text.

use std::sync::Arc;

use tokenizers::Decoder;
use tokenizers::decoders::DecoderWrapper;

use super::bytes::{byte_level_entry, fallback_byte, is_byte_level};
use super::tokenizer::{Parts, failed};
use super::{TextStream, Tokenizer};
use crate::Result;

impl Tokenizer {
    /// The text of `ids`. Ids outside the vocabulary have none, and neither have control tokens
    /// unless they are [shown](Self::show_control_tokens).
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let printed = ids.iter().copied().filter(|&id| self.hidden_spelling(id).is_none());
        if let Some(DecoderWrapper::ByteLevel(_)) = self.0.pipeline.get_decoder() {
            let bytes: Vec<u8> = printed.flat_map(|id| self.bytes(id, false)).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        }
        self.0.pipeline.decode(&Vec::from_iter(printed), false).map_err(failed)
    }

    /// A decoder for the tokens that continue a text, one at a time.
    pub fn stream(&self) -> TextStream {
        TextStream::new(self.clone())
    }

    /// This tokenizer, decoding and streaming control tokens as their spellings if `show` is set,
    /// as llama.cpp's `--special` does.
    ///
    /// ```
    /// let tokenizer = ggml_torch::text::Tokenizer::open("tests/data/text/chat")?;
    /// let ids = tokenizer.encode("<|im_start|>Hello", false)?;
    /// assert_eq!(tokenizer.decode(&ids)?, "Hello");
    /// assert_eq!(tokenizer.show_control_tokens(true).decode(&ids)?, "<|im_start|>Hello");
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[must_use]
    pub fn show_control_tokens(mut self, show: bool) -> Self {
        Arc::make_mut(&mut self.0).show_control = show;
        self
    }

    /// This tokenizer, showing the control tokens that the `markers` spell.
    pub(super) fn showing(&self, markers: &[&str]) -> Self {
        let tokens = markers.iter().flat_map(|marker| self.control_tokens_in(marker));
        let (mut tokenizer, shown) = (self.clone(), Vec::from_iter(tokens.map(|(_, id)| id)));
        if shown != self.0.shown {
            Arc::make_mut(&mut tokenizer.0).shown = shown;
        }
        tokenizer
    }

    /// The bytes that `id` adds to a text, which need not be whole characters. A control token has
    /// none unless it is [shown](Self::show_control_tokens), and neither has an unknown id.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        if self.hidden_spelling(id).is_some() { Vec::new() } else { self.bytes(id, false) }
    }

    /// The spelling of `id`, if it is a control token that is not shown.
    pub(super) fn hidden_spelling(&self, id: u32) -> Option<&str> {
        let Parts { show_control, control, shown, .. } = &*self.0;
        let is_hidden = !show_control && control.contains(&id) && !shown.contains(&id);
        is_hidden.then(|| &*self.0.added_tokens()[&id].content)
    }

    /// The bytes that `id` adds to a text, or starts one with. They need not be whole characters.
    pub(super) fn bytes(&self, id: u32, starts_text: bool) -> Vec<u8> {
        let pipeline = &self.0.pipeline;
        let Some(token) = pipeline.id_to_token(id) else { return Vec::new() };
        let Some(decoder) = pipeline.get_decoder() else {
            return if starts_text { token.into() } else { format!(" {token}").into() };
        };
        if is_byte_level(decoder) {
            return byte_level_entry(token, self.0.added_tokens().contains_key(&id));
        }
        match fallback_byte(&token) {
            Some(byte) if !(starts_text && byte.is_ascii()) => return vec![byte],
            _ if starts_text => return decoder.decode(vec![token]).unwrap_or_default().into(),
            _ => {}
        }
        // Decoders treat the first token of a text apart, so this one follows another.
        let text = decoder.decode(vec!["a".to_owned(), token]).unwrap_or_default();
        text.strip_prefix('a').unwrap_or(&text).into()
    }
}
