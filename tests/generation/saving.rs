//! Sessions in files.

use std::fs;
use std::path::Path;

use approx::assert_abs_diff_eq;
use ggml_torch::checkpoint::{Gguf, Metadata, save_gguf};
use ggml_torch::model::{Model, Session};
use ggml_torch::nn::StateDict;
use ggml_torch::{Context, DType, Error, Tensor};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use crate::common::rounds;
use crate::state::{assert_completes, next_prompt, repetitive};
use crate::toy::{HYBRID, toy};
use crate::{KINDS, LLAMA, alone, complete, exact, exactly, expected, open, random_tokens};

fn resumed<'a>(model: &'a Model, path: &Path) -> Session<&'a Model> {
    let mut session = exact(model);
    session.load(path).unwrap();
    session
}

#[track_caller]
fn assert_refused(model: &Model, path: &Path, cause: &str) {
    let mut session = exact(model);
    session.prefill(&[7, 8]).unwrap();
    let error = session.load(path).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
    assert_eq!(complete(&mut session, &[7, 8, 9], &exactly(1)).reused_tokens, 2);
}

/// The test model after `edit`.
fn edited(folder: &Path, edit: impl Fn(&mut Metadata, &mut StateDict)) -> Model {
    let (ctx, file) = (Context::cpu().unwrap(), Gguf::open(format!("tests/data/{LLAMA}")).unwrap());
    let (mut metadata, mut state) = (file.metadata().clone(), file.state_dict(&ctx).unwrap());
    edit(&mut metadata, &mut state);
    save_gguf(folder.join("edited.gguf"), &metadata, &state).unwrap();
    Model::open(&ctx, folder.join("edited.gguf")).unwrap()
}

#[test]
fn a_session_that_is_saved_and_loaded_at_every_turn_answers_as_a_run_with_no_cache() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("session");
    for (seed, layers) in (0..).zip(crate::state::KINDS) {
        let (model, rng) = (toy(layers), &mut Pcg64::seed_from_u64(seed));
        let (mut session, mut prompt) = (exact(&model), Vec::new());
        for _ in 0..rounds(25) {
            session.save(path).unwrap();
            let tokens = session.tokens().to_vec();
            session = resumed(&model, path);
            assert_eq!(session.tokens(), tokens);

            let last = prompt;
            prompt = next_prompt(rng, &tokens, &last);
            let options = repetitive(*[1, 30, 300].choose(rng).unwrap(), rng.random());
            let done = complete(&mut session, &prompt, &options.speculate(rng.random()));
            assert_completes(&model, &prompt, &done);
            // A draft may have left a few tokens that recurrent state has to read again.
            if prompt.starts_with(&tokens) {
                assert!(done.reused_tokens + 16 >= tokens.len(), "{layers:?}");
            } else if prompt == last {
                assert_eq!(done.reused_tokens + 1, prompt.len(), "{layers:?}");
            }
        }
    }
}

#[test]
fn checkpoints_resume_on_either_side_of_a_window_and_of_long_positions() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("session");
    for (name, length) in KINDS.into_iter().flat_map(|name| [1, 5, 12, 13, 20].map(|n| (name, n))) {
        let (first, later, prompt) = (open(name), open(name), random_tokens(1, length + 1));
        let mut session = exact(&first);
        session.prefill(&prompt[..length]).unwrap();
        session.save(path).unwrap();
        let done = complete(&mut resumed(&later, path), &prompt, &exactly(4));
        assert_eq!(done.tokens, alone(&first, &prompt, &exactly(4)), "{name} {length}");
        assert!(done.reused_tokens == length || length == 12, "{name} {length}");
    }
}

