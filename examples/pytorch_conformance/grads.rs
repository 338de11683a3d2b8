//! `--grads`: judging a case by the gradients of its float tensors.

use ggml_torch::{DType, Gradients, Tensor};
use serde_json::Value;

use crate::call::Stop;
use crate::case::{Case, VIEWS, Verdict, View, guarded};
use crate::compare::Values;
use crate::{exact_norms, ops};

const INEXACT: &str = "PyTorch's gradient misses the one computed in f64, which ours matches";
const UNSETTLED: &str = "PyTorch's gradient of hardswish at NaN depends on the element's position";

impl Case {
    pub fn has_grads(&self) -> bool {
        self.json["grads"].is_array()
    }

    pub fn check_grads(&self) -> Verdict {
        let mut verdict = Verdict::Passed;
        for (layout, view) in VIEWS {
            let fault = match guarded(|| self.gradients(view)) {
                Ok(gradients) => match compare(&gradients, &self.json["grads"]) {
                    Ok(()) => continue,
                    Err(_) if self.is_nearer_than_pytorch(&gradients) => {
                        verdict = Verdict::Skipped(INEXACT);
                        continue;
                    }
                    Err(_) if self.differs_only_at_hardswish_of_nan(&gradients) => {
                        verdict = Verdict::Skipped(UNSETTLED);
                        continue;
                    }
                    Err(difference) => difference,
                },
                Err(Stop::Refused(reason) | Stop::Unknown(reason)) => reason,
                Err(Stop::Unsupported(reason)) => return Verdict::Skipped(reason),
            };
            return Verdict::Failed(format!("{fault} ({layout} inputs)"));
        }
        verdict
    }

    /// Whether `ours` are within the tolerance of the gradients in f64, and PyTorch's are not.
    fn is_nearer_than_pytorch(&self, ours: &[Option<Tensor>]) -> bool {
        let tensor = |json| Values::parse(json).ok()?.tensor(&self.call.context).ok();
        let theirs =
            Vec::from_iter(self.json["grads"].as_array().into_iter().flatten().map(tensor));
        let exact =
            tensor(&self.json["cotangent"]).and_then(|g| exact_norms::gradients(&self.call, &g));
        exact
            .is_some_and(|exact| compare(ours, &exact).is_ok() && compare(&theirs, &exact).is_err())
    }

    /// PyTorch's vector code gives NaN there, and its code for the last few elements does not.
    fn differs_only_at_hardswish_of_nan(&self, ours: &[Option<Tensor>]) -> bool {
        let ("nn.functional.hardswish", [Some(ours)]) = (self.call.op.as_str(), ours) else {
            return false;
        };
        let agrees = || {
            let (x, theirs) =
                (self.call.tensor(0, "input").ok()?, Values::parse(&self.json["grads"][0]).ok()?);
            theirs.compare(&x.isnan().if_else(theirs.tensor(x.context()).ok()?, ours)).ok()
        };
        agrees().is_some()
    }

    /// One for each float tensor among the arguments.
    fn gradients(&self, view: View) -> Result<Vec<Option<Tensor>>, Stop> {
        let (mut leaves, mut has_empty) = (Vec::new(), false);
        let call = self.call.map_tensors(|x| {
            has_empty |= x.numel() == 0;
            if x.dtype() != DType::F32 {
                return view(x);
            }
            leaves.push(x.requires_grad_(true));
            view(&leaves[leaves.len() - 1])
        });
        let cotangent = Values::parse(&self.json["cotangent"])
            .and_then(|values| values.tensor(&call.context))
            .map_err(Stop::Unknown)?;
        let loss = match &ops::run(&call)?[..] {
            [output] if output.sizes() == cotangent.sizes() => (output * &cotangent).sum(..),
            _ => return Err(Stop::Unknown("the result does not fit the cotangent".into())),
        };

        // No gradient flows through an empty tensor, where PyTorch passes on zeros.
        has_empty |= cotangent.numel() == 0;
        let grads =
            if has_empty && !loss.requires_grad() { Gradients::new() } else { loss.backward()? };
        grads.eval()?;
        let gradient = |(at, leaf): (usize, &Tensor)| {
            let is_zero = has_empty && !self.json["grads"][at].is_null();
            grads.get(leaf).cloned().or_else(|| is_zero.then(|| leaf.zeros_like()))
        };
        Ok(leaves.iter().enumerate().map(gradient).collect())
    }
}

fn compare(gradients: &[Option<Tensor>], expected: &Value) -> Result<(), String> {
    let expected = expected.as_array().map_or(&[][..], Vec::as_slice);
    if gradients.len() != expected.len() {
        return Err(format!("got {} gradients, expected {}", gradients.len(), expected.len()));
    }
    gradients.iter().zip(expected).enumerate().try_for_each(|(at, (got, json))| {
        let outcome = match (got, json) {
            (None, Value::Null) => Ok(()),
            (None, _) => Err("there is none".into()),
            (Some(_), Value::Null) => Err("PyTorch has none".into()),
            (Some(got), _) => Values::parse(json).and_then(|values| values.compare(got)),
        };
        outcome.map_err(|why| format!("gradient {at}: {why}"))
    })
}
