//! BERT's vocabulary in a GGUF file. There the start of a word has SentencePiece's space before
//! it, and the rest of a word has no `##`.

use tokenizers::Tokenizer as Pipeline;
use tokenizers::decoders::wordpiece::WordPiece as Decoder;
use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;

use super::Tokenizer;
use super::conventions::{BOS, ROLES, UNKNOWN};
use super::gguf::{self, Entry, SPACE, invalid, kind};
use crate::Result;
use crate::checkpoint::Metadata;

const CONTINUATION: &str = "##";
const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";
/// The misspelling is the format's.
const SEPARATOR: &str = "tokenizer.ggml.seperator_token_id";

pub(super) fn pipeline(metadata: &Metadata, entries: &[Entry]) -> Result<Pipeline> {
    let spell = |entry: &Entry| match entry.text.strip_prefix(SPACE) {
        _ if entry.is_marker() || is_bracketed(entry.text) => entry.text.to_owned(),
        Some(start) => start.to_owned(),
        None => format!("{CONTINUATION}{}", entry.text),
    };
    // Where a file names no token, llama.cpp takes those of Google's vocabularies.
    let special = |key: &str, usual: u32| -> Result<(String, u32)> {
        let id = gguf::token_id(metadata, key)?.unwrap_or(usual);
        let entry =
            entries.get(id as usize).ok_or_else(|| invalid(format!("{key} is no token")))?;
        Ok((spell(entry), id))
    };
    let used = entries.iter().zip(0..).filter(|(entry, _)| entry.kind != kind::UNUSED);
    let vocab = Vocab::from_iter(used.map(|(entry, id)| (spell(entry), id)));
    let model = WordPiece::builder().vocab(vocab).unk_token(special(key_of(UNKNOWN), 100)?.0);

    let lowercase = metadata.get(LOWERCASE)?.unwrap_or(true);
    let normalizer = BertNormalizer::new(true, true, metadata.get(STRIP_ACCENTS)?, lowercase);
    let frame = BertProcessing::new(special(SEPARATOR, 102)?, special(key_of(BOS), 101)?);
    let mut pipeline = Pipeline::new(model.build().map_err(invalid)?);
    pipeline.with_normalizer(Some(normalizer)).map_err(invalid)?;
    pipeline.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(frame));
    pipeline.with_decoder(Some(Decoder::default()));
    Ok(pipeline)
}

/// Writes the keys that are WordPiece's own, and respells `tokens`.
pub(super) fn describe(
    metadata: &mut Metadata,
    tokenizer: &Tokenizer,
    model: &WordPiece,
    tokens: &mut [String],
    kinds: &[i32],
) -> Result<()> {
    for (token, _) in tokens.iter_mut().zip(kinds).filter(|(_, kind)| **kind == kind::NORMAL) {
        *token = match token.strip_prefix(&model.continuing_subword_prefix) {
            Some(rest) => rest.to_owned(),
            None => format!("{SPACE}{token}"),
        };
    }
    let normalizes = |from, to| super::probe::normalized(&tokenizer.0.pipeline, from).get() == to;
    metadata.insert(gguf::MODEL, gguf::WORDPIECE);
    metadata.insert(LOWERCASE, normalizes("A", "a"));
    metadata.insert(STRIP_ACCENTS, normalizes("é", "e"));
    let (Some(unknown), [_], &[separator]) =
        (tokenizer.token_id(&model.unk_token), &tokenizer.0.prefix[..], &tokenizer.0.suffix[..])
    else {
        return Err(super::export::unsupported("lacks one of BERT's [UNK], [CLS] and [SEP]"));
    };
    metadata.insert(key_of(UNKNOWN), unknown);
    metadata.insert(SEPARATOR, separator);
    Ok(())
}

fn key_of(role: &str) -> &'static str {
    ROLES.iter().find(|(name, _)| *name == role).map_or("", |(_, key)| key)
}

/// Older converters leave such entries as `[unused0]` as they are.
fn is_bracketed(text: &str) -> bool {
    text.len() > 2 && text.starts_with('[') && text.ends_with(']')
}
