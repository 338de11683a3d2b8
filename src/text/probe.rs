//! Compares tokenizers by what they do, since the same rule can be spelled in many ways.

use std::collections::BTreeMap;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer, Tokenizer as Pipeline,
};

use super::Tokenizer;
use super::bytes::is_byte_level;
use super::families::{FAMILIES, Family};
use super::gguf::SPACE;
use super::overrides::ignores_merges;

/// Text that each way of splitting in [`FAMILIES`] splits differently. It is in composed form.
pub(super) const PROBE: &str = "We'RE here, I'll say 'tis camelCase HTTPServer's 1234567 \
    x=3.14+`y`;/\n\n\t  indented  \r\n \n  $5 (ok)!\n/ 日本語のテキスト १२३४ हिन्दी Ünï ½ ＡＢ \
    a漢字b 한국어 “quoted”，end.\n\nThe year 2024 had 366 days, and it's over:\n    done_now 🦀🦀   ";

const DECOMPOSED: &str = "e\u{301}";

/// The family that splits text as `pipeline` does, or else most nearly so.
pub(super) fn nearest_family(pipeline: &Pipeline, model: &BPE) -> &'static Family {
    let ids = |words: &[String]| -> Vec<u32> {
        let tokens = words.iter().flat_map(|word| model.tokenize(word).unwrap_or_default());
        tokens.map(|token| token.id).collect()
    };
    let (wanted, nfc) = (own_words(pipeline, PROBE), composes(pipeline));
    let wanted_ids = ids(&wanted);
    let nearest = FAMILIES.iter().min_by_key(|family| {
        let words = words(PROBE.into(), Some(&family.pre_tokenizer()));
        (
            words != wanted,
            distance(&ids(&words), &wanted_ids),
            distance(&words, &wanted),
            family.ignore_merges != model.ignore_merges,
            family.nfc != nfc,
        )
    });
    nearest.unwrap_or(&FAMILIES[0])
}

/// Whether a SentencePiece-style tokenizer puts a space before a text.
pub(super) fn adds_space(pipeline: &Pipeline) -> bool {
    own_words(pipeline, "a").concat().starts_with(SPACE)
}

/// Whether `stored` differs from `original` in ways that llama.cpp users need not hear of: it has
/// no Unicode normalization for any model, and few words depend on `ignore_merges`.
pub(super) fn differs_slightly(original: &Pipeline, stored: &Pipeline) -> bool {
    composes(original) != composes(stored) || ignores_merges(original) != ignores_merges(stored)
}

/// In what `stored` gives other ids than `original`.
pub(super) fn differences(original: &Tokenizer, stored: &Tokenizer) -> Vec<&'static str> {
    let (ours, theirs) = (&*original.0, &*stored.0);
    let differ = |text: &str| original.encode(text, false).ok() != stored.encode(text, false).ok();
    let splits_otherwise = ours.pipeline.get_decoder().is_some_and(is_byte_level)
        && own_words(&ours.pipeline, PROBE) != own_words(&theirs.pipeline, PROBE);

    // One added token stands for all that are found by the same rules.
    let mut markers = BTreeMap::new();
    for (id, token) in BTreeMap::from_iter(ours.added_tokens()) {
        if let Some(kept) = theirs.added_tokens().get(id).filter(|t| t.content == token.content) {
            let rules = (token.lstrip, token.rstrip, token.single_word, token.normalized);
            markers.entry((rules, kept.rstrip)).or_insert(&token.content);
        }
    }
    let beside = |marker: &&String| {
        ["", " ", "\n"].iter().any(|gap| differ(&format!("a{gap}{marker}{gap}a")))
    };
    let tests = [
        (splits_otherwise || differ(PROBE), "how it normalizes and splits text"),
        (differ(" a") || differ("\na"), "the space before a text"),
        (markers.values().any(beside), "the spaces beside added tokens"),
        (ours.prefix != theirs.prefix, "the tokens before a text"),
        (ours.suffix != theirs.suffix, "the tokens after a text"),
    ];
    tests.into_iter().filter_map(|(differs, what)| differs.then_some(what)).collect()
}

fn composes(pipeline: &Pipeline) -> bool {
    !normalized(pipeline, DECOMPOSED).get().contains(DECOMPOSED)
}

pub(super) fn normalized(pipeline: &Pipeline, text: &str) -> NormalizedString {
    let mut text = NormalizedString::from(text);
    let failed = pipeline.get_normalizer().is_some_and(|step| step.normalize(&mut text).is_err());
    if failed { NormalizedString::default() } else { text }
}

fn own_words(pipeline: &Pipeline, text: &str) -> Vec<String> {
    words(normalized(pipeline, text), pipeline.get_pre_tokenizer())
}

/// What `splitter` makes of `text`; nothing if it fails.
fn words(text: NormalizedString, splitter: Option<&PreTokenizerWrapper>) -> Vec<String> {
    let mut words = PreTokenizedString::from(text);
    if splitter.is_some_and(|step| step.pre_tokenize(&mut words).is_err()) {
        return Vec::new();
    }
    let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
    words.into_iter().map(|(word, ..)| word.to_owned()).collect()
}

/// How many items one list has and the other lacks.
fn distance<T: Ord>(left: &[T], right: &[T]) -> usize {
    let mut surplus = BTreeMap::<&T, isize>::new();
    left.iter().for_each(|item| *surplus.entry(item).or_default() += 1);
    right.iter().for_each(|item| *surplus.entry(item).or_default() -= 1);
    surplus.values().map(|count| count.unsigned_abs()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_tells_every_family_apart() {
        let rules = |family: &Family| (family.patterns, family.ignore_merges, family.nfc);
        for family in FAMILIES {
            let model = BPE::builder().ignore_merges(family.ignore_merges).build().unwrap();
            let mut pipeline = Pipeline::new(model.clone());
            pipeline.with_pre_tokenizer(Some(family.pre_tokenizer()));
            pipeline.with_normalizer(family.nfc.then_some(tokenizers::normalizers::NFC)).unwrap();
            assert_eq!(rules(nearest_family(&pipeline, &model)), rules(family));
        }
    }
}
