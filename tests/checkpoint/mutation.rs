//! Damaged checkpoints give an error or a model that runs, and never a panic.

use std::fs;
use std::path::Path;

use ggml_torch::checkpoint::{Gguf, Value, save_gguf};
use ggml_torch::model::{FileType, Model};
use ggml_torch::text::Tokenizer;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use serde_json::json;

use crate::support::*;

const EDGES: [u64; 14] =
    [0, 1, 2, 3, 7, 32, 255, 4096, 1 << 16, 1 << 20, 1 << 28, 1 << 31, 1 << 62, u64::MAX];

/// How many checkpoints were refused, and how many generated.
#[derive(Debug, Default)]
struct Tally([usize; 2]);

impl Tally {
    fn run(&mut self, path: &Path) {
        let tokens = Model::open(&CTX, path).and_then(|model| model.generate(&[1, 2, 3], 2));
        self.0[usize::from(tokens.is_ok())] += 1;
    }

    /// Damage that is always caught at once, or never matters, would test nothing.
    fn assert_varied(&self) {
        assert!(self.0.iter().all(|&count| count >= 20), "{self:?}");
    }
}

#[test]
fn damaged_bytes_in_a_header() {
    let (mut rng, mut tally, folder) = (Pcg64::seed_from_u64(1), Tally::default(), scratch());
    for name in ["mixtral", "phi3-short", "gpt2", "../generation"] {
        let source = fixture(name).join("model.gguf");
        let clean = fs::read(&source).unwrap();
        let data: usize = Gguf::open(&source).unwrap().tensors().map(|x| x.nbytes()).sum();
        for _ in 0..500 {
            let (mut bytes, at) = (clean.clone(), rng.random_range(0..clean.len() - data));
            let edge = EDGES.choose(&mut rng).unwrap().to_le_bytes();
            match rng.random_range(0..8) {
                0 => bytes.truncate(rng.random_range(0..2 * at + 1)),
                1 => drop(bytes.remove(at)),
                2 => bytes[at..at + 8].copy_from_slice(&edge),
                3 => bytes[at..at + 4].copy_from_slice(&edge[..4]),
                4 => bytes[at] = rng.random(),
                _ => bytes[at] ^= 1 << rng.random_range(0..8),
            }
            let path = folder.path().join("model.gguf");
            fs::write(&path, bytes).unwrap();
            tally.run(&path);
            let _ = Tokenizer::open(&path).and_then(|tokenizer| tokenizer.encode("a é 1", true));
        }
    }
    tally.assert_varied();
}

#[test]
fn strange_values_in_gguf_settings() {
    const OPTIONAL: [&str; 14] = [
        "attention.key_length",
        "attention.scale",
        "attention.sliding_window",
        "attention.sliding_window_pattern",
        "attn_logit_softcapping",
        "expert_count",
        "expert_feed_forward_length",
        "expert_used_count",
        "final_logit_softcapping",
        "rope.dimension_count",
        "rope.freq_base",
        "rope.scaling.attn_factor",
        "rope.scaling.original_context_length",
        "rope.scaling.yarn_beta_fast",
    ];
    let (mut rng, mut tally) = (Pcg64::seed_from_u64(2), Tally::default());
    for name in models() {
        let folder = scratch();
        let file = Gguf::open(converted(fixture(&name), FileType::F32, &folder)).unwrap();
        let (state, path) = (file.state_dict(&CTX).unwrap(), folder.path().join("strange.gguf"));
        let architecture = file.metadata().require::<String>("general.architecture").unwrap();
        for _ in 0..40 {
            let mut metadata = file.metadata().clone();
            for _ in 0..rng.random_range(1..=2) {
                let present = metadata.iter().map(|(key, _)| key.to_owned());
                let present = present.filter(|key| key.starts_with(&architecture));
                let keys = present.chain(OPTIONAL.map(|key| format!("{architecture}.{key}")));
                let (key, edge) =
                    (keys.choose(&mut rng).unwrap(), *EDGES.choose(&mut rng).unwrap());
                let float = *[-1.0, 1e-45, 3e38, f32::NAN, f32::INFINITY].choose(&mut rng).unwrap();
                let values: [Value; 5] = [
                    edge.into(),
                    edge.into(),
                    (edge as i64).into(),
                    float.into(),
                    vec![true].into(),
                ];
                metadata.insert(key, values.choose(&mut rng).unwrap().clone());
            }
            save_gguf(&path, &metadata, &state).unwrap();
            tally.run(&path);
        }
    }
    tally.assert_varied();
}

#[test]
fn strange_values_in_config_json() {
    let (mut rng, mut tally) = (Pcg64::seed_from_u64(3), Tally::default());
    for name in models() {
        let folder = copy_of(&name);
        let path = folder.path().join("config.json");
        let clean: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        for _ in 0..60 {
            let mut config = clean.clone();
            for _ in 0..rng.random_range(1..=2) {
                let mut slot = &mut config;
                while slot.as_object().is_some_and(|keys| !keys.is_empty()) {
                    slot = slot.as_object_mut().unwrap().values_mut().choose(&mut rng).unwrap();
                }
                let edge = json!(EDGES.choose(&mut rng));
                let values =
                    [json!(null), json!(-1), json!(0.5), json!(1e300), json!([]), json!(true)];
                *slot = if rng.random() { edge } else { values.choose(&mut rng).unwrap().clone() };
            }
            fs::write(&path, config.to_string()).unwrap();
            tally.run(folder.path());
        }
    }
    tally.assert_varied();
}
