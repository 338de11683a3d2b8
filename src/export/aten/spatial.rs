//! Convolution, pooling, padding and resampling.

use super::op::spatial;
use super::{ELSEWHERE, Op, Rule};
use crate::export::expr::{Expr, Head};
use crate::nn::Upsample;
use crate::{
    ConvOptions, GridPadding, GridSampleOptions, InterpolateOptions, InterpolationMode, PoolOptions,
};

pub fn rule(op: &Op) -> Rule<Option<Expr>> {
    for part in [convolution, pooling, padding] {
        if let Some(expr) = part(op)? {
            return Ok(Some(expr));
        }
    }
    Ok(Some(match op.name {
        "pixel_shuffle" => {
            call!(op, (x: Tensor, factor: Count => op.nth(1)?) x.pixel_shuffle(factor))
        }
        "pixel_unshuffle" => {
            call!(op, (x: Tensor, factor: Count => op.nth(1)?) x.pixel_unshuffle(factor))
        }
        "im2col" => {
            call!(op, (x: Tensor, kernel_size: Shape, stride: Shape = 1 => op.spatial("stride"),
            padding: Shape = 0 => op.spatial("padding"),
                dilation: Shape = 1 => op.spatial("dilation"))
            x.im2col(kernel_size,
                &ConvOptions::new().stride(stride).padding(padding).dilation(dilation)))
        }
        "col2im" => call!(op, (x: Tensor, output_size: Shape, kernel_size: Shape,
            stride: Shape = 1 => op.spatial("stride"), padding: Shape = 0 => op.spatial("padding"),
            dilation: Shape = 1 => op.spatial("dilation"))
            x.fold(output_size, kernel_size,
                &ConvOptions::new().stride(stride).padding(padding).dilation(dilation))),
        "affine_grid_generator" => call!(op, (x: Tensor, size: Shape, align_corners: Bool)
            x.affine_grid(size, align_corners)),
        "grid_sampler" | "grid_sampler_2d" | "grid_sampler_3d" => grid_sample(op)?,
        name if name.contains("upsample_") => resize(op, false)?,
        _ => return ELSEWHERE,
    }))
}

/// The spatial dimensions of a convolution, and whether it is transposed.
pub fn convolution_kind(op: &Op) -> Option<(usize, bool)> {
    let is_transposed = match op.name {
        "conv1d" | "conv2d" | "conv3d" => false,
        "conv_transpose1d" | "conv_transpose2d" | "conv_transpose3d" => true,
        "convolution" | "_convolution" => op.flag("transposed"),
        _ => return None,
    };
    Some((op.meta("weight").ok()?.sizes.len().checked_sub(2)?, is_transposed))
}

/// The padding of a convolution that is not `"same"`.
pub fn conv_padding(op: &Op) -> Expr {
    if op.text("padding", "") == "valid" { 0.into() } else { op.spatial("padding") }
}

fn convolution(op: &Op) -> Rule<Option<Expr>> {
    let Some(kind) = convolution_kind(op) else { return ELSEWHERE };
    macro_rules! convolve {
        ($method:ident ($($params:tt)*) $($options:tt)*) => {
            call!(op, (x: Tensor, weight: Tensor, bias: Optional, groups: Count = 1,
                stride: Shape = 1 => op.spatial("stride"),
                dilation: Shape = 1 => op.spatial("dilation"), $($params)*)
                x.$method(weight, bias,
                    &ConvOptions::new().stride(stride)$($options)*.dilation(dilation)
                        .groups(groups)))
        };
        ($method:ident) => {
            match op.text("padding", "") {
                "same" => convolve!($method () .same_padding()),
                _ => convolve!($method (padding: Shape = 0 => conv_padding(op)) .padding(padding)),
            }
        };
        (transposed $method:ident) => {
            convolve!($method (padding: Shape = 0 => conv_padding(op),
                output_padding: Shape = 0 => op.spatial("output_padding"))
                .padding(padding).output_padding(output_padding))
        };
    }
    Ok(Some(match kind {
        (1, false) => convolve!(conv1d),
        (2, false) => convolve!(conv2d),
        (3, false) => convolve!(conv3d),
        (1, true) => convolve!(transposed conv_transpose1d),
        (2, true) => convolve!(transposed conv_transpose2d),
        (3, true) => convolve!(transposed conv_transpose3d),
        _ => return Err("in more than three dimensions".into()),
    }))
}

