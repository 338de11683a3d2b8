//! `torch.nn.functional`.

use ggml_torch::{AttentionOptions, ConvOptions, CrossEntropyOptions, Reduction, Tensor};

use super::{Outputs, one};
use crate::call::{Arg, Call, NAMED, Stop};

pub fn run(call: &Call) -> Outputs {
    let Some(op) = call.op.strip_prefix("nn.functional.") else {
        return Ok(None);
    };
    let x = call.tensor(0, "input")?;
    let optional = |position, name| call.optional::<Tensor>(position, name);
    let eps = |position, default: f64| call.get_or(position, "eps", default).map(|eps| eps as f32);
    one(match op {
        "relu" => x.relu(),
        "silu" => x.silu(),
        "mish" => x.mish(),
        "hardswish" => x.hardswish(),
        "hardsigmoid" => x.hardsigmoid(),
        "relu6" => x.relu6(),
        "logsigmoid" => x.logsigmoid(),
        "quick_gelu" => x.quick_gelu(),
        "hardtanh" => x.hardtanh(call.get_or(1, "min_val", -1.0)?, call.get_or(2, "max_val", 1.0)?),
        "leaky_relu" => x.leaky_relu(call.get_or(1, "negative_slope", 0.01)?),
        "elu" => x.elu(call.get_or(1, "alpha", 1.0)?),
        "glu" => x.glu(call.get_or(1, "dim", -1i64)?),
        "gelu" => match call.optional::<String>(NAMED, "approximate")?.as_deref() {
            None | Some("none") => x.gelu(),
            Some("tanh") => x.gelu_tanh(),
            Some(form) => return Err(Stop::Unknown(format!("approximate={form:?}"))),
        },
        "softplus" => {
            x.softplus_with(call.get_or(1, "beta", 1.0)?, call.get_or(2, "threshold", 20.0)?)
        }
        "linear" => x.linear(&call.tensor(1, "weight")?, optional(2, "bias")?.as_ref()),
        "embedding" => embedding(call, &x)?,
        "one_hot" => match call.get_or(1, "num_classes", -1i64)? {
            -1 => x.one_hot(x.amax(..).item::<u32>()? as usize + 1),
            _ => x.one_hot(call.count(1, "num_classes", 0)?),
        },
        "normalize" => x.normalize_with(
            call.get_or(1, "p", 2.0)?,
            call.get_or(2, "dim", 1i64)?,
            eps(3, 1e-12)?,
        ),
        "cosine_similarity" => {
            let (other, dim) = (call.tensor(1, "x2")?, call.get_or(2, "dim", 1i64)?);
            x.cosine_similarity_with(&other, dim, eps(3, 1e-8)?)
        }
        "layer_norm" => {
            let (weight, bias) = (optional(2, "weight")?, optional(3, "bias")?);
            x.layer_norm(
                call.ints(1, "normalized_shape")?,
                weight.as_ref(),
                bias.as_ref(),
                eps(4, 1e-5)?,
            )
        }
        "rms_norm" => {
            let (shape, weight) = (call.ints(1, "normalized_shape")?, optional(2, "weight")?);
            x.rms_norm(shape, weight.as_ref(), eps(3, f32::EPSILON.into())?)
        }
        "group_norm" => {
            let (weight, bias) = (optional(2, "weight")?, optional(3, "bias")?);
            x.group_norm(
                call.count(1, "num_groups", 1)?,
                weight.as_ref(),
                bias.as_ref(),
                eps(4, 1e-5)?,
            )
        }
        "scaled_dot_product_attention" => attention(call, &x)?,
        "cross_entropy" => cross_entropy(call, &x)?,
        "mse_loss" => x.mse_loss_with(&call.tensor(1, "target")?, reduction(call)?),
        _ if op.starts_with("conv") => convolution(call, op, &x)?,
        "pad.constant" | "pad.reflect" => {
            let (amounts, value) = (call.ints(1, "pad")?, call.optional(3, "value")?);
            match (call.optional::<String>(2, "mode")?.as_deref(), value) {
                (Some("reflect"), _) => x.pad_reflect(amounts),
                (None | Some("constant"), value) => x.pad(amounts, value.unwrap_or(0.0)),
                (Some(mode), _) => return Err(Stop::Unknown(format!("mode={mode:?}"))),
            }
        }
        _ => return Ok(None),
    })
}

