//! Running products along the rows of a matrix. Floats are multiplied in f64, as in PyTorch.

use bytemuck::cast_slice_mut;

use super::for_each_row;
use crate::Result;
use crate::kernels::{Cpu, View};

pub(crate) fn cumprod(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let (factors, len) = (x[0].dense::<f32>(), x[0].layout.sizes[1]);
    for_each_row(cpu, cast_slice_mut::<_, f32>(out), (len, len), |row, out| {
        let mut product = 1.0;
        for (out, &factor) in out.iter_mut().zip(&factors[row * len..]) {
            product *= f64::from(factor);
            *out = product as f32;
        }
    });
    Ok(())
}

pub(crate) fn integer_cumprod(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let (factors, len) = (x[0].dense::<i64>(), x[0].layout.sizes[1]);
    for_each_row(cpu, cast_slice_mut::<_, i64>(out), (len, len), |row, out| {
        let mut product = 1_i64;
        for (out, &factor) in out.iter_mut().zip(&factors[row * len..]) {
            product = product.wrapping_mul(factor);
            *out = product;
        }
    });
    Ok(())
}

/// From the factors, their running products and the gradient of those. It never divides, so a
/// factor may be zero.
pub(crate) fn cumprod_gradient(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let len = x[0].layout.sizes[1];
    for_each_row(cpu, cast_slice_mut::<_, f32>(out), (len, len), |row, out| {
        let [factors, products, gradient] = [0, 1, 2].map(|at| &x[at].dense::<f32>()[row * len..]);
        let mut from_later = 0.0;
        for at in (0..len).rev() {
            let total = from_later + f64::from(gradient[at]);
            let before = at.checked_sub(1).map_or(1.0, |last| products[last]);
            out[at] = (total * f64::from(before)) as f32;
            from_later = total * f64::from(factors[at]);
        }
    });
    Ok(())
}