/// Calls `$start`, which may use `x` and `kernel_size`, then the options of a pooling, then `$end`.
macro_rules! pool {
    ($op:ident, max ($($params:tt)*) $kernel_size:ident $($call:tt)*) => {
        pool!(@ $op ($($params)* dilation: Shape = 1 => $op.spatial("dilation"),)
            $kernel_size [.dilation(dilation)] $($call)*)
    };
    ($op:ident, mean ($($params:tt)*) $kernel_size:ident $($call:tt)*) => {
        pool!(@ $op ($($params)* count_include_pad: Bool = true,)
            $kernel_size [.count_include_pad(count_include_pad)] $($call)*)
    };
    (@ $op:ident ($($params:tt)*) $kernel_size:ident [$($more:tt)*]
        $type:ident $(in $x:ident.$method:ident)?) => {
        pool!(@call $op ($($params)* $kernel_size: Shape => $op.spatial("kernel_size"),
            stride: Shape = $op.spatial("kernel_size") => $op.spatial("stride"),
            padding: Shape = 0 => $op.spatial("padding"), ceil_mode: Bool = false)
            [$type::new($kernel_size).stride(stride).padding(padding)$($more)*.ceil_mode(ceil_mode)]
            $($x.$method)?)
    };
    (@call $op:ident $params:tt [$($options:tt)*]) => {
        call!($op, $params $($options)*)
    };
    (@call $op:ident $params:tt [$($options:tt)*] $x:ident.$method:ident) => {
        call!($op, $params $x.$method(&$($options)*))
    };
}
pub(super) use pool;

fn pooling(op: &Op) -> Rule<Option<Expr>> {
    macro_rules! function {
        ($kind:ident $method:ident) => {
            pool!(op, $kind (x: Tensor,) kernel_size PoolOptions in x.$method)
        };
    }
    macro_rules! adaptive {
        ($method:ident) => {
            call!(op, (x: Tensor, size: Shape => op.spatial("output_size")) x.$method(size))
        };
    }
    Ok(Some(match op.name.trim_start_matches('_') {
        "max_pool1d" => function!(max max_pool1d),
        "max_pool2d" => function!(max max_pool2d),
        "max_pool3d" => function!(max max_pool3d),
        "max_pool1d_with_indices" => function!(max max_pool1d_with_indices),
        "max_pool2d_with_indices" => function!(max max_pool2d_with_indices),
        "max_pool3d_with_indices" => function!(max max_pool3d_with_indices),
        "avg_pool2d" | "avg_pool3d" if op.has("divisor_override") => {
            return Err("with `divisor_override`".into());
        }
        "avg_pool1d" => function!(mean avg_pool1d),
        "avg_pool2d" => function!(mean avg_pool2d),
        "avg_pool3d" => function!(mean avg_pool3d),
        "adaptive_avg_pool1d" => adaptive!(adaptive_avg_pool1d),
        "adaptive_avg_pool2d" => adaptive!(adaptive_avg_pool2d),
        "adaptive_avg_pool3d" => adaptive!(adaptive_avg_pool3d),
        "adaptive_max_pool1d" => adaptive!(adaptive_max_pool1d_with_indices),
        "adaptive_max_pool2d" => adaptive!(adaptive_max_pool2d_with_indices),
        _ => return ELSEWHERE,
    }))
}

