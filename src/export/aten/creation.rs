//! Ops that make tensors from numbers.

use super::{ELSEWHERE, Op, Rule};
use crate::DType;
use crate::export::expr::Expr;
use crate::tensor::Number;

/// Half floats only store values here, so what is made as one is F32.
fn computed(dtype: DType) -> DType {
    if dtype.is_floating_point() { DType::F32 } else { dtype }
}

/// `made`, which has the type of `numbers` or else is F32, as `dtype`.
fn typed(op: &Op, made: Expr, numbers: &[&Expr], dtype: DType) -> Rule {
    let is_size = |number: &Expr| number.formula.is_some() || number.int().is_some();
    let natural = match numbers {
        _ if numbers.iter().all(|number| is_size(number)) => DType::I64,
        [one] if one.number().is_some() => one.number().map_or(DType::F32, Number::dtype),
        _ if numbers.iter().any(|x| matches!(x.number(), Some(Number::Float(_)))) => DType::F32,
        // Not known, so that it is always converted.
        _ => DType::F16,
    };
    op.cast(made, natural, computed(dtype))
}

pub fn full(op: &Op, shape: Expr, value: Expr, dtype: DType) -> Rule {
    let value = match (value.number(), computed(dtype)) {
        (Some(number), DType::F32) if number.to_f64().to_bits() == 0 => {
            return Ok(call!(op, (ctx: Context, shape: Shape => shape) ctx.zeros(shape)));
        }
        (Some(number), DType::F32) => number.to_f64().into(),
        (Some(number), DType::Bool) => (number.to_f64() != 0.0).into(),
        (Some(number), _) => number.to_i64().into(),
        (None, _) => value,
    };
    let made = call!(op, (ctx: Context, shape: Shape => shape, value: Scalar => &value)
        ctx.full(shape, value));
    typed(op, made, &[&value], dtype)
}

pub fn full_like(op: &Op, value: Expr) -> Rule {
    let (x, dtype) = (op.meta("x")?, op.result()?.dtype);
    if x.dtype == dtype {
        return Ok(match value.int() {
            Some(0) => call!(op, (x: Tensor) x.zeros_like()),
            _ => call!(op, (x: Tensor, value: Scalar => value) x.full_like(value)),
        });
    }
    let shape = (0..x.sizes.len()).map(|dim| op.size("x", dim)).collect::<Rule<Vec<_>>>()?;
    full(op, shape.into(), value, dtype)
}

pub fn rule(op: &Op) -> Rule<Option<Expr>> {
    let dtype = || Ok::<_, String>(op.result()?.dtype);
    let filled = |value: Expr| full(op, op.arg("size")?, value, dtype()?);
    macro_rules! window {
        ($method:ident) => {
            call!(op, (ctx: Context, len: Count => op.arg("x")?, periodic: Bool = true)
                ctx.$method(len, periodic))
        };
    }
    Ok(Some(match op.name {
        "zeros" | "new_zeros" | "empty" | "new_empty" | "empty_strided" | "empty_permuted" => {
            filled(0.into())?
        }
        "ones" | "new_ones" => filled(1.into())?,
        "full" | "new_full" => filled(op.arg("fill_value")?)?,
        "scalar_tensor" => full(op, Vec::new().into(), op.arg("x")?, dtype()?)?,
        "zeros_like" | "empty_like" | "zero" => full_like(op, 0.into())?,
        "ones_like" => full_like(op, 1.into())?,
        "full_like" => full_like(op, op.arg("fill_value")?)?,
        "arange" => {
            let (start, end, step) = (op.arg_or("start", 0), op.arg("end")?, op.arg_or("step", 1));
            let made = match (start.int(), step.int()) {
                (Some(0), Some(1)) => call!(op, (ctx: Context, end: Scalar) ctx.arange(end)),
                _ => call!(op, (ctx: Context, start: Scalar = 0, end: Scalar, step: Scalar = 1)
                    ctx.arange((start, end, step))),
            };
            typed(op, made, &[&start, &end, &step], dtype()?)?
        }
        "linspace" => {
            let made = call!(op, (ctx: Context, start: Scalar, end: Scalar, steps: Count)
                ctx.linspace(start, end, steps));
            op.cast(made, DType::F32, computed(dtype()?))?
        }
        "eye" if !op.has("m") || op.arg("m")? == op.arg("n")? => {
            op.cast(call!(op, (ctx: Context, n: Count) ctx.eye(n)), DType::F32, computed(dtype()?))?
        }
        "rand" => call!(op, (ctx: Context, size: Shape) ctx.rand(size)),
        "randn" => call!(op, (ctx: Context, size: Shape) ctx.randn(size)),
        "randint" => {
            let made = call!(op, (ctx: Context, low: Int = 0, high: Int, size: Shape)
                ctx.randint(low, high, size));
            op.cast(made, DType::I64, computed(dtype()?))?
        }
        "randperm" => call!(op, (ctx: Context, n: Count) ctx.randperm(n)),
        "rand_like" => call!(op, (ctx: Context, x: Tensor) ctx.rand(x.sizes())),
        "randn_like" => call!(op, (ctx: Context, x: Tensor) ctx.randn(x.sizes())),
        "hann_window" => window!(hann_window),
        "hamming_window" if !op.has("alpha") => window!(hamming_window),
        _ => return ELSEWHERE,
    }))
}
