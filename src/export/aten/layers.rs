//! The standard layers that ops may have come from.

use super::elementwise::{is_plain_softplus, is_relu6};
use super::idioms::RmsNorm;
use super::op::{arithmetic, spatial};
use super::products::initial_state;
use super::spatial::{conv_padding, convolution_kind, pool, resize};
use super::{Op, Rule};
use crate::PaddingMode;
use crate::export::arithmetic::Operator;
use crate::export::expr::{Expr, Head};
use crate::export::graph::AsLayer;
use crate::nn::*;

/// How the op would read if its module were one of our layers.
pub fn as_layer(op: &Op) -> Option<AsLayer> {
    match op.name {
        "lstm" | "gru" => recurrent(op).ok(),
        "mul" => rms_norm(op).ok(),
        _ => plain(op).ok(),
    }
}

fn weight(value: &Expr) -> Rule<usize> {
    if let Head::Weight(weight) = value.head { Ok(weight) } else { Err(String::new()) }
}

fn plain(op: &Op) -> Rule<AsLayer> {
    let mut x = op.arg(if op.name == "embedding" { "indices" } else { "x" })?;
    let mut statements = 1;
    let constructor = match convolution_kind(op) {
        Some(kind) => {
            // PyTorch pads in an op of its own if the padding is not zeros.
            let padded = op.own_definition(&x).cloned();
            let constructor = convolution(op, kind, padded.as_ref())?;
            if let Some(mut padded) = padded {
                (x, statements) = (padded.args.swap_remove(0), 2);
            }
            constructor
        }
        None => with_weights(op).or_else(|_| activation(op)).or_else(|_| resampling(op))?,
    };
    // A layer's settings are the same for all inputs.
    if constructor.variables().next().is_some() || op.results.len() != 1 {
        return Err(String::new());
    }
    let mut weights = Vec::new();
    for name in ["weight", "bias", "running_mean", "running_var"] {
        if let Ok(value) = op.arg(name) {
            weights.push((name.to_owned(), weight(&value)?));
        }
    }
    Ok(AsLayer { constructor, call: forward(op, x)?, weights, statements })
}

fn rms_norm(op: &Op) -> Rule<AsLayer> {
    let RmsNorm { x, size, weight: scale, eps } = RmsNorm::of(op).ok_or("")?;
    let constructor = call!(op, (ctx: Context, size: Shape => size,
        eps: Float = f64::from(f32::EPSILON) => eps) RMSNorm::new(ctx, size).eps(eps));
    let weights = vec![("weight".into(), weight(&scale)?)];
    Ok(AsLayer { constructor, call: forward(op, x)?, weights, statements: 1 })
}

fn forward(op: &Op, x: Expr) -> Rule {
    Ok(call!(op, (layer: Layer => Head::Layer(0), x: Tensor => x) layer.forward(x)))
}

fn with_weights(op: &Op) -> Rule {
    let size = |dim| op.size("weight", dim);
    let is_affine = op.has("weight");
    macro_rules! norm {
        ($type:ident, $affine:literal) => {
            call!(op, (ctx: Context, channels: Count => op.size("x", 1)?, eps: Float = 1e-5,
                affine: Bool = $affine => is_affine)
                    $type::new(ctx, channels).eps(eps).affine(affine))
        };
    }
    let is_whole = is_affine == op.has("bias");
    let uses_statistics = op.has("running_mean") && !op.flag("training");
    Ok(match (op.name, op.rank()?) {
        ("linear", _) if op.meta("weight")?.sizes.len() == 2 => {
            call!(op, (ctx: Context, in_features: Count => size(1)?,
                out_features: Count => size(0)?,
                bias: Bool = true => op.has("bias"))
                    Linear::new(ctx, in_features, out_features).bias(bias))
        }
        ("embedding", _) => match op.int("padding_idx", -1)? {
            -1 => call!(op, (ctx: Context, rows: Count => size(0)?, width: Count => size(1)?)
                Embedding::new(ctx, rows, width)),
            _ => call!(op, (ctx: Context, rows: Count => size(0)?, width: Count => size(1)?,
                padding_idx: Count) Embedding::new(ctx, rows, width).padding_idx(padding_idx)),
        },
        ("layer_norm", _) if is_affine || is_whole => {
            call!(op, (ctx: Context, size: Shape => op.arg("normalized_shape")?, eps: Float = 1e-5,
                bias: Bool = true => is_whole, affine: Bool = true => is_affine)
                LayerNorm::new(ctx, size).eps(eps).bias(bias).affine(affine))
        }
        ("rms_norm", _) => call!(op, (ctx: Context, size: Shape => op.arg("normalized_shape")?,
            eps: Float = f64::from(f32::EPSILON), affine: Bool = true => is_affine)
            RMSNorm::new(ctx, size).eps(eps).affine(affine)),
        ("group_norm", _) if is_whole => {
            call!(op, (ctx: Context, num_groups: Count, channels: Count => op.size("x", 1)?,
                eps: Float = 1e-5, affine: Bool = true => is_affine)
                GroupNorm::new(ctx, num_groups, channels).eps(eps).affine(affine))
        }
        ("batch_norm", 2 | 3) if is_whole && uses_statistics => norm!(BatchNorm1d, true),
        ("batch_norm", 4) if is_whole && uses_statistics => norm!(BatchNorm2d, true),
        ("batch_norm", 5) if is_whole && uses_statistics => norm!(BatchNorm3d, true),
        ("instance_norm", 3) if is_whole && !op.has("running_mean") => norm!(InstanceNorm1d, false),
        ("instance_norm", 4) if is_whole && !op.has("running_mean") => norm!(InstanceNorm2d, false),
        ("prelu", _) => {
            call!(op, (ctx: Context, channels: Count => size(0)?) PReLU::new(ctx, channels))
        }
        _ => return Err(String::new()),
    })
}

