use ggml_torch::Context;
use ggml_torch::model::{GenerateOptions, Model, Sampling, Session};
use ggml_torch::text::{TextStream, Tokenizer};
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::support::Spec;
use crate::{all_tokenizers, both_formats, data, expected};

/// The stream's output for each byte, fed as a token of its own.
fn push_bytes(stream: &mut TextStream, bytes: &[u8]) -> Vec<String> {
    const FIRST_BYTE_TOKEN: u32 = 3;
    bytes.iter().map(|&byte| stream.push(FIRST_BYTE_TOKEN + u32::from(byte))).collect()
}

fn stream() -> TextStream {
    Tokenizer::open(data("sentencepiece/vocab.gguf")).unwrap().stream()
}

#[test]
fn a_character_comes_out_when_it_is_whole() {
    let mut stream = stream();
    assert_eq!(push_bytes(&mut stream, &[0xE6, 0xAD, 0xAA]), ["", "", "\u{6B6A}"]);
    assert_eq!(push_bytes(&mut stream, &[0xFF, 0xE6, b'a']), ["\u{FFFD}", "", "\u{FFFD}a"]);
    assert_eq!(push_bytes(&mut stream, &[0xE6, 0xAD]), ["", ""]);
    assert_eq!(stream.flush(), "\u{FFFD}");
}

#[test]
fn no_piece_of_a_stop_string_comes_out() {
    let tokenizer = Tokenizer::open(data("chat")).unwrap();
    let mut stream = tokenizer.stream().stop_at("END").stop_at("");
    let mut push = |text| -> String {
        tokenizer.encode(text, false).unwrap().into_iter().map(|id| stream.push(id)).collect()
    };
    let pieces = ["a E", "Nx", "E", "ND", "more"].map(&mut push);
    assert_eq!(pieces, ["a ", "ENx", "", "", ""]);
    assert!(stream.is_stopped());
    assert_eq!(stream.flush(), "");
}

#[test]
fn random_texts_stream_up_to_their_first_stop() {
    let mut rng = rand_pcg::Pcg64::seed_from_u64(2);
    let fresh = stream();
    for _ in 0..500 {
        let [text, stop] = [12, 3].map(|length| -> String {
            (0..length).map(|_| ['a', 'é', '歪'][rng.random_range(0..3)]).collect()
        });
        let mut stream = fresh.clone().stop_at(&stop);
        let streamed = push_bytes(&mut stream, text.as_bytes()).concat() + &stream.flush();
        assert_eq!(streamed, text.split(&stop).next().unwrap());
    }
}

#[test]
fn streaming_gives_the_text_and_keeps_the_space_that_continues_a_prompt() {
    for (name, space) in [("chat", ""), ("sentencepiece", " ")] {
        for tokenizer in both_formats(name) {
            for text in expected::<Vec<String>>("texts").iter().filter(|text| !text.is_empty()) {
                let mut stream = tokenizer.stream();
                let ids = tokenizer.encode(text, true).unwrap();
                let streamed: String = ids.into_iter().map(|id| stream.push(id)).collect();
                assert_eq!(streamed, format!("{space}{text}"));
            }
        }
    }
}

#[test]
fn end_tokens_and_unknown_ids_print_nothing() {
    for tokenizer in all_tokenizers() {
        for &id in tokenizer.end_tokens().iter().chain(&[u32::MAX]) {
            assert_eq!(tokenizer.stream().push(id), "");
        }
    }
}

#[test]
fn a_stop_string_can_name_a_control_token_whether_it_is_shown_or_not() {
    let text = "a<|im_start|>b<|im_start|>c<|im_end|>d";
    let cases = [
        ("<|im_end|>", "abc", "a<|im_start|>b<|im_start|>c"),
        ("<|im_start|>c", "ab", "a<|im_start|>b"),
        ("b<|im_start|>", "a", "a<|im_start|>"),
        ("<|", "a", "a"),
        ("<|im_end|>dx", "abcd", text),
        ("end", "abcd", "a<|im_start|>b<|im_start|>c<|im_"),
    ];
    for tokenizer in both_formats("chat") {
        let ids = tokenizer.encode(text, false).unwrap();
        for (stop, hidden, shown) in cases {
            let streamed = [false, true].map(|show| {
                let mut stream = tokenizer.clone().show_control_tokens(show).stream().stop_at(stop);
                ids.iter().map(|&id| stream.push(id)).collect::<String>() + &stream.flush()
            });
            assert_eq!(streamed, [hidden, shown], "{stop}");
        }
    }
}

#[test]
fn a_reply_is_decoded_as_a_text_of_its_own() {
    let folder = Spec::pieces(true).folder(&json!({}));
    let tokenizer = Tokenizer::open(&folder).unwrap();
    let model = Model::open(&Context::cpu().unwrap(), &folder).unwrap();
    for (first, text) in [("\u{2581}a", "a"), ("<0x20>", ""), ("\u{2581}\u{2581}", " ")] {
        let id = tokenizer.token_id(first).unwrap();
        let force = move |_: &[u32], logits: &mut [f32]| logits[id as usize] = 1e9;
        let options = GenerateOptions::new().sampling(Sampling::greedy().processor(force));
        let [rest, reply] = [false, true].map(|reply| {
            let options = options.clone().tokenizer(&tokenizer).max_tokens(2).reply(reply);
            Session::new(&model).generate(&[5], &options).unwrap().finish().unwrap().text
        });
        assert_eq!([rest, reply], [format!(" {text} {text}"), format!("{text} {text}")]);
    }
}
