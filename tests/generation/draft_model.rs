//! Speculation with a draft model.

use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use crate::state::{assert_completes, next_prompt, repetitive};
use crate::toy::{HYBRID, Layer, SLIDING, Toy, toy};
use crate::{KINDS, LLAMA, alone, complete, exact, exactly, expected, open, random_tokens};

#[test]
fn whatever_drafts_the_tokens_are_the_model_s_own() {
    for (seed, layers) in (0..).zip(crate::state::KINDS) {
        for guesser in [layers, &layers[..layers.len() - 1], HYBRID] {
            let (model, rng) = (toy(layers), &mut Pcg64::seed_from_u64(seed));
            let mut session = exact(&model).with_draft_model(toy(guesser), 6).unwrap();
            let mut prompt = Vec::new();
            for _ in 0..6 {
                prompt = next_prompt(rng, session.tokens(), &prompt);
                let count = rng.random_range(1..60);
                let options = if rng.random() { repetitive(count, 1) } else { exactly(count) };
                let options = options.log_probs(0).speculate(rng.random_bool(0.3));
                let done = complete(&mut session, &prompt, &options);
                assert_eq!(done.tokens, alone(&model, &prompt, &options));
                assert_completes(&model, &prompt, &done);
            }
        }
    }
}

#[test]
fn a_good_draft_saves_passes_and_the_small_model_reads_each_token_once() {
    let (model, small) = (toy(SLIDING), Arc::new(toy(SLIDING)));
    let mut session = exact(&model).with_draft_model(small.clone(), 7).unwrap();
    complete(&mut session, &random_tokens(1, 100), &exactly(81));
    let passes = Toy::of(&model).passes();
    assert!(passes.len() <= 14 && passes[1..].iter().all(|&tokens| tokens <= 8), "{passes:?}");
    assert!(Toy::of(&small).passes().iter().sum::<usize>() <= 190);
}

#[test]
fn a_bad_draft_is_kept_short() {
    let model = toy(SLIDING);
    let mut session = exact(&model).with_draft_model(toy(&[Layer::Plain]), 16).unwrap();
    let sampling = ggml_torch::model::Sampling::random().temperature(50.0).min_p(0.0).seed(1);
    complete(&mut session, &[1], &exactly(100).sampling(sampling));
    assert!(Toy::of(&model).passes().iter().sum::<usize>() < 250);
}

#[test]
fn vocabularies_may_differ_a_little_and_contexts_at_will() {
    let (model, expected) = (open(LLAMA), expected());
    let mut session = exact(&model).with_draft_model(open(LLAMA), 4).unwrap();
    let options = exactly(expected.greedy.len());
    assert_eq!(complete(&mut session, &expected.tokens, &options).tokens, expected.greedy);
    assert!(exact(&model).with_draft_model(toy(SLIDING), 4).is_err());

    for name in &KINDS[1..] {
        for (model, small) in [(open(name), toy(SLIDING)), (toy(SLIDING), open(name))] {
            let session = exact(&model).with_capacity(2000).with_draft_model(small, 4);
            let done = complete(&mut session.unwrap(), &[1, 2], &exactly(300));
            assert_eq!(done.tokens, alone(&model, &[1, 2], &exactly(300)), "{name}");
        }
    }
}
