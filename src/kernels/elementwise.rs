//! Ops that compute each element from the matching elements of their inputs.

use std::num::Wrapping;
use std::ops::{BitAnd, BitOr, Not, Sub};
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, cast_slice_mut};

use super::runs::{Runs, run};
use super::{Cpu, Isa, View, math};
use crate::{DType, Error, Result};

/// Functions of one F32 value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unary {
    Abs,
    Neg,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log2,
    /// Exact at the powers of ten, which a scaled logarithm is not.
    Log10,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Floor,
    Ceil,
    Round,
    Trunc,
    Sigmoid,
    Silu,
    Relu,
    Gelu,
    GeluTanh,
    // These cost as little as a copy, so composing them would take several times as long.
    Clamp {
        min: f32,
        max: f32,
    },
    LeakyRelu {
        slope: f32,
    },
    /// With PyTorch's defaults: a beta of 1 and a threshold of 20.
    Softplus,
    Hardsigmoid,
    Hardswish,
}

/// Functions of two values of one dtype, which the result has too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    /// For floats only.
    Div,
    FloorDiv,
    /// Takes the sign of the divisor.
    Remainder,
    /// Takes the sign of the dividend.
    Fmod,
    /// For floats only.
    Atan2,
    /// For integers only.
    BitAnd,
    Pow,
    Maximum,
    Minimum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
}

type Body<'a, A, O, const N: usize> = dyn Fn([&[A]; N], &mut [O]) + Sync + 'a;

