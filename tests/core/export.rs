//! An exported program on each device.
#![cfg(feature = "export")]

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::export::Program;
use ggml_torch::nn::{Module, StateDict};

use crate::support::{assert_close, every_target, values};

#[test]
fn a_program_moves_to_any_device() {
    for (ctx, backend) in every_target() {
        let recorded = Checkpoint::open("tests/data/export/decoder.safetensors").unwrap();
        let recorded = recorded.state_dict(&ctx).unwrap();
        let mut program = Program::open(&ctx, "tests/data/export/decoder.pt2").unwrap();
        program.to_device(&backend).unwrap();
        let inputs = ["ids", "keep"].map(|name| (name, recorded[&format!("in.{name}")].clone()));
        let logits = &program.forward(&StateDict::from_iter(inputs)).unwrap()[0];
        let expected = Vec::from_iter(values(&recorded["out.0"]).into_iter().map(f64::from));
        assert_close(&values(logits), &expected, 1e-4, || format!("on {backend:?}"));
    }
}
