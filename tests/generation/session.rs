use std::sync::Arc;
use std::thread;

use approx::assert_abs_diff_eq;
use ggml_torch::checkpoint::Gguf;
use ggml_torch::model::{GenerateOptions, Model, Sampling, Session, StopReason};
use ggml_torch::text::Tokenizer;
use ggml_torch::{DType, Error};
use rand::{Rng, SeedableRng};

use crate::{KINDS, LLAMA, alone, complete, exact, exactly, expected, open, random_tokens};

fn feed(session: &mut Session<&Model>, tokens: &[u32]) -> Vec<f32> {
    session.feed(tokens).unwrap().to_vec().unwrap()
}

fn log_softmax(row: &[f32]) -> Vec<f64> {
    let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
    row.iter().map(|&logit| f64::from(logit) - total.ln()).collect()
}

#[test]
fn greedy_tokens_are_those_of_transformers() {
    let (mut model, expected) = (open(LLAMA), expected());
    assert_eq!(alone(&model, &expected.tokens, &exactly(16)), expected.greedy);
    model.set_end_tokens([]);
    assert_eq!(model.generate(&expected.tokens, 4).unwrap(), expected.greedy[..4]);
}

#[test]
fn log_probabilities_are_those_of_transformers() {
    let (model, expected) = (open(LLAMA), expected());
    let wanted = log_softmax(expected.logits.last().unwrap());
    let options = exactly(1).log_probs(3).sampling(Sampling::random().temperature(5.0).seed(1));
    let done = complete(&mut exact(&model), &expected.tokens, &options);
    let got = &done.log_probs[0];
    assert_eq!((got.likeliest.len(), got.likeliest[0].0), (3, expected.greedy[0]));
    for &(token, log_prob) in got.likeliest.iter().chain(&[(done.tokens[0], got.chosen)]) {
        assert_abs_diff_eq!(f64::from(log_prob), wanted[token as usize], epsilon = 1e-4);
    }
}

#[test]
fn twelve_tokens_give_the_same_logits_at_once_or_in_pieces() {
    let tokens = random_tokens(1, 12);
    for model in KINDS.map(open) {
        let mut session = exact(&model);
        let pieces = [0..5, 5..9, 9..10, 10..12].map(|range| feed(&mut session, &tokens[range]));
        assert_abs_diff_eq!(pieces.concat()[..], feed(&mut exact(&model), &tokens), epsilon = 1e-4);
        assert_eq!(session.tokens(), tokens);
    }
}

#[test]
fn a_prompt_of_4100_tokens_is_read_in_chunks() {
    let (model, tokens) = (open(LLAMA), random_tokens(2, 4100));
    let [mut whole, mut pieces] = [(); 2].map(|()| exact(&model).with_capacity(8192));
    whole.prefill(&tokens[..3500]).unwrap();
    let in_pieces: Vec<f32> =
        tokens.chunks(350).flat_map(|piece| feed(&mut pieces, piece)).collect();
    let tail = &in_pieces[3500 * model.module().vocab_size()..];
    assert_abs_diff_eq!(feed(&mut whole, &tokens[3500..])[..], tail, epsilon = 1e-3);
}

#[test]
fn a_reset_session_equals_a_fresh_one() {
    for model in KINDS.map(open) {
        let (mut session, second) = (exact(&model), random_tokens(4, 7));
        complete(&mut session, &random_tokens(3, 20), &exactly(5));
        session.reset();
        assert!(session.tokens().is_empty());
        assert_abs_diff_eq!(
            feed(&mut session, &second)[..],
            feed(&mut exact(&model), &second),
            epsilon = 1e-6
        );
    }
}

#[test]
fn a_common_prefix_is_computed_once() {
    let model = open(LLAMA);
    let (mut session, prompt) = (exact(&model), random_tokens(5, 20));
    session.prefill(&prompt[..9]).unwrap();
    let first = complete(&mut session, &prompt, &exactly(4));
    let longer = [&prompt[..], &first.tokens, &[1, 2]].concat();
    let reused =
        [&longer, &prompt].map(|next| complete(&mut session, next, &exactly(1)).reused_tokens);
    assert_eq!((first.reused_tokens, reused), (9, [23, 19]));
}

