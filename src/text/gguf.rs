//! Builds a tokenizer from a GGUF file's `tokenizer.*` keys.

use tokenizers::decoders::DecoderWrapper;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence as Decoders;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, NormalizerWrapper, Prepend, Replace, Sequence as Normalizers};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer as Pipeline};

use super::conventions::{BOS, Conventions, DEFAULT_TEMPLATE, EOS, ROLES, UNKNOWN};
use super::end_markers::{self, EndMarkers, MESSAGE_END};
use super::families::Family;
use crate::checkpoint::Metadata;
use crate::{Error, Result};

pub(super) const MODEL: &str = "tokenizer.ggml.model";
pub(super) const PRE: &str = "tokenizer.ggml.pre";
pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(super) const KINDS: &str = "tokenizer.ggml.token_type";
pub(super) const SCORES: &str = "tokenizer.ggml.scores";
pub(super) const MERGES: &str = "tokenizer.ggml.merges";
pub(super) const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub(super) const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
pub(super) const ADD_SPACE: &str = "tokenizer.ggml.add_space_prefix";
pub(super) const TEMPLATE: &str = "tokenizer.chat_template";
/// The names of the other templates, each of which is under `tokenizer.chat_template.NAME`.
pub(super) const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";
/// Ollama's key for any number of end tokens. llama.cpp reads only [`END_KEYS`].
pub(super) const END_LIST: &str = "tokenizer.ggml.eos_token_ids";
const INFILL_END_KEYS: [&str; 3] = [
    "tokenizer.ggml.fim_pad_token_id",
    "tokenizer.ggml.fim_rep_token_id",
    "tokenizer.ggml.fim_sep_token_id",
];
pub(super) const END_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];

/// The values of `tokenizer.ggml.model`.
pub(super) const SENTENCEPIECE: &str = "llama";
pub(super) const BYTE_LEVEL: &str = "gpt2";
/// SentencePiece's spelling of spaces and bytes, with a list of merges in place of scores.
pub(super) const PIECES_WITH_MERGES: &str = "gemma4";
pub(super) const WORDPIECE: &str = "bert";

/// How SentencePiece writes a space.
pub(super) const SPACE: &str = "\u{2581}";

/// The values of `tokenizer.ggml.token_type`.
pub(super) mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// No real entry comes near this; finding an entry's merges takes time quadratic in its length.
const MAX_PIECE_BYTES: usize = 1024;

/// The ids that end a generation: those that the file declares, and its end markers.
pub(super) fn end_tokens(metadata: &Metadata) -> Result<Vec<u32>> {
    // A damaged vocabulary is the tokenizer's error: the model still runs on ids.
    let tokens: Vec<&str> = metadata.get(TOKENS).ok().flatten().unwrap_or_default();
    let kinds: Vec<i32> = metadata.get(KINDS).ok().flatten().unwrap_or_default();
    let is_control = |id: u32| kinds.get(id as usize) == Some(&kind::CONTROL);
    let markers =
        EndMarkers::among(tokens.into_iter().zip(0..).map(|(text, id)| (text, id, is_control(id))));
    Ok(markers.after(declared_end_tokens(metadata, &markers)?))
}

fn declared_end_tokens(metadata: &Metadata, markers: &EndMarkers) -> Result<Vec<u32>> {
    let [eos, others @ ..] = END_KEYS;
    let mut ids = Vec::from_iter(token_id(metadata, eos)?);
    let listed: Vec<i64> = metadata.get(END_LIST)?.unwrap_or_default();
    ids.extend(listed.into_iter().filter_map(|id| u32::try_from(id).ok()));
    for key in others.into_iter().chain(INFILL_END_KEYS) {
        ids.extend(token_id(metadata, key)?.filter(|&id| Some(id) != markers.message_separator()));
    }
    Ok(ids)
}

/// Some writers give an absent token the id -1.
pub(super) fn token_id(metadata: &Metadata, key: &str) -> Result<Option<u32>> {
    Ok(metadata.get::<i64>(key)?.and_then(|id| id.try_into().ok()))
}

