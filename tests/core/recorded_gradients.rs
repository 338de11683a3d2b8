//! Gradients that `tests/data/ops/make_gradients.py` recorded from PyTorch, on every kind of device.

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::{AttentionOptions, Tensor};

use crate::support::{assert_close, every_target, values};

fn check(case: &str, op: impl Fn(&[Tensor]) -> Vec<Tensor>) {
    for (ctx, device) in every_target() {
        let file = Checkpoint::open("tests/data/ops/gradients.safetensors").unwrap();
        let recorded = file.state_dict(&ctx).unwrap();
        let all = |kind: &str| {
            Vec::from_iter(
                (0..).map_while(|at| recorded.get(&format!("{case}.{kind}.{at}")).cloned()),
            )
        };
        let inputs =
            Vec::from_iter(all("input").iter().map(|x| x.to_device(&device).requires_grad_(true)));
        let results = op(&inputs);
        let terms =
            results.iter().zip(all("weight")).map(|(result, weight)| (result * weight).sum(..));
        let gradients = terms.reduce(|sum, term| sum + term).unwrap().backward().unwrap();
        let gradients = Vec::from_iter(inputs.iter().map(|x| gradients[x].clone()));
        for (kind, actual) in [("gradient", gradients), ("result", results)] {
            assert_eq!(actual.len(), all(kind).len());
            for (at, (actual, expected)) in actual.iter().zip(all(kind)).enumerate() {
                assert_eq!(actual.sizes(), expected.sizes());
                let expected = Vec::from_iter(values(&expected).into_iter().map(f64::from));
                let what = || format!("{kind} {at} of {case} on {device:?}");
                assert_close(&values(actual), &expected, 1e-4, what);
            }
        }
    }
}

#[test]
fn of_the_causal_convolution() {
    for case in ["conv-long", "conv-short"] {
        check(case, |x| <[_; 2]>::from(x[0].causal_conv1d(&x[1], Some(&x[2]), &x[3])).into());
    }
}

#[test]
fn of_the_gated_delta_rule() {
    for case in ["delta-ragged", "delta-square", "delta-single"] {
        check(case, |x| {
            <[_; 2]>::from(x[0].gated_delta_rule(&x[1], &x[2], &x[3], &x[4], &x[5])).into()
        });
    }
}

#[test]
fn of_the_selective_scan() {
    for case in ["selective-ragged", "selective-wide"] {
        check(case, |x| {
            <[_; 2]>::from(x[0].selective_scan(&x[1], &x[2], &x[3], &x[4], &x[5])).into()
        });
    }
}

#[test]
fn of_attention_with_sinks_a_window_and_alibi() {
    let windowed = AttentionOptions::new().window(20).alibi(8.0);
    for (case, options) in [
        ("attention-causal", AttentionOptions::new().causal(true)),
        ("attention-window", windowed.clone().causal(true)),
        ("attention-around", windowed),
    ] {
        check(case, |x| {
            vec![x[0].flash_attention(&x[1], &x[2], &options.clone().sinks(&x[3]).mask(&x[4]))]
        });
    }
}
