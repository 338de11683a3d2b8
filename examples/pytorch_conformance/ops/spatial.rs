//! Ops on signals, images, volumes and sequences.

use ggml_torch::{
    ConvOptions, GridPadding, GridSampleOptions, InterpolateOptions, InterpolationMode,
    PoolOptions, RnnOptions, Tensor,
};

use super::{Outputs, one, pair};
use crate::call::{Arg, Call, NAMED, Stop};

pub fn run(call: &Call) -> Outputs {
    let x = || call.tensor(0, "input");
    let op = call.op.strip_prefix("nn.functional.");
    let name = op.unwrap_or(&call.op);
    let (name, variant) = name.split_once('.').unwrap_or((name, ""));
    one(match name {
        "interpolate" => x()?.interpolate(&interpolation(call)?),
        "grid_sample" => x()?.grid_sample(&call.tensor(1, "grid")?, &sampling(call)?),
        "affine_grid" => {
            x()?.affine_grid(call.ints(1, "size")?, call.get_or(2, "align_corners", false)?)
        }
        "pixel_shuffle" => x()?.pixel_shuffle(call.count(1, "upscale_factor", 1)?),
        "pixel_unshuffle" => x()?.pixel_unshuffle(call.count(1, "downscale_factor", 1)?),
        "pad" if matches!(variant, "replicate" | "replicate_negative" | "circular") => {
            match call.get::<String>(2, "mode")?.as_str() {
                "circular" => x()?.pad_circular(call.ints(1, "pad")?),
                _ => x()?.pad_replicate(call.ints(1, "pad")?),
            }
        }
        "unfold" if op.is_none() => {
            x()?.unfold(call.int(1, "dimension")?, call.int(2, "size")?, call.int(3, "step")?)
        }
        "unfold" => x()?.im2col(call.ints(1, "kernel_size")?, &sliding(call, 2)?),
        "fold" => {
            let (size, kernel) = (call.ints(1, "output_size")?, call.ints(2, "kernel_size")?);
            x()?.fold(size, kernel, &sliding(call, 3)?)
        }
        "instance_norm" => instance_norm(call, &x()?)?,
        "prelu" => x()?.prelu(&call.tensor(1, "weight")?),
        "_weight_norm" => x()?.weight_norm(&call.tensor(1, "g")?, call.get_or(2, "dim", 0i64)?),
        "lstm" | "gru" => {
            let outputs = recurrent(call, name, &x()?)?;
            if variant != "joined" {
                return Ok(Some(outputs));
            }
            Tensor::cat(&Vec::from_iter(outputs.iter().map(|part| part.flatten(0, -1))), 0)
        }
        _ if op.is_some() => return pooling(call, name),
        _ => return Ok(None),
    })
}

fn mode(call: &Call, position: usize, default: &str) -> Result<InterpolationMode, Stop> {
    Ok(match call.get_or(position, "mode", default.to_owned())?.as_str() {
        "nearest" => InterpolationMode::Nearest,
        "nearest-exact" => InterpolationMode::NearestExact,
        "linear" => InterpolationMode::Linear,
        "bilinear" => InterpolationMode::Bilinear,
        "bicubic" => InterpolationMode::Bicubic,
        "trilinear" => InterpolationMode::Trilinear,
        "area" => InterpolationMode::Area,
        other => return Err(Stop::Unknown(format!("mode={other:?}"))),
    })
}

fn interpolation(call: &Call) -> Result<InterpolateOptions, Stop> {
    let factors = call.optional::<Vec<f64>>(2, "scale_factor")?;
    let options = match call.optional::<Vec<i64>>(1, "size")? {
        Some(size) => InterpolateOptions::size(size),
        None => InterpolateOptions::scale_factors(&factors.unwrap_or_default()),
    };
    Ok((options.mode(mode(call, 3, "nearest")?))
        .align_corners(call.get_or(4, "align_corners", false)?)
        .recompute_scale_factor(call.get_or(5, "recompute_scale_factor", false)?)
        .antialias(call.get_or(6, "antialias", false)?))
}

fn sampling(call: &Call) -> Result<GridSampleOptions, Stop> {
    let padding = match call.optional::<String>(3, "padding_mode")?.as_deref() {
        None | Some("zeros") => GridPadding::Zeros,
        Some("border") => GridPadding::Border,
        Some("reflection") => GridPadding::Reflection,
        Some(other) => return Err(Stop::Unknown(format!("padding_mode={other:?}"))),
    };
    let options = GridSampleOptions::new().mode(mode(call, 2, "bilinear")?).padding_mode(padding);
    Ok(options.align_corners(call.get_or(4, "align_corners", false)?))
}

/// The arguments of `unfold` and `fold`, from the position of the `first`.
fn sliding(call: &Call, first: usize) -> Result<ConvOptions, Stop> {
    Ok((ConvOptions::new().dilation(call.get_or(first, "dilation", vec![1i64])?))
        .padding(call.get_or(first + 1, "padding", vec![0i64])?)
        .stride(call.get_or(first + 2, "stride", vec![1i64])?))
}

