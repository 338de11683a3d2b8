//! Combining values into their places, by other rules than addition.
//!
//! The inputs are the base, a place in it for each value, the values, and the rule: a negative number
//! keeps the least, a positive one the greatest, and zero multiplies.

use bytemuck::{Pod, cast_slice_mut};

use crate::Result;
use crate::kernels::elementwise::{maximum, minimum};
use crate::kernels::{Cpu, View};

pub(crate) fn scatter_reduce(_: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    combine::<f32>(x, [minimum, |a, b| a * b, maximum], cast_slice_mut(out));
    Ok(())
}

pub(crate) fn integer_scatter_reduce(_: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    combine(x, [i64::min, i64::wrapping_mul, i64::max], cast_slice_mut(out));
    Ok(())
}

fn combine<T: Pod>(x: &[View<'_>], rules: [fn(T, T) -> T; 3], out: &mut [T]) {
    let rule = rules[(x[3].dense::<i64>()[0].signum() + 1) as usize];
    out.copy_from_slice(x[0].dense());
    for (&place, &value) in x[1].dense::<i64>().iter().zip(x[2].dense()) {
        out[place as usize] = rule(out[place as usize], value);
    }
}
