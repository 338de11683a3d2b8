//! Reading and writing at the places that tensors give.

use super::shapes::{entries_for, index, sliced_range};
use super::{ELSEWHERE, Op, Rule};
use crate::ScatterReduction;
use crate::export::expr::Expr;

pub fn rule(op: &Op) -> Rule<Option<Expr>> {
    // Here `None` is all of a dimension.
    let entries = || {
        let all = |entry: Expr| match entry.is_none() {
            true => Expr::range(Expr::NONE, Expr::NONE, Expr::NONE),
            false => entry,
        };
        Ok::<_, String>(Vec::from_iter(op.list("indices")?.into_iter().map(all)))
    };
    let put = |entries: Vec<Expr>, value: Expr| {
        Ok::<_, String>(call!(op, (x: Tensor, index: Index => entries, value: Operand => value)
            x.index_put(index, value)))
    };
    let put_at = |entry| put(entries_for(op.dim("dim", 0)?, op.rank()?, entry), op.arg("src")?);
    macro_rules! scatter_reduce {
        ($reduction:ident) => {
            call!(op, (x: Tensor, dim: Int, index: Tensor, src: Tensor,
                include: Bool => op.arg_or("include_self", true))
                x.scatter_reduce(dim, index, src, ScatterReduction::$reduction, include))
        };
    }
    Ok(Some(match (op.name, op.text("reduce", "")) {
        ("index" | "_unsafe_index", _) => index(op, op.arg("x")?, entries()?)?,
        ("index_put" | "_unsafe_index_put", _) if op.flag("accumulate") => {
            accumulate(op, entries()?)?
        }
        ("index_put" | "_unsafe_index_put", _) => put(entries()?, op.arg("values")?)?,
        ("slice_scatter", _) => put_at(sliced_range(op)?)?,
        ("select_scatter", _) => put_at(op.arg("index")?)?,
        ("index_fill", _) => {
            put(entries_for(op.dim("dim", 0)?, op.rank()?, op.arg("index")?), op.arg("value")?)?
        }
        ("embedding", _) => match op.int("padding_idx", -1)? {
            -1 => {
                call!(op, (ids: Tensor => op.arg("indices")?, weight: Tensor) ids.embedding(weight))
            }
            _ => call!(op, (ids: Tensor => op.arg("indices")?, weight: Tensor, padding_idx: Int)
                ids.embedding_with(weight, padding_idx)),
        },
        ("index_select", _) => {
            call!(op, (x: Tensor, dim: Int, index: Tensor) x.index_select(dim, index))
        }
        ("gather", _) => call!(op, (x: Tensor, dim: Int, index: Tensor) x.gather(dim, index)),
        ("take_along_dim", _) if op.has("dim") => {
            let (mut shape, dim) = (Vec::new(), op.dim("dim", 0)?);
            for at in 0..op.rank()? {
                let is_spread = at != dim && op.size("indices", at)?.int() == Some(1);
                shape.push(if is_spread { op.size("x", at)? } else { (-1).into() });
            }
            let index = call!(op, (indices: Tensor, shape: Shape => shape) indices.expand(shape));
            call!(op, (x: Tensor, dim: Int, index: Tensor => index) x.gather(dim, index))
        }
        ("scatter", "") => {
            call!(op, (x: Tensor, dim: Int, index: Tensor, src: Operand => op.nth(3)?)
            x.scatter(dim, index, src))
        }
        ("scatter_add", _) => call!(op, (x: Tensor, dim: Int, index: Tensor, src: Tensor)
            x.scatter_add(dim, index, src)),
        ("scatter_reduce", "sum") => scatter_reduce!(Sum),
        ("scatter_reduce", "mean") => scatter_reduce!(Mean),
        ("scatter_reduce", "amax") => scatter_reduce!(Amax),
        ("scatter_reduce", "amin") => scatter_reduce!(Amin),
        ("index_add", _) => {
            let source = op.scaled(op.arg("source")?, "alpha")?;
            call!(op, (x: Tensor, dim: Int, index: Tensor, source: Tensor => source)
                x.index_add(dim, index, source))
        }
        ("index_copy", _) => call!(op, (x: Tensor, dim: Int, index: Tensor, source: Tensor)
            x.index_copy(dim, index, source)),
        ("masked_scatter", _) => call!(op, (x: Tensor, mask: Tensor, source: Tensor)
            x.masked_scatter(mask, source)),
        ("masked_select", _) => call!(op, (x: Tensor, mask: Tensor)
            x.masked_select(mask).expect("the mask can be computed")),
        ("nonzero", _) => nonzero(op)?,
        ("where" | "nonzero_numpy", _) => {
            let column = |at: usize| {
                Ok(call!(op, (x: Tensor => nonzero(op)?, at: Int => at) x.select(1, at)))
            };
            (0..op.results.len()).map(column).collect::<Rule<Vec<_>>>()?.into()
        }
        ("one_hot", _) if op.int("num_classes", -1)? >= 0 => {
            call!(op, (x: Tensor, num_classes: Count) x.one_hot(num_classes))
        }
        ("bucketize", _) => {
            let places = call!(op, (x: Tensor, boundaries: Tensor, right: Bool = false)
                x.bucketize(boundaries, right));
            op.cast(places, crate::DType::I64, op.result()?.dtype)?
        }
        ("searchsorted", _) if !op.has("sorter") => {
            let right = op.flag("right") || op.text("side", "left") == "right";
            let places = call!(op, (x: Tensor, values: Tensor => op.nth(1)?, right: Bool => right)
                x.searchsorted(values, right));
            op.cast(places, crate::DType::I64, op.result()?.dtype)?
        }
        _ => return ELSEWHERE,
    }))
}

fn nonzero(op: &Op) -> Rule {
    Ok(call!(op, (x: Tensor) x.nonzero().expect("it can be computed")))
}

/// Adds at the numbers of the chosen elements, which may repeat.
fn accumulate(op: &Op, entries: Vec<Expr>) -> Rule {
    let numbers = call!(op, (ctx: Context, x: Tensor) ctx.arange(x.numel()).view_as(x));
    let places = index(op, numbers, entries)?;
    let values = call!(op, (values: Tensor, places: Tensor => &places) values.expand_as(places));
    Ok(call!(op, (x: Tensor, places: Tensor => places, values: Tensor => values)
        x.reshape(-1).index_add(0, &places.reshape(-1), &values.reshape(-1)).view_as(x)))
}
