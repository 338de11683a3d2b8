//! Views, copies and joins.

use super::op::arithmetic;
use super::{ELSEWHERE, Op, Rule, creation};
use crate::Tensor;
use crate::export::arithmetic::Operator;
use crate::export::expr::{Expr, Head};
use crate::export::graph::Size;

/// What PyTorch records as the end of `x[a:]` is at least this.
const OPEN_END: i64 = 1 << 62;

/// Whether a write to the result changes the first argument.
pub fn is_view(op: &Op) -> bool {
    let (Ok(x), Ok(result)) = (op.meta("x"), op.result()) else { return false };
    match op.name {
        "reshape" | "reshape_as" | "flatten" | "ravel" | "contiguous" => {
            x.is_contiguous || !result.is_contiguous
        }
        "to" | "type_as" => x.dtype == result.dtype && !op.flag("copy"),
        "dropout" | "detach" | "requires_grad" => true,
        name => !name.ends_with("_copy") && views(op).is_ok_and(|view| view.is_some()),
    }
}

/// `base` after `value` has been written to the view that `call` takes of it.
pub fn write_through(op: &Op, call: &Expr, base: &Expr, value: Expr) -> Rule {
    let put = |entries: Vec<Expr>| {
        Ok(call!(op, (x: Tensor => base, index: Index => entries, value: Operand => &value)
            x.index_put(index, value)))
    };
    let at = |dim: &Expr, entry| match dim.int().map(usize::try_from) {
        Some(Ok(dim)) => put(entries_for(dim, usize::MAX, entry)),
        _ => Err("a write through a view in a dimension that varies".into()),
    };
    match (call.method().unwrap_or_default(), call.args.get(1..).unwrap_or_default()) {
        ("index", [entries]) => put(entries.args.clone()),
        ("select", [dim, index]) => at(dim, index.clone()),
        ("narrow", [dim, start, length]) if start.int().is_none_or(|start| start >= 0) => {
            at(dim, Expr::range(start, arithmetic(Operator::Add, start, length), Expr::NONE))
        }
        ("transpose" | "t", rest) => Ok(Expr::new(call.head.clone(), [&[value], rest].concat())),
        ("permute", [dims]) => {
            let mut inverse = Vec::from_iter(0..dims.args.len() as i64);
            let rank = inverse.len() as i64;
            inverse.sort_by_key(|&at| dims.args[at as usize].int().map(|dim| dim.rem_euclid(rank)));
            let inverse = Vec::from_iter(inverse.into_iter().map(Expr::from));
            Ok(Expr::new(call.head.clone(), vec![value, inverse.into()]))
        }
        ("reshape" | "view_as" | "flatten" | "unflatten" | "squeeze" | "unsqueeze", _) => {
            Ok(call!(op, (x: Tensor => value, other: Tensor => base) x.view_as(other)))
        }
        ("detach" | "clone", _) => Ok(value),
        (method, _) => Err(format!("a write through the view `{method}`")),
    }
}

/// The subscript that has `entry` in one dimension.
pub fn entries_for(dim: usize, rank: usize, entry: Expr) -> Vec<Expr> {
    let all = Expr::range(Expr::NONE, Expr::NONE, Expr::NONE);
    let is_last = dim > 1 && dim + 1 == rank;
    let mut entries = if is_last { vec![Head::Ellipsis.into()] } else { vec![all; dim] };
    entries.push(entry);
    entries
}

/// The range of `slice` and `slice_scatter`, without what it has by default.
pub fn sliced_range(op: &Op) -> Rule {
    let size = op.size("x", op.dim("dim", 0)?)?.int().unwrap_or(OPEN_END);
    let part = |name, is_default: &dyn Fn(i64) -> bool| {
        op.arg(name).ok().filter(|part| !part.int().is_some_and(is_default)).unwrap_or(Expr::NONE)
    };
    let end = part("end", &|end| end >= size);
    Ok(Expr::range(part("start", &|start| start == 0), end, part("step", &|step| step == 1)))
}

