//! Sessions of models with recurrent state, sliding windows, shared keys and latent keys.

use std::sync::atomic::{AtomicUsize, Ordering};

use approx::assert_abs_diff_eq;
use ggml_torch::model::{CausalLm, Completion, GenerateOptions, Model, Sampling, Session};
use ggml_torch::nn::{KvCache, Module};
use ggml_torch::text::Tokenizer;
use ggml_torch::{Context, DType, Error, Tensor};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use crate::common::rounds;
use crate::toy::{HYBRID, Layer, RECURRENT, SHARED, SLIDING, SLIDING_HYBRID, Toy, VOCAB, toy};
use crate::{complete, exact, exactly, random_tokens};

pub const KINDS: [&[Layer]; 5] = [RECURRENT, HYBRID, SLIDING, SHARED, SLIDING_HYBRID];

/// Makes a sequence repeat itself, with slips, so that drafts hit and miss.
pub fn repetitive(count: usize, seed: u64) -> GenerateOptions {
    let repeat = |tokens: &[u32], logits: &mut [f32]| {
        logits[tokens[tokens.len().saturating_sub(7)] as usize] += 5.5;
    };
    exactly(count).log_probs(0).sampling(Sampling::random().seed(seed).processor(repeat))
}

/// Checks the log-probabilities of the last tokens of `sequence` against a run with no cache.
#[track_caller]
fn assert_fresh(model: &Model, sequence: &[u32], log_probs: &[f32]) {
    let all = Toy::of(model).reference(sequence).log_softmax(-1).to_vec::<f32>().unwrap();
    let positions = sequence.len() - log_probs.len()..sequence.len();
    let fresh = Vec::from_iter(positions.map(|at| all[(at - 1) * VOCAB + sequence[at] as usize]));
    assert_abs_diff_eq!(log_probs, &fresh[..], epsilon = 1e-3);
}

#[track_caller]
pub fn assert_completes(model: &Model, prompt: &[u32], done: &Completion) {
    let log_probs = Vec::from_iter(done.log_probs.iter().map(|step| step.chosen));
    assert_eq!(log_probs.len(), done.tokens.len());
    assert_fresh(model, &[prompt, &done.tokens].concat(), &log_probs);
}

/// A prompt that repeats, continues or edits what came before.
pub fn next_prompt(rng: &mut Pcg64, held: &[u32], last_prompt: &[u32]) -> Vec<u32> {
    let base = *[held, held, last_prompt].choose(rng).unwrap();
    let cut = *[0, 0, 1, 3, 12, 100, rng.random_range(0..=base.len())].choose(rng).unwrap();
    let kept = &base[..base.len().saturating_sub(cut).min(900)];
    let added = *[0, 0, 1, 5, 20, 90, 530].choose(rng).unwrap();
    [kept, &random_tokens(rng.random(), added.max(usize::from(kept.is_empty())))].concat()
}

/// Generates, perhaps with a failure or a cancellation on the way, and stops anywhere.
fn generate_some(rng: &mut Pcg64, model: &Model, session: &mut Session<&Model>, prompt: &[u32]) {
    let count = *[1, 4, 30, 30, 300].choose(rng).unwrap();
    let options = repetitive(count + 9, rng.random()).speculate(rng.random());
    let (scheduler, mishap) = (model.context().scheduler(), rng.random_range(0..4 * count));
    let mut generation = session.generate(prompt, &options).unwrap();
    let (mut sequence, mut log_probs) = (prompt.to_vec(), Vec::new());
    for at in 0..count {
        if at == mishap && rng.random() {
            Toy::of(model).fails.store(true, Ordering::Relaxed);
        } else if at == mishap {
            let (ops, limit) = (AtomicUsize::new(0), rng.random_range(0..150));
            scheduler.set_eval_callback(move |_, result| {
                ops.fetch_add(1, Ordering::Relaxed) < limit || result.eval().is_err()
            });
        }
        let step = generation.next().unwrap();
        scheduler.clear_eval_callback();
        Toy::of(model).fails.store(false, Ordering::Relaxed);
        match step {
            Ok(step) => {
                sequence.push(step.token);
                log_probs.push(step.log_probs.unwrap().chosen);
            }
            Err(error) => {
                assert_eq!(at, mishap, "{error}");
                if rng.random() {
                    return assert_completes(model, prompt, &generation.finish().unwrap());
                }
                break;
            }
        }
    }
    drop(generation);
    assert_eq!(session.tokens(), sequence);
    assert_fresh(model, &sequence, &log_probs);
}

