//! Elementary functions without branches or calls, so that loops over them vectorize.
//!
//! Each is within a few units in the last place, and gives C's results for NaN and infinities.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut sum = highest_first[0];
    for &coefficient in &highest_first[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

#[inline(always)]
fn pick(condition: bool, yes: f32, no: f32) -> f32 {
    if condition { yes } else { no }
}

/// Adding this leaves a rounded integer in the low bits.
pub(super) const ROUND: f32 = 1.5 * (1 << 23) as f32;
/// The polynomial that is nearest to `e^x` within `ln(2) / 2` of 0, highest term first.
pub(super) const EXP_TERMS: [f32; 6] =
    [0.008_290_308, 0.041_897_964, 0.166_676_37, 0.499_991_5, 0.999_999_7, 1.0];

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;
    let vanishes = x < -104.0;
    let x = pick(vanishes, 0.0, pick(x > 89.0, 89.0, x));
    let shifted = x.mul_add(LOG2_E, ROUND);
    let (power, twos) = (shifted.to_bits().wrapping_sub(ROUND.to_bits()) as i32, shifted - ROUND);
    let rest = twos.mul_add(-LN_2_REST, twos.mul_add(-LN_2, x));
    let series = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    // Two factors, since the power alone may be past the range of the exponent.
    let two_to = |power: i32| f32::from_bits((power.wrapping_add(127) as u32) << 23);
    let half = power >> 1;
    pick(vanishes, 0.0, polynomial(rest, series) * two_to(half) * two_to(power.wrapping_sub(half)))
}

#[inline(always)]
pub(super) fn ln(x: f32) -> f32 {
    logarithm(x, LN_2, 1.0)
}

/// Exact for powers of two.
#[inline(always)]
pub(super) fn log2(x: f32) -> f32 {
    logarithm(x, 1.0, LOG2_E)
}

/// In the base in which 2 and e have the given logarithms.
#[inline(always)]
fn logarithm(x: f32, of_two: f32, of_e: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = pick(subnormal, x * (1 << 23) as f32, x).to_bits();
    // x is 2^power times a mantissa between the roots of a half and of two.
    let power = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let mantissa = f32::from_bits(bits.wrapping_sub((power as u32) << 23));
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let series = s * polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    let ordinary = (power as f32 - pick(subnormal, 23.0, 0.0)).mul_add(of_two, series * of_e);
    let special = pick(x == 0.0, f32::NEG_INFINITY, pick(x < 0.0, f32::NAN, x));
    pick((x > 0.0) & (x < f32::INFINITY), ordinary, special)
}

#[inline(always)]
pub(super) fn exp_m1(x: f32) -> f32 {
    let series = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    pick(x.abs() < 0.35, x * polynomial(x, series), exp(x) - 1.0)
}

#[inline(always)]
pub(super) fn ln_1p(x: f32) -> f32 {
    // The ratio makes up for what rounding took from the sum.
    let sum = 1.0 + x;
    pick((sum == 1.0) | (sum == f32::INFINITY), x, ln(sum) * (x / (sum - 1.0)))
}

/// Adding this to an f64 leaves a rounded integer in the low bits.
const WIDE_ROUND: f64 = 1.5 * (1u64 << 52) as f64;

/// Whether [`sin`] and [`cos`] take `x`.
#[inline(always)]
pub(super) fn is_moderate_angle(x: f32) -> bool {
    x.abs() < 1e9
}

#[inline(always)]
pub(super) fn sin(x: f32) -> f32 {
    pick(x == 0.0, x, shifted_sine(x, 0.0))
}

#[inline(always)]
pub(super) fn cos(x: f32) -> f32 {
    shifted_sine(x, 0.5)
}

/// `sin(x + shift * pi)`.
#[inline(always)]
fn shifted_sine(x: f32, shift: f64) -> f32 {
    use std::f64::consts::{FRAC_1_PI, PI};
    const PI_REST: f64 = 1.224_646_799_147_353_2e-16;
    let rounded = f64::from(x).mul_add(FRAC_1_PI, shift) + WIDE_ROUND;
    let turns = rounded - WIDE_ROUND - shift;
    let rest = turns.mul_add(-PI_REST, turns.mul_add(-PI, x.into())) as f32;
    let series = [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0];
    let sine = (rest * rest * polynomial(rest * rest, series)).mul_add(rest, rest);
    let sine = pick(sine.abs() > 1.0, 1f32.copysign(sine), sine);
    f32::from_bits(sine.to_bits() ^ (rounded.to_bits() as u32) << 31)
}

/// Whether [`pow`] takes the two.
#[inline(always)]
pub(super) fn is_ordinary_power(base: f32, exponent: f32) -> bool {
    (base != 0.0) & base.is_finite() & exponent.is_finite()
}

