//! The depthwise convolution of a sequence that continues an earlier one.

use super::simd::{Disjoint, Scratch, try_for_each};
use super::{Cpu, View};
use crate::Result;

/// The channels and the tokens of one task.
const CHANNELS: usize = 1024;
const TOKENS: usize = 64;

/// `x` is `[batch, tokens, channels]`, and `past` has the `kernel - 1` tokens before it. Both have
/// contiguous rows. `weight` is `[channels, kernel]`.
pub(crate) fn causal_conv(
    cpu: Cpu<'_>,
    [x, past]: [View<'_>; 2],
    weight: &[f32],
    bias: Option<&[f32]>,
    out: &mut [f32],
) -> Result<()> {
    let [batch, tokens, channels] = [0, 1, 2].map(|dim| x.layout.sizes[dim]);
    let (kernel, out) = (weight.len() / channels, Disjoint::new(out));
    let (blocks, runs) = (channels.div_ceil(CHANNELS), tokens.div_ceil(TOKENS));
    try_for_each(cpu.workers, batch * runs * blocks, &|task| {
        let (sequence, start) = (task / blocks / runs, task / blocks % runs * TOKENS);
        let first = task % blocks * CHANNELS;
        let width = CHANNELS.min(channels - first);
        let mut scratch = Scratch::new(kernel * width)?;
        let taps = scratch.floats();
        cpu.isa.vectorize(
            #[inline(always)]
            || {
                by_tap(&weight[first * kernel..][..width * kernel], kernel, taps);
                for token in start..tokens.min(start + TOKENS) {
                    let at = (sequence * tokens + token) * channels + first;
                    // SAFETY: each task has tokens or channels of its own.
                    let out = unsafe { out.slice(at, width) };
                    match bias {
                        Some(bias) => out.copy_from_slice(&bias[first..][..width]),
                        None => out.fill(0.0),
                    }
                    for (at, tap) in (token..).zip(taps.chunks_exact(width)) {
                        let row = match at.checked_sub(kernel - 1) {
                            Some(at) => x.floats_at(&[sequence, at, first], width),
                            None => past.floats_at(&[sequence, at, first], width),
                        };
                        for ((out, x), tap) in out.iter_mut().zip(row).zip(tap) {
                            *out += x * tap;
                        }
                    }
                }
            },
        );
        Ok(())
    })
}

/// Transposes `[channels, kernel]`. With a constant length that is vectorized, and it is most of the
/// work for one token.
#[inline(always)]
fn by_tap(weight: &[f32], kernel: usize, taps: &mut [f32]) {
    #[inline(always)]
    fn transpose(weight: &[f32], kernel: usize, taps: &mut [f32]) {
        for (tap, row) in taps.chunks_exact_mut(weight.len() / kernel).enumerate() {
            for (to, channel) in row.iter_mut().zip(weight.chunks_exact(kernel)) {
                *to = channel[tap];
            }
        }
    }
    match kernel {
        3 => transpose(weight, 3, taps),
        4 => transpose(weight, 4, taps),
        _ => transpose(weight, kernel, taps),
    }
}