#[test]
fn whatever_a_session_went_through_it_answers_as_a_run_with_no_cache() {
    for (seed, layers) in (0..).zip(KINDS) {
        let (model, rng) = (toy(layers), &mut Pcg64::seed_from_u64(seed));
        let mut sessions = [(); 2].map(|()| (exact(&model), Vec::new()));
        for _ in 0..rounds(120) {
            let at = rng.random_range(0..2);
            if rng.random_bool(0.1) {
                sessions[at] = sessions[1 - at].clone();
            }
            let (session, last_prompt) = &mut sessions[at];
            let prompt = next_prompt(rng, session.tokens(), last_prompt);
            match rng.random_range(0..20) {
                0 => session.reset(),
                1..3 => session.prefill(&prompt).unwrap(),
                3..6 => {
                    let count = *[1, 2, 40].choose(rng).unwrap();
                    let fed = session.feed(&random_tokens(rng.random(), count)).unwrap();
                    let fresh = Toy::of(&model).reference(session.tokens());
                    let fresh = fresh.narrow(0, session.tokens().len() - count, count);
                    assert_abs_diff_eq!(fed, fresh, epsilon = 1e-3);
                }
                6..8 => {
                    let mut prompts = vec![prompt.clone()];
                    prompts.extend([(); 2].map(|()| next_prompt(rng, session.tokens(), &prompt)));
                    // The longest row runs out of room, and leaves the others.
                    let room = prompts.iter().map(Vec::len).max().unwrap() + 3;
                    let batch = session.clone().with_capacity(room);
                    let batch = batch.generate_batch(&prompts, &repetitive(12, rng.random()));
                    for (prompt, done) in prompts.iter().zip(batch.unwrap()) {
                        assert_completes(&model, prompt, &done);
                    }
                }
                _ => generate_some(rng, &model, session, &prompt),
            }
            *last_prompt = prompt;
        }
    }
}

#[test]
fn perplexity_starts_each_window_afresh() {
    let tokenizer = Tokenizer::open("tests/data/generation/model.gguf").unwrap();
    let letters = (0..VOCAB as u32).filter_map(|token| tokenizer.decode(&[token]).ok());
    let letters = Vec::from_iter(letters.filter(|text| text.len() == 1));
    let rng = &mut Pcg64::seed_from_u64(1);
    let text: String = (0..24).map(|_| letters.choose(rng).unwrap().as_str()).collect();
    let (text, model) = (text.repeat(3), toy(HYBRID));
    let tokens = tokenizer.encode(&text, true).unwrap();

    let mut surprises = Vec::new();
    for window in tokens.chunks_exact(24) {
        let all = Toy::of(&model).reference(window).log_softmax(-1).to_vec::<f32>().unwrap();
        surprises.extend((13..24).map(|at| -all[(at - 1) * VOCAB + window[at] as usize]));
    }
    let last = exact(&model).perplexity(&tokenizer, &text, 24).unwrap().last().unwrap().unwrap();
    assert_eq!(last.tokens, 33);
    assert_abs_diff_eq!(
        last.value.ln() as f32,
        surprises.iter().sum::<f32>() / 33.0,
        epsilon = 1e-4
    );
}

/// Generates `count` tokens, and gives them with the sizes of the passes that read the prompt.
fn turn(session: &mut Session<&Model>, model: &Model, prompt: &[u32], count: usize) -> Turn {
    Toy::of(model).passes();
    let done = complete(session, prompt, &repetitive(count, 1));
    let mut passes = Toy::of(model).passes();
    assert_eq!(passes.split_off(passes.len() + 1 - count), vec![1; count - 1]);
    assert_completes(model, prompt, &done);
    Turn { passes, reused: done.reused_tokens, whole: [prompt, &done.tokens].concat() }
}

struct Turn {
    passes: Vec<usize>,
    reused: usize,
    whole: Vec<u32>,
}