/// Works in f64, since the exponent magnifies the error of the logarithm.
#[inline(always)]
pub(super) fn pow(base: f32, exponent: f32) -> f32 {
    use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};
    let bits = f64::from(base.abs()).to_bits();
    let power = (bits.wrapping_sub(FRAC_1_SQRT_2.to_bits()) >> 32) as i32 >> 20;
    let mantissa = f64::from_bits(bits.wrapping_sub((power as u64) << 52));
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let odd = [11.0, 9.0, 7.0, 5.0, 3.0, 1.0];
    let series = odd.iter().fold(2.0 / 13.0, |sum: f64, n: &f64| sum.mul_add(s * s, 2.0 / n));
    let twos = (s * series).mul_add(LOG2_E, power.into()) * f64::from(exponent);
    let twos = twos.clamp(-200.0, 200.0);
    let rounded = twos + WIDE_ROUND;
    let rest = (twos - (rounded - WIDE_ROUND)) * LN_2;
    let factorials = [40320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let growth =
        (factorials.iter()).fold(1.0 / 362_880.0, |sum: f64, n: &f64| sum.mul_add(rest, 1.0 / n));
    let size = f64::from_bits(growth.to_bits().wrapping_add(rounded.to_bits() << 52)) as f32;
    let is_even = (0.5 * exponent).trunc() == 0.5 * exponent;
    let signed = pick(exponent.trunc() == exponent, pick(is_even, size, -size), f32::NAN);
    pick(base < 0.0, signed, size)
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let near_zero =
        x * polynomial(x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    let elsewhere = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    pick(x.abs() < 0.3, near_zero, elsewhere)
}

/// `1 - erf(|x|)` within 2e-7, by formula 7.1.26 of Abramowitz and Stegun. It ends near 1e-31.
#[inline(always)]
fn tail(x: f32) -> f32 {
    let t = 1.0 / x.abs().mul_add(0.327_591_1, 1.0);
    t * polynomial(t, [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6])
        * moderate_exp(pick(-x * x < TAIL_EXPONENT, GIVES_ZERO, -x * x))
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    let series = [-1.0 / 1320.0, 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0];
    let near_zero = FRAC_2_SQRT_PI * x * polynomial(x * x, series);
    pick(x.abs() < 0.5, near_zero, (1.0 - tail(x)).copysign(x))
}

/// `x`, or zero if it is subnormal. Some processors take a hundred times as long to multiply one.
#[inline(always)]
pub(super) fn flushed(x: f32) -> f32 {
    pick(x.abs() < f32::MIN_POSITIVE, 0f32.copysign(x), x)
}

/// Below this, `e^x` is subnormal.
const LEAST_EXPONENT: f32 = -87.33;
/// Where the tail of an activation ends, near 1e-28, so that its product with a gate is normal too.
const TAIL_EXPONENT: f32 = -69.0;

/// Arguments of [`moderate_exp`] whose powers of two have an exponent of all zeros, and of all ones.
const GIVES_ZERO: f32 = -88.0;
const GIVES_INFINITY: f32 = 88.7;

/// [`exp`] in half the steps, if the result is a normal number.
#[inline(always)]
fn moderate_exp(x: f32) -> f32 {
    let biased = x.mul_add(LOG2_E, ROUND + 127.0);
    let rest = (biased - (ROUND + 127.0)).mul_add(-LN_2, x);
    polynomial(rest, EXP_TERMS) * f32::from_bits(biased.to_bits() << 23)
}

/// `e^x` for an `x` of up to 88, or 0 if that is subnormal.
#[inline(always)]
pub(super) fn normal_exp(x: f32) -> f32 {
    moderate_exp(pick(x < LEAST_EXPONENT, GIVES_ZERO, x))
}

/// `1 + e^-x`, or infinity if `x` is below `least`. No step of it is subnormal.
#[inline(always)]
fn one_over_sigmoid(x: f32, least: f32) -> f32 {
    1.0 + moderate_exp(pick(x < least, GIVES_INFINITY, pick(x > 30.0, -30.0, -x)))
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / one_over_sigmoid(x, LEAST_EXPONENT)
}

#[inline(always)]
pub(super) fn silu(x: f32) -> f32 {
    flushed(x / one_over_sigmoid(x, TAIL_EXPONENT))
}

#[inline(always)]
pub(super) fn gelu(x: f32) -> f32 {
    let below = 0.5 * tail(x * FRAC_1_SQRT_2);
    flushed(x * pick(x < 0.0, below, 1.0 - below))
}

#[inline(always)]
pub(super) fn gelu_tanh(x: f32) -> f32 {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    let twice = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (x * x).mul_add(0.044_715, 1.0);
    flushed(x / one_over_sigmoid(twice, TAIL_EXPONENT))
}

/// With PyTorch's threshold of 20.
#[inline(always)]
pub(super) fn softplus(x: f32) -> f32 {
    pick(x > 20.0, x, ln_1p(normal_exp(x)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_follow_their_f64_definitions_over_the_whole_range() {
        type Pair = (fn(f32) -> f32, fn(f64) -> f64);
        let pairs: [Pair; 9] = [
            (exp, f64::exp),
            (ln, f64::ln),
            (tanh, f64::tanh),
            (erf, libm::erf),
            (log2, f64::log2),
            (exp_m1, f64::exp_m1),
            (ln_1p, f64::ln_1p),
            (|x| if is_moderate_angle(x) { sin(x) } else { x.sin() }, f64::sin),
            (|x| if is_moderate_angle(x) { cos(x) } else { x.cos() }, f64::cos),
        ];
        let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.7, -103.0];
        for x in (0..=u32::MAX).step_by(40_009).map(f32::from_bits).chain(special) {
            for (which, (ours, exact)) in pairs.iter().enumerate() {
                let (got, want) = (ours(x), exact(x.into()) as f32);
                let close = (got - want).abs() <= 1e-6 * want.abs() + 1e-44;
                assert!(
                    got == want || close || got.is_nan() && want.is_nan(),
                    "{which}({x}): {got}, not {want}"
                );
            }
        }
    }
}
