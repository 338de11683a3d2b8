//! [`Tokenizer`]: text to ids and back.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tokenizers::decoders::DecoderWrapper;
use tokenizers::{
    Decoder, Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
    Tokenizer as Pipeline,
};

use super::conventions::{BOS, Conventions, END_MARKERS, EOS};
use super::guard::Guarded;
use super::{Chat, TextStream, folder, gguf, jinja};
use crate::checkpoint::{Checkpoint, Gguf, Metadata};
use crate::{Error, Result};

/// The regular expressions that split text give up, by a panic, on runs a few times this long.
const MAX_RUN_CHARS: usize = 2_000_000;

/// A checkpoint's vocabulary, with its special tokens and chat template. Clones share the
/// vocabulary.
///
/// ```
/// use ggml_torch::text::Tokenizer;
///
/// let tokenizer = Tokenizer::open("tests/data/text/chat")?;
/// let ids = tokenizer.encode("Hello there", true)?;
/// assert_eq!(tokenizer.decode(&ids)?, "Hello there");
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(pub(super) Arc<Parts>);

#[derive(Clone)]
pub(super) struct Parts {
    pub pipeline: Arc<Pipeline>,
    pub conventions: Conventions,
    /// What `encode` puts before and after a text.
    pub prefix: Vec<u32>,
    suffix: Vec<u32>,
    /// Tokens that steer the model, which a user's message must not be able to spell.
    pub control: FxHashSet<u32>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    /// The tokenizer of a GGUF file or a Hugging Face folder.
    pub fn open(checkpoint: impl AsRef<Path>) -> Result<Self> {
        Self::read(checkpoint.as_ref(), None)
    }

    /// As [`open`](Self::open), but with the vocabulary of a `tokenizer.json` file in place of
    /// the checkpoint's. The chat template and the special tokens remain the checkpoint's.
    pub fn open_with(checkpoint: impl AsRef<Path>, json: impl AsRef<Path>) -> Result<Self> {
        Self::read(checkpoint.as_ref(), Some(folder::pipeline_from_json(json.as_ref())?))
    }

