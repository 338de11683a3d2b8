//! Embeddings in a prompt.

use std::collections::BTreeMap;

use approx::assert_abs_diff_eq;
use ggml_torch::model::{BeamSearch, Engine, EngineOptions, SoftTokens};
use ggml_torch::{Error, Tensor};

use crate::*;

/// Attention, and attention with recurrent state.
const MODELS: [&str; 2] = [LLAMA, "checkpoints/qwen3.5"];

fn embeddings(model: &Model, tokens: &[u32]) -> Tensor {
    let tokens = model.context().tensor(tokens, (1, tokens.len())).unwrap();
    model.module().input_embeddings(&tokens).unwrap()
}

/// Soft tokens that must act as `tokens` do.
fn like(model: &Model, tokens: &[u32]) -> SoftTokens {
    model.soft_tokens(&embeddings(model, tokens)).unwrap()
}

#[test]
fn embeddings_mean_what_they_do_in_transformers() {
    let cases: BTreeMap<String, Vec<f32>> =
        serde_json::from_str(include_str!("../data/generation/soft-tokens.json")).unwrap();
    for (name, expected) in cases {
        let model = open(&format!("checkpoints/{name}"));
        let rows = model.context().arange(3 * embeddings(&model, &[0]).numel()).sin();
        let image = model.soft_tokens(&rows.reshape((3, -1))).unwrap();
        let logits = exact(&model).feed(&[&[3, 4], &image[..], &[5]].concat()).unwrap();
        let logits = logits.select(0, -1).to_vec::<f32>().unwrap();
        let error = logits.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(error < 1e-4, "{name} is off by {error}");
    }
}

#[test]
fn every_family_takes_them() {
    let folders = std::fs::read_dir("tests/data/checkpoints").unwrap().map(|at| at.unwrap().path());
    let folders = Vec::from_iter(folders.filter(|folder| folder.join("expected.json").exists()));
    assert!(folders.len() >= 43);
    for folder in folders {
        let model = Model::open(&Context::cpu().unwrap(), &folder).unwrap();
        // Gemma 4 looks up token 0 for them in its layers' own table.
        let is_by_id = folder.to_string_lossy().contains("gemma4");
        let (text, hidden) = (random_tokens(1, 8), if is_by_id { [0; 3] } else { [9, 30, 2] });
        let image = like(&model, &hidden);
        let [soft, plain] = [&image[..], &hidden]
            .map(|middle| exact(&model).feed(&[&text[..], middle, &text].concat()).unwrap());
        assert_abs_diff_eq!(soft, plain, epsilon = 1e-4);
    }
}

#[test]
fn a_cache_reuses_the_same_image_and_no_other() {
    for name in MODELS {
        let (model, text) = (open(name), random_tokens(2, 4));
        let mut session = exact(&model).with_capacity(2000);
        let mut ask = |seed| {
            // It is longer than a pass, and the handle is gone before anything is computed.
            let hidden = random_tokens(seed, 520);
            let image = like(&model, &hidden);
            let generation = session.generate(&[&text[..], &image, &text].concat(), &exactly(6));
            drop(image);
            let done = generation.unwrap().finish().unwrap();
            let plain = [&text[..], &hidden, &text].concat();
            assert_eq!(done.tokens, alone(&model, &plain, &exactly(6)), "{name}");
            done.reused_tokens
        };
        assert_eq!((ask(3), ask(3)), (0, 527), "{name}");
        assert!(ask(4) <= 4, "{name}");
    }
}

#[test]
fn batches_beams_speculation_and_the_engine_take_them() {
    for name in MODELS {
        let (model, plain) = (open(name), [random_tokens(5, 7), random_tokens(6, 7)]);
        let engine = Engine::new(model, &EngineOptions::new().cache_dtype(DType::F32)).unwrap();
        let model = &**engine.model();
        let wanted = plain.each_ref().map(|prompt| alone(model, prompt, &exactly(6)));
        let images = plain.each_ref().map(|prompt| like(model, prompt));
        let rows = exact(model).generate_batch(&images, &exactly(6)).unwrap();
        assert_eq!(Vec::from_iter(rows.into_iter().map(|row| row.tokens)), wanted);

        let beams = exactly(6).beams(BeamSearch::new(3));
        assert_eq!(alone(model, &images[0], &beams), alone(model, &plain[0], &beams));
        let mut drafting = exact(model).with_draft_model(open(name), 3).unwrap();
        let options = exactly(6).speculate(true);
        assert_eq!(complete(&mut drafting, &images[0], &options).tokens, wanted[0]);
        drop(drafting);

        let requests = images.map(|image| engine.submit(&image, &exactly(6)).unwrap());
        assert_eq!(requests.map(|request| request.finish().unwrap().tokens), wanted);
    }
}

#[test]
fn a_saved_session_brings_its_images() {
    for name in MODELS {
        let (model, folder) = (open(name), tempfile::tempdir().unwrap());
        let (path, mut session) = (folder.path().join("session"), exact(&model));
        let images = [like(&model, &[7, 8, 9]), like(&model, &[10, 11])];
        session.prefill(&[&[1], &images[0][..], &[2], &images[1]].concat()).unwrap();
        session.save(&path).unwrap();

        let model = open(name);
        let mut later = exact(&model);
        later.load(&path).unwrap();
        let plain = [1, 7, 8, 9, 2, 10, 11, 3];
        let prompt = [later.tokens(), &[3]].concat();
        let done = complete(&mut later, &prompt, &exactly(4));
        assert_eq!((done.reused_tokens, done.tokens), (7, alone(&model, &plain, &exactly(4))));
        // A recurrent model must read the first image again.
        let done = complete(&mut later, &prompt[..5], &exactly(4));
        assert_eq!(done.tokens, alone(&model, &plain[..5], &exactly(4)));
    }
}

#[test]
fn unusable_embeddings_and_stale_ids_are_errors() {
    let (model, other) = (open(LLAMA), open(LLAMA));
    let rows = embeddings(&model, &[1, 2]).squeeze(0);
    for wrong in [rows.narrow(1, 0, 3), rows.narrow(0, 0, 0), rows.unsqueeze(1), rows.sum(..)] {
        assert!(matches!(model.soft_tokens(&wrong), Err(Error::Shape(_))));
    }
    assert!(matches!(model.soft_tokens(&(&rows / 0.0)), Err(Error::InvalidArgument(_))));
    assert!(matches!(toy::toy(toy::SLIDING).soft_tokens(&rows), Err(Error::Unsupported(_))));

    let (image, _others) = (model.soft_tokens(&rows).unwrap(), like(&other, &[3, 4]));
    assert!(matches!(other.generate(&image, 1), Err(Error::UnknownToken { .. })));
    let stale = image.to_vec();
    drop(image);
    let _newer = like(&model, &[5, 6]);
    assert!(matches!(model.generate(&stale, 1), Err(Error::UnknownToken { .. })));
}
