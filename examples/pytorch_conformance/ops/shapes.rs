//! Views, joins and rearrangements.

use ggml_torch::Tensor;

use super::{Outputs, one};
use crate::call::{Arg, Call, NAMED};

pub fn run(call: &Call) -> Outputs {
    let x = || call.tensor(0, "input");
    let (shape, dim) = (|| call.ints(1, "shape"), |position| call.get_or(position, "dim", 0i64));
    let diagonal = || call.get_or(1, "diagonal", 0i64);
    one(match call.op.as_str() {
        "reshape" => x()?.reshape(shape()?),
        "view" => x()?.view(shape()?),
        "view_as" => x()?.view_as(&call.tensor(1, "other")?),
        "flatten" => {
            x()?.flatten(call.get_or(1, "start_dim", 0i64)?, call.get_or(2, "end_dim", -1i64)?)
        }
        "unflatten" => x()?.unflatten(dim(1)?, call.ints(2, "sizes")?),
        "squeeze" => match call.optional::<Vec<i64>>(1, "dim")? {
            Some(dims) => x()?.squeeze(dims),
            None => x()?.squeeze(..),
        },
        "unsqueeze" => x()?.unsqueeze(dim(1)?),
        "permute" => x()?.permute(call.ints(1, "dims")?),
        "transpose" => x()?.transpose(call.int(1, "dim0")?, call.int(2, "dim1")?),
        "t" => x()?.t(),
        "movedim" => x()?.movedim(call.ints(1, "source")?, call.ints(2, "destination")?),
        "expand" => x()?.expand(shape()?),
        "expand_as" => x()?.expand_as(&call.tensor(1, "other")?),
        "broadcast_to" => x()?.broadcast_to(shape()?),
        "contiguous" => x()?.contiguous(),
        "clone" => x()?.deep_clone(),
        "narrow" => x()?.narrow(dim(1)?, call.int(2, "start")?, call.int(3, "length")?),
        "select" => x()?.select(dim(1)?, call.int(2, "index")?),
        "chunk" => return Ok(Some(x()?.chunk(call.int(1, "chunks")?, dim(2)?))),
        "split" | "split_with_sizes" => {
            return Ok(Some(match call.get(1, "split_size")? {
                Arg::Int(size) => x()?.split(size, dim(2)?),
                _ => x()?.split_with_sizes(call.ints(1, "split_size")?, dim(2)?),
            }));
        }
        "unbind" => return Ok(Some(x()?.unbind(dim(1)?))),
        "cat" => Tensor::cat(&call.get::<Vec<Tensor>>(0, "tensors")?, dim(1)?),
        "stack" => Tensor::stack(&call.get::<Vec<Tensor>>(0, "tensors")?, dim(1)?),
        "repeat" => x()?.repeat(call.ints(1, "repeats")?),
        "repeat_interleave" => {
            // Only a hint, which spares PyTorch an evaluation.
            call.optional::<i64>(NAMED, "output_size")?;
            let x =
                if call.optional::<i64>(2, "dim")?.is_some() { x()? } else { x()?.flatten(0, -1) };
            match call.get(1, "repeats")? {
                Arg::Int(count) => x.repeat_interleave(count, dim(2)?),
                _ => x.repeat_interleave_by(&call.tensor(1, "repeats")?, dim(2)?)?,
            }
        }
        "flip" => x()?.flip(call.ints(1, "dims")?),
        "roll" => x()?.roll(call.ints(1, "shifts")?, call.get_or(2, "dims", Vec::<i64>::new())?),
        "tril" => x()?.tril(diagonal()?),
        "triu" => x()?.triu(diagonal()?),
        "diag" => x()?.diag(diagonal()?),
        _ => return Ok(None),
    })
}