fn activation(op: &Op) -> Rule {
    macro_rules! variant {
        ($name:ident) => { call!(op, () Activation::$name) };
    }
    let class = op.graph.map(|(graph, _)| graph.scopes[graph.scopes.current()].class_name());
    Ok(match op.name {
        "relu" => variant!(Relu),
        "gelu" if op.text("approximate", "none") == "tanh" => variant!(GeluTanh),
        "gelu" => variant!(Gelu),
        "silu" => variant!(Silu),
        "tanh" => variant!(Tanh),
        "sigmoid" => variant!(Sigmoid),
        "mish" => variant!(Mish),
        "hardswish" => variant!(Hardswish),
        "hardsigmoid" => variant!(Hardsigmoid),
        "log_sigmoid" => variant!(LogSigmoid),
        "relu6" | "hardtanh" if op.name == "relu6" || is_relu6(op) => variant!(Relu6),
        "softplus" if is_plain_softplus(op) => variant!(Softplus),
        "leaky_relu" => {
            call!(op, (negative_slope: Float = 0.01) Activation::LeakyRelu(negative_slope))
        }
        "elu" if op.is_default("scale", 1.0) => {
            call!(op, (alpha: Float = 1.0) Activation::Elu(alpha))
        }
        "dropout" if class == Some("Dropout") && !op.is_default("p", 0.0) => {
            call!(op, (p: Float) Dropout::new(p))
        }
        _ => return Err(String::new()),
    })
}

fn resampling(op: &Op) -> Rule {
    macro_rules! pooling {
        ($kind:ident $type:ident) => { pool!(op, $kind () kernel_size $type) };
    }
    macro_rules! adaptive {
        ($type:ident) => { call!(op, (size: Shape => op.spatial("output_size")) $type::new(size)) };
    }
    Ok(match op.name {
        "max_pool1d" => pooling!(max MaxPool1d),
        "max_pool2d" => pooling!(max MaxPool2d),
        "avg_pool1d" => pooling!(mean AvgPool1d),
        "avg_pool2d" => pooling!(mean AvgPool2d),
        "adaptive_avg_pool1d" => adaptive!(AdaptiveAvgPool1d),
        "adaptive_avg_pool2d" => adaptive!(AdaptiveAvgPool2d),
        "pixel_shuffle" => call!(op, (factor: Count => op.nth(1)?) PixelShuffle::new(factor)),
        "pixel_unshuffle" => call!(op, (factor: Count => op.nth(1)?) PixelUnshuffle::new(factor)),
        "flatten" => call!(op, (start_dim: Int = 1 => op.int("start_dim", 0)?, end_dim: Int = -1)
            Flatten::new().start_dim(start_dim).end_dim(end_dim)),
        name if name.contains("upsample_") => resize(op, true)?,
        _ => return Err(String::new()),
    })
}