/// PyTorch's samples have the table first.
fn embedding(call: &Call, table: &Tensor) -> Result<Tensor, Stop> {
    // Without `max_norm` it changes nothing.
    call.optional::<f64>(NAMED, "norm_type")?;
    let indices = call.tensor(1, "indices")?;
    Ok(match call.optional::<i64>(NAMED, "padding_idx")? {
        Some(row) => indices.embedding_with(table, row),
        None => indices.embedding(table),
    })
}

fn attention(call: &Call, query: &Tensor) -> Result<Tensor, Stop> {
    if call.get_or(4, "dropout_p", 0.0)? != 0.0 {
        return Err(Stop::Unsupported("dropout_p is unsupported"));
    }
    // Ours always takes grouped heads.
    call.optional::<bool>(NAMED, "enable_gqa")?;
    let mut options = AttentionOptions::new().causal(call.get_or(5, "is_causal", false)?);
    if let Some(mask) = call.optional(3, "attn_mask")? {
        options = options.mask(&mask);
    }
    if let Some(scale) = call.optional::<f64>(NAMED, "scale")? {
        options = options.scale(scale as f32);
    }
    Ok(query.scaled_dot_product_attention(&call.get(1, "key")?, &call.get(2, "value")?, &options))
}

fn cross_entropy(call: &Call, logits: &Tensor) -> Result<Tensor, Stop> {
    let mut options = (CrossEntropyOptions::new().reduction(reduction(call)?))
        .ignore_index(call.get_or(NAMED, "ignore_index", -100i64)?)
        .label_smoothing(call.get_or(NAMED, "label_smoothing", 0.0)? as f32);
    if let Some(weight) = call.optional(2, "weight")? {
        options = options.weight(&weight);
    }
    Ok(logits.cross_entropy_with(&call.get(1, "target")?, &options))
}

pub fn reduction(call: &Call) -> Result<Reduction, Stop> {
    match call.optional::<String>(NAMED, "reduction")?.as_deref() {
        None | Some("mean") => Ok(Reduction::Mean),
        Some("sum") => Ok(Reduction::Sum),
        Some("none") => Ok(Reduction::None),
        Some(other) => Err(Stop::Unknown(format!("reduction={other:?}"))),
    }
}

fn convolution(call: &Call, op: &str, x: &Tensor) -> Result<Tensor, Stop> {
    let (weight, bias) = (call.tensor(1, "weight")?, call.optional::<Tensor>(2, "bias")?);
    let is_transposed = op.starts_with("conv_transpose");
    let options = (ConvOptions::new().stride(call.get_or(3, "stride", vec![1i64])?))
        .dilation(call.get_or(if is_transposed { 7 } else { 5 }, "dilation", vec![1i64])?)
        .groups(call.count(6, "groups", 1)?);
    let options = match call.optional(4, "padding")? {
        None => options,
        Some(Arg::Text(text)) if text == "valid" => options,
        Some(Arg::Text(text)) if text == "same" => options.same_padding(),
        Some(_) => options.padding(call.ints(4, "padding")?),
    };
    let convolve = match op {
        "conv1d" => Tensor::conv1d,
        "conv2d" => Tensor::conv2d,
        "conv3d" => Tensor::conv3d,
        "conv_transpose1d" => Tensor::conv_transpose1d,
        "conv_transpose2d" => Tensor::conv_transpose2d,
        "conv_transpose3d" => Tensor::conv_transpose3d,
        _ => return Err(Stop::Unknown("the op is unknown".into())),
    };
    let extra = if is_transposed { call.optional(5, "output_padding")? } else { None };
    Ok(convolve(x, &weight, bias.as_ref(), &options.output_padding(extra.unwrap_or(vec![0i64]))))
}
