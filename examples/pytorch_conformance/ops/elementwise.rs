//! Functions of one element, or of the matching elements of several tensors.

use ggml_torch::Tensor;

use super::{Outputs, one};
use crate::call::{Arg, Call, NAMED, Stop};

pub fn run(call: &Call) -> Outputs {
    let x = || call.tensor(0, "input");
    macro_rules! same_names {
        ($($unary:ident)*; $($binary:ident)*) => {
            match call.op.as_str() {
                $(stringify!($unary) => return one(x()?.$unary()),)*
                $(stringify!($binary) => {
                    return one(operand!(call.get(1, "other")?, |other| x()?.$binary(other)));
                })*
                _ => {}
            }
        };
    }
    same_names! {
        abs neg sign sqrt rsqrt square reciprocal exp expm1 log log1p log2 sin cos tanh sigmoid erf
        floor ceil round trunc isnan isinf isfinite logical_not
        log10 exp2 tan asin acos atan sinh cosh asinh acosh atanh bitwise_not;
        mul remainder pow maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor
        atan2 fmod bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    }
    one(match call.op.as_str() {
        "add" => operand!(times_alpha(call)?, |other| x()? + other),
        "sub" => operand!(times_alpha(call)?, |other| x()? - other),
        "div.no_rounding_mode" | "div.floor_rounding" | "div.trunc_rounding" => {
            let other = call.get(1, "other")?;
            match call.optional::<String>(NAMED, "rounding_mode")?.as_deref() {
                None => operand!(other, |other| x()? / other),
                Some("floor") => operand!(other, |other| x()?.floor_divide(other)),
                Some("trunc") => operand!(other, |other| x()?.trunc_divide(other)),
                Some(mode) => return Err(Stop::Unknown(format!("rounding mode {mode:?}"))),
            }
        }
        "nan_to_num" => {
            let (nan, posinf) = (call.optional(1, "nan")?, call.optional(2, "posinf")?);
            match (nan, posinf, call.optional(3, "neginf")?) {
                (None, None, None) => x()?.nan_to_num(),
                (nan, posinf, neginf) => x()?.nan_to_num_with(
                    nan.unwrap_or(0.0),
                    posinf.unwrap_or(f64::from(f32::MAX)),
                    neginf.unwrap_or(f64::from(f32::MIN)),
                ),
            }
        }
        "clamp" => match (call.optional(1, "min")?, call.optional::<Tensor>(2, "max")?) {
            (Some(min), Some(max)) => operand!(min, |min| x()?.clamp(min, max)),
            (Some(min), None) => operand!(min, |min| x()?.clamp_min(min)),
            (None, _) => operand!(call.get(2, "max")?, |max| x()?.clamp_max(max)),
        },
        "logaddexp" => x()?.logaddexp(&call.tensor(1, "other")?),
        "lerp" => {
            let end = call.tensor(1, "end")?;
            operand!(call.get(2, "weight")?, |weight| x()?.lerp(&end, weight))
        }
        "where" => {
            let condition = call.tensor(1, "condition")?;
            operand!(call.get(2, "other")?, |other| condition.if_else(x()?, other))
        }
        "masked_fill" => {
            let mask = call.tensor(1, "mask")?;
            operand!(call.get(2, "value")?, |value| x()?.masked_fill(&mask, value))
        }
        _ => return Ok(None),
    })
}

fn times_alpha(call: &Call) -> Result<Arg, Stop> {
    Ok(match call.optional(NAMED, "alpha")? {
        Some(alpha) => Arg::Tensor(operand!(alpha, |alpha| call.tensor(1, "other")? * alpha)),
        None => call.get(1, "other")?,
    })
}