/// `kept`, and then tokens of which the first is in no random prompt.
pub fn followed(kept: &[u32], count: usize) -> Vec<u32> {
    [kept, &[0], &random_tokens(count as u64, count - 1)].concat()
}

#[test]
fn a_second_turn_and_a_regeneration_compute_only_their_new_tokens() {
    for model in [RECURRENT, HYBRID, SLIDING_HYBRID].map(toy) {
        let (mut session, prompt) = (exact(&model), random_tokens(1, 100));
        let first = turn(&mut session, &model, &prompt, 400);
        let next = |prompt: &[u32]| turn(&mut session.clone(), &model, prompt, 2);

        let again = next(&prompt);
        assert_eq!((again.passes, again.reused), (vec![], 99));
        let second = next(&followed(&first.whole, 10));
        assert_eq!((second.passes, second.reused), (vec![11], 499));
        assert_eq!(next(&followed(&first.whole, 30)).passes, [23, 8]);
        // A template drops the reasoning, and the four tokens of the prompt that opened it.
        assert_eq!(next(&followed(&prompt[..96], 30)).passes, [26, 8]);
        // A stop string of three tokens is left out of the reply.
        assert!(next(&followed(&first.whole[..497], 10)).reused > 497 - 32);
    }
}

#[test]
fn a_prefilled_prompt_is_not_computed_again_and_outlasts_a_long_chat() {
    let (model, system) = (toy(HYBRID), random_tokens(1, 60));
    let mut session = exact(&model);
    session.prefill(&system).unwrap();
    assert!(turn(&mut session, &model, &system, 5).passes.is_empty());
    for _ in 0..12 {
        let prompt = followed(session.tokens(), 40);
        turn(&mut session, &model, &prompt, 30);
    }
    assert_eq!(turn(&mut session, &model, &followed(&system, 5), 1).passes, [5]);
}

#[test]
fn an_edited_message_replays_from_a_snapshot_before_it() {
    let model = toy(RECURRENT);
    let (mut session, mut starts) = (exact(&model), Vec::new());
    for _ in 0..20 {
        starts.push(session.tokens().len());
        let prompt = [session.tokens(), &random_tokens(starts.len() as u64, 40)].concat();
        turn(&mut session, &model, &prompt, 60);
    }
    let prompt = session.tokens()[..1940].to_vec();
    let whole = turn(&mut session, &model, &prompt, 60).whole;
    let replayed = |kept: usize| {
        kept - turn(&mut session.clone(), &model, &followed(&whole[..kept], 5), 1).reused
    };
    assert_eq!(replayed(starts[19] + 10), 11, "the last message");
    let costs = Vec::from_iter(starts.iter().map(|start| replayed(start + 10)));
    assert!(costs.iter().all(|&cost| cost < whole.len() / 2), "{costs:?}");
}

#[test]
fn questions_about_one_text_replay_it_once() {
    let (model, text) = (toy(HYBRID), random_tokens(1, 300));
    let mut session = exact(&model);
    let [_, second, third] = [1, 2, 3].map(|first| {
        let prompt = [&text[..], &[first], &random_tokens(first.into(), 11)].concat();
        turn(&mut session, &model, &prompt, 20).passes
    });
    assert_eq!((second, third), (vec![300, 12], vec![12]));
}

#[test]
fn a_prompt_takes_one_more_pass_with_state_and_none_without() {
    let prompt = random_tokens(1, 1100);
    for (layers, passes) in [(HYBRID, &[512, 512, 68, 8][..]), (SLIDING, &[512, 512, 76])] {
        let model = toy(layers);
        assert_eq!(turn(&mut exact(&model), &model, &prompt, 3).passes, passes);
    }
}

#[test]
fn a_window_that_a_long_reply_has_passed_returns_to_the_prompt() {
    let (model, prompt) = (toy(SHARED), random_tokens(1, 200));
    let mut session = exact(&model);
    for _ in 0..2 {
        turn(&mut session, &model, &prompt, 700);
        assert_eq!(turn(&mut session.clone(), &model, &followed(&prompt[..196], 9), 3).passes, [9]);
        assert_eq!(turn(&mut session.clone(), &model, &prompt, 3).passes, [1]);
    }
}

