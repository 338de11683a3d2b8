//! Describes a folder's tokenizer in GGUF's `tokenizer.*` keys.

use std::path::Path;

use serde::Deserialize;
use tokenizers::Tokenizer as Pipeline;
use tokenizers::models::ModelWrapper;
use tokenizers::models::bpe::BPE;

use super::bytes::{fallback_byte, is_byte_level};
use super::conventions::{BOS, DEFAULT_TEMPLATE, EOS, ROLES};
use super::gguf::{self, kind};
use super::overrides::Overrides;
use super::tokenizer::Parts;
use super::{Tokenizer, end_markers, probe, wordpiece};
use crate::checkpoint::Metadata;
use crate::{Error, Result};

/// The marker of the vocabulary that llama.cpp stores as [`gguf::PIECES_WITH_MERGES`].
const TURN_END: &str = "<turn|>";

/// The metadata with which llama.cpp, and we, read `folder`'s tokenizer and chat template from a
/// GGUF file. The vocabulary is padded to `vocab_size`, the rows of the model's embedding.
pub(crate) fn gguf_metadata(folder: &Path, vocab_size: usize) -> Result<Metadata> {
    keys_of(Tokenizer::read_folder(folder, None), || super::folder::end_tokens(folder), vocab_size)
}

/// The same for a file that holds a [whole](super::whole) tokenizer, which llama.cpp does not read.
pub(crate) fn gguf_metadata_of_whole(file: &Metadata, vocab_size: usize) -> Result<Metadata> {
    keys_of(Tokenizer::from_metadata(file), || gguf::end_tokens(file), vocab_size)
}

fn keys_of(
    tokenizer: Result<Tokenizer>,
    end_tokens: impl FnOnce() -> Result<Vec<u32>>,
    vocab_size: usize,
) -> Result<Metadata> {
    match tokenizer {
        Err(Error::NoTokenizer) => {
            log::warn!("the checkpoint has no tokenizer, so the file will take token ids alone");
            let mut metadata = Metadata::new();
            metadata.insert(gguf::MODEL, "none");
            write_end_tokens(&mut metadata, &end_tokens()?, |_| false);
            Ok(metadata)
        }
        tokenizer => describe(&tokenizer?, vocab_size),
    }
}

fn describe(tokenizer: &Tokenizer, vocab_size: usize) -> Result<Metadata> {
    let mut metadata = vocabulary(tokenizer, vocab_size)?;
    write_special_tokens(&mut metadata, tokenizer, vocab_size);
    write_templates(&mut metadata, tokenizer);

    let stored = Tokenizer::from_metadata(&metadata)?;
    let lost = probe::differences(tokenizer, &stored);
    if !lost.is_empty() || probe::differs_slightly(&tokenizer.0.pipeline, &stored.0.pipeline) {
        Overrides::between(&tokenizer.0, &stored.0).write(&mut metadata)?;
    }
    if !lost.is_empty() {
        let everywhere = probe::differences(tokenizer, &Tokenizer::from_metadata(&metadata)?);
        log::warn!(
            "GGUF has no key for some of the tokenizer's rules, so {} will give other ids for \
             some texts: {}",
            if everywhere.is_empty() { "llama.cpp, though not ggml-torch," } else { "the file" },
            lost.join("; ")
        );
    }
    Ok(metadata)
}

fn vocabulary(tokenizer: &Tokenizer, vocab_size: usize) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    let (mut tokens, mut kinds) = entries(tokenizer, vocab_size)?;
    match tokenizer.0.pipeline.get_model() {
        ModelWrapper::BPE(model) => {
            describe_bpe(&mut metadata, tokenizer, model, &mut tokens, &mut kinds)?;
        }
        ModelWrapper::WordPiece(model) => {
            wordpiece::describe(&mut metadata, tokenizer, model, &mut tokens, &kinds)?;
        }
        _ => return Err(unsupported("is neither a BPE nor a WordPiece model")),
    }
    metadata.insert(gguf::TOKENS, tokens);
    metadata.insert(gguf::KINDS, kinds);
    Ok(metadata)
}

