//! Ops that models spell out, and that we have as one.

use super::{ELSEWHERE, Op, Rule};
use crate::export::expr::{Expr, Head};
use crate::export::graph::Size;

pub fn rule(op: &Op) -> Rule<Option<Expr>> {
    let Some(RmsNorm { x, size, weight, eps }) = RmsNorm::of(op) else { return ELSEWHERE };
    Ok(Some(call!(op, (x: Tensor => x, size: Shape => size, weight: Optional => weight,
        eps: Float => eps) x.rms_norm(size, weight, eps))))
}

/// What attention needs of `mask`. transformers starts each from `arange(length) >= 0`, which hides
/// nothing.
pub fn needed_mask(op: &Op, mask: Expr) -> Option<Expr> {
    let is_all_true = |value| {
        let made = viewed(op, value);
        matches!((made.method(), &made.args[..]), (Some("ge"), [x, bound])
            if bound.int() == Some(0) && is_counting(viewed(op, x)))
    };
    let made = op.definition(&mask);
    match (&made.head, &made.args[..]) {
        _ if is_all_true(&mask) => None,
        (Head::Call(form), [all, other]) if form.text.contains(" & ") && is_all_true(all) => {
            Some(other.clone())
        }
        _ => Some(mask.clone()),
    }
}

/// The expression that made the elements of `value`, whatever their shape is now.
fn viewed<'a>(op: &'a Op, value: &'a Expr) -> &'a Expr {
    const MAX_VIEWS: usize = 16;
    (0..MAX_VIEWS).fold(op.definition(value), |made, _| match made.method() {
        Some("index" | "unsqueeze" | "expand" | "reshape") => op.definition(&made.args[0]),
        _ => made,
    })
}

fn is_counting(made: &Expr) -> bool {
    made.method() == Some("arange") && matches!(made.args[..], [_, _])
}

/// `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, perhaps times a weight.
pub struct RmsNorm {
    pub x: Expr,
    pub size: i64,
    pub weight: Expr,
    pub eps: Expr,
}

impl RmsNorm {
    /// The norm that `op` is the last product of.
    pub fn of(op: &Op) -> Option<Self> {
        let ("mul", [a, b]) = (op.name, &op.args[..]) else { return None };
        let sizes = &op.result().ok()?.sizes;
        let &Size::Fixed(size) = sizes.last()? else { return None };
        let made_by = |value: &Expr, method| {
            op.own_definition(value)
                .filter(|made| made.method() == Some(method))
                .map(|x| &x.args[..])
        };
        [(a, b), (b, a)].into_iter().find_map(|(x, factor)| {
            x.meta.as_ref().filter(|meta| meta.sizes == *sizes)?;
            if let Some([x, normalized, weight, eps]) = made_by(&x.value, "rms_norm")
                && (weight.is_none() && normalized.int() == Some(size))
                && factor.meta.as_ref()?.sizes == [Size::Fixed(size)]
            {
                let weight = factor.value.clone();
                return Some(Self { x: x.clone(), size, weight, eps: eps.clone() });
            }
            let sum = op.own_definition(made_by(&factor.value, "rsqrt")?.first()?)?;
            let (Head::Call(form), [mean, eps]) = (&sum.head, &sum.args[..]) else { return None };
            let [squares, dims] = made_by(mean, "mean")? else { return None };
            let [base, power] = made_by(squares, "pow")? else { return None };
            let [dim] = &dims.args[..] else { return None };
            let is_last = [-1, sizes.len() as i64 - 1].contains(&dim.int()?);
            let fits = form.text.contains('+')
                && eps.number().is_some()
                && is_last
                && factor.meta.as_ref()?.sizes.len() == sizes.len()
                && *base == x.value
                && power.number()?.to_f64() == 2.0;
            fits.then(|| Self { x: base.clone(), size, weight: Expr::NONE, eps: eps.clone() })
        })
    }
}