pub fn views(op: &Op) -> Rule<Option<Expr>> {
    let keeps_shape = || Ok::<_, String>(op.meta("x")?.sizes == op.result()?.sizes);
    let name = op.name.strip_suffix("_copy").unwrap_or(op.name);
    Ok(Some(match name {
        "alias" | "contiguous" => op.arg("x")?,
        "view" if op.overload == "dtype" => return Err("to another dtype".into()),
        "view" | "_unsafe_view" | "reshape" | "view_as" | "reshape_as" | "flatten" | "ravel"
        | "expand" | "expand_as" | "broadcast_to" | "squeeze"
            if keeps_shape()? =>
        {
            op.arg("x")?
        }
        "view" | "_unsafe_view" | "reshape" => reshape(op, op.nth(1)?.args)?,
        "view_as" | "reshape_as" => call!(op, (x: Tensor, other: Tensor) x.view_as(other)),
        "flatten" | "ravel" => call!(op, (x: Tensor, start_dim: Int = 0, end_dim: Int = -1)
            x.flatten(start_dim, end_dim)),
        "unflatten" => call!(op, (x: Tensor, dim: Int, sizes: Shape) x.unflatten(dim, sizes)),
        "squeeze" if op.has("dim") => call!(op, (x: Tensor, dim: Shape) x.squeeze(dim)),
        "squeeze" => {
            // A dynamic size of 1 stays, as the rest of the program needs it.
            let sizes = op.meta("x")?.sizes.iter().enumerate();
            let ones =
                sizes.filter(|(_, size)| **size == Size::Fixed(1)).map(|(dim, _)| dim.into());
            call!(op, (x: Tensor, dim: Shape => Vec::from_iter(ones)) x.squeeze(dim))
        }
        "unsqueeze" => call!(op, (x: Tensor, dim: Int) x.unsqueeze(dim)),
        "expand" | "broadcast_to" => call!(op, (x: Tensor, size: Shape) x.expand(size)),
        "expand_as" => call!(op, (x: Tensor, other: Tensor) x.expand_as(other)),
        "transpose" | "swapaxes" | "swapdims" => {
            call!(op, (x: Tensor, dim0: Int => op.nth(1)?, dim1: Int => op.nth(2)?)
                x.transpose(dim0, dim1))
        }
        "t" | "numpy_T" if op.rank()? < 2 => op.arg("x")?,
        "t" | "numpy_T" if op.rank()? == 2 => call!(op, (x: Tensor) x.t()),
        "numpy_T" => {
            let dims = Vec::from_iter((0..op.rank()?).rev().map(Expr::from));
            call!(op, (x: Tensor, dims: Shape => dims) x.permute(dims))
        }
        "mT" => call!(op, (x: Tensor, dim0: Int => -2, dim1: Int => -1) x.transpose(dim0, dim1)),
        "permute" => call!(op, (x: Tensor, dims: Shape) x.permute(dims)),
        "movedim" | "moveaxis" => call!(op, (x: Tensor, source: Shape, destination: Shape)
            x.movedim(source, destination)),
        "slice" => match sliced_range(op)? {
            range if range.args.iter().all(Expr::is_none) => op.arg("x")?,
            range => index(op, op.arg("x")?, entries_for(op.dim("dim", 0)?, op.rank()?, range))?,
        },
        "select" => select(op, op.arg("index")?)?,
        "narrow" => narrow(op, op.arg("start")?, op.arg("length")?)?,
        "unbind" => {
            (0..op.results.len()).map(|at| select(op, at.into())).collect::<Rule<Vec<_>>>()?.into()
        }
        "split" | "split_with_sizes" | "unsafe_split" | "chunk" | "unsafe_chunk"
        | "tensor_split" => split(op)?,
        "unfold" => call!(op, (x: Tensor, dimension: Int, size: Int, step: Int)
            x.unfold(dimension, size, step)),
        "diagonal" => call!(op, (x: Tensor, offset: Int = 0, dim1: Int = 0, dim2: Int = 1)
            x.diagonal(offset, dim1, dim2)),
        _ => return ELSEWHERE,
    }))
}

