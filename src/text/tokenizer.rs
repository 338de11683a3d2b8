//! [`Tokenizer`]: text to ids and back.

use std::collections::HashMap;
use std::fmt;
use std::hash::BuildHasher;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Once};

use rustc_hash::FxHashSet;
use tokenizers::{
    AddedToken, Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
    Tokenizer as Pipeline,
};

use super::conventions::{BOS, Conventions, EOS};
use super::end_markers::{EndMarkers, ends_a_turn};
use super::guard::Guarded;
use super::overrides::Overrides;
use super::windows::Windows;
use super::{folder, gguf, whole};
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
    pub suffix: Vec<u32>,
    /// Tokens that steer the model, and have no text unless `show_control` is set.
    pub control: FxHashSet<u32>,
    pub show_control: bool,
    /// The control tokens that have their text even so, for a reply's parser to find.
    pub shown: Vec<u32>,
    /// Tokens that a user's message must not be able to spell.
    pub reserved: FxHashSet<u32>,
    end_tokens: Vec<u32>,
    /// The length in bytes of the longest added token.
    longest_marker: usize,
    pub tools_warning: Arc<Once>,
    #[cfg(feature = "grammar")]
    pub parser_factory: Arc<std::sync::OnceLock<Result<llguidance::ParserFactory, String>>>,
}

