//! A small encoder-decoder in sessions, against the same model with no cache.

use approx::assert_abs_diff_eq;
use ggml_torch::model::{BeamSearch, CausalLm};
use ggml_torch::nn::{Embedding, Forward, KvCache, Module, MultiheadAttention};
use ggml_torch::{AttentionOptions, Error, Pairing, RopeConfig, Tensor};

use crate::*;

#[derive(Module)]
struct Translator {
    embed: Embedding,
    /// Self-attention and cross-attention.
    layers: Vec<[MultiheadAttention; 2]>,
}

fn translator() -> Model {
    let ctx = Context::cpu().unwrap();
    ctx.manual_seed(5);
    let rope = RopeConfig::new(Pairing::Halves, 8, 100.0);
    let attention = || MultiheadAttention::new(&ctx, 32, 4).kv_heads(2).rope(rope.clone());
    let layers = (0..2).map(|_| [attention(), attention()]).collect();
    Model::new(&ctx, Translator { embed: Embedding::new(&ctx, 48, 32), layers })
}

impl CausalLm for Translator {
    fn encode(&self, source: &Tensor, cache: &mut KvCache) {
        for (index, [_, cross]) in self.layers.iter().enumerate() {
            cross.set_cross(&self.embed.forward(source), cache.layer(index));
        }
    }

    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        let (mut x, plain) = (self.embed.forward(tokens), AttentionOptions::new());
        for (index, [own, cross]) in self.layers.iter().enumerate() {
            x += own.forward_cached(&x, positions, cache.layer(index), &plain);
            x += cross.forward_cross(&x, positions, cache.layer(index), &plain) * 4.0;
        }
        x
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        hidden.sin().linear(&self.embed.weight, None) * 0.5
    }

    fn vocab_size(&self) -> usize {
        48
    }

    fn context_length(&self) -> usize {
        100
    }
}

fn source(model: &Model, seed: u64) -> Tensor {
    let tokens = random_tokens(seed, 5 + seed as usize);
    model.context().tensor(&tokens, (1, tokens.len())).unwrap()
}

/// The logits `[tokens, vocab_size]`, with no cache.
fn reference(model: &Model, source: &Tensor, tokens: &[u32]) -> Tensor {
    let own: &Translator = (model.module() as &dyn std::any::Any).downcast_ref().unwrap();
    let (encoded, plain) = (own.embed.forward(source), AttentionOptions::new());
    let mut x = own.embed.forward(&model.context().tensor(tokens, (1, tokens.len())).unwrap());
    for [own, cross] in &own.layers {
        x += own.forward(&x, &x, &x, &plain.clone().causal(true));
        x += cross.forward(&x, &encoded, &encoded, &plain) * 4.0;
    }
    own.logits(&x).squeeze(0)
}

fn greedy(model: &Model, source: &Tensor, prompt: &[u32], count: usize) -> Vec<u32> {
    let mut sequence = prompt.to_vec();
    for _ in 0..count {
        sequence.push(reference(model, source, &sequence).select(0, -1).argmax(-1).item().unwrap());
    }
    sequence.split_off(prompt.len())
}

fn encoded<'a>(model: &'a Model, source: &Tensor) -> Session<&'a Model> {
    let mut session = exact(model);
    session.encode(source).unwrap();
    session
}

#[test]
fn a_new_input_is_never_answered_from_the_old_cache() {
    let model = translator();
    let (mut session, mut answers) = (exact(&model), Vec::new());
    for source in [1, 2].map(|seed| source(&model, seed)) {
        session.encode(&source).unwrap();
        assert!(session.tokens().is_empty());
        answers.push(complete(&mut session, &[0, 1, 2], &exactly(8)).tokens);
        assert_eq!(answers.last(), Some(&greedy(&model, &source, &[0, 1, 2], 8)));
        session.reset();
        let logits = session.feed(&[0, 1, 2, 3]).unwrap();
        assert_abs_diff_eq!(logits, reference(&model, &source, &[0, 1, 2, 3]), epsilon = 1e-3);
    }
    assert_ne!(answers[0], answers[1]);
}

#[test]
fn batches_beams_and_drafts_read_the_input() {
    let model = translator();
    let (source, prompts) = (source(&model, 3), [vec![0], vec![0, 7, 8], vec![5, 6]]);
    let mut session = encoded(&model, &source);
    for (row, prompt) in session.generate_batch(&prompts, &exactly(6)).unwrap().iter().zip(&prompts)
    {
        assert_eq!(row.tokens, greedy(&model, &source, prompt, 6));
    }
    for text in session.beam_search(&[0], &exactly(6).beams(BeamSearch::new(4))).unwrap() {
        let logits = reference(&model, &source, &[&[0], &text.tokens[..5]].concat());
        let chosen = model.context().tensor(&text.tokens, (6, 1)).unwrap();
        let mean: f32 = logits.log_softmax(-1).gather(1, &chosen).mean(..).item().unwrap();
        assert!((text.score.unwrap() - mean).abs() < 1e-3);
    }
    // Settings that come after the input apply to it too.
    let mut session = Session::new(&model);
    session.encode(&source).unwrap();
    let session = session.with_cache_dtype(DType::F32).unwrap();
    let mut session = session.with_draft_model(translator(), 3).unwrap();
    assert_eq!(complete(&mut session, &[0], &exactly(9)).tokens, greedy(&model, &source, &[0], 9));
}

#[test]
fn a_saved_session_resumes_with_its_own_input_alone() {
    let (model, folder) = (translator(), tempfile::tempdir().unwrap());
    let (path, input) = (folder.path().join("session"), source(&model, 1));
    let mut session = encoded(&model, &input);
    session.prefill(&[0, 4, 5]).unwrap();
    session.save(&path).unwrap();

    let mut later = encoded(&model, &source(&model, 1));
    later.load(&path).unwrap();
    let done = complete(&mut later, &[0, 4, 5, 6], &exactly(5));
    assert_eq!((done.reused_tokens, done.tokens), (3, greedy(&model, &input, &[0, 4, 5, 6], 5)));
    for mut other in [exact(&model), encoded(&model, &source(&model, 2))] {
        assert!(other.load(&path).unwrap_err().to_string().contains("another input"));
    }
}

#[test]
fn a_refused_input_leaves_the_session_as_it_was() {
    let model = translator();
    let input = source(&model, 1);
    let mut session = encoded(&model, &input);
    assert!(matches!(session.encode(&input.repeat((2, 1))), Err(Error::Shape(_))));
    assert!(matches!(session.encode(&(&input + 48)), Err(Error::IndexOutOfRange { .. })));
    assert_eq!(complete(&mut session, &[0], &exactly(4)).tokens, greedy(&model, &input, &[0], 4));

    let causal = open(LLAMA);
    assert!(matches!(exact(&causal).encode(&source(&causal, 1)), Err(Error::Unsupported(_))));
}

#[test]
#[should_panic = "Call `Session::encode`"]
fn generating_without_an_input_says_what_is_missing() {
    translator().generate(&[0], 1).unwrap();
}
