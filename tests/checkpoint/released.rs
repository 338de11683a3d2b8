//! Files that earlier releases wrote. `tests/training` has their optimizer state and adapters.

use ggml_torch::DType;
use ggml_torch::checkpoint::Checkpoint;

use crate::support::{CTX, assert_matches};

const V1: &str = "tests/data/released/v1";

#[test]
fn converted_models_give_transformers_logits() {
    for name in ["gemma3-scaled", "gpt2-layer-scale", "qwen2-window-yarn"] {
        assert_matches(format!("{V1}/{name}.gguf"), name, 1e-4);
    }
}

#[test]
fn state_dicts_keep_their_ties_types_and_shapes() {
    let numbers = Vec::from_iter((0..64).map(|number| number as f32));
    let below_five = Vec::from_iter(numbers.iter().map(|&number| f32::from(number < 5.0)));
    for file in ["state.safetensors", "state.gguf"] {
        let state = Checkpoint::open(format!("{V1}/{file}")).unwrap().state_dict(&CTX).unwrap();
        assert_eq!(state.len(), 5);
        for (key, dtype, sizes, values) in [
            ("first", DType::F16, &[2, 32][..], &numbers),
            ("tied", DType::F16, &[2, 32], &numbers),
            ("mask", DType::Bool, &[2, 32], &below_five),
            ("scalar", DType::I64, &[], &vec![7.0]),
            ("deep", DType::F32, &[2, 2, 1, 16], &numbers),
        ] {
            assert_eq!((state[key].dtype(), state[key].sizes()), (dtype, sizes), "{key} of {file}");
            assert_eq!(state[key].to(DType::F32).to_vec::<f32>().unwrap(), *values);
        }
    }
}