fn instance_norm(call: &Call, x: &Tensor) -> Result<Tensor, Stop> {
    let optional = |name| call.optional::<Tensor>(NAMED, name);
    let (weight, bias) = (optional("weight")?, optional("bias")?);
    let (weight, bias, eps) = (weight.as_ref(), bias.as_ref(), call.get_or(NAMED, "eps", 1e-5)?);
    // It only moves the running statistics, which are not results.
    call.optional::<f64>(NAMED, "momentum")?;
    let running = optional("running_mean")?.zip(optional("running_var")?);
    Ok(match (call.get_or(NAMED, "use_input_stats", true)?, running) {
        (false, Some((mean, var))) => x.batch_norm(&mean, &var, weight, bias, eps as f32),
        _ => x.instance_norm(weight, bias, eps as f32),
    })
}

fn recurrent(call: &Call, name: &str, x: &Tensor) -> Result<Vec<Tensor>, Stop> {
    let (state, weights): (Vec<Tensor>, Vec<Tensor>) = (call.get(1, "hx")?, call.get(2, "params")?);
    // The number of weights tells.
    call.get::<bool>(3, "has_biases")?;
    let (dropout, is_training) = (call.get::<f64>(5, "dropout")?, call.get(6, "train")?);
    let options = (RnnOptions::new().num_layers(call.count(4, "num_layers", 1)?))
        .dropout(if is_training { dropout as f32 } else { 0.0 })
        .bidirectional(call.get(7, "bidirectional")?)
        .batch_first(call.get(8, "batch_first")?);
    if name == "gru" {
        return Ok(<[_; 2]>::from(x.gru(state.first(), &weights, &options)).into());
    }
    let (output, (h, c)) = x.lstm(state.first().zip(state.last()), &weights, &options);
    Ok(vec![output, h, c])
}

fn pooling(call: &Call, name: &str) -> Outputs {
    let x = call.tensor(0, "input")?;
    let maxima = || -> Result<PoolOptions, Stop> {
        let options = windows(call)?.dilation(call.get_or(4, "dilation", vec![1i64])?);
        Ok(options.ceil_mode(call.get_or(5, "ceil_mode", false)?))
    };
    let averages = || -> Result<PoolOptions, Stop> {
        let options = (windows(call)?.ceil_mode(call.get_or(4, "ceil_mode", false)?))
            .count_include_pad(call.get_or(5, "count_include_pad", true)?);
        Ok(match call.optional(6, "divisor_override")? {
            Some(divisor) => options.divisor_override(divisor),
            None => options,
        })
    };
    let output_size = |dims: usize| -> Result<Vec<i64>, Stop> {
        let sizes: Vec<Arg> = call.get(1, "output_size")?;
        // `None` keeps a size.
        let size = |(at, size): (usize, &Arg)| match *size {
            Arg::Int(size) => size,
            _ => x.size(at as i64 - dims as i64) as i64,
        };
        Ok(sizes.iter().enumerate().map(size).collect())
    };
    let position = if name.starts_with("adaptive") { 2 } else { 6 };
    if name.contains("max_pool") && call.get_or(position, "return_indices", false)? {
        return pair(match name {
            "max_pool1d" => x.max_pool1d_with_indices(&maxima()?),
            "max_pool2d" => x.max_pool2d_with_indices(&maxima()?),
            "max_pool3d" => x.max_pool3d_with_indices(&maxima()?),
            "adaptive_max_pool1d" => x.adaptive_max_pool1d_with_indices(output_size(1)?),
            "adaptive_max_pool2d" => x.adaptive_max_pool2d_with_indices(output_size(2)?),
            _ => return Ok(None),
        });
    }
    one(match name {
        "max_pool1d" => x.max_pool1d(&maxima()?),
        "max_pool2d" => x.max_pool2d(&maxima()?),
        "max_pool3d" => x.max_pool3d(&maxima()?),
        "avg_pool1d" => x.avg_pool1d(&averages()?),
        "avg_pool2d" => x.avg_pool2d(&averages()?),
        "avg_pool3d" => x.avg_pool3d(&averages()?),
        "adaptive_avg_pool1d" => x.adaptive_avg_pool1d(output_size(1)?),
        "adaptive_avg_pool2d" => x.adaptive_avg_pool2d(output_size(2)?),
        "adaptive_avg_pool3d" => x.adaptive_avg_pool3d(output_size(3)?),
        "adaptive_max_pool1d" => x.adaptive_max_pool1d(output_size(1)?),
        "adaptive_max_pool2d" => x.adaptive_max_pool2d(output_size(2)?),
        _ => return Ok(None),
    })
}

fn windows(call: &Call) -> Result<PoolOptions, Stop> {
    let options = PoolOptions::new(call.ints(1, "kernel_size")?);
    let options = options.padding(call.get_or(3, "padding", vec![0i64])?);
    let stride = call.get_or(2, "stride", Vec::<i64>::new())?;
    Ok(if stride.is_empty() { options } else { options.stride(stride) })
}
