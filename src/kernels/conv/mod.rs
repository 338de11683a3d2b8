//! Convolutions in any number of dimensions, their transposes, and the gradient of their filters.
//!
//! No window is copied. A block of the input is staged in the cache, with its padding, so that each
//! element of the kernel is one offset into it. The product then reads through those offsets.

mod axes;
mod filter_gradient;
mod forward;
mod non_finite;
mod product;
mod staging;
#[cfg(test)]
mod tests;

use smallvec::SmallVec;

use super::matmul::Activation;
use super::simd::with_simd;
use super::{Cpu, View};
use crate::Result;

/// Less work than this, in multiply-adds, is not worth another thread.
const SMALL_JOB: usize = 1 << 16;

/// Along one dimension, element `k` of the kernel joins place `p` of the result to place
/// `p * stride + k * dilation - padding` of the input, where there is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Slide {
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Convolution {
    pub slides: SmallVec<[Slide; 3]>,
    pub groups: usize,
    /// Whether the input and the result change roles, which gives the adjoint.
    pub transposed: bool,
}

/// All views are F32 of any strides, and no dimension is empty.
#[derive(Clone, Copy)]
pub(crate) struct ConvolveArgs<'a> {
    pub convolution: &'a Convolution,
    /// `[batch, in, ..]`.
    pub x: View<'a>,
    /// `[out, in / groups, ..]`, or `[in, out / groups, ..]` if it is transposed.
    pub filters: View<'a>,
    /// Of the result: `[batch, out, ..]`.
    pub sizes: &'a [usize],
    /// These follow in their order. The first three have a value for each channel.
    pub bias: Option<&'a [f32]>,
    pub scale: Option<&'a [f32]>,
    pub shift: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
    pub activation: Option<Activation>,
}

pub(crate) fn convolve(cpu: Cpu<'_>, args: &ConvolveArgs<'_>, out: &mut [f32]) -> Result<()> {
    if non_finite::is_needed(args) {
        non_finite::convolve(cpu, args, out);
        return Ok(());
    }
    with_simd!(cpu.isa, |simd| forward::convolve(simd, cpu, args, out))
}

/// The gradient of filters of `sizes`, from the input `x` of a convolution that is not transposed,
/// and the gradient `g` of its result.
pub(crate) fn filter_gradient(
    cpu: Cpu<'_>,
    convolution: &Convolution,
    [x, g]: [View<'_>; 2],
    sizes: &[usize],
    out: &mut [f32],
) -> Result<()> {
    with_simd!(cpu.isa, |simd| filter_gradient::sum(simd, cpu, convolution, [x, g], sizes, out))
}

fn threads_for(cpu: Cpu<'_>, results: usize, depth: usize) -> usize {
    if results.saturating_mul(depth) < SMALL_JOB { 1 } else { cpu.workers.threads() }
}
