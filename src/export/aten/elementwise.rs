//! Ops on each element.

use super::{ELSEWHERE, Op, Rule};
use crate::DType;
use crate::export::expr::Expr;

/// Returns for the ops that are the method of the same name, or of the one after `=>`.
macro_rules! methods {
    ($op:ident, $params:tt $args:tt; $($($aten:literal)|+ => $method:ident,)*) => {
        match $op.name {
            $($($aten)|+ => return Ok(Some(methods!(@call $op, $params $args $method))),)*
            _ => {}
        }
    };
    (@call $op:ident, ($x:ident $($params:tt)*) ($($args:tt)*) $method:ident) => {
        call!($op, ($x $($params)*) $x.$method($($args)*))
    };
}

pub fn unary(op: &Op) -> Rule<Option<Expr>> {
    methods! { op, (x: Tensor) ();
        "abs" | "absolute" => abs, "sign" | "sgn" => sign, "reciprocal" => reciprocal,
        "square" => square, "sqrt" => sqrt, "rsqrt" => rsqrt,
        "exp" => exp, "exp2" => exp2, "expm1" => expm1,
        "log" => log, "log2" => log2, "log10" => log10, "log1p" => log1p,
        "sin" => sin, "cos" => cos, "tan" => tan, "sinh" => sinh, "cosh" => cosh, "tanh" => tanh,
        "asin" | "arcsin" => asin, "acos" | "arccos" => acos, "atan" | "arctan" => atan,
        "asinh" => asinh, "acosh" => acosh, "atanh" => atanh, "erf" | "special_erf" => erf,
        "floor" => floor, "ceil" => ceil, "trunc" | "fix" => trunc,
        "isnan" => isnan, "isinf" => isinf, "isfinite" => isfinite, "logical_not" => logical_not,
        "sigmoid" | "special_expit" => sigmoid, "log_sigmoid" => logsigmoid,
        "relu" => relu, "relu6" => relu6, "silu" => silu, "mish" => mish,
        "hardswish" => hardswish, "hardsigmoid" => hardsigmoid,
    }
    Ok(Some(match op.name {
        "neg" | "negative" => call!(op, (x: Tensor) -x),
        "round" if op.is_default("decimals", 0.0) => call!(op, (x: Tensor) x.round()),
        "bitwise_not" if op.result()?.dtype == DType::Bool => call!(op, (x: Tensor) !x),
        "bitwise_not" => call!(op, (x: Tensor) x.bitwise_not()),
        "gelu" if op.text("approximate", "none") == "tanh" => call!(op, (x: Tensor) x.gelu_tanh()),
        "gelu" => call!(op, (x: Tensor) x.gelu()),
        "leaky_relu" => call!(op, (x: Tensor, negative_slope: Scalar = 0.01)
            x.leaky_relu(negative_slope)),
        "elu" if op.is_default("input_scale", 1.0) => {
            op.scaled(call!(op, (x: Tensor, alpha: Scalar = 1.0) x.elu(alpha)), "scale")?
        }
        "selu" => {
            let elu = call!(op, (x: Tensor) x.elu(1.673_263_242_354_377_2));
            call!(op, (x: Tensor => elu, scale: Operand => 1.050_700_987_355_480_5) x * scale)
        }
        "hardtanh" if is_relu6(op) => call!(op, (x: Tensor) x.relu6()),
        "hardtanh" => call!(op, (x: Tensor, min_val: Scalar = -1.0, max_val: Scalar = 1.0)
            x.hardtanh(min_val, max_val)),
        "softplus" if is_plain_softplus(op) => call!(op, (x: Tensor) x.softplus()),
        "softplus" => call!(op, (x: Tensor, beta: Scalar = 1.0, threshold: Scalar = 20.0)
            x.softplus_with(beta, threshold)),
        "glu" => call!(op, (x: Tensor, dim: Int = -1) x.glu(dim)),
        "prelu" => call!(op, (x: Tensor, weight: Tensor) x.prelu(weight)),
        "nan_to_num" => call!(op, (x: Tensor, nan: Scalar = 0.0,
            posinf: Scalar = f64::from(f32::MAX), neginf: Scalar = f64::from(f32::MIN))
            x.nan_to_num_with(nan, posinf, neginf)),
        "dropout" | "feature_dropout" | "alpha_dropout" | "feature_alpha_dropout" => {
            if op.flag("train") && !op.is_default("p", 0.0) {
                return Err("in training mode: call eval() before exporting".into());
            }
            match super::as_layer(op) {
                // A statement, for the layer to take the place of.
                Some(_) => call!(op, (x: Tensor) x.clone()),
                None => op.arg("x")?,
            }
        }
        _ => return ELSEWHERE,
    }))
}

pub fn is_relu6(op: &Op) -> bool {
    op.has("min_val")
        && op.is_default("min_val", 0.0)
        && op.has("max_val")
        && op.is_default("max_val", 6.0)
}

pub fn is_plain_softplus(op: &Op) -> bool {
    op.is_default("beta", 1.0) && op.is_default("threshold", 20.0)
}