impl Parts {
    pub fn added_tokens(&self) -> &HashMap<u32, AddedToken, impl BuildHasher> {
        &**self.pipeline.get_added_vocabulary().get_added_tokens_decoder()
    }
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
        if let Some(settings) = whole::Settings::read(metadata)? {
            return settings.tokenizer(metadata);
        }
        let (mut pipeline, conventions) = (gguf::pipeline(metadata)?, gguf::conventions(metadata)?);
        let Some(overrides) = Overrides::read(metadata)? else {
            return Self::assemble(pipeline, conventions);
        };
        overrides.apply(&mut pipeline)?;
        Ok(Self::assemble(pipeline, conventions)?.framed_by(overrides.prefix, overrides.suffix))
    }

    pub(super) fn framed_by(mut self, prefix: Vec<u32>, suffix: Vec<u32>) -> Self {
        let parts = Arc::make_mut(&mut self.0);
        (parts.prefix, parts.suffix) = (prefix, suffix);
        self
    }

    fn read(path: &Path, replacement: Option<Pipeline>) -> Result<Self> {
        if folder::has_vocabulary(path) {
            return Self::read_folder(path, replacement);
        }
        let checkpoint = Checkpoint::open(path)?;
        match (checkpoint.gguf().map(Gguf::metadata), replacement) {
            (Some(metadata), None) => Self::from_metadata(metadata),
            (Some(metadata), Some(pipeline)) => match whole::Settings::read(metadata)? {
                Some(settings) => Self::assemble(pipeline, settings.conventions()),
                None => Self::assemble(pipeline, gguf::conventions(metadata)?),
            },
            (None, replacement) => {
                Self::read_folder(checkpoint.folder().unwrap_or(path), replacement)
            }
        }
    }

    pub(super) fn read_folder(folder: &Path, replacement: Option<Pipeline>) -> Result<Self> {
        let is_own = replacement.is_none();
        let pipeline = replacement.map_or_else(|| folder::pipeline(folder), Ok)?;
        let conventions = folder::conventions(folder, &pipeline)?;
        if is_own {
            folder::check_eos(folder, &pipeline, &conventions)?;
        }
        Self::assemble(pipeline, conventions)
    }

    pub(super) fn assemble(pipeline: Pipeline, conventions: Conventions) -> Result<Self> {
        let role = |role| pipeline.token_to_id(conventions.roles.get(role)?);
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let declared = [role(EOS).as_slice(), &conventions.end_tokens].concat();
        let control: FxHashSet<u32> = (added.iter())
            .filter(|(id, t)| t.special || declared.contains(id) || ends_a_turn(&t.content))
            .map(|(&id, _)| id)
            .collect();
        let markers = added.iter().map(|(&id, token)| (&*token.content, id, token.special));
        let end_tokens = EndMarkers::among(markers).after(declared);

        let (mut prefix, mut suffix) = frame(&pipeline)?;
        match (conventions.add_bos, role(BOS)) {
            (Some(true), Some(bos)) if !prefix.contains(&bos) => prefix = vec![bos],
            (Some(false), Some(bos)) => prefix.retain(|&id| id != bos),
            (Some(false), None) if prefix.len() == 1 => prefix.clear(),
            _ => {}
        }
        if conventions.add_eos && suffix.is_empty() {
            suffix.extend(role(EOS));
        }
        let mut parts = Parts {
            longest_marker: added.values().map(|token| token.content.len()).max().unwrap_or(0),
            pipeline: Arc::new(pipeline),
            conventions,
            prefix,
            suffix,
            control,
            show_control: false,
            shown: Vec::new(),
            reserved: FxHashSet::default(),
            end_tokens,
            tools_warning: Arc::new(Once::new()),
            #[cfg(feature = "grammar")]
            parser_factory: Arc::default(),
        };
        parts.reserve_markers();
        Ok(Self(Arc::new(parts)))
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

    /// The ids of `text` and those around it, with the text cut short to make at most `limit`.
    pub(crate) fn encode_within(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, true)?;
        let end = ids.len() - self.0.suffix.len();
        ids.drain(limit.saturating_sub(self.0.suffix.len()).min(end)..end);
        Ok(ids)
    }

    /// The ids of a document, all of which stays text.
    pub(crate) fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.framed(Guarded::text(self, text)?.ids(self)?))
    }

    fn framed(&self, mut ids: Vec<u32>) -> Vec<u32> {
        let Parts { prefix, suffix, .. } = &*self.0;
        if !ids.starts_with(prefix) {
            ids.splice(..0, prefix.iter().copied());
        }
        ids.extend(suffix);
        ids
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

    /// Cuts the markers out of `text`, and normalizes the rest.
    fn find_markers(&self, text: &str) -> PreTokenizedString {
        let pipeline = &self.0.pipeline;
        pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text)
    }

    /// Where `text` spells reserved tokens, in order. A place may be listed twice.
    pub(super) fn reserved_spans(&self, text: &str) -> Vec<Range<usize>> {
        let mut spans = Vec::new();
        for window in Windows::new(text, self.0.longest_marker).ranges() {
            let pieces = self.find_markers(&text[window.clone()]);
            let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte);
            for (_, (start, end), tokens) in pieces {
                if tokens.iter().flatten().any(|token| self.0.reserved.contains(&token.id)) {
                    spans.push(window.start + start..window.start + end);
                }
            }
        }
        spans.sort_by_key(|span| span.start);
        spans
    }

    /// The control tokens that a short `text` spells, in order, each with its place.
    pub(super) fn control_tokens_in(&self, text: &str) -> Vec<(Range<usize>, u32)> {
        let pieces = self.find_markers(text);
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        let markers = pieces.filter_map(|(_, (start, end), tokens)| {
            Some((start..end, tokens.as_ref()?.first()?.id))
        });
        markers.filter(|(_, id)| self.0.control.contains(id)).collect()
    }

    /// The ids of `text` without the `guard` characters, each of which hides a marker.
    pub(super) fn ids(&self, text: &str, guard: Option<char>) -> Result<Vec<u32>> {
        check_runs(text)?;
        Windows::new(text, self.0.longest_marker).ids(&|window| self.ids_at_once(window, guard))
    }

    fn ids_at_once(&self, text: &str, guard: Option<char>) -> Result<Vec<u32>> {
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

    /// The tokens of a piece of plain text. A reserved token that merges lead to is spelled out.
    fn merge(&self, piece: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.0.pipeline.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(piece)? {
            if self.0.reserved.contains(&token.id) && piece.contains(&token.value) {
                for c in token.value.chars() {
                    tokens.extend(model.tokenize(c.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("end_tokens", &self.end_tokens()).finish_non_exhaustive()
    }
}

/// What the post-processor puts before and after a text.
fn frame(pipeline: &Pipeline) -> Result<(Vec<u32>, Vec<u32>)> {
    let sample = pipeline.encode_fast("a", true).map_err(failed)?;
    let (ids, is_added) = (sample.get_ids(), sample.get_special_tokens_mask());
    let start = is_added.iter().take_while(|&&added| added == 1).count();
    let end = is_added.iter().rposition(|&added| added == 0).map_or(ids.len(), |last| last + 1);
    Ok((ids[..start].to_vec(), ids[end..].to_vec()))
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

pub(super) fn failed(reason: tokenizers::Error) -> Error {
    Error::Config(format!("the tokenizer failed: {reason}"))
}