pub fn index(op: &Op, x: Expr, entries: Vec<Expr>) -> Rule {
    Ok(call!(op, (x: Tensor => x, index: Index => entries) x.index(index)))
}

fn select(op: &Op, index: Expr) -> Rule {
    Ok(call!(op, (x: Tensor, dim: Int => op.dim("dim", 0)?, index: Int => index)
            x.select(dim, index)))
}

fn narrow(op: &Op, start: Expr, length: Expr) -> Rule {
    Ok(call!(op, (x: Tensor, dim: Int => op.dim("dim", 0)?, start: Int => start,
            length: Int => length)
        x.narrow(dim, start, length)))
}

fn split(op: &Op) -> Rule {
    let (dim, count) = (op.dim("dim", 0)?, op.results.len());
    let (total, given) = (op.size("x", dim)?, op.nth(1)?);
    let usual = match op.name.contains("chunk") {
        true => {
            let rounded_up =
                arithmetic(Operator::Add, &total, arithmetic(Operator::Sub, &given, 1));
            arithmetic(Operator::FloorDiv, rounded_up, &given)
        }
        false => given.clone(),
    };
    let (mut start, mut parts) = (Expr::from(0), Vec::new());
    for (at, result) in op.results.iter().enumerate() {
        let length = match result.sizes.get(dim) {
            Some(&Size::Fixed(length)) => length.into(),
            _ if op.name == "tensor_split" || count > 64 => return Err("of a dynamic size".into()),
            _ if given.head == Head::List => given.args.get(at).cloned().unwrap_or(Expr::NONE),
            _ if at + 1 == count => arithmetic(Operator::Sub, &total, &start),
            _ => usual.clone(),
        };
        parts.push(narrow(op, start.clone(), length.clone())?);
        start = arithmetic(Operator::Add, start, length);
    }
    Ok(parts.into())
}

/// Names only the dimensions that change, so that the others need no sizes.
fn reshape(op: &Op, mut shape: Vec<Expr>) -> Rule {
    let (from, to) = (&op.meta("x")?.sizes, &op.result()?.sizes);
    if shape.len() != to.len() {
        return Err("with a shape of the wrong length".into());
    }
    let first = from.iter().zip(to).take_while(|(a, b)| a == b).count();
    let ends = from[first..].iter().rev().zip(to[first..].iter().rev());
    let kept = ends.take_while(|(a, b)| a == b).count();
    let (old, new) = (first..from.len() - kept, first..to.len() - kept);
    // Python's -1 spares computing a size, if there is just one to compute.
    let infer_one = |shape: &mut [Expr], is_long: fn(&Expr) -> bool| {
        let is_inferred = shape.iter().any(|size| size.int() == Some(-1));
        if let Some(size) = shape.iter_mut().rfind(|size| is_long(size)).filter(|_| !is_inferred) {
            *size = (-1).into();
        }
    };
    Ok(match (old.len(), new.len()) {
        (0, 1) => call!(op, (x: Tensor, dim: Int => first) x.unsqueeze(dim)),
        (1, 0) => call!(op, (x: Tensor, dim: Shape => first) x.squeeze(dim)),
        (2.., 1) => call!(op, (x: Tensor, start_dim: Int => first, end_dim: Int => old.end - 1)
            x.flatten(start_dim, end_dim)),
        (1, 2..) => {
            infer_one(&mut shape[new.clone()], |size| size.int().is_none());
            call!(op, (x: Tensor, dim: Int => first, sizes: Shape => shape[new].to_vec())
                x.unflatten(dim, sizes))
        }
        _ => {
            infer_one(&mut shape, |size| matches!(size.head, Head::Arithmetic(_)));
            call!(op, (x: Tensor, shape: Shape => shape) x.reshape(shape))
        }
    })
}

