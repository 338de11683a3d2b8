//! Beam search, against transformers and against scoring each text from scratch.

use std::collections::BTreeMap;

use ggml_torch::model::{
    BeamSearch, Constraint, EarlyStopping, Engine, EngineOptions, Sampling, StopReason,
};
use ggml_torch::text::Tokenizer;
use ggml_torch::{CancelToken, Error};

use crate::toy::Layer::{Attention, Masked};
use crate::toy::*;
use crate::*;

#[derive(Debug, Deserialize)]
struct Case {
    prompt: Vec<u32>,
    ends: Vec<u32>,
    penalty: f32,
    stopping: String,
    repeat: f32,
    texts: Vec<Vec<u32>>,
    scores: Vec<f32>,
}

fn beams(width: usize, count: usize) -> GenerateOptions {
    exactly(count).beams(BeamSearch::new(width))
}

#[test]
fn texts_and_scores_are_those_of_transformers() {
    let cases: BTreeMap<String, Vec<Case>> =
        serde_json::from_str(include_str!("../data/generation/beams.json")).unwrap();
    for (name, cases) in cases {
        let mut model = open(&format!("checkpoints/{name}"));
        for case in cases {
            model.set_end_tokens(case.ends.clone());
            let stopping = match &*case.stopping {
                "False" => EarlyStopping::Heuristic,
                "True" => EarlyStopping::Always,
                _ => EarlyStopping::Never,
            };
            let search = BeamSearch::new(case.texts.len()).length_penalty(case.penalty);
            let options = (GenerateOptions::new().max_tokens(10))
                .sampling(Sampling::greedy().repeat_penalty(case.repeat))
                .beams(search.early_stopping(stopping));
            let found = exact(&model).beam_search(&case.prompt, &options).unwrap();
            let texts = Vec::from_iter(found.iter().map(|text| text.tokens.clone()));
            assert_eq!(texts, case.texts, "{name} {case:?}");
            for (text, score) in found.iter().zip(&case.scores) {
                assert!((text.score.unwrap() - score).abs() < 1e-3, "{name} {case:?}");
            }
        }
    }
}

/// Beam search with no cache, for a model with no end tokens.
fn naive(toy: &Toy, prompt: &[u32], width: usize, count: usize) -> Vec<(Vec<u32>, f32)> {
    let mut beams = vec![(Vec::new(), 0.0_f32)];
    for _ in 0..count {
        let mut longer = Vec::new();
        for (text, sum) in &beams {
            let logits = toy.reference(&[prompt, text].concat()).select(0, -1);
            let log_probs = logits.log_softmax(-1).to_vec::<f32>().unwrap();
            longer
                .extend((0..).zip(log_probs).map(|(id, p)| ([text, &[id][..]].concat(), sum + p)));
        }
        longer.sort_by(|a, b| b.1.total_cmp(&a.1));
        longer.truncate(width);
        beams = longer;
    }
    beams
}

#[test]
fn every_kind_of_cache_forks_and_takes_one_pass_a_token() {
    let masked = &[Masked, Attention(None), Masked][..];
    for layers in [RECURRENT, HYBRID, SLIDING, SHARED, SLIDING_HYBRID, masked] {
        let (model, prompt, count) = (toy(layers), random_tokens(1, 6), 36);
        let found = exact(&model).beam_search(&prompt, &beams(3, count)).unwrap();
        assert_eq!(Toy::of(&model).passes(), [vec![6], vec![3; count - 1]].concat(), "{layers:?}");
        for (found, (text, sum)) in found.iter().zip(naive(Toy::of(&model), &prompt, 3, count)) {
            assert_eq!(found.tokens, text, "{layers:?}");
            assert!((found.score.unwrap() - sum / count as f32).abs() < 1e-3, "{layers:?}");
        }
    }
}

#[test]
fn scores_hold_while_windows_move_and_positions_are_coded_anew() {
    for (name, length) in KINDS.into_iter().zip([20, 250, 250, 8]) {
        let (model, prompt) = (open(name), random_tokens(2, length));
        let mut session = exact(&model).with_capacity(2000);
        for text in session.beam_search(&prompt, &beams(3, 12)).unwrap() {
            let (mut sequence, mut sum) = (prompt.clone(), 0.0);
            let mut scorer = exact(&model).with_capacity(2000);
            let mut logits = scorer.feed(&prompt).unwrap().select(0, -1);
            for &token in &text.tokens {
                sum += logits.log_softmax(-1).to_vec::<f32>().unwrap()[token as usize];
                sequence.push(token);
                logits = scorer.feed(&[token]).unwrap().select(0, -1);
            }
            assert!((text.score.unwrap() - sum / 12.0).abs() < 1e-3, "{name}");
        }
    }
}

#[test]
fn steps_stream_the_best_text_and_the_session_goes_on_from_it() {
    let (model, prompt) = (toy(HYBRID), random_tokens(3, 20));
    let (mut session, options) = (exact(&model), beams(3, 60).log_probs(1));
    let best = session.beam_search(&prompt, &options).unwrap().remove(0);
    assert_eq!(session.tokens(), [&prompt[..], &best.tokens].concat());
    let longer = [session.tokens(), &[4]].concat();
    assert_eq!(
        complete(&mut session, &longer, &exactly(5)).tokens,
        alone(&model, &longer, &exactly(5))
    );

    let mut generation = session.generate(&prompt, &options).unwrap();
    Toy::of(&model).passes();
    let mut steps = vec![generation.next().unwrap().unwrap()];
    assert!(Toy::of(&model).passes().len() < 50, "the first step waited for the last");
    steps.extend(generation.map(Result::unwrap));
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step.token)), best.tokens);
    assert_eq!(steps[59].stop, Some(StopReason::MaxTokens));
    let sum: f32 = steps.iter().map(|step| step.log_probs.as_ref().unwrap().chosen).sum();
    assert!((sum / 60.0 - best.score.unwrap()).abs() < 1e-3);
}

