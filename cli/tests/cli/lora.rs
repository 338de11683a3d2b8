use serde_json::Value;

use crate::{DATA, MODEL, assert_refused, command, json};

#[test]
fn adapters_give_the_logits_of_peft_and_can_be_scaled() {
    let tokens = Vec::from_iter((0..17).map(|at| (at * at % 288).to_string())).join(",");
    let logits = |flags: &str| {
        let words = format!("logits -m {MODEL} --cache-type f32 --tokens {tokens} {flags}");
        serde_json::from_value::<Vec<f32>>(json(&mut command(&words))[16].take()).unwrap()
    };
    let expected = std::fs::read(format!("{DATA}/training/expected.json")).unwrap();
    let expected = serde_json::from_slice::<Value>(&expected).unwrap()["adapted_logits"].take();
    let expected: Vec<f32> = serde_json::from_value(expected).unwrap();
    let matches = |flags| logits(flags).iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(matches("--lora training/peft"));
    assert!(matches("--lora-scaled training/peft:-1 --lora-scaled training/peft:2"));
    assert!(!matches("--lora-scaled training/peft:0.5"));

    let words = format!("generate -m {MODEL} --tokens 1 --lora {MODEL}");
    assert_refused(&mut command(&words), "not a LoRA adapter");
}
