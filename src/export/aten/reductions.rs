//! Reductions, scans and sorting.

use super::{ELSEWHERE, Op, Rule};
use crate::export::expr::{Expr, Head};
use crate::{DType, Tensor, keepdim};

/// Calls `$method` over the op's `dim`, between the arguments in the two brackets.
macro_rules! reduce {
    ($op:ident, $x:expr, ($($params:tt)*) $method:ident [$($before:tt)*] [$($after:tt)*]) => {
        match (dims($op)?, $op.flag("keepdim")) {
            (None, false) => call!($op, (x: Tensor => $x, $($params)*)
                x.$method($($before)* .. $($after)*)),
            (None, true) => call!($op, (x: Tensor => $x, $($params)*)
                x.$method($($before)* keepdim(..) $($after)*)),
            (Some(dim), false) => call!($op, (x: Tensor => $x, dim: Shape => dim, $($params)*)
                x.$method($($before)* dim $($after)*)),
            (Some(dim), true) => call!($op, (x: Tensor => $x, dim: Shape => dim, $($params)*)
                x.$method($($before)* keepdim(dim) $($after)*)),
        }
    };
    ($op:ident, $method:ident) => {
        reduce!($op, $op.converted()?, () $method [] [])
    };
}

/// `None` stands for all.
fn dims(op: &Op) -> Rule<Option<Expr>> {
    Ok(op.arg("dim").ok().filter(|dim| dim.head != Head::List || !dim.args.is_empty()))
}

pub fn rule(op: &Op) -> Rule<Option<Expr>> {
    let correction =
        || op.arg_or("correction", i64::from(op.arg_or("unbiased", true) == true.into()));
    // Sums of integers are I64 here, whatever type was asked for.
    let typed = |sum: Expr| match op.result()?.dtype {
        DType::I32 => op.cast(sum, DType::I64, DType::I32),
        _ => Ok(sum),
    };
    let variance = || {
        Ok::<_, String>(reduce!(op, op.arg("x")?,
        (correction: Scalar => correction()) var_with [] [, correction]))
    };
    let deviation = || {
        Ok::<_, String>(reduce!(op, op.arg("x")?,
        (correction: Scalar => correction()) std_with [] [, correction]))
    };
    let mean = || Ok::<_, String>(reduce!(op, mean));
    Ok(Some(match op.name {
        "sum" => typed(reduce!(op, sum))?,
        "prod" => typed(reduce!(op, prod))?,
        "mean" => mean()?,
        "max" if op.has("dim") => reduce!(op, max),
        "min" if op.has("dim") => reduce!(op, min),
        "amax" | "max" => reduce!(op, amax),
        "amin" | "min" => reduce!(op, amin),
        "argmax" => reduce!(op, argmax),
        "argmin" => reduce!(op, argmin),
        "all" => reduce!(op, all),
        "any" => reduce!(op, any),
        "logsumexp" => reduce!(op, logsumexp),
        "var" => variance()?,
        "std" => deviation()?,
        "var_mean" => vec![variance()?, mean()?].into(),
        "std_mean" => vec![deviation()?, mean()?].into(),
        "linalg_norm"
            if op.has("ord") && op.list("dim").map_or(op.rank()?, |dims| dims.len()) > 1 =>
        {
            return Err("of matrices".into());
        }
        "linalg_vector_norm" | "linalg_norm" | "norm" | "frobenius_norm" => {
            let order = op.arg_or("ord", op.arg_or("p", 2));
            reduce!(op, op.arg("x")?, (order: Scalar => order) norm [order,] [])
        }
        "softmax" | "_softmax" | "special_softmax" => {
            call!(op, (x: Tensor, dim: Int) x.softmax(dim))
        }
        "_safe_softmax" => call!(op, (x: Tensor, dim: Int) x.softmax(dim).nan_to_num()),
        "log_softmax" | "_log_softmax" => call!(op, (x: Tensor, dim: Int) x.log_softmax(dim)),
        "cumsum" => typed(call!(op, (x: Tensor => op.converted()?, dim: Int) x.cumsum(dim)))?,
        "cumprod" => typed(call!(op, (x: Tensor => op.converted()?, dim: Int) x.cumprod(dim)))?,
        "diff" => {
            let parts =
                Vec::from_iter(["prepend", "x", "append"].iter().filter_map(|x| op.arg(x).ok()));
            let x = match parts.len() {
                1 => op.arg("x")?,
                _ => {
                    call!(op, (tensors: Tensors => parts, dim: Int = -1) Tensor::cat(&tensors, dim))
                }
            };
            call!(op, (x: Tensor => x, n: Int = 1, dim: Int = -1) x.diff(n, dim))
        }
        "sort" => {
            call!(op, (x: Tensor, dim: Int = -1, descending: Bool = false) x.sort(dim, descending))
        }
        "argsort" => call!(op, (x: Tensor, dim: Int = -1, descending: Bool = false)
            x.argsort(dim, descending)),
        "topk" if op.arg_or("largest", true) == true.into() => {
            call!(op, (x: Tensor, count: Int => op.arg("k")?, dim: Int = -1) x.topk(count, dim))
        }
        "topk" => call!(op, (x: Tensor, count: Int => op.arg("k")?, dim: Int = -1)
            x.topk_with(count, dim, false)),
        "histc" => histogram(op)?,
        _ => return ELSEWHERE,
    }))
}

fn histogram(op: &Op) -> Rule {
    let bound = |name| op.arg_or(name, 0).number().map(|bound| bound.to_f64());
    let (bins, min, max) = match (op.int("bins", 100)?, bound("min"), bound("max")) {
        (bins @ 1.., Some(min), Some(max)) if min < max => (bins, min, max),
        _ => return Err("without a fixed range".into()),
    };
    let places = call!(op, (x: Tensor, min: Operand => min, bins: Operand => bins,
        width: Operand => max - min, last: Operand => bins - 1)
        x.sub(min).mul(bins).floor_divide(width).to(DType::I64).clamp(0, last).reshape(-1));
    let counts = call!(op, (x: Tensor, min: Operand => min, max: Operand => max)
        x.ge(min).logical_and(x.le(max)).reshape(-1));
    let sums = call!(op, (ctx: Context, bins: Shape => bins, places: Tensor => places,
        counts: Tensor => counts) ctx.zeros(bins).index_add(0, places, counts));
    op.cast(sums, DType::F32, op.result()?.dtype)
}
