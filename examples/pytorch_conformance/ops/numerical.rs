//! Grids, searches, distances, equations and Fourier transforms.

use ggml_torch::{PaddingMode, ScatterReduction, StftOptions, Tensor, TriangularOptions};

use super::{Outputs, one};
use crate::call::{Call, NAMED, Stop};

pub fn run(call: &Call) -> Outputs {
    let (ctx, x, other) = (&call.context, || call.tensor(0, "input"), || call.tensor(1, "other"));
    let (len, periodic) =
        (|| call.count(0, "window_length", 0), || call.get_or(1, "periodic", true));
    one(match call.op.as_str() {
        "hann_window" => ctx.hann_window(len()?, periodic()?),
        "hamming_window" => ctx.hamming_window(len()?, periodic()?),
        "blackman_window" => ctx.blackman_window(len()?, periodic()?),
        "bartlett_window" => ctx.bartlett_window(len()?, periodic()?),
        "linspace" => {
            let (start, end): (f64, f64) = (call.get(0, "start")?, call.get(1, "end")?);
            ctx.linspace(start, end, call.count(2, "steps", -1)?)
        }
        "meshgrid.variadic_tensors" => {
            let vectors = (0..).map_while(|at| call.optional::<Tensor>(at, "").transpose());
            let indexing = call.get_or(NAMED, "indexing", "ij".to_owned())?;
            return Ok(Some(Tensor::meshgrid(&vectors.collect::<Result<Vec<_>, _>>()?, &indexing)));
        }
        "diff" => {
            let (n, dim) = (call.get_or(1, "n", 1i64)?, call.get_or(2, "dim", -1i64)?);
            let parts = [call.optional(3, "prepend")?, Some(x()?), call.optional(4, "append")?];
            // Of order 0, PyTorch joins nothing.
            let parts = if n == 0 { vec![x()?] } else { parts.into_iter().flatten().collect() };
            Tensor::cat(&parts, dim).diff(n, dim)
        }
        "cumprod" => x()?.cumprod(call.int(1, "dim")?),
        "diagonal" => x()?.diagonal(
            call.get_or(1, "offset", 0i64)?,
            call.get_or(2, "dim1", 0i64)?,
            call.get_or(3, "dim2", 1i64)?,
        ),
        "tile" => x()?.tile(call.ints(1, "dims")?),
        "isin" => x()?.isin(&other()?),
        "bucketize" => x()?.bucketize(&other()?, is_right(call)?),
        "searchsorted" => match call.optional::<Tensor>(NAMED, "sorter")? {
            Some(order) => x()?.gather(-1, &order).searchsorted(&other()?, is_right(call)?),
            None => x()?.searchsorted(&other()?, is_right(call)?),
        },
        "cdist" => {
            // It chooses a method, and not a result.
            call.optional::<String>(3, "compute_mode")?;
            x()?.cdist(&other()?, call.get_or(2, "p", 2.0)?)
        }
        "masked_scatter" => x()?.masked_scatter(&other()?, &call.tensor(2, "source")?),
        op if op.starts_with("scatter_reduce.") => scatter_reduce(call)?,
        "linalg.solve_triangular" => {
            let is_upper = call.get(NAMED, "upper")?;
            let options =
                if is_upper { TriangularOptions::upper() } else { TriangularOptions::lower() };
            let options = (options.left(call.get_or(NAMED, "left", true)?))
                .unitriangular(call.get_or(NAMED, "unitriangular", false)?);
            x()?.solve_triangular(&other()?, &options)
        }
        "fft.rfft" => {
            let dim = call.get_or(2, "dim", -1i64)?;
            let n = call.get_or(1, "n", x()?.size(dim) as i64)?;
            x()?.rfft_with(n, dim) / norm(call, n)?
        }
        "fft.irfft" => {
            let dim = call.get_or(2, "dim", -1i64)?;
            let n = call.get_or(1, "n", 2 * x()?.select(-1, 0).size(dim) as i64 - 2)?;
            x()?.irfft(n, dim) * norm(call, n)?
        }
        "stft" => x()?.stft(&framing(call)?.onesided(call.get_or(NAMED, "onesided", true)?)),
        "istft" => {
            let is_half = x()?.size(-3) as i64 != call.int(1, "n_fft")?;
            let options = framing(call)?.onesided(call.get_or(NAMED, "onesided", is_half)?);
            x()?.istft(&options, call.optional::<i64>(NAMED, "length")?.map(|len| len as usize))
        }
        _ => return Ok(None),
    })
}

fn is_right(call: &Call) -> Result<bool, Stop> {
    let side = call.get_or(NAMED, "side", String::new())?;
    Ok(call.get_or(NAMED, "right", false)? || side == "right")
}

fn scatter_reduce(call: &Call) -> Result<Tensor, Stop> {
    let reduction = match call.get::<String>(4, "reduce")?.as_str() {
        "sum" => ScatterReduction::Sum,
        "prod" => ScatterReduction::Prod,
        "mean" => ScatterReduction::Mean,
        "amax" => ScatterReduction::Amax,
        "amin" => ScatterReduction::Amin,
        other => return Err(Stop::Unknown(format!("reduce={other:?}"))),
    };
    let (dim, index, source) = (call.int(1, "dim")?, call.get(2, "index")?, call.get(3, "src")?);
    let include_self = call.get_or(NAMED, "include_self", true)?;
    Ok(call.tensor(0, "input")?.scatter_reduce(dim, &index, &source, reduction, include_self))
}

/// What `norm` divides a forward transform of length `n` by.
fn norm(call: &Call, n: i64) -> Result<f64, Stop> {
    match call.optional::<String>(3, "norm")?.as_deref() {
        None | Some("backward") => Ok(1.0),
        Some("ortho") => Ok((n as f64).sqrt()),
        Some("forward") => Ok(n as f64),
        Some(other) => Err(Stop::Unknown(format!("norm={other:?}"))),
    }
}

fn framing(call: &Call) -> Result<StftOptions, Stop> {
    // Either way, the result is recorded in pairs.
    call.optional::<bool>(NAMED, "return_complex")?;
    let n_fft = call.int(1, "n_fft")?;
    let pad_mode = match call.optional::<String>(NAMED, "pad_mode")?.as_deref() {
        None | Some("reflect") => PaddingMode::Reflect,
        Some("constant") => PaddingMode::Zeros,
        Some("replicate") => PaddingMode::Replicate,
        Some("circular") => PaddingMode::Circular,
        Some(other) => return Err(Stop::Unknown(format!("pad_mode={other:?}"))),
    };
    let options = StftOptions::new(n_fft)
        .pad_mode(pad_mode)
        .hop_length(call.get_or(2, "hop_length", n_fft / 4)?)
        .center(call.get_or(NAMED, "center", true)?)
        .normalized(call.get_or(NAMED, "normalized", false)?);
    Ok(match (call.optional(NAMED, "window")?, call.optional::<i64>(NAMED, "win_length")?) {
        (Some(window), _) => options.window(&window),
        (None, Some(len)) => options.window(&call.context.ones(len)),
        (None, None) => options,
    })
}
