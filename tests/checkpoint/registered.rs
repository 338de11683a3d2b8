//! Architectures from outside the crate get all that the built-in ones get.

#[path = "../../src/model/architectures/mod.rs"]
mod copied;
#[allow(dead_code)]
#[path = "../../examples/hybrid.rs"]
mod hybrid;

use std::path::Path;

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::architecture::{Architecture, GgufConfig, HfConfig, TensorMap};
use ggml_torch::model::{
    CausalLm, ConvertOptions, FileType, GenerateOptions, LoadOptions, Model, Session, convert,
};
use ggml_torch::{DType, Result, lora};
use hybrid::Bamba;

use crate::support::*;

const BAMBA: &str = "examples/bamba";

fn open(path: impl AsRef<Path>, options: &LoadOptions) -> Model {
    Model::from_checkpoint(&CTX, &Checkpoint::open(path).unwrap(), options).unwrap()
}

/// One of the copies, which warns when it builds so that a test can tell that it was chosen.
struct Copied(&'static dyn Architecture);

impl Architecture for Copied {
    fn names(&self) -> &[&str] {
        self.0.names()
    }

    fn model_types(&self) -> &[&str] {
        self.0.model_types()
    }

    fn describe(&self, hf: &mut HfConfig, out: &mut GgufConfig) -> Result<()> {
        self.0.describe(hf, out)
    }

    fn defaults(&self, config: &mut GgufConfig) -> Result<()> {
        self.0.defaults(config)
    }

    fn tensors(&self, config: &GgufConfig, map: &mut TensorMap) -> Result<()> {
        self.0.tensors(config, map)
    }

    fn build(&self, config: &GgufConfig) -> Result<Box<dyn CausalLm>> {
        log::warn!("built by the copy");
        self.0.build(config)
    }
}

#[test]
fn the_built_in_families_work_as_a_module_of_another_crate() {
    let copies = copied::BUILT_IN.iter().rev().map(|&family| Copied(family));
    let options = copies.fold(LoadOptions::new(), LoadOptions::register);
    for name in models() {
        let logged = warnings(|| {
            let (model, expected) = (open(fixture(&name), &options), Expected::of(&name));
            assert!(expected.error(&logits(&model, &expected.tokens)) < 1e-4, "{name}");
        });
        assert!(logged.contains("built by the copy"), "{name}");
    }
}

#[test]
fn the_example_loads_both_formats_and_adapters_in_both_layouts() {
    assert_refused(Model::open(&CTX, fixture(BAMBA)), "\"bamba\" is not supported");
    let (folder, options) = (scratch(), LoadOptions::new().register(Bamba));
    let [file, adapter] = ["model.gguf", "adapter.gguf"].map(|name| folder.path().join(name));
    let conversion = ConvertOptions::new(FileType::F32).register(Bamba);
    convert(&CTX, &Checkpoint::open(fixture(BAMBA)).unwrap(), &file, &conversion).unwrap();

    let recorded: serde_json::Value =
        serde_json::from_str(include_str!("../data/training/architectures.json")).unwrap();
    let adapted: Vec<f32> =
        serde_json::from_value(recorded["adapted_logits"][BAMBA].clone()).unwrap();
    let (expected, tokens) = (Expected::of(BAMBA), Vec::from_iter((7..14).map(|at| at * at % 48)));
    let peft = Path::new("tests/data/training/adapters").join(BAMBA);
    for (weights, adapter_path) in [(fixture(BAMBA), &peft), (file, &adapter)] {
        let mut model = open(weights, &options);
        assert!(expected.error(&logits(&model, &expected.tokens)) < 1e-4);
        lora::load(&mut model, adapter_path).unwrap();
        let got = logits(&model, &tokens);
        assert!(got[6 * 48..].iter().zip(&adapted).all(|(a, b)| (a - b).abs() < 2e-4));
        lora::save_gguf(&model, &adapter).unwrap();
    }
}

#[test]
fn a_batch_gives_each_prompt_its_own_continuation_in_every_family() {
    let options = LoadOptions::new().register(Bamba);
    let prompts = [vec![1, 2, 3], vec![9], vec![4, 5, 6, 7, 8, 9, 10]];
    // Phi-3 chooses its factors by the longest row.
    for name in models().into_iter().filter(|name| !name.starts_with("phi3")).chain([BAMBA.into()])
    {
        let model = open(fixture(&name), &options);
        let session = Session::new(&model).with_cache_dtype(DType::F32).unwrap();
        let rows = session.generate_batch(&prompts, &GenerateOptions::new().max_tokens(5)).unwrap();
        for (prompt, row) in prompts.iter().zip(rows) {
            // Greedy tokens are the largest logits of one pass over the whole text.
            let all = logits(&model, &[&prompt[..], &row.tokens].concat());
            let best = |row: &[f32]| (0..48).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
            let best = all.chunks(48).skip(prompt.len() - 1).take(5).map(|row| best(row) as u32);
            assert_eq!(row.tokens, Vec::from_iter(best), "{name}");
        }
    }
}
