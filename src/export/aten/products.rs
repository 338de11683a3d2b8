//! Products, attention, recurrences and normalization.

use super::idioms::needed_mask;
use super::op::arithmetic;
use super::{ELSEWHERE, Op, Rule};
use crate::export::arithmetic::Operator;
use crate::export::expr::Expr;
use crate::{AttentionOptions, RnnOptions, Tensor, TriangularOptions};

pub fn rule(op: &Op) -> Rule<Option<Expr>> {
    let product = |a: Expr, b: Expr| {
        Ok::<_, String>(call!(op, (x: Tensor => a, other: Tensor => b) x.matmul(other)))
    };
    macro_rules! solve {
        ($half:ident) => {
            call!(op, (x: Tensor, b: Tensor => op.nth(1)?, left: Bool = true,
                unitriangular: Bool = false)
                x.solve_triangular(b,
                    &TriangularOptions::$half().left(left).unitriangular(unitriangular)))
        };
    }
    Ok(Some(match op.name {
        "matmul" | "linalg_matmul" | "mm" | "bmm" | "mv" | "dot" => {
            product(op.nth(0)?, op.nth(1)?)?
        }
        "addmm" if op.is_default("alpha", 1.0) && op.is_default("beta", 1.0) => {
            call!(op, (x: Tensor, mat1: Tensor, mat2: Tensor) x.addmm(mat1, mat2))
        }
        "addmm" | "baddbmm" => {
            let product = op.scaled(product(op.nth(1)?, op.nth(2)?)?, "alpha")?;
            if op.has("beta") && op.is_default("beta", 0.0) {
                return Ok(Some(product));
            }
            let term = op.scaled(op.arg("x")?, "beta")?;
            call!(op, (x: Tensor => product, other: Operand => term) x + other)
        }
        "outer" => call!(op, (x: Tensor, vec2: Tensor) x.outer(vec2)),
        "linear" => call!(op, (x: Tensor, weight: Tensor, bias: Optional) x.linear(weight, bias)),
        "einsum" => {
            call!(op, (equation: Text, tensors: Tensors) Tensor::einsum(equation, &tensors))
        }
        "cosine_similarity" => call!(op, (x: Tensor, x2: Tensor, dim: Int = 1, eps: Float = 1e-8)
            x.cosine_similarity_with(x2, dim, eps)),
        "cdist" | "_cdist_forward" => {
            call!(op, (x: Tensor, x2: Tensor, p: Scalar = 2.0) x.cdist(x2, p))
        }
        "linalg_solve_triangular" if op.flag("upper") => solve!(upper),
        "linalg_solve_triangular" => solve!(lower),
        "_grouped_mm" | "transformers.grouped_mm_fallback.default" => grouped_product(op)?,
        "scaled_dot_product_attention" => attention(op)?,
        "lstm" | "gru" if op.overload != "input" => return Err("of a packed sequence".into()),
        "lstm" | "gru" if op.flag("train") && !op.is_default("dropout", 0.0) => {
            return Err("in training mode: call eval() before exporting".into());
        }
        "lstm" => match &initial_state(op)?[..] {
            [h, c] => call!(op, (x: Tensor, h: Tensor => h, c: Tensor => c, params: Owned,
                num_layers: Count = 1, bidirectional: Bool = false, batch_first: Bool = false)
                x.lstm(Some((h, c)), &params, &RnnOptions::new().num_layers(num_layers)
                    .bidirectional(bidirectional).batch_first(batch_first))),
            _ => call!(op, (x: Tensor, params: Owned,
                num_layers: Count = 1, bidirectional: Bool = false, batch_first: Bool = false)
                x.lstm(None, &params, &RnnOptions::new().num_layers(num_layers)
                    .bidirectional(bidirectional).batch_first(batch_first))),
        },
        "gru" => {
            call!(op, (x: Tensor, h: Optional => initial_state(op)?.pop().unwrap_or(Expr::NONE),
            params: Owned, num_layers: Count = 1, bidirectional: Bool = false,
            batch_first: Bool = false)
            x.gru(h, &params, &RnnOptions::new().num_layers(num_layers)
                .bidirectional(bidirectional).batch_first(batch_first)))
        }
        _ => return ELSEWHERE,
    }))
}

/// The state that a recurrence starts from, or nothing if that is zeros.
pub fn initial_state(op: &Op) -> Rule<Vec<Expr>> {
    let state = op.list("hx")?;
    let is_zero = state.iter().all(|part| op.definition(part).method() == Some("zeros"));
    Ok(if is_zero { Vec::new() } else { state })
}