/// Hands `body` dense runs of the inputs. It is `dyn`, so the walk is compiled once for all ops.
pub(super) fn map_runs<A: Pod + Sync, O: Pod + Send, const N: usize>(
    cpu: Cpu<'_>,
    inputs: [View<'_>; N],
    out: &mut [u8],
    body: &Body<'_, A, O, N>,
) where
    [Vec<A>; N]: Default,
{
    let runs = Runs::new(inputs.map(|input| input.layout));
    let data = inputs.map(|input| input.elements::<A>());
    runs.fill(cpu, cast_slice_mut(out), |spares: &mut [Vec<A>; N], starts, out: &mut [O]| {
        let mut dense = [&[][..]; N];
        for (i, spare) in spares.iter_mut().enumerate() {
            dense[i] = run(&data[i][starts[i]..], runs.strides[i], out.len(), spare);
        }
        body(dense, out);
    });
}

/// Writes `$value`, an expression of the named slices' elements, to `$out` in a vectorized loop.
macro_rules! fill {
    ($isa:expr, $out:ident, |$($name:ident),+| $value:expr) => {
        $isa.vectorize(
            #[inline(always)]
            || {
                // In this form the bounds checks go, and with them a scalar end of each loop.
                let out = &mut *$out;
                let len = out.len();
                $(let $name = &$name[..len];)+
                for i in 0..len {
                    $(let $name = $name[i];)+
                    out[i] = $value;
                }
            },
        )
    };
}
pub(super) use fill;

/// Applies `$value`, an expression of the named inputs, to every element.
macro_rules! each {
    ($cpu:expr, $isa:expr, $inputs:expr, $out:expr, |$($name:ident),+: $from:ty| -> $to:ty { $value:expr }) => {
        $crate::kernels::elementwise::map_runs($cpu, $inputs, $out, &|[$($name),+]: [&[$from]; _], out: &mut [$to]| {
            $crate::kernels::elementwise::fill!($isa, out, |$($name),+| $value)
        })
    };
}
pub(super) use each;

/// Like `fill` with `$fast`, and then `$general` for the few elements that it does not take.
macro_rules! mostly {
    ($isa:expr, $out:ident, |$($name:ident),+| $is_taken:path, $fast:path, $general:path) => {{
        fill!($isa, $out, |$($name),+| $fast($($name),+));
        let all_taken = $isa.vectorize(
            #[inline(always)]
            || {
                let len = $out.len();
                $(let $name = &$name[..len];)+
                (0..len).fold(true, |all, i| all & $is_taken($($name[i]),+))
            },
        );
        if !all_taken {
            for i in (0..$out.len()).filter(|&i| !$is_taken($($name[i]),+)) {
                $out[i] = $general($($name[i]),+);
            }
        }
    }};
}

pub(crate) fn unary(cpu: Cpu<'_>, op: Unary, x: View<'_>, out: &mut [u8]) {
    map_runs(cpu, [x], out, &|[x], out| unary_run(cpu.isa, op, x, out));
}

pub(super) fn unary_run(isa: Isa, op: Unary, x: &[f32], out: &mut [f32]) {
    macro_rules! apply {
        (|$x:ident| $value:expr) => {
            fill!(isa, out, |$x| $value)
        };
    }
    match op {
        Unary::Abs => apply!(|x| x.abs()),
        Unary::Neg => apply!(|x| -x),
        Unary::Sqrt => apply!(|x| x.sqrt()),
        Unary::Rsqrt => apply!(|x| 1.0 / x.sqrt()),
        Unary::Exp => apply!(|x| math::exp(x)),
        Unary::Expm1 => apply!(|x| math::exp_m1(x)),
        Unary::Log => apply!(|x| math::ln(x)),
        Unary::Log2 => apply!(|x| math::log2(x)),
        Unary::Log10 => apply!(|x| x.log10()),
        Unary::Log1p => apply!(|x| math::ln_1p(x)),
        Unary::Sin => mostly!(isa, out, |x| math::is_moderate_angle, math::sin, f32::sin),
        Unary::Cos => mostly!(isa, out, |x| math::is_moderate_angle, math::cos, f32::cos),
        Unary::Tanh => apply!(|x| math::tanh(x)),
        Unary::Erf => apply!(|x| math::erf(x)),
        Unary::Floor => apply!(|x| x.floor()),
        Unary::Ceil => apply!(|x| x.ceil()),
        Unary::Round => apply!(|x| x.round_ties_even()),
        Unary::Trunc => apply!(|x| x.trunc()),
        Unary::Sigmoid => apply!(|x| math::sigmoid(x)),
        Unary::Silu => apply!(|x| math::silu(x)),
        Unary::Relu => apply!(|x| if x < 0.0 { 0.0 } else { x }),
        Unary::Gelu => apply!(|x| math::gelu(x)),
        Unary::GeluTanh => apply!(|x| math::gelu_tanh(x)),
        Unary::Clamp { min, max } => with_settings(isa, x, out, move |x| limited(x, min, max)),
        Unary::LeakyRelu { slope } => {
            with_settings(isa, x, out, move |x| x * if x > 0.0 { 1.0 } else { slope })
        }
        Unary::Softplus => apply!(|x| math::softplus(x)),
        Unary::Hardsigmoid => apply!(|x| limited(x + 3.0, 0.0, 6.0) * (1.0 / 6.0)),
        Unary::Hardswish => apply!(|x| limited(x + 3.0, 0.0, 6.0) * (1.0 / 6.0) * x),
    }
}

/// Takes F32, I64 and, for `Maximum` and `Minimum` only, Bool.
pub(crate) fn binary(
    cpu: Cpu<'_>,
    op: Binary,
    inputs: [View<'_>; 2],
    out: &mut [u8],
) -> Result<()> {
    match (inputs[0].dtype, op) {
        (DType::F32, _) => {
            map_runs(cpu, inputs, out, &|[a, b], out| binary_run(cpu.isa, op, a, b, out))
        }
        (DType::I64, _) => return binary_integer(cpu, op, inputs, out),
        (DType::Bool, Binary::Maximum) => {
            each!(cpu, Isa::PORTABLE, inputs, out, |a, b: u8| -> u8 { a | b })
        }
        (DType::Bool, Binary::Minimum) => {
            each!(cpu, Isa::PORTABLE, inputs, out, |a, b: u8| -> u8 { a & b })
        }
        (dtype, _) => unreachable!("{op:?} on {dtype}"),
    }
    Ok(())
}

pub(super) fn binary_run(isa: Isa, op: Binary, a: &[f32], b: &[f32], out: &mut [f32]) {
    macro_rules! apply {
        (|$a:ident, $b:ident| $value:expr) => {
            fill!(isa, out, |$a, $b| $value)
        };
    }
    match op {
        Binary::Add => apply!(|a, b| a + b),
        Binary::Sub => apply!(|a, b| a - b),
        Binary::Mul => apply!(|a, b| a * b),
        Binary::Div => apply!(|a, b| a / b),
        Binary::FloorDiv => apply!(|a, b| floor_div(a, b)),
        Binary::Remainder => apply!(|a, b| if wraps(a % b, b) { a % b + b } else { a % b }),
        Binary::Fmod => apply!(|a, b| a % b),
        Binary::Atan2 => apply!(|a, b| a.atan2(b)),
        Binary::BitAnd => unreachable!("floats are refused"),
        Binary::Pow => {
            mostly!(isa, out, |a, b| math::is_ordinary_power, math::pow, f32::powf)
        }
        Binary::Maximum => apply!(|a, b| maximum(a, b)),
        Binary::Minimum => apply!(|a, b| minimum(a, b)),
    }
}

/// Moves the settings into the loop, which keeps them in registers.
#[inline(always)]
fn with_settings(isa: Isa, x: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32 + Copy) {
    isa.vectorize(
        #[inline(always)]
        move || out.iter_mut().zip(x).for_each(move |(out, &x)| *out = function(x)),
    );
}

/// Keeps a NaN in `x`. The limits are not NaN, and `max` wins if they cross.
#[inline(always)]
fn limited(x: f32, min: f32, max: f32) -> f32 {
    let raised = if x < min { min } else { x };
    if raised > max { max } else { raised }
}

/// Keeps NaN, which `f32::max` drops.
#[inline(always)]
pub(super) fn maximum(a: f32, b: f32) -> f32 {
    let larger = if b > a { b } else { a };
    if b.is_nan() { b } else { larger }
}

#[inline(always)]
pub(super) fn minimum(a: f32, b: f32) -> f32 {
    let smaller = if b < a { b } else { a };
    if b.is_nan() { b } else { smaller }
}

/// Whether truncating division rounded up, as its remainder shows.
fn wraps<T: PartialOrd + Default>(remainder: T, divisor: T) -> bool {
    remainder != T::default() && (remainder < T::default()) != (divisor < T::default())
}

/// Python's rule: exact through the remainder, where `(a / b).floor()` can be one too many.
fn floor_div(a: f32, b: f32) -> f32 {
    if b == 0.0 {
        return a / b;
    }
    let remainder = a % b;
    ((a - remainder) / b - f32::from(wraps(remainder, b))).round_ties_even()
}

fn binary_integer(cpu: Cpu<'_>, op: Binary, inputs: [View<'_>; 2], out: &mut [u8]) -> Result<()> {
    macro_rules! apply {
        (|$a:ident, $b:ident| $value:expr) => {
            each!(cpu, Isa::PORTABLE, inputs, out, |$a, $b: i64| -> i64 { $value })
        };
    }
    let divided_by_zero = AtomicBool::new(false);
    let divide = |a: i64, b: i64| {
        if b == 0 {
            divided_by_zero.store(true, Ordering::Relaxed);
            return (0, 0);
        }
        let (quotient, remainder) = (a.wrapping_div(b), a.wrapping_rem(b));
        if wraps(remainder, b) { (quotient - 1, remainder + b) } else { (quotient, remainder) }
    };
    match op {
        Binary::Add => apply!(|a, b| a.wrapping_add(b)),
        Binary::Sub => apply!(|a, b| a.wrapping_sub(b)),
        Binary::Mul => apply!(|a, b| a.wrapping_mul(b)),
        Binary::Div | Binary::Atan2 => unreachable!("{op:?} yields floats"),
        Binary::FloorDiv => apply!(|a, b| divide(a, b).0),
        Binary::Remainder => apply!(|a, b| divide(a, b).1),
        Binary::Fmod => apply!(|a, b| match divide(a, b).1 {
            remainder if wraps(remainder, a) => remainder.wrapping_sub(b),
            remainder => remainder,
        }),
        Binary::BitAnd => apply!(|a, b| a & b),
        Binary::Pow => apply!(|a, b| integer_power(a, b)),
        Binary::Maximum => apply!(|a, b| a.max(b)),
        Binary::Minimum => apply!(|a, b| a.min(b)),
    }
    match divided_by_zero.into_inner() {
        true => Err(Error::InvalidArgument("integer division by zero".into())),
        false => Ok(()),
    }
}

/// Wraps on overflow, and truncates the fraction that a negative exponent gives.
fn integer_power(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let (mut result, mut square, mut bits) = (1i64, base, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(square);
        }
        (square, bits) = (square.wrapping_mul(square), bits >> 1);
    }
    result
}