pub fn copies(op: &Op) -> Rule<Option<Expr>> {
    let joined = || {
        // PyTorch ignores an empty vector here, whatever the rank of the others.
        let is_empty = |item: &Expr| {
            let sizes =
                item.variable().zip(op.graph).map(|(at, (graph, _))| &graph.variables[at].sizes);
            op.result().is_ok_and(|x| x.sizes.len() > 1)
                && sizes.is_some_and(|x| x == &[Size::Fixed(0)])
        };
        Ok::<_, String>(Vec::from_iter(op.list("x")?.into_iter().filter(|item| !is_empty(item))))
    };
    Ok(Some(match op.name {
        "clone" | "lift_fresh_copy" | "lift_fresh" | "requires_grad" => op.arg("x")?,
        "detach" | "detach_copy" => {
            let x = op.arg("x")?;
            let is_constant = !op.result()?.dtype.is_floating_point() || op.as_scalar(&x).is_some();
            if is_constant { x } else { call!(op, (x: Tensor) x.detach()) }
        }
        "to" | "_to_copy" | "type_as" => {
            op.cast(op.arg("x")?, op.meta("x")?.dtype, op.result()?.dtype)?
        }
        "copy" => {
            let (source, target) = (op.meta("src")?, op.meta("x")?);
            let value = op.cast(op.arg("src")?, source.dtype, target.dtype)?;
            match source.sizes == target.sizes {
                true => value,
                false => call!(op, (value: Tensor => value, x: Tensor) value.expand_as(x)),
            }
        }
        "fill" => match op.as_scalar(&op.arg("value")?) {
            None if op.meta("value").is_ok() => {
                let value =
                    op.cast(op.arg("value")?, op.meta("value")?.dtype, op.result()?.dtype)?;
                call!(op, (value: Tensor => value, x: Tensor) value.expand_as(x))
            }
            value => creation::full_like(op, value.map_or_else(|| op.arg("value"), Ok)?)?,
        },
        "cat" | "concat" | "concatenate" => match joined()? {
            tensors if tensors.len() == 1 && op.list("x")?.len() == 1 => tensors[0].clone(),
            tensors => {
                call!(op, (tensors: Tensors => tensors, dim: Int = 0) Tensor::cat(&tensors, dim))
            }
        },
        "stack" => call!(op, (tensors: Tensors, dim: Int = 0) Tensor::stack(&tensors, dim)),
        "repeat" => call!(op, (x: Tensor, repeats: Shape) x.repeat(repeats)),
        "tile" => call!(op, (x: Tensor, dims: Shape) x.tile(dims)),
        "repeat_interleave" if op.overload == "self_int" => {
            let x = if op.has("dim") { op.arg("x")? } else { call!(op, (x: Tensor) x.reshape(-1)) };
            call!(op, (x: Tensor => x, repeats: Int, dim: Int = 0)
                x.repeat_interleave(repeats, dim))
        }
        "repeat_interleave" if op.overload == "self_Tensor" && op.has("dim") => {
            call!(op, (x: Tensor, repeats: Tensor, dim: Int)
                x.repeat_interleave_by(repeats, dim).expect("the counts can be computed"))
        }
        "flip" => call!(op, (x: Tensor, dims: Shape) x.flip(dims)),
        "roll" => {
            call!(op, (x: Tensor, shifts: Shape, dims: Shape = Vec::new()) x.roll(shifts, dims))
        }
        "tril" => call!(op, (x: Tensor, diagonal: Int = 0) x.tril(diagonal)),
        "triu" => call!(op, (x: Tensor, diagonal: Int = 0) x.triu(diagonal)),
        "diag" => call!(op, (x: Tensor, diagonal: Int = 0) x.diag(diagonal)),
        "meshgrid" => {
            let grid = |at: usize| {
                Ok(call!(op, (tensors: Tensors, indexing: Text = Head::Text("ij".into()),
                        at: Count => at)
                    Tensor::meshgrid(&tensors, indexing).remove(at)))
            };
            (0..op.results.len().min(16)).map(grid).collect::<Rule<Vec<_>>>()?.into()
        }
        _ => return ELSEWHERE,
    }))
}