/// The products of a mixture of experts, whose rows are sorted by expert and end at `offs`.
fn grouped_product(op: &Op) -> Rule {
    if op.rank()? != 2 || op.has("bias") {
        return Err("of anything but a matrix and a stack of weights".into());
    }
    let weights = op.nth(1)?;
    let (made, count) = (op.definition(&weights), op.size(op.args[1].name, 0)?);
    let swaps_last_two = |dims: &[Expr]| {
        let mut dims =
            Vec::from_iter(dims.iter().map(|dim| dim.int().map(|dim| dim.rem_euclid(3))));
        dims.sort();
        dims == [Some(1), Some(2)]
    };
    let experts = match made.method() {
        Some("transpose") if swaps_last_two(&made.args[1..]) => made.args[0].clone(),
        _ => call!(op, (x: Tensor => &weights) x.transpose(1, 2)),
    };
    let last = arithmetic(Operator::Sub, count, 1);
    let ids = call!(op, (ctx: Context, rows: Int => op.size("x", 0)?, offs: Tensor,
        last: Operand => last)
        ctx.arange(rows).bucketize(offs, true).clamp_max(last).unsqueeze(1));
    Ok(call!(op, (x: Tensor, experts: Tensor => experts, ids: Tensor => ids)
        x.unsqueeze(1).expert_linear(experts, ids).squeeze(1)))
}

fn attention(op: &Op) -> Rule {
    if !op.is_default("dropout_p", 0.0) {
        return Err("with dropout: call eval() before exporting".into());
    }
    let width = op.size("x", op.rank()?.saturating_sub(1))?.int();
    let usual = width.map(|width| (width as f64).sqrt().recip());
    let scale = match (op.arg("scale").ok(), usual) {
        (Some(scale), Some(usual))
            if scale.number().is_some_and(|x| x.to_f64() as f32 == usual as f32) =>
        {
            None
        }
        (scale, _) => scale,
    };
    macro_rules! attend {
        (($($params:tt)*) $($options:tt)*) => {
            call!(op, (q: Tensor => op.nth(0)?, k: Tensor => op.nth(1)?, v: Tensor => op.nth(2)?,
                causal: Bool = false => op.flag("is_causal"), $($params)*)
                q.scaled_dot_product_attention(k, v,
                    &AttentionOptions::new().causal(causal)$($options)*))
        };
    }
    Ok(match (op.arg("attn_mask").ok().and_then(|mask| needed_mask(op, mask)), scale) {
        (None, None) => attend!(()),
        (Some(given), None) => attend!((mask: Tensor => given) .mask(mask)),
        (None, Some(_)) => attend!((scale: Float) .scale(scale)),
        (Some(given), Some(_)) => {
            attend!((mask: Tensor => given, scale: Float) .mask(mask).scale(scale))
        }
    })
}

pub fn normalization(op: &Op) -> Rule<Option<Expr>> {
    let normalized = match op.name {
        "layer_norm" | "native_layer_norm" => {
            call!(op, (x: Tensor, size: Shape => op.arg("normalized_shape")?, weight: Optional,
                bias: Optional, eps: Float = 1e-5) x.layer_norm(size, weight, bias, eps))
        }
        "rms_norm" => call!(op, (x: Tensor, size: Shape => op.arg("normalized_shape")?,
            weight: Optional, eps: Float = f64::from(f32::EPSILON)) x.rms_norm(size, weight, eps)),
        "group_norm" | "native_group_norm" => {
            call!(op, (x: Tensor, groups: Count => op.arg("num_groups").or(op.arg("group"))?,
                weight: Optional, bias: Optional, eps: Float = 1e-5)
                x.group_norm(groups, weight, bias, eps))
        }
        "instance_norm" if op.flag("use_input_stats") => {
            call!(op, (x: Tensor, weight: Optional, bias: Optional, eps: Float)
                x.instance_norm(weight, bias, eps))
        }
        "batch_norm" | "native_batch_norm" | "_native_batch_norm_legit" if op.flag("training") => {
            if op.has("running_mean") {
                return Err("in training mode: call eval() before exporting".into());
            }
            let others = (0..op.rank()?).filter(|&dim| dim != 1).map(Expr::from);
            let others = Expr::from(Vec::from_iter(others));
            let mean = call!(op, (x: Tensor, dims: Shape => &others) x.mean(dims));
            let var = call!(op, (x: Tensor, dims: Shape => &others) x.var_with(dims, 0));
            call!(op, (x: Tensor, mean: Tensor => mean, var: Tensor => var, weight: Optional,
                bias: Optional, eps: Float) x.batch_norm(mean, var, weight, bias, eps))
        }
        "batch_norm" | "instance_norm" | "_native_batch_norm_legit_no_training" => {
            call!(op, (x: Tensor, running_mean: Tensor, running_var: Tensor, weight: Optional,
                bias: Optional, eps: Float)
                    x.batch_norm(running_mean, running_var, weight, bias, eps))
        }
        "_weight_norm" => call!(op, (x: Tensor, g: Tensor, dim: Int = 0) x.weight_norm(g, dim)),
        _ => return ELSEWHERE,
    };
    // The statistics that some of these also give serve only PyTorch's backward pass.
    Ok(Some(vec![normalized].into()))
}
