//! Describes a folder's tokenizer in GGUF's `tokenizer.*` keys.

use std::path::Path;

use serde::Deserialize;
use tokenizers::models::ModelWrapper;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    Tokenizer as Pipeline,
};

use super::Tokenizer;
use super::conventions::ROLES;
use super::families::FAMILIES;
use super::gguf::{self, kind};
use super::tokenizer::{Parts, fallback_byte, is_byte_level};
use crate::checkpoint::Metadata;
use crate::{Error, Result};

/// Text that every family in [`FAMILIES`] splits in its own way.
const PROBE: &str = "We'RE here, I'll say 'tis camelCase HTTPServer's 1234567 x=3.14+`y`;/\n\n\
    \t  indented  \r\n \n  $5 (ok)!\n/ 日本語のテキスト १२३४ हिन्दी Ünï ½ ＡＢ 🦀🦀   ";

/// The metadata with which llama.cpp, and we, read `folder`'s tokenizer and chat template from a
/// GGUF file. The vocabulary is padded to `vocab_size`, the rows of the model's embedding.
pub(crate) fn gguf_metadata(folder: &Path, vocab_size: usize) -> Result<Metadata> {
    match Tokenizer::read_folder(folder, None) {
        Err(Error::NoTokenizer) => {
            log::warn!("the folder has no tokenizer, so the file will take token ids alone");
            let mut metadata = Metadata::new();
            metadata.insert(gguf::MODEL, "none");
            for (key, id) in gguf::END_KEYS.into_iter().zip(super::folder::end_tokens(folder)?) {
                metadata.insert(key, id);
            }
            Ok(metadata)
        }
        tokenizer => describe(&tokenizer?, vocab_size),
    }
}

fn describe(tokenizer: &Tokenizer, vocab_size: usize) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    let Parts { pipeline, conventions, prefix, .. } = &*tokenizer.0;
    let ModelWrapper::BPE(model) = pipeline.get_model() else {
        return Err(unsupported("is not a BPE model"));
    };
    let (mut tokens, mut kinds) = entries(tokenizer, vocab_size)?;
    let merges = merges(model)?;

    if pipeline.get_decoder().is_some_and(is_byte_level) {
        metadata.insert(gguf::MODEL, gguf::BYTE_LEVEL);
        metadata.insert(gguf::PRE, family_name(pipeline, model)?);
        let lines = merges.iter().map(|(left, right)| format!("{left} {right}"));
        metadata.insert(gguf::MERGES, lines.collect::<Vec<_>>());
    } else {
        metadata.insert(gguf::MODEL, gguf::SENTENCEPIECE);
        metadata.insert(gguf::PRE, "default");
        metadata.insert(gguf::ADD_SPACE, adds_space(pipeline, model)?);
        metadata.insert(gguf::SCORES, scores(pipeline, &merges, vocab_size));
        for (token, kind) in tokens.iter_mut().zip(&mut kinds) {
            if fallback_byte(token).is_some() {
                *kind = kind::BYTE;
            } else if model.unk_token.as_ref() == Some(token) {
                *kind = kind::UNKNOWN;
            } else if *kind == kind::USER_DEFINED && token.replace(gguf::SPACE, "").is_empty() {
                // Gemma's runs of spaces, which are looked for before spaces are rewritten.
                *token = token.replace(gguf::SPACE, " ");
            }
        }
    }
    metadata.insert(gguf::TOKENS, tokens);
    metadata.insert(gguf::KINDS, kinds);

    for (key, &id) in gguf::END_KEYS.into_iter().zip(tokenizer.end_tokens()) {
        metadata.insert(key, id);
    }
    for (role, key) in ROLES {
        if let Some(id) = conventions.roles.get(role).and_then(|text| tokenizer.token_id(text)) {
            metadata.insert(key, id);
        }
    }
    metadata.insert(gguf::ADD_BOS, !prefix.is_empty());
    match prefix[..] {
        [] => {}
        [bos] => drop(metadata.insert(ROLES[0].1, bos)),
        _ => return Err(unsupported("puts several tokens before a text")),
    }
    if let Some(template) = &conventions.chat_template {
        metadata.insert(gguf::TEMPLATE, template.as_str());
    }
    Ok(metadata)
}

/// The text and the kind of each id.
fn entries(tokenizer: &Tokenizer, vocab_size: usize) -> Result<(Vec<String>, Vec<i32>)> {
    let Parts { pipeline, control, .. } = &*tokenizer.0;
    let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
    // Markers past the embedding's end are common (Gemma 3's image token) and can never be used.
    if let Some(id) = pipeline.get_vocab(false).into_values().find(|&id| id as usize >= vocab_size)
    {
        return Err(Error::Config(format!(
            "the tokenizer has the id {id}, but the model has only {vocab_size} tokens"
        )));
    }
    let entry = |id: u32| match (added.get(&id), pipeline.id_to_token(id)) {
        (Some(token), _) if control.contains(&id) => (token.content.clone(), kind::CONTROL),
        (Some(token), _) => (token.content.clone(), kind::USER_DEFINED),
        (None, Some(text)) => (text, kind::NORMAL),
        (None, None) => (format!("[PAD{id}]"), kind::UNUSED),
    };
    Ok((0..).take(vocab_size).map(entry).unzip())
}