    /// The tokenizer that the metadata of a GGUF file describes.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        Self::assemble(gguf::pipeline(metadata)?, gguf::conventions(metadata)?)
    }

    fn read(path: &Path, replacement: Option<Pipeline>) -> Result<Self> {
        if folder::has_vocabulary(path) {
            return Self::read_folder(path, replacement);
        }
        let checkpoint = Checkpoint::open(path)?;
        match (checkpoint.gguf().map(Gguf::metadata), replacement) {
            (Some(metadata), None) => Self::from_metadata(metadata),
            (Some(metadata), Some(pipeline)) => {
                Self::assemble(pipeline, gguf::conventions(metadata)?)
            }
            (None, replacement) => {
                Self::read_folder(checkpoint.folder().unwrap_or(path), replacement)
            }
        }
    }

    pub(super) fn read_folder(folder: &Path, replacement: Option<Pipeline>) -> Result<Self> {
        let pipeline = replacement.map_or_else(|| folder::pipeline(folder), Ok)?;
        let conventions = folder::conventions(folder, &pipeline)?;
        Self::assemble(pipeline, conventions)
    }

    fn assemble(pipeline: Pipeline, conventions: Conventions) -> Result<Self> {
        let role = |role| pipeline.token_to_id(conventions.roles.get(role)?);
        let markers = pipeline.get_added_vocabulary().get_vocab();

        let mut end_tokens: Vec<u32> = role(EOS).into_iter().collect();
        let by_spelling = END_MARKERS.iter().filter_map(|&text| markers.get(text));
        for id in conventions.end_tokens.iter().chain(by_spelling) {
            if !end_tokens.contains(id) {
                end_tokens.push(*id);
            }
        }

        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let control = added.iter().filter(|(id, token)| {
            let text = &token.content;
            token.special
                || end_tokens.contains(id)
                || text.starts_with("<|") && text.ends_with("|>")
        });
        let control = control.map(|(&id, _)| id).collect();

        let sample = pipeline.encode_fast("a", true).map_err(failed)?;
        let (ids, is_added) = (sample.get_ids(), sample.get_special_tokens_mask());
        let start = is_added.iter().take_while(|&&added| added == 1).count();
        let end = is_added.iter().rposition(|&added| added == 0).map_or(ids.len(), |last| last + 1);
        let prefix = match (conventions.add_bos, role(BOS)) {
            (Some(false), _) => Vec::new(),
            (Some(true), Some(bos)) => vec![bos],
            _ => ids[..start].to_vec(),
        };
        let (pipeline, suffix) = (Arc::new(pipeline), ids[end..].to_vec());
        Ok(Self(Arc::new(Parts { pipeline, conventions, prefix, suffix, control, end_tokens })))
    }

    /// This tokenizer with another Jinja chat template.
    #[must_use]
    pub fn with_chat_template(mut self, template: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).conventions.chat_template = Some(template.into());
        self
    }

    /// The ids of `text`, in which the spelling of a control token is that token. For text that
    /// must stay text, use [`encode_chat`](Self::encode_chat).
    ///
    /// `add_special_tokens` adds what the model expects around a text, usually BOS or nothing.
    /// A text that starts with BOS gets no second one.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let ids = self.ids(text, None)?;
        Ok(if add_special_tokens { self.framed(ids) } else { ids })
    }

    /// The ids of a document, all of which stays text.
    pub(crate) fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.framed(Guarded::text(self, text)?.ids(self)?))
    }

    fn framed(&self, ids: Vec<u32>) -> Vec<u32> {
        let Parts { prefix, suffix, .. } = &*self.0;
        [prefix, ids.strip_prefix(&prefix[..]).unwrap_or(&ids), suffix].concat()
    }

    /// The prompt that asks for the next reply in `chat`, as transformers'
    /// `apply_chat_template` tokenizes it. Only the template can produce a control token: where a
    /// message spells one, it stays text.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        Guarded::chat(self, chat)?.ids(self)
    }

    /// The text of the prompt that [`encode_chat`](Self::encode_chat) encodes, for display.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let Conventions { chat_template, roles, .. } = &self.0.conventions;
        let missing = || Error::ChatTemplate("the checkpoint has none".into());
        jinja::render(chat_template.as_deref().ok_or_else(missing)?, roles, chat)
    }

    /// The text of `ids`. Control tokens and ids outside the vocabulary have none.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let printed: Vec<u32> = ids.iter().copied().filter(|id| self.is_printed(*id)).collect();
        self.0.pipeline.decode(&printed, false).map_err(failed)
    }

    /// A decoder for the tokens that continue a text, one at a time.
    pub fn stream(&self) -> TextStream {
        TextStream::new(self.clone())
    }

    /// The id of the vocabulary entry that is spelled `token`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.0.pipeline.token_to_id(token)
    }

    /// The tokens that end a text or a turn, EOS first.
    pub fn end_tokens(&self) -> &[u32] {
        &self.0.end_tokens
    }

    /// The token that every text starts with, if the model expects one.
    pub(crate) fn leading_bos(&self) -> Option<u32> {
        self.0.prefix.first().copied()
    }

    fn is_printed(&self, id: u32) -> bool {
        !self.0.control.contains(&id)
    }

    /// Cuts the markers out of `text`, and normalizes the rest.
    fn find_markers(&self, text: &str) -> PreTokenizedString {
        let pipeline = &self.0.pipeline;
        pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text)
    }

    /// Where `text` spells control tokens, in order.
    pub(super) fn control_spans(&self, text: &str) -> Vec<Range<usize>> {
        let pieces = self.find_markers(text);
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        pieces
            .filter(|(_, _, tokens)| {
                tokens.iter().flatten().any(|t| self.0.control.contains(&t.id))
            })
            .map(|(_, (start, end), _)| start..end)
            .collect()
    }

    /// The ids of `text` without the `guard` characters, each of which hides a marker.
    pub(super) fn ids(&self, text: &str, guard: Option<char>) -> Result<Vec<u32>> {
        check_runs(text)?;
        let mut pieces = self.find_markers(text);
        if let Some(guard) = guard {
            let unguard = pieces.normalize(|piece| {
                piece.filter(|c| c != guard);
                Ok(())
            });
            unguard.map_err(failed)?;
        }
        if let Some(pre_tokenizer) = self.0.pipeline.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces).map_err(failed)?;
        }
        pieces.tokenize(|piece| self.merge(piece.get())).map_err(failed)?;
        let pieces = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None).into_iter();
        Ok(pieces.flat_map(|(_, _, tokens)| tokens.iter().flatten()).map(|t| t.id).collect())
    }

    /// The tokens of a piece of plain text. Where merges lead to a control token, it is spelled out.
    fn merge(&self, piece: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.0.pipeline.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(piece)? {
            if self.0.control.contains(&token.id) && piece.contains(&token.value) {
                for c in token.value.chars() {
                    tokens.extend(model.tokenize(c.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }

    /// The bytes that `id` adds to a text. They need not be whole characters.
    pub(super) fn bytes(&self, id: u32) -> Vec<u8> {
        let pipeline = &self.0.pipeline;
        let Some(token) = pipeline.id_to_token(id).filter(|_| self.is_printed(id)) else {
            return Vec::new();
        };
        let Some(decoder) = pipeline.get_decoder() else { return format!(" {token}").into() };
        if is_byte_level(decoder) {
            let marker = pipeline.get_added_vocabulary().get_vocab().contains_key(&token);
            let bytes = token.chars().map(byte_of).collect::<Option<_>>().filter(|_| !marker);
            return bytes.unwrap_or_else(|| token.into());
        }
        if let Some(byte) = fallback_byte(&token) {
            return vec![byte];
        }
        // Decoders treat the first token of a text apart, so this one follows another.
        let text = decoder.decode(vec!["a".to_owned(), token]).unwrap_or_default();
        text.strip_prefix('a').unwrap_or(&text).into()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("end_tokens", &self.end_tokens()).finish_non_exhaustive()
    }
}

pub(super) fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::ByteLevel(_) => true,
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
        _ => false,
    }
}

/// The byte that a character of a byte-level vocabulary stands for. The printable bytes of
/// Latin-1 stand for themselves, and the other 68 follow in order from U+0100.
fn byte_of(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code.try_into().ok(),
        code => (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).nth(code.checked_sub(0x100)? as usize),
    }
}

/// The byte of a SentencePiece entry such as `<0x0A>`.
pub(super) fn fallback_byte(token: &str) -> Option<u8> {
    let hex = token.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?;
    u8::from_str_radix(hex, 16).ok()
}

fn check_runs(text: &str) -> Result<()> {
    let (mut length, mut blank) = (0, false);
    for c in text.chars() {
        length = if c.is_whitespace() == blank { length + 1 } else { 1 };
        blank = c.is_whitespace();
        if length > MAX_RUN_CHARS {
            return Err(Error::InvalidArgument(format!(
                "the text has a word, or a run of spaces, of over {MAX_RUN_CHARS} characters"
            )));
        }
    }
    Ok(())
}

fn failed(reason: tokenizers::Error) -> Error {
    Error::Config(format!("the tokenizer failed: {reason}"))
}