fn padding(op: &Op) -> Rule<Option<Expr>> {
    let mode = match op.name {
        "pad" => op.text("mode", "constant"),
        "constant_pad_nd" => "constant",
        name if name.starts_with("reflection_pad") => "reflect",
        name if name.starts_with("replication_pad") => "replicate",
        _ => return ELSEWHERE,
    };
    let amounts = op.nth(1)?;
    Ok(Some(match mode {
        _ if amounts.args.iter().all(|amount| amount.int() == Some(0)) => op.arg("x")?,
        "constant" => {
            call!(op, (x: Tensor, pad: Shape => amounts, value: Scalar = 0.0) x.pad(pad, value))
        }
        "reflect" => call!(op, (x: Tensor, pad: Shape => amounts) x.pad_reflect(pad)),
        "replicate" => call!(op, (x: Tensor, pad: Shape => amounts) x.pad_replicate(pad)),
        "circular" => call!(op, (x: Tensor, pad: Shape => amounts) x.pad_circular(pad)),
        _ => return Err("in this mode".into()),
    }))
}

/// The call of `interpolate`, or the constructor of the layer that does the same.
pub fn resize(op: &Op, as_layer: bool) -> Rule {
    macro_rules! resize {
        (@ $mode:ident $start:ident $size:ident $kind:ident [$($borrow:tt)?] $value:expr) => {
            match as_layer {
                true => call!(op, ($size: $kind => $value, align_corners: Bool = false,
                    antialias: Bool = false => op.name.ends_with("_aa"))
                    Upsample::new(InterpolateOptions::$start($($borrow)?$size)
                        .mode(InterpolationMode::$mode).align_corners(align_corners)
                        .antialias(antialias))),
                false => call!(op, (x: Tensor, $size: $kind => $value, align_corners: Bool = false,
                    antialias: Bool = false => op.name.ends_with("_aa"))
                    x.interpolate(&InterpolateOptions::$start($($borrow)?$size)
                        .mode(InterpolationMode::$mode).align_corners(align_corners)
                        .antialias(antialias))),
            }
        };
        ($mode:ident) => {
            match spatial(op.list("scale_factors").unwrap_or_default()) {
                _ if op.has("output_size") =>
                    resize!(@ $mode size size Shape [] op.spatial("output_size")),
                factors if factors.head == Head::List => {
                    resize!(@ $mode scale_factors factors Doubles [&] factors)
                }
                factor => resize!(@ $mode scale_factor factor Double [] factor),
            }
        };
    }
    if ["scales", "scales_d", "scales_h", "scales_w"].iter().any(|name| op.has(name)) {
        return Err("with both a size and scales".into());
    }
    let mode =
        op.name.trim_start_matches('_').trim_start_matches("upsample_").trim_end_matches("_aa");
    Ok(match mode.trim_end_matches(['1', '2', '3', 'd']) {
        "nearest" => resize!(Nearest),
        "nearest_exact" => resize!(NearestExact),
        "linear" => resize!(Linear),
        "bilinear" => resize!(Bilinear),
        "trilinear" => resize!(Trilinear),
        "bicubic" => resize!(Bicubic),
        _ => return Err(String::new()),
    })
}

fn grid_sample(op: &Op) -> Rule {
    macro_rules! sample {
        ($mode:ident $padding:ident) => {
            call!(op, (x: Tensor, grid: Tensor, align_corners: Bool = false)
                x.grid_sample(grid, &GridSampleOptions::new().mode(InterpolationMode::$mode)
                    .padding_mode(GridPadding::$padding).align_corners(align_corners)))
        };
        ($mode:ident) => {
            match op.int("padding_mode", 0)? {
                0 => sample!($mode Zeros),
                1 => sample!($mode Border),
                _ => sample!($mode Reflection),
            }
        };
    }
    Ok(match op.int("interpolation_mode", 0)? {
        0 => sample!(Bilinear),
        1 => sample!(Nearest),
        _ => sample!(Bicubic),
    })
}
