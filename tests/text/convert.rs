//! What `convert` makes of the pipelines that published tokenizers have.

use ggml_torch::checkpoint::Gguf;
use ggml_torch::text::Tokenizer;
use serde_json::{Value, json};

use crate::llama_cpp::Vocabulary;
use crate::support::{ASCII, LLAMA3, Spec, UNICODE, converted, texts, to_bytes, warnings};

const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";

fn by_case(contraction: &str, digits: &str) -> Spec {
    let word =
        |upper, lower| format!(r"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{upper}{LOWER}{lower}{contraction}");
    let rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    Spec::byte_level(&[&word('*', '+'), &word('+', '*'), digits, rest].join("|"))
}

fn ignoring_merges(mut spec: Spec) -> Spec {
    spec.0["model"]["ignore_merges"] = true.into();
    spec
}

fn steps(steps: &[Value]) -> Spec {
    Spec::byte_level(LLAMA3)
        .with("pre_tokenizer", json!({"type": "Sequence", "pretokenizers": steps}))
}

/// Converts `spec` and compares the file with the folder, as the `tokenizers` crate reads that.
/// Returns the warnings, and whether llama.cpp gives the same ids too.
fn round_trip(spec: Spec, name: &str, parts: &[&str]) -> (String, bool) {
    let spec = spec.added(&["<|im_end|>"], true).added(&["<think>"], false);
    let folder = spec.folder(&json!({"eos_token": "<|im_end|>"}));
    let mut path = Default::default();
    let warned = warnings(|| path = converted(&folder));
    let file = Gguf::open(&path).unwrap();
    let key = |key| file.metadata().get::<&str>(key).unwrap();
    let written =
        key("tokenizer.ggml.pre").filter(|&pre| pre != "default").or(key("tokenizer.ggml.model"));
    assert!(name.is_empty() || written == Some(name), "{name} is written as {written:?}");

    let original: tokenizers::Tokenizer = spec.0.to_string().parse().unwrap();
    let (ours, theirs) = (Tokenizer::open(&path).unwrap(), Vocabulary::open(&path));
    let (from_folder, mut alike) = (Tokenizer::open(&folder).unwrap(), true);
    for text in texts(&[parts, &["<|im_end|>", "<think>", "</s>"]].concat(), 150) {
        let wanted = original.encode(&*text, true).unwrap().get_ids().to_vec();
        assert_eq!(ours.encode(&text, true).unwrap(), wanted, "{name}: {text:?}");
        assert_eq!(ours.decode(&wanted).unwrap(), from_folder.decode(&wanted).unwrap());
        alike &= theirs.encode(&text) == wanted;
    }
    let decomposed = "he\u{301}";
    assert_eq!(
        ours.encode(decomposed, true).unwrap(),
        from_folder.encode(decomposed, true).unwrap()
    );
    (warned, alike)
}

#[test]
fn llama_cpp_reads_the_usual_tokenizers_alike() {
    let nfc = |spec: Spec| spec.with("normalizer", json!({"type": "NFC"}));
    let single_digits = LLAMA3.replace("{1,3}", "");
    let with_marks =
        single_digits.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}");
    let deepseek = Spec::byte_level(LLAMA3).splits(&[
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        r"[\x21-\x2F\x3A-\x40\x5B-\x60\x7B-\x7E][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]);
    let digits = json!({"type": "Digits", "individual_digits": true});
    let inverted = json!({"type": "Split", "pattern": {"Regex": LLAMA3}, "behavior": "Removed", "invert": true});
    let after_spaces = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let pieces = || Spec::pieces(false).with("pre_tokenizer", after_spaces.clone());
    let all = [ASCII, UNICODE].concat();
    let cases = [
        ("qwen2", nfc(Spec::byte_level(&single_digits)), &*all),
        ("qwen35", nfc(Spec::byte_level(&with_marks)), &all),
        ("deepseek-v3", deepseek, &all),
        ("llama-bpe", ignoring_merges(Spec::byte_level(LLAMA3)), &all),
        ("dbrx", steps(&[inverted, to_bytes(false)]), &all),
        ("smollm", steps(&[digits, to_bytes(true)]), &all),
        ("olmo", nfc(steps(&[to_bytes(true)])).added(&["   ", "  "], false), &all),
        ("gpt-4o", ignoring_merges(by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")), ASCII),
        (
            "tekken",
            ignoring_merges(by_case("", r"\p{N}")).added(&["<s>"], true).frame(&["<s>"], &[]),
            ASCII,
        ),
        ("llama", pieces(), &all),
        ("llama", Spec::pieces(true), &all),
        ("gemma4", pieces().added(&["<turn|>"], true), &all),
    ];
    for (name, spec, parts) in cases {
        assert_eq!(round_trip(spec, name, parts), (String::new(), true), "{name}");
    }
}

#[test]
fn what_llama_cpp_cannot_follow_is_kept_and_named() {
    let metaspace = |scheme| {
        let step = json!({"type": "Metaspace", "replacement": "\u{2581}", "prepend_scheme": scheme, "split": false});
        Spec::pieces(true).with("normalizer", Value::Null).with("pre_tokenizer", step)
    };
    let swallowing = |side: &str| {
        let mut spec = Spec::byte_level(LLAMA3).added(&["</s>"], true);
        spec.0["added_tokens"][0][side] = true.into();
        spec
    };
    let mut spaced = to_bytes(true);
    spaced["add_prefix_space"] = true.into();
    let punctuation = json!({"type": "Punctuation", "behavior": "Contiguous"});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let marked = || Spec::byte_level(LLAMA3).added(&["[gMASK]", "<sop>"], true);
    let cases = [
        (metaspace("first"), "the spaces beside added tokens"),
        (metaspace("always"), "the space before a text"),
        (swallowing("lstrip"), "the spaces beside added tokens"),
        (swallowing("rstrip"), "the spaces beside added tokens"),
        (steps(&[spaced]), "the space before a text"),
        (steps(&[punctuation, to_bytes(true), digits]), "splits text"),
        (Spec::byte_level(LLAMA3).with("normalizer", json!({"type": "Lowercase"})), "normalizes"),
        (marked().frame(&["[gMASK]", "<sop>"], &[]), "the tokens before a text"),
        (marked().frame(&[], &["<sop>"]), "the tokens after a text"),
    ];
    for (spec, loss) in cases {
        let (warned, alike) = round_trip(spec, "", &[ASCII, UNICODE].concat());
        assert!(
            warned.contains(loss) && warned.contains("though not ggml-torch"),
            "{loss}: {warned}"
        );
        assert!(!alike, "{loss}");
    }
}