#[test]
fn a_cache_of_any_type_loads_as_any_other() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"model_type": "llama", "vocab_size": 48, "hidden_size": 64, "num_hidden_layers": 1,
        "intermediate_size": 32, "num_attention_heads": 2, "tie_word_embeddings": true}"#;
    fs::write(folder.path().join("config.json"), config).unwrap();
    let (ctx, mut state) = (Context::cpu().unwrap(), StateDict::new());
    ctx.manual_seed(1);
    let layer = |name: &str| format!("model.layers.0.{name}.weight");
    state.insert("model.embed_tokens.weight", ctx.randn((48, 64)) * 0.1);
    for name in
        [layer("input_layernorm"), layer("post_attention_layernorm"), "model.norm.weight".into()]
    {
        state.insert(name, ctx.ones(64));
    }
    for name in ["q", "k", "v", "o"] {
        state.insert(layer(&format!("self_attn.{name}_proj")), ctx.randn((64, 64)) * 0.1);
    }
    for (name, shape) in [("gate", (32, 64)), ("up", (32, 64)), ("down", (64, 32))] {
        state.insert(layer(&format!("mlp.{name}_proj")), ctx.randn(shape) * 0.1);
    }
    ggml_torch::checkpoint::save_safetensors(folder.path().join("model.safetensors"), &state)
        .unwrap();

    let (model, path) = (Model::open(&ctx, folder.path()).unwrap(), folder.path().join("session"));
    let session = |dtype| Session::new(&model).with_cache_dtype(dtype).unwrap();
    let types = [DType::F32, DType::F16, DType::Q8_0];
    for saved in types {
        let mut first = session(saved);
        first.prefill(&random_tokens(1, 40)).unwrap();
        first.save(&path).unwrap();
        assert_eq!(Gguf::open(&path).unwrap().tensor("cache.0.keys").unwrap().dtype(), saved);
        let wanted = first.feed(&[5]).unwrap();
        for loaded in types {
            let mut later = session(loaded);
            later.load(&path).unwrap();
            let epsilon = if saved == loaded { 0.0 } else { 0.05 };
            assert_abs_diff_eq!(later.feed(&[5]).unwrap(), wanted, epsilon = epsilon);
        }
    }
}

#[test]
fn a_file_of_the_first_version_resumes_with_the_tokens_of_transformers() {
    let (model, expected) = (open(LLAMA), expected());
    let mut session = resumed(&model, "tests/data/generation/session-v1.gguf".as_ref());
    let done = complete(&mut session, &expected.tokens, &exactly(expected.greedy.len()));
    assert_eq!((done.reused_tokens, done.tokens), (expected.tokens.len() - 1, expected.greedy));
}

#[test]
fn another_model_s_session_is_refused() {
    let (folder, model) = (tempfile::tempdir().unwrap(), open(LLAMA));
    let (path, mut session) = (&folder.path().join("session"), exact(&model));
    session.prefill(&[1, 2, 3]).unwrap();
    session.save(path).unwrap();
    resumed(&edited(folder.path(), |metadata, _| drop(metadata.insert("general.name", "x"))), path);

    let one_weight = |_: &mut Metadata, state: &mut StateDict| {
        let weight = &state["blk.0.ffn_up.weight"];
        let mut values = weight.to_vec::<f32>().unwrap();
        values[777] += 0.001;
        let changed: Tensor = weight.context().tensor(&values, weight.sizes()).unwrap();
        state.insert("blk.0.ffn_up.weight", changed);
    };
    let rope = |metadata: &mut Metadata, _: &mut StateDict| {
        metadata.insert("llama.rope.freq_base", 123.0_f32);
    };
    for other in [edited(folder.path(), one_weight), edited(folder.path(), rope), toy(HYBRID)] {
        assert_refused(&other, path, "another model");
    }
    let full = exact(&model).with_capacity(2).load(path);
    assert!(matches!(full, Err(Error::ContextFull { tokens: 3, .. })));
}

#[test]
fn a_damaged_or_later_file_is_refused_and_leaves_the_session_as_it_was() {
    let (folder, model) = (tempfile::tempdir().unwrap(), toy(HYBRID));
    let (path, mut session) = (&folder.path().join("session"), exact(&model));
    let prompt = random_tokens(1, 30);
    session.prefill(&prompt[..29]).unwrap();
    session.save(path).unwrap();
    let (file, whole) = (Gguf::open(path).unwrap().with_mmap(false), fs::read(path).unwrap());
    let mut metadata = file.metadata().clone();
    metadata.insert("session.version", 2_u32);
    save_gguf(path, &metadata, &file.state_dict(model.context()).unwrap()).unwrap();
    assert_refused(&model, path, "version 2");
    assert_refused(&model, format!("tests/data/{LLAMA}").as_ref(), "not a saved session");

    let (rng, mut refusals) = (&mut Pcg64::seed_from_u64(1), 0);
    for _ in 0..300 {
        let (mut bytes, at) = (whole.clone(), rng.random_range(0..whole.len()));
        bytes[at] ^= 1 << rng.random_range(0..8);
        bytes.truncate(if rng.random_bool(0.2) { at } else { whole.len() });
        fs::write(path, bytes).unwrap();
        // Padding may change.
        refusals += usize::from(session.load(path).is_err());
        assert_completes(&model, &prompt, &complete(&mut session, &prompt, &repetitive(1, 1)));
    }
    assert!(refusals > 280, "{refusals}");
    assert!(session.save(folder.path()).is_err() && folder.path().read_dir().unwrap().count() == 1);
}
