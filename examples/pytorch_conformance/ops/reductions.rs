//! Reductions, running sums, softmax and ordering.

use ggml_torch::keepdim;

use super::{Outputs, one, pair};
use crate::call::{Call, NAMED, Stop};

pub fn run(call: &Call) -> Outputs {
    let x = || call.tensor(0, "input");
    macro_rules! reduce {
        ($method:ident($($extra:expr)?), $keepdim_at:literal) => {
            match (call.optional::<Vec<i64>>(1, "dim")?, call.get_or($keepdim_at, "keepdim", false)?) {
                (None, false) => x()?.$method(.. $(, $extra)?),
                (None, true) => x()?.$method(keepdim(..) $(, $extra)?),
                (Some(dims), false) => x()?.$method(dims $(, $extra)?),
                (Some(dims), true) => x()?.$method(keepdim(dims) $(, $extra)?),
            }
        };
    }
    macro_rules! same_names {
        ($($name:ident)*) => {
            match call.op.as_str() {
                $(stringify!($name) => return one(reduce!($name(), 2)),)*
                _ => {}
            }
        };
    }
    same_names!(sum mean prod amax amin argmax argmin all any logsumexp);
    match call.op.as_str() {
        "var" => one(match correction(call)? {
            Some(correction) => reduce!(var_with(correction), 3),
            None => reduce!(var(), 3),
        }),
        "std" => one(match correction(call)? {
            Some(correction) => reduce!(std_with(correction), 3),
            None => reduce!(std(), 3),
        }),
        "max.reduction_with_dim" => pair(reduce!(max(), 2)),
        "min.reduction_with_dim" => pair(reduce!(min(), 2)),
        "cumsum" => one(x()?.cumsum(call.int(1, "dim")?)),
        "softmax" => one(x()?.softmax(call.int(1, "dim")?)),
        "log_softmax" => one(x()?.log_softmax(call.int(1, "dim")?)),
        op @ ("sort" | "argsort") => {
            // Ours is always stable.
            call.optional::<bool>(NAMED, "stable")?;
            let (dim, descending) =
                (call.get_or(1, "dim", -1i64)?, call.get_or(2, "descending", false)?);
            if op == "sort" {
                pair(x()?.sort(dim, descending))
            } else {
                one(x()?.argsort(dim, descending))
            }
        }
        "topk" => {
            // Ours is always sorted.
            call.optional::<bool>(4, "sorted")?;
            let (k, dim) = (call.int(1, "k")?, call.get_or(2, "dim", -1i64)?);
            pair(match call.optional(3, "largest")? {
                Some(largest) => x()?.topk_with(k, dim, largest),
                None => x()?.topk(k, dim),
            })
        }
        _ => Ok(None),
    }
}

fn correction(call: &Call) -> Result<Option<f64>, Stop> {
    let unbiased = call.optional::<bool>(2, "unbiased")?;
    Ok(call.optional(NAMED, "correction")?.or(unbiased.map(f64::from)))
}