/// The `tokenizers` crate shows a model's merges only by serializing it.
fn merges(model: &BPE) -> Result<Vec<(String, String)>> {
    #[derive(Deserialize)]
    struct Serialized {
        merges: Vec<(String, String)>,
    }
    let parsed = serde_json::to_vec(model).and_then(|json| serde_json::from_slice(&json));
    parsed.map(|Serialized { merges }| merges).map_err(unsupported)
}

/// Scores by which SentencePiece makes the same merges: the earlier, the higher.
fn scores(pipeline: &Pipeline, merges: &[(String, String)], vocab_size: usize) -> Vec<f32> {
    let mut scores = vec![-(merges.len() as f32); vocab_size];
    for (rank, (left, right)) in merges.iter().enumerate().rev() {
        let id = pipeline.token_to_id(&format!("{left}{right}"));
        if let Some(score) = id.and_then(|id| scores.get_mut(id as usize)) {
            *score = -(rank as f32);
        }
    }
    scores
}

/// Whether a SentencePiece-style tokenizer puts a space before a text.
fn adds_space(pipeline: &Pipeline, model: &BPE) -> Result<bool> {
    let seen = pieces(pipeline, pipeline.get_pre_tokenizer(), PROBE).concat();
    match seen.strip_suffix(&PROBE.replace(' ', gguf::SPACE)) {
        Some("") if model.byte_fallback => Ok(false),
        Some(gguf::SPACE) if model.byte_fallback => Ok(true),
        _ => Err(unsupported("is neither byte-level nor SentencePiece with byte fallback")),
    }
}

/// The name of the family that splits text as `pipeline` does, however its patterns are spelled.
fn family_name(pipeline: &Pipeline, model: &BPE) -> Result<&'static str> {
    let wanted = pieces(pipeline, pipeline.get_pre_tokenizer(), PROBE);
    let bare = Pipeline::new(BPE::default());
    let nfc = pieces(pipeline, None::<&tokenizers::PreTokenizerWrapper>, "e\u{301}") == ["\u{E9}"];
    let family = (FAMILIES.iter())
        .filter(|family| pieces(&bare, Some(&family.pre_tokenizer()), PROBE) == wanted)
        .min_by_key(|family| (family.ignore_merges != model.ignore_merges, family.nfc != nfc));
    family.map(|family| family.names[0]).ok_or_else(|| {
        let steps = serde_json::to_string(&pipeline.get_pre_tokenizer()).unwrap_or_default();
        unsupported(format!("has a pre-tokenizer that GGUF has no name for: {steps}"))
    })
}

/// What `pipeline`'s normalizer and then `splitter` make of `text`; nothing if one of them fails.
fn pieces(pipeline: &Pipeline, splitter: Option<&impl PreTokenizer>, text: &str) -> Vec<String> {
    let mut text = NormalizedString::from(text);
    let normalized = pipeline.get_normalizer().is_none_or(|step| step.normalize(&mut text).is_ok());
    let mut pieces = PreTokenizedString::from(text);
    if !(normalized && splitter.is_none_or(|step| step.pre_tokenize(&mut pieces).is_ok())) {
        return Vec::new();
    }
    let pieces = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
    pieces.into_iter().map(|(piece, ..)| piece.to_owned()).collect()
}

fn unsupported(reason: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("the tokenizer cannot be stored in a GGUF file: it {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Gguf;

    const DATA: &str = "tests/data/text";

    #[test]
    fn the_keys_are_those_of_an_independent_converter() {
        for (name, own_key) in [("chat", gguf::MERGES), ("sentencepiece", gguf::MODEL)] {
            let folder = Path::new(DATA).join(name);
            let file = Gguf::open(folder.join("vocab.gguf")).unwrap();
            let size = file.metadata().require::<Vec<&str>>(gguf::TOKENS).unwrap().len();
            let ours = gguf_metadata(&folder, size).unwrap();
            let shared = [gguf::TOKENS, gguf::KINDS, gguf::ADD_BOS, gguf::TEMPLATE, ROLES[0].1];
            for key in shared.into_iter().chain([own_key, ROLES[1].1]) {
                assert_eq!(ours.value(key), file.metadata().value(key), "{name}: {key}");
            }
            assert!(gguf_metadata(&folder, 100).is_err());
        }
    }

    #[test]
    fn a_padded_vocabulary_gives_the_same_ids() {
        for name in ["chat", "sentencepiece"] {
            let folder = Path::new(DATA).join(name);
            let stored = Tokenizer::from_metadata(&gguf_metadata(&folder, 999).unwrap());
            let (stored, original) = (stored.unwrap(), Tokenizer::open(&folder).unwrap());
            assert_eq!(stored.encode(PROBE, true).unwrap(), original.encode(PROBE, true).unwrap());
            assert_eq!(stored.end_tokens(), original.end_tokens());
            assert_eq!(stored.decode(&[998]).unwrap(), "");
        }
    }

    #[test]
    fn the_probe_tells_every_family_apart() {
        for family in FAMILIES {
            let model = BPE::builder().ignore_merges(family.ignore_merges).build().unwrap();
            let mut pipeline = Pipeline::new(model.clone());
            pipeline.with_pre_tokenizer(Some(family.pre_tokenizer()));
            pipeline.with_normalizer(family.nfc.then_some(tokenizers::normalizers::NFC)).unwrap();
            assert_eq!(family_name(&pipeline, &model).unwrap(), family.names[0]);
        }
        assert!(family_name(&Pipeline::new(BPE::default()), &BPE::default()).is_err());
    }
}
