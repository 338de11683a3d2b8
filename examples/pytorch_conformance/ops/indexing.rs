//! Reading and writing by indices and masks.

use ggml_torch::{Context, Indexer, Tensor};

use super::{Outputs, one, scaled};
use crate::call::{Arg, Call, FromArg, NAMED, Stop};

pub fn run(call: &Call) -> Outputs {
    let (x, dim) = (|| call.tensor(0, "input"), || call.int(1, "dim"));
    let (index, source) = (|| call.tensor(2, "index"), || call.tensor(3, "source"));
    one(match call.op.as_str() {
        "__getitem__" => x()?.index(call.get::<Vec<Indexer>>(1, "indices")?),
        "__setitem__" => {
            let indexers: Vec<Indexer> = call.get(1, "indices")?;
            operand!(call.get(2, "value")?, |value| x()?.index_put(indexers, value))
        }
        "index_select" => x()?.index_select(dim()?, &index()?),
        "gather" => x()?.gather(dim()?, &index()?),
        "scatter" => match call.optional::<String>(NAMED, "reduce")?.as_deref() {
            None => operand!(call.get(3, "src")?, |source| x()?.scatter(dim()?, &index()?, source)),
            Some("add") => {
                let source = match call.get(3, "src")? {
                    Arg::Tensor(source) => source,
                    _ => source()?.expand_as(&index()?),
                };
                x()?.scatter_add(dim()?, &index()?, &source)
            }
            Some(_) => return Err(Stop::Unsupported("reduce=\"multiply\" is unsupported")),
        },
        "scatter_add" => x()?.scatter_add(dim()?, &index()?, &source()?),
        "index_add" => x()?.index_add(dim()?, &index()?, &scaled(call, source()?, "alpha")?),
        "index_copy" => x()?.index_copy(dim()?, &index()?, &source()?),
        "masked_select" => x()?.masked_select(&call.tensor(1, "mask")?)?,
        "nonzero" if call.get_or(NAMED, "as_tuple", false)? => {
            let x = if x()?.dim() == 0 { x()?.unsqueeze(0) } else { x()? };
            return Ok(Some(x.nonzero()?.unbind(1)));
        }
        "nonzero" => x()?.nonzero()?,
        _ => return Ok(None),
    })
}

impl FromArg for Indexer {
    fn from_arg(arg: &Arg, ctx: &Context) -> Option<Self> {
        Some(match arg {
            Arg::None => Self::NEW_AXIS,
            Arg::Text(text) if text == "..." => Self::ELLIPSIS,
            &Arg::Int(at) => at.into(),
            &Arg::Slice([start, end, step]) => {
                Self::from(start.unwrap_or(0)..end.unwrap_or(i64::MAX)).step(step.unwrap_or(1))
            }
            _ => match Vec::<i64>::from_arg(arg, ctx).filter(|_| matches!(arg, Arg::List(_))) {
                Some(list) => list.into(),
                None => nested(arg, ctx)?.into(),
            },
        })
    }
}

/// A tensor, or lists within lists as one.
fn nested(arg: &Arg, ctx: &Context) -> Option<Tensor> {
    let Arg::List(items) = arg else {
        return Tensor::from_arg(arg, ctx);
    };
    let parts: Vec<Tensor> = items.iter().map(|item| nested(item, ctx)).collect::<Option<_>>()?;
    Some(Tensor::stack(&parts, 0))
}
