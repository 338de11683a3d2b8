//! One line of the cases file, and judging it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ggml_torch::{Context, DType, Tensor, s};
use serde_json::Value;

use crate::call::{Arg, Call, Stop};
use crate::compare::compare;
use crate::ops;

pub struct Case {
    pub call: Call,
    /// The whole line, with PyTorch's answers.
    pub json: Value,
}

pub enum Verdict {
    Passed,
    Failed(String),
    Skipped(&'static str),
}

/// The same values, laid out in memory in another way.
pub type View = fn(&Tensor) -> Tensor;

/// Each case runs once with each of these.
pub const VIEWS: [(&str, View); 3] =
    [("dense", Tensor::clone), ("strided", strided), ("sliced", sliced)];

impl Case {
    pub fn parse(ctx: &Context, line: &str) -> Result<Self, String> {
        let json: Value = serde_json::from_str(line).map_err(|error| error.to_string())?;
        let (Some(op), Some(args), Some(kwargs)) =
            (json["op"].as_str(), json["args"].as_array(), json["kwargs"].as_object())
        else {
            return Err("a case needs `op`, `args` and `kwargs`".into());
        };
        let positional = args.iter().map(|value| (None, value));
        let named = kwargs.iter().map(|(name, value)| (Some(name.clone()), value));
        let args = positional.chain(named).map(|(name, value)| Ok((name, Arg::parse(ctx, value)?)));
        let call = Call::new(ctx, op, args.collect::<Result<_, String>>()?);
        Ok(Self { call: call.map_tensors(|x| x.to_device(&ctx.backends()[0])), json })
    }

    pub fn check(&self) -> Verdict {
        let must_refuse = self.json["error"] == true;
        for (layout, view) in VIEWS {
            let outcome = guarded(|| {
                let outputs = ops::run(&self.call.map_tensors(view))?;
                self.call.context.eval(&outputs)?;
                Ok(outputs)
            });
            let fault = match outcome {
                Ok(_) if must_refuse => "PyTorch refuses this".to_owned(),
                Ok(outputs) => match compare(&outputs, &self.json["out"]) {
                    Ok(()) => continue,
                    Err(difference) => difference,
                },
                Err(Stop::Refused(_)) if must_refuse => continue,
                Err(Stop::Refused(reason) | Stop::Unknown(reason)) => reason,
                Err(Stop::Unsupported(reason)) => return Verdict::Skipped(reason),
            };
            return Verdict::Failed(format!("{fault} ({layout} inputs)"));
        }
        Verdict::Passed
    }
}

/// Turns a panic of the library into a refusal.
pub fn guarded<T>(body: impl FnOnce() -> Result<T, Stop>) -> Result<T, Stop> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Stop::Refused(text.to_owned()))
    })
}

/// Dimensions in reverse order, with a gap before every element.
fn strided(x: &Tensor) -> Tensor {
    let reverse = Vec::from_iter((0..x.dim()).rev());
    let reversed = x.permute(&reverse);
    Tensor::stack(&[poison(&reversed), reversed], -1).select(-1, 1).permute(&reverse)
}

/// Contiguous rows, with a gap before every row.
fn sliced(x: &Tensor) -> Tensor {
    match x.dim() {
        0 => strided(x),
        _ => Tensor::cat(&[&poison(x), x], -1).index(s![..., x.size(-1)..]),
    }
}

/// Values that show in the result if an op reads them.
fn poison(x: &Tensor) -> Tensor {
    if x.dtype() == DType::F32 { x.full_like(f32::NAN) } else { x.full_like(1_000_003) }
}