#[test]
fn whatever_a_session_went_through_it_generates_as_a_fresh_one() {
    let mut rng = rand_pcg::Pcg64::seed_from_u64(6);
    for model in KINDS.map(open) {
        let mut sessions = [exact(&model).with_capacity(2000), exact(&model).with_capacity(2000)];
        for _ in 0..25 {
            if rng.random_bool(0.2) {
                sessions[0] = sessions[1].clone();
            }
            let session = &mut sessions[rng.random_range(0..2)];
            let kept = &session.tokens()[..rng.random_range(0..=session.tokens().len())];
            let added = [1, 3, 9, 600][rng.random_range(0..if kept.len() < 99 { 4 } else { 3 })];
            let prompt = [kept, &random_tokens(rng.random(), added)].concat();

            let (options, taken) = (exactly(8).speculate(rng.random()), rng.random_range(0..=8));
            let steps = session.generate(&prompt, &options).unwrap().take(taken);
            let tokens: Vec<u32> = steps.map(|step| step.unwrap().token).collect();
            assert_eq!(tokens, alone(&model, &prompt, &exactly(taken)));
            assert_eq!(session.tokens(), [prompt, tokens].concat());
        }
    }
}

#[test]
fn speculation_changes_no_token() {
    // The processor makes the sequence repeat itself, with slips, so that drafts hit and miss.
    let repeat =
        |tokens: &[u32], logits: &mut [f32]| logits[tokens[tokens.len() - 7] as usize] += 7.0;
    for model in KINDS.map(open) {
        for sampling in [Sampling::greedy(), Sampling::random().temperature(2.0).min_p(0.0).seed(1)]
        {
            let options = exactly(50).log_probs(0).sampling(sampling.processor(repeat));
            let [plain, fast] = [false, true].map(|on| {
                complete(&mut exact(&model), &random_tokens(7, 7), &options.clone().speculate(on))
            });
            assert_eq!(fast.tokens, plain.tokens);
            for (fast, plain) in fast.log_probs.iter().zip(&plain.log_probs) {
                assert_abs_diff_eq!(fast.chosen, plain.chosen, epsilon = 1e-4);
            }
        }
    }
}

#[test]
fn bad_prompts_are_typed_errors_that_leave_the_session_as_it_was() {
    let model = open(LLAMA);
    let (mut session, tokens) = (exact(&model).with_capacity(8), random_tokens(8, 9));
    session.prefill(&tokens[..5]).unwrap();

    assert!(matches!(
        session.feed(&tokens[5..]),
        Err(Error::ContextFull { tokens: 9, capacity: 8, .. })
    ));
    assert!(matches!(session.generate(&tokens, &exactly(1)), Err(Error::ContextFull { .. })));
    let past_the_end = model.module().vocab_size() as u32;
    assert!(matches!(session.feed(&[past_the_end]), Err(Error::UnknownToken { .. })));
    assert!(matches!(session.generate(&[], &exactly(1)), Err(Error::InvalidArgument(_))));
    assert!(exact(&model).with_cache_dtype(DType::I32).is_err());

    assert_eq!(session.tokens(), &tokens[..5]);
    let done = complete(&mut session, &tokens[..6], &GenerateOptions::new().ignore_eos(true));
    assert_eq!(done.tokens, alone(&model, &tokens[..6], &exactly(3)));
    assert_eq!(done.stop, StopReason::ContextFull);
}

#[test]
fn four_threads_on_one_model_give_the_tokens_of_serial_runs() {
    let model = Arc::new(open(LLAMA));
    let prompts = [3, 8, 17, 30].map(|length| random_tokens(length as u64, length));
    let threads = prompts.clone().map(|prompt| {
        let mut session = Session::new(model.clone()).with_cache_dtype(DType::F32).unwrap();
        thread::spawn(move || session.generate(&prompt, &exactly(30)).unwrap().finish().unwrap())
    });
    for (done, prompt) in threads.map(|thread| thread.join().unwrap()).iter().zip(prompts) {
        assert_eq!(done.tokens, alone(&model, &prompt, &exactly(30)));
    }
}

#[test]
fn perplexity_scores_the_second_half_of_each_window() {
    let model = open(LLAMA);
    let mut metadata = Gguf::open(format!("tests/data/{LLAMA}")).unwrap().metadata().clone();
    metadata.insert("tokenizer.ggml.add_bos_token", true);
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    let text = "日本語のテキスト、歪みのない文章";
    let tokens = tokenizer.encode(text, true).unwrap();

    let mut surprises = Vec::new();
    for window in tokens.chunks_exact(16) {
        let logits = feed(&mut exact(&model), &[&tokens[..1], &window[1..]].concat());
        let rows: Vec<&[f32]> = logits.chunks(model.module().vocab_size()).collect();
        surprises.extend((8..15).map(|at| -log_softmax(rows[at])[window[at + 1] as usize]));
    }
    let mut session = exact(&model);
    let last = session.perplexity(&tokenizer, text, 16).unwrap().last().unwrap().unwrap();
    assert_eq!(last.tokens, 21);
    assert_abs_diff_eq!(last.value.ln(), surprises.iter().sum::<f64>() / 21.0, epsilon = 1e-4);
    assert!(session.perplexity(&tokenizer, "日", 16).is_err());
}