/// Writes the keys that are BPE's own, and corrects `tokens` and their `kinds`.
fn describe_bpe(
    metadata: &mut Metadata,
    tokenizer: &Tokenizer,
    model: &BPE,
    tokens: &mut [String],
    kinds: &mut [i32],
) -> Result<()> {
    let Parts { pipeline, prefix, .. } = &*tokenizer.0;
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    if affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
        return Err(unsupported("marks the parts of words with a prefix or a suffix"));
    }
    let merges = merges(model)?;
    let lines = || Vec::from_iter(merges.iter().map(|(left, right)| format!("{left} {right}")));

    if pipeline.get_decoder().is_some_and(is_byte_level) {
        metadata.insert(gguf::MODEL, gguf::BYTE_LEVEL);
        metadata.insert(gguf::PRE, probe::nearest_family(pipeline, model).names[0]);
        metadata.insert(gguf::MERGES, lines());
    } else if model.byte_fallback {
        let adds_space = probe::adds_space(pipeline);
        let keeps_merges =
            !adds_space && !prefix.is_empty() && tokens.iter().any(|t| t == TURN_END);
        if keeps_merges {
            metadata.insert(gguf::MODEL, gguf::PIECES_WITH_MERGES);
            metadata.insert(gguf::MERGES, lines());
        } else {
            metadata.insert(gguf::MODEL, gguf::SENTENCEPIECE);
            metadata.insert(gguf::PRE, "default");
            metadata.insert(gguf::SCORES, scores(pipeline, &merges, tokens.len()));
        }
        metadata.insert(gguf::ADD_SPACE, adds_space);
        for (token, kind) in tokens.iter_mut().zip(kinds) {
            let is_spaces =
                *kind == kind::USER_DEFINED && token.replace(gguf::SPACE, "").is_empty();
            if fallback_byte(token).is_some() {
                *kind = kind::BYTE;
            } else if model.unk_token.as_ref() == Some(token) {
                *kind = kind::UNKNOWN;
            } else if is_spaces && keeps_merges {
                *kind = kind::NORMAL;
            } else if is_spaces {
                // Added tokens are looked for before spaces are rewritten.
                *token = token.replace(gguf::SPACE, " ");
            }
        }
    } else {
        return Err(unsupported("is neither byte-level nor SentencePiece with byte fallback"));
    }
    Ok(())
}

fn write_special_tokens(metadata: &mut Metadata, tokenizer: &Tokenizer, vocab_size: usize) {
    let Parts { conventions, prefix, suffix, control, .. } = &*tokenizer.0;
    let exists = |id: &u32| (*id as usize) < vocab_size;
    let role = |role| tokenizer.token_id(conventions.roles.get(role)?).filter(exists);
    for (name, key) in ROLES {
        if let Some(id) = role(name) {
            metadata.insert(key, id);
        }
    }
    // llama.cpp can only put BOS before a text, and a template may need BOS to stay what it is.
    let is_needed = conventions.chat_templates.values().any(|source| source.contains(BOS));
    let first = prefix.first().filter(|&&id| !is_needed || role(BOS).is_none_or(|bos| bos == id));
    metadata.insert(gguf::ADD_BOS, first.is_some());
    if let Some(&first) = first {
        metadata.insert(ROLES[0].1, first);
    }
    if role(EOS).is_some_and(|eos| suffix == &[eos]) {
        metadata.insert(gguf::ADD_EOS, true);
    }

    let all = tokenizer.end_tokens().iter().copied().filter(exists);
    let declared =
        all.enumerate().filter(|(at, id)| *at == 0 || conventions.end_tokens.contains(id));
    let is_marker = |id| {
        let token = tokenizer.0.added_tokens().get(&id);
        token.is_some_and(|token| end_markers::is_candidate(&token.content, control.contains(&id)))
    };
    write_end_tokens(metadata, &Vec::from_iter(declared.map(|(_, id)| id)), is_marker);
}

/// The first of `ids` is EOS. llama.cpp has keys for two more, and finds markers by itself.
fn write_end_tokens(metadata: &mut Metadata, ids: &[u32], is_marker: impl Fn(u32) -> bool) {
    if ids.len() > 1 {
        metadata.insert(gguf::END_LIST, Vec::from_iter(ids.iter().map(|&id| id as i32)));
    }
    let mut unmarked = ids.iter().take(1).chain(ids.iter().skip(1).filter(|&&id| !is_marker(id)));
    for (key, &id) in gguf::END_KEYS.into_iter().zip(&mut unmarked) {
        metadata.insert(key, id);
    }
    let rest: Vec<&u32> = unmarked.collect();
    if !rest.is_empty() {
        log::warn!("llama.cpp, though not ggml-torch, will not stop at the end tokens {rest:?}");
    }
}

fn write_templates(metadata: &mut Metadata, tokenizer: &Tokenizer) {
    let mut names = Vec::new();
    for (name, source) in &tokenizer.0.conventions.chat_templates {
        if name == DEFAULT_TEMPLATE {
            metadata.insert(gguf::TEMPLATE, source.as_str());
        } else {
            metadata.insert(format!("{}.{name}", gguf::TEMPLATE), source.as_str());
            names.push(name.clone());
        }
    }
    if !names.is_empty() {
        metadata.insert(gguf::TEMPLATE_NAMES, names);
    }
}

/// The text and the kind of each id.
fn entries(tokenizer: &Tokenizer, vocab_size: usize) -> Result<(Vec<String>, Vec<i32>)> {
    let Parts { pipeline, control, .. } = &*tokenizer.0;
    let added = tokenizer.0.added_tokens();
    // Markers past the embedding's end are common, such as an image's, and can never be used.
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

pub(super) fn unsupported(reason: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("the tokenizer cannot be stored in a GGUF file: it {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Gguf;
    use crate::text::probe::PROBE;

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
}
