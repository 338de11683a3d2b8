use ggml_torch::model::{GenerateOptions, Model, Sampling, Step, StopReason};
use ggml_torch::text::Tokenizer;
use ggml_torch::{CancelToken, Error};

use crate::{LLAMA, alone, complete, exact, exactly, open, random_tokens};

const EOS: u32 = 2;
const PROMPT: [u32; 1] = [1];

/// The SentencePiece tokenizer's byte tokens.
fn spelled(text: &[u8]) -> Vec<u32> {
    text.iter().map(|&byte| u32::from(byte) + 3).collect()
}

/// Options under which any model says `script` after [`PROMPT`].
fn saying(script: Vec<u32>) -> GenerateOptions {
    let options = GenerateOptions::new().max_tokens(script.len());
    let force =
        move |tokens: &[u32], logits: &mut [f32]| logits[script[tokens.len() - 1] as usize] = 1e9;
    let tokenizer = Tokenizer::open("tests/data/text/sentencepiece").unwrap();
    options.tokenizer(&tokenizer).sampling(Sampling::greedy().processor(force))
}

fn texts(model: &Model, options: &GenerateOptions) -> (Vec<String>, Option<StopReason>) {
    let mut session = exact(model);
    let steps: Vec<Step> =
        session.generate(&PROMPT, options).unwrap().map(Result::unwrap).collect();
    (steps.iter().map(|step| step.text.clone()).collect(), steps.last().unwrap().stop)
}

#[test]
fn eos_and_the_end_of_a_turn_both_stop_unprinted() {
    let (mut model, end_of_turn) = (open(LLAMA), spelled(b"#")[0]);
    model.set_end_tokens([end_of_turn]);
    for end in [EOS, end_of_turn] {
        let options = saying([spelled(b"hi"), vec![end], spelled(b"!")].concat());
        let done = complete(&mut exact(&model), &PROMPT, &options);
        assert_eq!(
            (done.tokens, &*done.text, done.stop),
            (spelled(b"hi"), "hi", StopReason::EndToken)
        );
        assert_eq!(alone(&model, &PROMPT, &options.ignore_eos(true)).len(), 4);
    }
}

#[test]
fn a_checkpoint_brings_its_end_tokens() {
    assert_eq!(open(LLAMA).end_tokens(), [0]);
}

#[test]
fn a_stop_string_is_never_emitted() {
    let (pieces, stop) = texts(&open(LLAMA), &saying(spelled(b"aENDb")).stop_at("END"));
    assert_eq!(
        (pieces.concat(), pieces.len(), stop),
        ("a".into(), 4, Some(StopReason::StopString))
    );
}

#[test]
fn held_text_comes_with_the_last_step() {
    let model = open(LLAMA);
    let options = saying([spelled(b"EN"), vec![EOS]].concat()).stop_at("END");
    assert_eq!(texts(&model, &options).0, ["", "", "EN"]);
    let (pieces, stop) = texts(&model, &saying(spelled(b"\xE6\xAD\xAA\xE6")));
    assert_eq!(pieces, ["", "", "\u{6B6A}", "\u{FFFD}"]);
    assert_eq!(stop, Some(StopReason::MaxTokens));
}

#[test]
fn stop_strings_without_a_tokenizer_are_refused() {
    assert!(exact(&open(LLAMA)).generate(&PROMPT, &exactly(1).stop_at("END")).is_err());
}

#[test]
fn cancelling_ends_the_generation_and_leaves_the_session_usable() {
    let (model, prompt, cancel) = (open(LLAMA), random_tokens(1, 9), CancelToken::new());
    let (mut session, options) = (exact(&model), exactly(20).cancel_on(&cancel));
    let mut generation = session.generate(&prompt, &options).unwrap();
    generation.nth(2).unwrap().unwrap();
    cancel.cancel();
    assert!(matches!(generation.next(), Some(Err(Error::Cancelled))));
    assert!(generation.next().is_none());
    assert!(matches!(session.generate_batch(&[&prompt], &options), Err(Error::Cancelled)));

    let so_far = session.tokens().to_vec();
    let rest = complete(&mut session, &so_far, &exactly(5)).tokens;
    assert_eq!(rest, alone(&model, &prompt, &exactly(8))[3..]);
}

#[test]
fn logits_that_allow_no_token_are_an_error() {
    let forbid_all = |_: &[u32], logits: &mut [f32]| logits.fill(f32::NEG_INFINITY);
    let (model, options) =
        (open(LLAMA), exactly(2).sampling(Sampling::greedy().processor(forbid_all)));
    let outcome = exact(&model).generate(&PROMPT, &options).unwrap().finish();
    assert!(matches!(outcome, Err(Error::NonFiniteLogits)));
}