#[test]
fn speculation_saves_passes_and_replays_little() {
    let (model, prompt) = (toy(HYBRID), random_tokens(1, 7));
    let done = complete(&mut exact(&model), &prompt, &repetitive(400, 1).speculate(true));
    let passes = Toy::of(&model).passes();
    assert_completes(&model, &prompt, &done);
    assert!(passes.len() < 300 && passes.iter().all(|&tokens| tokens <= 24), "{passes:?}");
}

#[test]
fn gradients_flow_through_state_and_shared_and_latent_keys() {
    for layers in KINDS {
        let (ctx, sequence) = (Context::cpu().unwrap(), random_tokens(1, 14));
        let mut toy = Toy::new(&ctx, layers);
        toy.requires_grad_(true);
        let tokens = ctx.tensor(&sequence, (1, 14)).unwrap();
        let expected = toy.reference(&sequence).square().mean(..).backward().unwrap();
        // In one piece an F16 cache rounds nothing.
        for (dtype, piece) in [(DType::F16, 14), (DType::F32, 7)] {
            let mut cache = KvCache::with_dtype(dtype).unwrap();
            let pieces = (0..14).step_by(piece).map(|start| {
                let positions = ctx.arange(start..start + piece).unsqueeze(0);
                toy.logits(&toy.forward(&tokens.narrow(1, start, piece), &positions, &mut cache))
            });
            let grads =
                Tensor::cat(&Vec::from_iter(pieces), 1).square().mean(..).backward().unwrap();
            for weight in toy.parameters() {
                assert_abs_diff_eq!(grads[&weight], expected[&weight], epsilon = 2e-6);
            }
        }
    }
}

#[test]
fn a_cache_refuses_to_cut_state_back() {
    for (layers, len) in [(RECURRENT, 0), (HYBRID, 5)] {
        let (model, mut cache) = (toy(layers), KvCache::new());
        let tokens = model.context().arange(5).unsqueeze(0);
        let run = |cache: &mut KvCache| model.module().forward(&tokens, &tokens, cache);
        let first = run(&mut cache);
        assert_eq!((cache.len(), cache.is_empty()), (len, false));
        assert!(matches!(cache.truncate(4), Err(Error::InvalidArgument(_))));
        assert_eq!(cache.truncate(5).is_ok(), len == 5);
        assert_ne!(run(&mut cache), first);

        for forget in [KvCache::reset, |cache: &mut KvCache| cache.truncate(0).unwrap()] {
            forget(&mut cache);
            assert!(cache.is_empty() && cache.layer(0).state(0).is_none());
            assert_eq!(run(&mut cache), first);
        }
    }
}

#[test]
fn state_without_a_batch_dimension_is_an_error() {
    #[derive(Module)]
    struct Careless;
    impl CausalLm for Careless {
        fn forward(&self, tokens: &Tensor, _: &Tensor, cache: &mut KvCache) -> Tensor {
            cache.layer(0).set_state(0, tokens.context().zeros(4));
            tokens.one_hot(4).to(DType::F32)
        }
        fn logits(&self, hidden: &Tensor) -> Tensor {
            hidden.clone()
        }
        fn vocab_size(&self) -> usize {
            4
        }
        fn context_length(&self) -> usize {
            9
        }
    }
    let outcome = Model::new(&Context::cpu().unwrap(), Careless).generate(&[1], 1);
    assert!(outcome.unwrap_err().to_string().contains("batch size 1"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_recurrent_model_takes_the_same_memory_at_any_length() {
    // In a process of its own, so that no other test's memory is counted.
    const ALONE: &str = "GGML_TORCH_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let name = "state::a_recurrent_model_takes_the_same_memory_at_any_length";
        let output = child.args(["--exact", name]).env(ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let megabytes = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
    };
    let (model, before) = (toy(&[Layer::Recurrent, Layer::Ballast(1 << 20)]), megabytes());
    let mut session = exact(&model);
    let after_turns = [(); 12].map(|()| {
        let prompt = followed(session.tokens(), 1500);
        complete(&mut session, &prompt, &exactly(20));
        megabytes() - before
    });
    // Ten states of 4 MB, and a few that are at work.
    assert!(after_turns.iter().all(|&used| used < 75), "{after_turns:?}");
    assert!((30..=after_turns[3] + 4).contains(&after_turns[11]), "{after_turns:?}");
}