/// `padded` made the input, in the same module.
fn convolution(op: &Op, (dims, is_transposed): (usize, bool), padded: Option<&Expr>) -> Rule {
    let kernel = (2..2 + dims).map(|dim| op.size("weight", dim)).collect::<Rule<Vec<_>>>()?;
    let grouped = arithmetic(Operator::Mul, op.size("weight", 1)?, op.arg_or("groups", 1));
    let mut channels = [grouped, op.size("weight", 0)?];
    channels.rotate_left(usize::from(is_transposed));
    macro_rules! layer {
        ($type:ident ($($params:tt)*) $($options:tt)*) => {
            call!(op, (ctx: Context, in_channels: Count => &channels[0],
                out_channels: Count => &channels[1], kernel_size: Shape => spatial(kernel),
                stride: Shape = 1 => op.spatial("stride"),
                    dilation: Shape = 1 => op.spatial("dilation"),
                groups: Count = 1, bias: Bool = true => op.has("bias"), $($params)*)
                $type::new(ctx, in_channels, out_channels, kernel_size).stride(stride)$($options)*
                    .dilation(dilation).groups(groups).bias(bias))
        };
        ($type:ident in $mode:ident $amounts:expr) => {
            layer!($type (padding: Shape => $amounts) .padding(padding)
                .padding_mode(PaddingMode::$mode))
        };
        (transposed $type:ident) => {
            layer!($type (padding: Shape = 0 => conv_padding(op),
                output_padding: Shape = 0 => op.spatial("output_padding"))
                .padding(padding).output_padding(output_padding))
        };
        ($type:ident) => {
            match padded.map(|padded| (padded.method(), even_amounts(padded, dims))) {
                None if op.text("padding", "") == "same" => layer!($type () .same_padding()),
                None => layer!($type (padding: Shape = 0 => conv_padding(op)) .padding(padding)),
                Some(_) if conv_padding(op).int().unwrap_or(i64::from(op.has("padding"))) != 0 => {
                    return Err(String::new());
                }
                Some((Some("pad_reflect"), Some(amounts))) => layer!($type in Reflect amounts),
                Some((Some("pad_replicate"), Some(amounts))) => layer!($type in Replicate amounts),
                Some((Some("pad_circular"), Some(amounts))) => layer!($type in Circular amounts),
                Some(_) => return Err(String::new()),
            }
        };
    }
    Ok(match (dims, is_transposed, padded) {
        (1, false, _) => layer!(Conv1d),
        (2, false, _) => layer!(Conv2d),
        (3, false, _) => layer!(Conv3d),
        (1, true, None) => layer!(transposed ConvTranspose1d),
        (2, true, None) => layer!(transposed ConvTranspose2d),
        _ => return Err(String::new()),
    })
}

/// The padding of each dimension, if it is the same at both ends.
fn even_amounts(padded: &Expr, dims: usize) -> Option<Expr> {
    let (pairs, []) = padded.args.get(1)?.args.as_chunks() else { return None };
    let even = pairs.iter().rev().map(|[before, after]| (before == after).then(|| before.clone()));
    even.collect::<Option<Vec<_>>>().filter(|amounts| amounts.len() == dims).map(spatial)
}

fn recurrent(op: &Op) -> Rule<AsLayer> {
    let (given, layers) = (op.list("params")?, op.int("num_layers", 1)?.min(1024));
    let directions = &["", "_reverse"][..1 + usize::from(op.flag("bidirectional"))];
    let kinds = &["weight_ih", "weight_hh", "bias_ih", "bias_hh"];
    let mut keys = Vec::new();
    for (layer, direction) in (0..layers).flat_map(|at| directions.iter().map(move |x| (at, x))) {
        let kinds = &kinds[..if op.flag("has_biases") { 4 } else { 2 }];
        keys.extend(kinds.iter().map(|kind| format!("{kind}_l{layer}{direction}")));
    }
    let (graph, _) = op.graph.filter(|_| keys.len() == given.len() && layers > 0).ok_or("")?;
    let given = given.iter().map(weight).collect::<Rule<Vec<_>>>()?;
    let width = |at: usize| graph.weights[given[at]].tensor.sizes().get(1).copied().ok_or("");
    macro_rules! layer {
        ($type:ident) => {
            call!(op, (ctx: Context, input_size: Count => width(0)?,
                hidden_size: Count => width(1)?,
                num_layers: Count = 1, bidirectional: Bool = false, batch_first: Bool = false,
                bias: Bool = true => op.flag("has_biases"), dropout: Float = 0.0)
                $type::new(ctx, input_size, hidden_size).num_layers(num_layers)
                    .bidirectional(bidirectional).bias(bias).batch_first(batch_first)
                        .dropout(dropout))
        };
    }
    let (own, state) = (Head::Layer(0), initial_state(op)?);
    let (constructor, call) = match (op.name, &state[..]) {
        ("lstm", [h, c]) => (
            layer!(LSTM),
            call!(op, (layer: Lstm => own, x: Tensor, h: Tensor => h,
            c: Tensor => c) layer.forward(x, Some((h, c)))),
        ),
        ("lstm", _) => {
            (layer!(LSTM), call!(op, (layer: Lstm => own, x: Tensor) layer.forward(x, None)))
        }
        _ => (
            layer!(GRU),
            call!(op, (layer: Gru => own, x: Tensor,
            h: Optional => state.first().unwrap_or(&Expr::NONE)) layer.forward(x, h)),
        ),
    };
    Ok(AsLayer { constructor, call, weights: keys.into_iter().zip(given).collect(), statements: 1 })
}