/// Takes F32 or I64, and gives Bool.
pub(crate) fn compare(cpu: Cpu<'_>, op: Comparison, inputs: [View<'_>; 2], out: &mut [u8]) {
    let isa = cpu.isa;
    match inputs[0].dtype {
        DType::F32 => {
            map_runs(cpu, inputs, out, &|[a, b], out| compare_run::<f32, u8>(isa, op, a, b, out))
        }
        _ => map_runs(cpu, inputs, out, &|[a, b], out| compare_run::<i64, u8>(isa, op, a, b, out)),
    }
}

pub(super) fn compare_run<T: Copy + PartialOrd, Flag: From<bool>>(
    isa: Isa,
    op: Comparison,
    a: &[T],
    b: &[T],
    out: &mut [Flag],
) {
    match op {
        Comparison::Eq => fill!(isa, out, |a, b| (a == b).into()),
        Comparison::Ne => fill!(isa, out, |a, b| (a != b).into()),
        Comparison::Lt => fill!(isa, out, |a, b| (a < b).into()),
        Comparison::Le => fill!(isa, out, |a, b| (a <= b).into()),
    }
}

/// Picks from `yes` where the Bool `condition` holds, and otherwise from `no`.
pub(crate) fn select(cpu: Cpu<'_>, [condition, yes, no]: [View<'_>; 3], out: &mut [u8]) {
    let runs = Runs::new([condition.layout, yes.layout, no.layout]);
    super::by_size!(yes.dtype.type_size(), |T| {
        let (yes, no) = (yes.elements::<T>(), no.elements::<T>());
        runs.fill(cpu, cast_slice_mut(out), |(a, b, c), starts, out: &mut [T]| {
            let condition = run(&condition.data[starts[0]..], runs.strides[0], out.len(), a);
            let yes = run(&yes[starts[1]..], runs.strides[1], out.len(), b);
            let no = run(&no[starts[2]..], runs.strides[2], out.len(), c);
            select_run(cpu.isa, condition, yes, no, out);
        });
    });
}

pub(super) fn select_run<Flag: Copy + Default + PartialEq, T>(
    isa: Isa,
    flag: &[Flag],
    yes: &[T],
    no: &[T],
    out: &mut [T],
) where
    T: Copy + Default + From<bool> + BitAnd<Output = T> + BitOr<Output = T> + Not<Output = T>,
    Wrapping<T>: Sub<Output = Wrapping<T>>,
{
    // With an `if`, the compiler chooses between two addresses and then loads one by one.
    fill!(isa, out, |flag, yes, no| {
        let mask = Wrapping(T::default()) - Wrapping(T::from(flag != Flag::default()));
        yes & mask.0 | no & !mask.0
    });
}
