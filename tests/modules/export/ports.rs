//! The sources that `port` writes are kept beside the programs, so that they are compiled here.

#[path = "../../data/export/classifier.rs"]
#[rustfmt::skip]
mod classifier;
#[path = "../../data/export/decoder.rs"]
#[rustfmt::skip]
mod decoder;
#[path = "../../data/export/habits.rs"]
#[rustfmt::skip]
mod habits;

use std::fs::read_to_string;

use ggml_torch::Context;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::export::port;
use ggml_torch::nn::{Forward, Module, StateDict};

use super::{assert_outputs, file, recorded};

/// Checks that the kept source is what `port` writes, loads its weights, and gives the inputs.
fn load(ctx: &Context, name: &str, model: &mut dyn Module) -> StateDict {
    let folder = tempfile::tempdir().unwrap();
    port(file(name, "pt2"), &folder).unwrap();
    let written = read_to_string(folder.path().join("src/model.rs")).unwrap();
    assert!(written.lines().eq(read_to_string(file(name, "rs")).unwrap().lines()), "{written}");
    let weights = Checkpoint::open(folder.path().join("model.safetensors")).unwrap();
    model.load_state_dict(&weights.with_mmap(false).state_dict(ctx).unwrap()).unwrap();
    model.eval();
    recorded(ctx, name, "in.")
}

#[test]
fn blocks_of_other_sizes_are_one_struct() {
    let ctx = Context::cpu().unwrap();
    let mut model = classifier::Classifier::new(&ctx);
    let inputs = load(&ctx, "classifier", &mut model);
    assert_outputs("classifier", &[model.forward(&inputs["pixels"])]);
}

#[test]
fn sizes_come_from_the_inputs_and_ties_stay() {
    let ctx = Context::cpu().unwrap();
    let mut model = decoder::Decoder::new(&ctx);
    let inputs = load(&ctx, "decoder", &mut model);
    assert_outputs("decoder", &<[_; 2]>::from(model.forward(&inputs["ids"], &inputs["keep"])));
    assert_eq!(model.parameters().len(), 16);
}

#[test]
fn writes_in_place_and_odd_names_are_ported() {
    let ctx = Context::cpu().unwrap();
    let mut model = habits::Model::new(&ctx);
    let inputs = load(&ctx, "habits", &mut model);
    let outputs = model.forward(&inputs["Input"], &inputs["more.shift"]);
    assert_outputs("habits", &<[_; 4]>::from(outputs));
}
