//! The table of ATen ops. Each entry gives calls of the public API, to be run or printed.

mod composed;
mod creation;
mod elementwise;
mod idioms;
mod indexing;
mod layers;
mod op;
mod products;
mod reductions;
mod shapes;
mod spatial;

pub use self::layers::as_layer;
pub use self::op::{Arg, Op};
pub use self::shapes::{index, is_view, write_through};
use super::expr::{Expr, Head};
use crate::{DType, Error, Tensor};

/// An expression, or why there is none. The reason follows the op's name, and may be empty.
pub type Rule<T = Expr> = Result<T, String>;

/// What a part of the table gives for the ops of the others.
const ELSEWHERE: Rule<Option<Expr>> = Ok(None);

/// The value of an op. A list has one for each result; anything else gives them all.
pub fn translate(op: &Op) -> Rule {
    let parts = [
        idioms::rule,
        elementwise::unary,
        elementwise::binary,
        shapes::views,
        shapes::copies,
        indexing::rule,
        reductions::rule,
        products::rule,
        products::normalization,
        spatial::rule,
        creation::rule,
        composed::rule,
    ];
    parts.iter().find_map(|part| part(op).transpose()).unwrap_or(Err(String::new()))
}

/// The value of an op that gives a plain number.
pub fn number(op: &Op) -> Rule {
    let size = |dim| Ok::<_, String>(Expr::new(Head::Size(dim), vec![op.arg("x")?]));
    Ok(match (op.name, op.meta("x")?.dtype) {
        ("sym_size", _) => size(op.dim("dim", 0)?)?,
        ("sym_numel", _) => op::product((0..op.rank()?).map(size).collect::<Rule<_>>()?),
        ("item" | "_local_scalar_dense", DType::Bool) => {
            call!(op, (x: Tensor) x.item::<bool>().expect("it can be computed"))
        }
        ("item" | "_local_scalar_dense", DType::I32 | DType::I64) => {
            call!(op, (x: Tensor) x.item::<i64>().expect("it can be computed"))
        }
        ("item" | "_local_scalar_dense", _) => {
            call!(op, (x: Tensor) x.item::<f64>().expect("it can be computed"))
        }
        _ => return Err(String::new()),
    })
}

/// The op that an in-place one stands for, and whether `name` was in-place.
pub fn without_mutation(name: &str) -> (&str, bool) {
    match name {
        "__iand__" => ("__and__", true),
        "__ior__" => ("__or__", true),
        "__ixor__" => ("__xor__", true),
        _ if name.ends_with("__") => (name, false),
        _ => name.strip_suffix('_').map_or((name, false), |name| (name, true)),
    }
}

/// A constant of rank 0, written out.
pub fn constant(tensor: &Tensor) -> crate::Result<Expr> {
    let value = match tensor.dtype() {
        DType::Bool => tensor.item::<bool>()?.into(),
        DType::I32 | DType::I64 => tensor.item::<i64>()?.into(),
        _ => tensor.item::<f64>()?.into(),
    };
    creation::full(&Op::default(), Vec::new().into(), value, tensor.dtype()).map_err(Error::Shape)
}

/// A tensor of its own for a value that the model returns.
pub fn as_output(value: Expr, is_tensor: bool) -> Rule {
    let op = Op::default();
    Ok(match is_tensor {
        true => call!(op, (x: Tensor => value) x.clone()),
        false => call!(op, (ctx: Context, value: Scalar => value) ctx.full((), value)),
    })
}