pub(super) fn conventions(metadata: &Metadata) -> Result<Conventions> {
    let tokens: Vec<&str> = metadata.get(TOKENS)?.unwrap_or_default();
    let sentencepiece = metadata.get(MODEL)? == Some(SENTENCEPIECE);
    let markers = EndMarkers::among(tokens.iter().zip(0..).map(|(&text, id)| (text, id, false)));
    let mut conventions = Conventions {
        add_bos: metadata.get(ADD_BOS)?,
        add_eos: metadata.get(ADD_EOS)?.unwrap_or(false),
        end_tokens: declared_end_tokens(metadata, &markers)?,
        ..Conventions::default()
    };
    for (key, _) in metadata.iter() {
        let name = match key.strip_prefix(TEMPLATE) {
            Some("") => Some(DEFAULT_TEMPLATE),
            rest => rest.and_then(|rest| rest.strip_prefix('.')),
        };
        if let Some(name) = name {
            conventions.chat_templates.insert(name.to_owned(), metadata.require(key)?);
        }
    }
    for (role, key) in ROLES {
        let usual = [UNKNOWN, BOS, EOS].iter().position(|&usual| sentencepiece && usual == role);
        let id = token_id(metadata, key)?.map(|id| id as usize).or(usual);
        if let Some(&text) = id.and_then(|id| tokens.get(id)) {
            conventions.roles.insert(role, text.to_owned());
        }
    }
    if sentencepiece || metadata.get(PRE)?.and_then(Family::named).is_some_and(|pre| pre.add_bos) {
        conventions.add_bos.get_or_insert(true);
    }
    // The first files of this kind say `false` by mistake, and llama.cpp overrules them.
    if has_pieces_with_merges(metadata)? {
        conventions.add_bos = Some(true);
    }
    // It puts [CLS] and [SEP] around a text whatever the keys say.
    if metadata.get(MODEL)? == Some(WORDPIECE) {
        (conventions.add_bos, conventions.add_eos) = (None, false);
    }
    Ok(conventions)
}

fn has_pieces_with_merges(metadata: &Metadata) -> Result<bool> {
    let (model, pre) = (metadata.get(MODEL)?, metadata.get(PRE)?);
    Ok(model == Some(PIECES_WITH_MERGES)
        || (model, pre) == (Some(BYTE_LEVEL), Some(PIECES_WITH_MERGES)))
}

pub(super) fn pipeline(metadata: &Metadata) -> Result<Pipeline> {
    let build = match metadata.get(MODEL)? {
        _ if has_pieces_with_merges(metadata)? => pieces_with_merges,
        Some(SENTENCEPIECE) => sentencepiece,
        Some(BYTE_LEVEL) => byte_level,
        Some(WORDPIECE) => super::wordpiece::pipeline,
        None | Some("none" | "no_vocab") => return Err(Error::NoTokenizer),
        Some(other) => return Err(unsupported("tokenizer", other)),
    };
    let entries = entries(metadata)?;
    let mut pipeline = build(metadata, &entries)?;

    // In the SentencePiece vocabulary that has these two markers, the chat markers swallow the
    // spaces after them. GGUF has no key to say so.
    let has = |text| entries.iter().any(|entry| entry.is_marker() && entry.text == text);
    let swallow =
        metadata.get(MODEL)? == Some(SENTENCEPIECE) && has(MESSAGE_END) && has("<|endoftext|>");
    let added = entries.iter().filter(|entry| entry.is_marker()).map(|entry| {
        AddedToken::from(entry.text, entry.kind != kind::USER_DEFINED)
            .normalized(false)
            .rstrip(swallow && !["<unk>", "<s>", "<|endoftext|>"].contains(&entry.text))
    });
    pipeline.add_tokens(added).map_err(invalid)?;
    Ok(pipeline)
}

pub(super) struct Entry<'a> {
    pub text: &'a str,
    pub kind: i32,
}

impl Entry<'_> {
    /// Whether the entry is found in a text by its spelling, rather than built by merges.
    pub fn is_marker(&self) -> bool {
        matches!(self.kind, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED)
    }
}

fn entries(metadata: &Metadata) -> Result<Vec<Entry<'_>>> {
    let tokens: Vec<&str> = metadata.require(TOKENS)?;
    let kinds = per_token(metadata, KINDS, tokens.len(), kind::NORMAL)?;
    let entry = |(text, kind)| {
        // Older converters left end markers as ordinary entries.
        let is_mistyped = kind != kind::USER_DEFINED && end_markers::is_candidate(text, false);
        Entry { text, kind: if is_mistyped { kind::CONTROL } else { kind } }
    };
    Ok(tokens.into_iter().zip(kinds).map(entry).collect())
}

fn per_token<T>(metadata: &Metadata, key: &str, count: usize, default: T) -> Result<Vec<T>>
where
    T: Clone + serde::de::DeserializeOwned,
{
    let values = metadata.get(key)?.unwrap_or_else(|| vec![default; count]);
    if values.len() < count {
        return Err(invalid(format!("{key} has {} entries for {count} tokens", values.len())));
    }
    Ok(values)
}

fn vocab(entries: &[Entry]) -> Vocab {
    let mut vocab = Vocab::with_capacity(entries.len());
    let used = entries.iter().zip(0..).filter(|(entry, _)| entry.kind != kind::UNUSED);
    vocab.extend(used.map(|(entry, id)| (entry.text.to_owned(), id)));
    vocab
}

