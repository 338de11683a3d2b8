//! Random calls of every op, which `tests/data/ops/make_cases.py` recorded from PyTorch.

use std::collections::HashSet;

use ggml_torch::{Backend, BackendScheduler, Context, CpuOptions, Kernels};

use crate::case::{Case, Verdict};
use crate::common::BASELINE;

const CASES: &str = include_str!("../data/ops/cases.jsonl");

/// Counts the ops in `cases`, and those of them whose gradients are checked too.
pub fn check_with_each_set_of_kernels(cases: &str) -> (usize, usize) {
    let (mut ops, mut differentiated) = (HashSet::new(), HashSet::new());
    for kernels in [Kernels::Auto, BASELINE, Kernels::Ggml] {
        let backend = Backend::cpu(CpuOptions::new().threads(1).kernels(kernels)).unwrap();
        let ctx = Context::new(BackendScheduler::new([backend]).unwrap());
        let mut faults = Vec::new();
        for line in cases.lines() {
            let case = Case::parse(&ctx, line).unwrap();
            let of_gradients = case.has_grads().then(|| case.check_grads());
            for verdict in of_gradients.into_iter().chain([case.check()]) {
                match verdict {
                    Verdict::Passed => {}
                    Verdict::Failed(reason) => faults.push(format!("{}: {reason}", case.call)),
                    Verdict::Skipped(reason) => faults.push(format!("{}: {reason}", case.call)),
                }
            }
            differentiated.extend(case.has_grads().then(|| case.call.op.clone()));
            ops.insert(case.call.op);
        }
        assert!(faults.is_empty(), "with {kernels:?}:\n{}", faults.join("\n"));
    }
    (ops.len(), differentiated.len())
}

#[test]
fn every_op_gives_pytorchs_answers_with_each_set_of_kernels() {
    assert_eq!(check_with_each_set_of_kernels(CASES), (145, 0));
}

#[test]
fn the_judge_notices_each_kind_of_difference() {
    let ctx = crate::context();
    let passes = |op: &str, kwargs: &str, answer: &str| {
        let x = r#"{"dtype":"float32","shape":[2],"data":[-100,"inf"]}"#;
        let line = format!(r#"{{"op":"{op}","args":[{x}],"kwargs":{{{kwargs}}},{answer}}}"#);
        matches!(Case::parse(&ctx, &line).unwrap().check(), Verdict::Passed)
    };
    let out = |dtype, shape, data| {
        format!(r#""out":{{"dtype":"{dtype}","shape":{shape},"data":{data}}}"#)
    };
    let right = out("float32", "[2]", r#"[100.01,"inf"]"#);
    assert!(passes("abs", "", &right));
    assert!(!passes("abs", r#""unheard_of":1"#, &right));
    assert!(!passes("abs", "", &out("float32", "[2]", r#"[100.02,"inf"]"#)));
    assert!(!passes("abs", "", &out("float32", "[2]", r#"[100,"nan"]"#)));
    assert!(!passes("abs", "", &out("float32", "[2,1]", r#"[100,"inf"]"#)));
    assert!(!passes("isinf", "", &out("int64", "[2]", "[0,1]")));
    assert!(!passes("abs", "", r#""error":true"#));
    assert!(!passes("unheard_of", "", r#""error":true"#));
    assert!(passes("tril", "", r#""error":true"#));
}