pub fn binary(op: &Op) -> Rule<Option<Expr>> {
    methods! { op, (x: Tensor, other: Operand => op.nth(1)?) (other);
        "eq" => eq, "ne" | "not_equal" => ne, "lt" | "less" => lt, "le" | "less_equal" => le,
        "gt" | "greater" => gt, "ge" | "greater_equal" => ge,
        "maximum" => maximum, "minimum" => minimum, "clamp_min" => clamp_min,
        "clamp_max" => clamp_max,
        "pow" => pow, "floor_divide" => floor_divide, "remainder" => remainder, "fmod" => fmod,
        "atan2" | "arctan2" => atan2,
        "logical_and" => logical_and, "logical_or" => logical_or, "logical_xor" => logical_xor,
        "__xor__" | "bitwise_xor" => bitwise_xor,
        "__lshift__" | "bitwise_left_shift" => bitwise_left_shift,
        "__rshift__" | "bitwise_right_shift" => bitwise_right_shift,
    }
    let is_logical =
        || ["x", "other"].iter().all(|x| op.meta(x).is_ok_and(|x| x.dtype == DType::Bool));
    let changes_nothing = |neutral: f64| {
        let keeps_type = op.meta("x").is_ok_and(|x| op.result().is_ok_and(|y| x.dtype == y.dtype));
        keeps_type && op.has("other") && op.is_default("other", neutral)
    };
    let other = || op.scaled(op.arg("other")?, "alpha");
    Ok(Some(match (op.name, op.text("rounding_mode", "")) {
        ("add" | "sub", _) if changes_nothing(0.0) => op.arg("x")?,
        ("mul" | "div", "") if changes_nothing(1.0) => op.arg("x")?,
        ("add", _) => call!(op, (x: Tensor, other: Operand => other()?) x + other),
        ("sub" | "subtract", _) => call!(op, (x: Tensor, other: Operand => other()?) x - other),
        ("rsub", _) => {
            let negated = call!(op, (x: Tensor => op.scaled(op.arg("x")?, "alpha")?) -x);
            call!(op, (x: Tensor => negated, other: Operand) x + other)
        }
        ("mul" | "multiply", _) => call!(op, (x: Tensor, other: Operand) x * other),
        ("div" | "divide", "floor") => call!(op, (x: Tensor, other: Operand) x.floor_divide(other)),
        ("div" | "divide", "trunc") => call!(op, (x: Tensor, other: Operand) x.trunc_divide(other)),
        ("div" | "divide" | "true_divide", _) => call!(op, (x: Tensor, other: Operand) x / other),
        ("max", _) if op.has("other") => call!(op, (x: Tensor, other: Operand) x.maximum(other)),
        ("min", _) if op.has("other") => call!(op, (x: Tensor, other: Operand) x.minimum(other)),
        ("logaddexp", _) => call!(op, (x: Tensor, other: Tensor) x.logaddexp(other)),
        ("__and__" | "bitwise_and", _) if is_logical() => match op.as_scalar(&op.arg("x")?) {
            Some(constant) if constant == true.into() => op.arg("other")?,
            _ => call!(op, (x: Tensor, other: Tensor) x & other),
        },
        ("__or__" | "bitwise_or", _) if is_logical() => match op.as_scalar(&op.arg("x")?) {
            Some(constant) if constant == false.into() => op.arg("other")?,
            _ => call!(op, (x: Tensor, other: Tensor) x | other),
        },
        ("__and__" | "bitwise_and", _) => {
            call!(op, (x: Tensor, other: Operand) x.bitwise_and(other))
        }
        ("__or__" | "bitwise_or", _) => call!(op, (x: Tensor, other: Operand) x.bitwise_or(other)),
        ("clamp" | "clip", _) => match (op.has("min"), op.has("max")) {
            (true, false) => call!(op, (x: Tensor, min: Operand) x.clamp_min(min)),
            (false, true) => call!(op, (x: Tensor, max: Operand) x.clamp_max(max)),
            _ => call!(op, (x: Tensor, min: Operand, max: Operand) x.clamp(min, max)),
        },
        ("where", _) if op.args.len() == 3 => {
            call!(op, (x: Tensor, yes: Operand => op.nth(1)?, no: Operand => op.nth(2)?)
                x.if_else(yes, no))
        }
        ("masked_fill", _) => call!(op, (x: Tensor, mask: Tensor, value: Operand)
            x.masked_fill(mask, value)),
        ("lerp", _) => call!(op, (x: Tensor, end: Tensor, weight: Operand) x.lerp(end, weight)),
        ("addcmul" | "addcdiv", _) => {
            let term = match op.name {
                "addcmul" => call!(op, (tensor1: Tensor, tensor2: Operand) tensor1 * tensor2),
                _ => call!(op, (tensor1: Tensor, tensor2: Operand) tensor1 / tensor2),
            };
            call!(op, (x: Tensor, term: Operand => op.scaled(term, "value")?) x + term)
        }
        ("isin", _) if !op.flag("invert") => call!(op, (x: Tensor, others: Tensor => op.nth(1)?)
            x.isin(others)),
        _ => return ELSEWHERE,
    }))
}