fn byte_level(metadata: &Metadata, entries: &[Entry]) -> Result<Pipeline> {
    let name = metadata.get(PRE)?.filter(|name: &&str| !name.is_empty()).unwrap_or_else(|| {
        log::warn!("the file does not name its pre-tokenizer ({PRE}), so token ids may be wrong");
        "default"
    });
    let family = Family::named(name).ok_or_else(|| unsupported("pre-tokenizer", name))?;

    let model = BPE::builder()
        .vocab_and_merges(vocab(entries), listed_merges(metadata, entries)?)
        .ignore_merges(family.ignore_merges);

    let mut pipeline = Pipeline::new(model.build().map_err(invalid)?);
    pipeline.with_normalizer(family.nfc.then_some(NFC)).map_err(invalid)?;
    pipeline.with_pre_tokenizer(Some(family.pre_tokenizer()));
    pipeline.with_decoder(Some(ByteLevel::default()));
    Ok(pipeline)
}

fn listed_merges(metadata: &Metadata, entries: &[Entry]) -> Result<Merges> {
    // The `tokenizers` crate panics on a merge that is longer than every entry.
    let longest = entries.iter().filter(|entry| entry.kind != kind::UNUSED).map(|e| e.text.len());
    let longest = longest.max().unwrap_or(0);
    let merge = |line: &str| {
        // The left half may itself be a space.
        match line.match_indices(' ').find(|&(at, _)| at > 0) {
            Some((at, _)) if line.len() - 1 <= longest => {
                Ok((line[..at].to_owned(), line[at + 1..].to_owned()))
            }
            _ => Err(invalid(format!("the merge {line:?} does not form a token"))),
        }
    };
    metadata.require::<Vec<&str>>(MERGES)?.into_iter().map(merge).collect()
}

fn sentencepiece(metadata: &Metadata, entries: &[Entry]) -> Result<Pipeline> {
    let vocab = vocab(entries);
    let merges =
        merges_by_score(entries, &per_token(metadata, SCORES, entries.len(), 0.0)?, &vocab);
    pieces(entries, vocab, merges, metadata.get(ADD_SPACE)?.unwrap_or(true))
}

fn pieces_with_merges(metadata: &Metadata, entries: &[Entry]) -> Result<Pipeline> {
    let mut pipeline = pieces(entries, vocab(entries), listed_merges(metadata, entries)?, false)?;
    let newlines = SplitPattern::Regex(r"\n+".to_owned());
    let lines = Split::new(newlines, SplitDelimiterBehavior::Isolated, false).map_err(invalid)?;
    pipeline.with_pre_tokenizer(Some(lines));
    Ok(pipeline)
}

/// A tokenizer that writes spaces as [`SPACE`], and unknown characters as their bytes.
fn pieces(entries: &[Entry], vocab: Vocab, merges: Merges, add_space: bool) -> Result<Pipeline> {
    let mut model =
        BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = entries.iter().find(|entry| entry.kind == kind::UNKNOWN) {
        model = model.unk_token(unknown.text.to_owned());
    }

    let replace = |from, to| Replace::new(from, to).map_err(invalid);
    let mut normalizers: Vec<NormalizerWrapper> = vec![replace(" ", SPACE)?.into()];
    let mut decoders: Vec<DecoderWrapper> =
        vec![replace(SPACE, " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    if add_space {
        normalizers.push(Prepend::new(SPACE.to_owned()).into());
        decoders.push(Strip::new(' ', 1, 0).into());
    }
    let mut pipeline = Pipeline::new(model.build().map_err(invalid)?);
    pipeline.with_normalizer(Some(Normalizers::new(normalizers))).map_err(invalid)?;
    pipeline.with_decoder(Some(Decoders::new(decoders)));
    Ok(pipeline)
}

/// SentencePiece joins whichever two neighbours form the entry with the best score. As a list of
/// merges, that is every way to cut an entry into two entries, best score first.
fn merges_by_score(entries: &[Entry], scores: &[f32], vocab: &Vocab) -> Merges {
    let mut pieces: Vec<(&str, f32)> = (entries.iter().zip(scores))
        .filter(|(entry, _)| matches!(entry.kind, kind::NORMAL | kind::USER_DEFINED))
        .filter(|(entry, _)| entry.text.len() <= MAX_PIECE_BYTES)
        .map(|(entry, &score)| (entry.text, score))
        .collect();
    pieces.sort_by(|a, b| b.1.total_cmp(&a.1));

    let mut merges = Vec::new();
    for tied in pieces.chunk_by(|a, b| a.1 == b.1) {
        let first = merges.len();
        let cuts = tied.iter().flat_map(|(text, _)| {
            text.char_indices().skip(1).map(|(middle, _)| text.split_at(middle))
        });
        merges.extend(
            cuts.filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right))
                .map(|(left, right)| (left.to_owned(), right.to_owned())),
        );
        // SentencePiece breaks a tie to the left, where the longer piece of a run has grown.
        merges[first..].sort_by_key(|(left, right)| std::cmp::Reverse((left.len(), right.len())));
    }
    merges
}

fn unsupported(what: &str, name: &str) -> Error {
    Error::Unsupported(format!(
        "the {what} {name:?} is not supported: supply the model's tokenizer.json instead"
    ))
}

pub(super) fn invalid(reason: impl std::fmt::Display) -> Error {
    Error::Config(format!("the tokenizer is damaged: {reason}"))
}
