//! From each PyTorch call to its spelling in ggml-torch. `docs/from-pytorch.md` has the table.

/// Evaluates `$body` with `$name` as the Rust number or the tensor that `$arg` holds.
macro_rules! operand {
    ($arg:expr, |$name:ident| $body:expr) => {
        match $arg {
            Arg::Bool($name) => $body,
            Arg::Int($name) => $body,
            Arg::Float($name) => $body,
            Arg::Tensor(ref $name) => $body,
            other => return Err(Stop::Unknown(format!("{other} is not an operand"))),
        }
    };
}

mod elementwise;
mod functional;
mod indexing;
mod losses;
mod numerical;
mod reductions;
mod shapes;
mod spatial;

use ggml_torch::Tensor;

use crate::call::{Call, NAMED, Stop};

/// The outputs of an op, or `None` if it is of another family.
type Outputs = Result<Option<Vec<Tensor>>, Stop>;

/// The output tensors of `call`, which are not evaluated yet.
pub fn run(call: &Call) -> Result<Vec<Tensor>, Stop> {
    let families = [
        elementwise::run,
        reductions::run,
        shapes::run,
        indexing::run,
        losses::run,
        numerical::run,
        functional::run,
        spatial::run,
    ];
    for family in [products as fn(&Call) -> Outputs].into_iter().chain(families) {
        if let Some(outputs) = family(call)? {
            return call.check_all_read().map(|()| outputs);
        }
    }
    Err(Stop::Unknown("the op is unknown".into()))
}

fn one(output: Tensor) -> Outputs {
    Ok(Some(vec![output]))
}

fn pair((values, indices): (Tensor, Tensor)) -> Outputs {
    Ok(Some(vec![values, indices]))
}

/// `x` times the named factor of the call, if it has one.
fn scaled(call: &Call, x: Tensor, name: &str) -> Result<Tensor, Stop> {
    Ok(match call.optional::<Tensor>(NAMED, name)? {
        // PyTorch converts the factor to the dtype of the tensors.
        Some(factor) => factor.to(x.dtype()) * x,
        None => x,
    })
}

fn products(call: &Call) -> Outputs {
    let (a, b) = (|| call.tensor(0, "input"), || call.tensor(1, "other"));
    one(match call.op.as_str() {
        "matmul" => a()?.matmul(&b()?),
        "mm" => a()?.mm(&b()?),
        "bmm" => a()?.bmm(&b()?),
        "dot" => a()?.dot(&b()?),
        "outer" => a()?.outer(&b()?),
        "einsum" => {
            let operands: Vec<Tensor> = call.get(1, "operands")?;
            Tensor::einsum(&call.get::<String>(0, "equation")?, &operands)
        }
        op @ ("addmm" | "baddbmm") => {
            // With a `beta` of zero, PyTorch ignores even NaN.
            let is_ignored = call.optional(NAMED, "beta")? == Some(0.0);
            let base = if is_ignored { a()?.zeros_like() } else { scaled(call, a()?, "beta")? };
            let (left, right) = (scaled(call, b()?, "alpha")?, call.tensor(2, "mat2")?);
            if op == "addmm" { base.addmm(&left, &right) } else { base.baddbmm(&left, &right) }
        }
        _ => return Ok(None),
    })
}