#[test]
fn a_stop_string_ends_a_beam() {
    let tokenizer = Tokenizer::open(format!("tests/data/{LLAMA}")).unwrap();
    let (model, options) = (open(LLAMA), beams(3, 12).tokenizer(&tokenizer));
    let free = complete(&mut exact(&model), &[1, 2], &options);
    let stop = tokenizer.decode(&free.tokens[5..7]).unwrap();
    let found = exact(&model).beam_search(&[1, 2], &options.stop_at(&stop)).unwrap();
    assert!(found.iter().all(|text| !text.text.contains(&stop)));
    assert!(found.iter().any(|text| text.stop == StopReason::StopString));
}

/// Allows only these tokens, each once.
#[derive(Clone)]
struct Shuffle(Vec<u32>);

impl Constraint for Shuffle {
    fn mask(&mut self, logits: &mut [f32]) -> ggml_torch::Result<()> {
        let others = (0..).zip(logits).filter(|(token, _)| !self.0.contains(token));
        others.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> ggml_torch::Result<()> {
        self.0.retain(|&left| left != token);
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.0.is_empty()
    }
}

#[test]
fn each_beam_has_its_own_constraint() {
    let (model, options) = (toy(HYBRID), beams(10, 9).constraint(Shuffle(vec![7, 8, 9])));
    let found = exact(&model).beam_search(&[1], &options).unwrap();
    assert!(found.iter().all(|text| text.stop == StopReason::Complete));
    let mut texts = Vec::from_iter(found.into_iter().map(|text| text.tokens));
    texts.sort();
    assert_eq!(texts, [[7, 8, 9], [7, 9, 8], [8, 7, 9], [8, 9, 7], [9, 7, 8], [9, 8, 7]]);
}

#[test]
fn one_beam_is_greedy_and_sampled_beams_follow_their_seed() {
    let (model, prompt) = (toy(SLIDING), random_tokens(4, 5));
    let greedy = alone(&model, &prompt, &exactly(12));
    assert_eq!(alone(&model, &prompt, &beams(1, 12)), greedy);
    let sampled = |sampling| alone(&model, &prompt, &beams(3, 12).sampling(sampling));
    assert_eq!(sampled(Sampling::random().top_k(1)), greedy);
    let [first, again, other] =
        [1, 1, 2].map(|seed| sampled(Sampling::random().temperature(3.0).seed(seed)));
    assert!(first == again && first != other);
}

#[test]
fn a_batch_searches_each_prompt() {
    let (model, prompts) = (toy(HYBRID), [random_tokens(5, 3), random_tokens(6, 9)]);
    let rows = exact(&model).generate_batch(&prompts, &beams(3, 6)).unwrap();
    for (row, prompt) in rows.iter().zip(&prompts) {
        assert_eq!(row.tokens, alone(&model, prompt, &beams(3, 6)));
    }
}

#[test]
fn a_search_goes_on_after_a_failed_pass() {
    for layers in [HYBRID, SLIDING] {
        let (model, prompt) = (toy(layers), random_tokens(3, 20));
        let (mut session, wanted) = (exact(&model), alone(&model, &prompt, &beams(3, 60)));
        let mut generation = session.generate(&prompt, &beams(3, 60)).unwrap();
        generation.next().unwrap().unwrap();
        Toy::of(&model).fails.store(true, std::sync::atomic::Ordering::Relaxed);
        assert!(generation.by_ref().last().unwrap().is_err());
        assert_eq!(generation.finish().unwrap().tokens, wanted);
    }
}

#[test]
fn limits_and_unusable_options_are_answered() {
    let model = toy(SLIDING);
    let mut session = exact(&model).with_capacity(6);
    let full = complete(&mut session, &[1, 2], &beams(2, 50));
    assert_eq!((full.tokens.len(), full.stop), (5, StopReason::ContextFull));
    assert!(complete(&mut session, &[1, 2], &beams(2, 0)).tokens.is_empty());
    assert_eq!(session.beam_search(&[1], &beams(usize::MAX, 1)).unwrap().len(), VOCAB);
    assert_eq!(session.beam_search(&[1], &beams(150, 3)).unwrap().len(), 150);

    let cancel = CancelToken::new();
    cancel.cancel();
    let cancelled = session.beam_search(&[1], &beams(2, 3).cancel_on(&cancel));
    assert!(matches!(cancelled, Err(Error::Cancelled)));
    let nothing = |_: &[u32], logits: &mut [f32]| logits.fill(f32::NEG_INFINITY);
    let blocked = beams(2, 3).sampling(Sampling::greedy().processor(nothing));
    assert!(matches!(session.beam_search(&[1], &blocked), Err(Error::NonFiniteLogits)));
    for options in [
        exactly(3),
        beams(0, 3),
        exactly(3).beams(BeamSearch::new(2).length_penalty(f32::NAN)),
        beams(2, 3).sampling(Sampling::random().mirostat(2)),
    ] {
        assert!(matches!(session.beam_search(&[1], &options), Err(Error::InvalidArgument(_))));
    }
    let engine = Engine::new(toy(SLIDING), &EngineOptions::new()).unwrap();
    assert!(matches!(engine.submit(&[1], &beams(2, 3)), Err(Error::Unsupported(_))));
}
