//! Ops that take a few of our calls, since we have none of their name.

use super::{ELSEWHERE, Op, Rule};
use crate::export::expr::Expr;
use crate::{DType, RnnOptions, Tensor};

pub fn rule(op: &Op) -> Rule<Option<Expr>> {
    let cat = |dim: i64| {
        let joined = call!(op, (tensors: Tensors, dim: Int => dim) Tensor::cat(&tensors, dim));
        Ok::<_, String>(joined)
    };
    Ok(Some(match op.name {
        "celu" => call!(op, (x: Tensor, alpha: Scalar = 1.0) x.div(alpha).elu(1).mul(alpha)),
        "threshold" => call!(op, (x: Tensor, threshold: Operand, value: Operand)
            x.masked_fill(&x.le(threshold), value)),
        "frac" => call!(op, (x: Tensor) x.sub(x.trunc())),
        "hypot" => call!(op, (x: Tensor, other: Tensor) x.square().add(other.square()).sqrt()),
        "logit" | "special_logit" => {
            let x = match op.arg("eps").ok().and_then(|eps| eps.number()) {
                Some(eps) => {
                    call!(op, (x: Tensor, eps: Operand, most: Operand => 1.0 - eps.to_f64())
                    x.clamp(eps, most))
                }
                None => op.arg("x")?,
            };
            call!(op, (x: Tensor => x) x.log().sub(x.neg().log1p()))
        }
        "hstack" => cat(i64::from(op.result()?.sizes.len() > 1))?,
        "diag_embed" if op.is_default("offset", 0.0) && !op.has("dim1") && !op.has("dim2") => {
            call!(op, (ctx: Context, x: Tensor)
                x.unsqueeze(-1).masked_fill(&ctx.eye(x.size(-1)).eq(0), 0))
        }
        "count_nonzero" if op.has("dim") => call!(op, (x: Tensor, dim: Shape) x.ne(0).sum(dim)),
        "count_nonzero" => call!(op, (x: Tensor) x.ne(0).sum(..)),
        "channel_shuffle" => call!(op, (x: Tensor, groups: Int)
            x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)),
        "bilinear" => {
            let product = call!(op, (x: Tensor, weight: Tensor, input2: Tensor)
                Tensor::einsum("...i,oij,...j->...o", &[x, weight, input2]));
            match op.has("bias") {
                true => call!(op, (x: Tensor => product, bias: Operand) x + bias),
                false => product,
            }
        }
        "lstm_cell" => lstm_cell(op)?,
        "gru_cell" => call!(op, (x: Tensor, hx: Tensor, weights: Owned => cell_weights(op))
            x.unsqueeze(0).gru(Some(&hx.unsqueeze(0)), &weights, &RnnOptions::new()).1.squeeze(0)),
        "bernoulli" if op.args.len() == 1 => {
            call!(op, (ctx: Context, x: Tensor) ctx.rand(x.sizes()).lt(x).to(DType::F32))
        }
        _ => return ELSEWHERE,
    }))
}

fn cell_weights(op: &Op) -> Vec<Expr> {
    ["w_ih", "w_hh", "b_ih", "b_hh"].iter().filter_map(|name| op.arg(name).ok()).collect()
}

fn lstm_cell(op: &Op) -> Rule {
    let [h, c] = &op.list("hx")?[..] else { return Err("without both parts of its state".into()) };
    // A cell is a layer on a sequence of one.
    macro_rules! state {
        ($part:tt) => {
            call!(op, (x: Tensor, h: Tensor => h, c: Tensor => c,
                weights: Owned => cell_weights(op))
                x.unsqueeze(0)
                    .lstm(Some((&h.unsqueeze(0), &c.unsqueeze(0))), &weights, &RnnOptions::new())
                    .1.$part.squeeze(0))
        };
    }
    Ok(vec![state!(0), state!(1)].into())
}
