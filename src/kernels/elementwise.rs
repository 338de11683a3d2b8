//! Ops that compute each element from the matching elements of their inputs.

use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, cast_slice_mut};

use super::runs::{Runs, run};
use super::{Cpu, Isa, View, math};
use crate::{DType, Error, Result};

/// Functions of one F32 value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unary {
    Abs,
    Neg,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log2,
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
        let mut next = 0..N;
        let dense = spares.each_mut().map(|spare| {
            let i = next.next().unwrap_or_default();
            run(&data[i][starts[i]..], runs.strides[i], out.len(), spare)
        });
        body(dense, out);
    });
}

/// Applies `$value`, an expression of the named inputs, to every element in a vectorized loop.
macro_rules! each {
    ($cpu:expr, $isa:expr, $inputs:expr, $out:expr, |$($name:ident),+: $from:ty| -> $to:ty { $value:expr }) => {
        $crate::kernels::elementwise::map_runs($cpu, $inputs, $out, &|[$($name),+]: [&[$from]; _], out: &mut [$to]| {
            $isa.vectorize(
                #[inline(always)]
                || {
                    $(let $name = &$name[..out.len()];)+
                    for (i, out) in out.iter_mut().enumerate() {
                        $(let $name = $name[i];)+
                        *out = $value;
                    }
                },
            )
        })
    };
}
pub(super) use each;

pub(crate) fn unary(cpu: Cpu<'_>, op: Unary, x: View<'_>, out: &mut [u8]) {
    macro_rules! apply {
        (|$x:ident| $value:expr) => {
            each!(cpu, cpu.isa, [x], out, |$x: f32| -> f32 { $value })
        };
    }
    match op {
        Unary::Abs => apply!(|x| x.abs()),
        Unary::Neg => apply!(|x| -x),
        Unary::Sqrt => apply!(|x| x.sqrt()),
        Unary::Rsqrt => apply!(|x| 1.0 / x.sqrt()),
        Unary::Exp => apply!(|x| math::exp(x)),
        Unary::Expm1 => apply!(|x| x.exp_m1()),
        Unary::Log => apply!(|x| math::ln(x)),
        Unary::Log2 => apply!(|x| math::log2(x)),
        Unary::Log1p => apply!(|x| x.ln_1p()),
        Unary::Sin => apply!(|x| x.sin()),
        Unary::Cos => apply!(|x| x.cos()),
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
        (DType::F32, _) => binary_float(cpu, op, inputs, out),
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

fn binary_float(cpu: Cpu<'_>, op: Binary, inputs: [View<'_>; 2], out: &mut [u8]) {
    macro_rules! apply {
        (|$a:ident, $b:ident| $value:expr) => {
            each!(cpu, cpu.isa, inputs, out, |$a, $b: f32| -> f32 { $value })
        };
    }
    match op {
        Binary::Add => apply!(|a, b| a + b),
        Binary::Sub => apply!(|a, b| a - b),
        Binary::Mul => apply!(|a, b| a * b),
        Binary::Div => apply!(|a, b| a / b),
        Binary::FloorDiv => apply!(|a, b| floor_div(a, b)),
        Binary::Remainder => apply!(|a, b| if wraps(a % b, b) { a % b + b } else { a % b }),
        Binary::Pow => apply!(|a, b| a.powf(b)),
        Binary::Maximum => apply!(|a, b| maximum(a, b)),
        Binary::Minimum => apply!(|a, b| minimum(a, b)),
    }
}

/// Keeps NaN, which `f32::max` drops.
#[inline(always)]
pub(super) fn maximum(a: f32, b: f32) -> f32 {
    if (a > b) | a.is_nan() { a } else { b }
}

#[inline(always)]
pub(super) fn minimum(a: f32, b: f32) -> f32 {
    if (a < b) | a.is_nan() { a } else { b }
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
        Binary::Div => unreachable!("true division yields floats"),
        Binary::FloorDiv => apply!(|a, b| divide(a, b).0),
        Binary::Remainder => apply!(|a, b| divide(a, b).1),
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
    macro_rules! apply {
        ($type:ty, $isa:expr) => {
            match op {
                Comparison::Eq => {
                    each!(cpu, $isa, inputs, out, |a, b: $type| -> u8 { (a == b).into() })
                }
                Comparison::Ne => {
                    each!(cpu, $isa, inputs, out, |a, b: $type| -> u8 { (a != b).into() })
                }
                Comparison::Lt => {
                    each!(cpu, $isa, inputs, out, |a, b: $type| -> u8 { (a < b).into() })
                }
                Comparison::Le => {
                    each!(cpu, $isa, inputs, out, |a, b: $type| -> u8 { (a <= b).into() })
                }
            }
        };
    }
    match inputs[0].dtype {
        DType::F32 => apply!(f32, cpu.isa),
        _ => apply!(i64, Isa::PORTABLE),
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
            for (((out, &condition), &yes), &no) in out.iter_mut().zip(condition).zip(yes).zip(no) {
                *out = if condition != 0 { yes } else { no };
            }
        });
    });
}
