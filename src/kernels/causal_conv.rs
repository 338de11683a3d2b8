//! The depthwise convolution of a sequence that continues an earlier one.

use std::array::from_fn;

use super::matmul::Activation;
use super::simd::prefetch_bytes;
use super::{Cpu, Isa, View};

/// The channels that are filtered and activated together.
const CHANNELS: usize = 1024;
/// The channels between two requests for memory, and how many elements ahead those reach.
const PIECE: usize = 128;
const AHEAD: usize = 2048;

/// `x` is `[batch, tokens, channels]`, and `past` has the `kernel - 1` tokens before it. Both have
/// contiguous rows. `weight` is `[channels, kernel]`.
pub(crate) fn causal_conv(
    cpu: Cpu<'_>,
    [x, past]: [View<'_>; 2],
    weight: &[f32],
    bias: Option<&[f32]>,
    activation: Option<Activation>,
    out: &mut [f32],
) {
    let [_, tokens, channels] = [0, 1, 2].map(|dim| x.layout.sizes[dim]);
    let kernel = weight.len() / channels;
    // A task goes through memory in order.
    let each = (out.len() / (8 * cpu.workers.threads())).max(1).next_multiple_of(CHANNELS);
    cpu.workers.for_each_chunk(out, each, |mut start, mut rest| {
        while !rest.is_empty() {
            let (number, first) = (start / channels, start % channels);
            let (sequence, token) = (number / tokens, number % tokens);
            let width = CHANNELS.min(channels - first).min(rest.len());
            let out;
            ((out, rest), start) = (rest.split_at_mut(width), start + width);

            let weight = &weight[first * kernel..][..width * kernel];
            let bias = &bias.map_or(&[0.0; CHANNELS][..], |bias| &bias[first..])[..width];
            let row = |tap: usize| match (token + tap).checked_sub(kernel - 1) {
                Some(at) => x.floats_at(&[sequence, at, first], width),
                None => past.floats_at(&[sequence, token + tap, first], width),
            };
            match kernel {
                3 => filter::<3>(cpu.isa, from_fn(row), weight, bias, out),
                4 => filter::<4>(cpu.isa, from_fn(row), weight, bias, out),
                _ => {
                    out.copy_from_slice(bias);
                    for tap in 0..kernel {
                        let terms = row(tap).iter().zip(weight.chunks_exact(kernel));
                        out.iter_mut()
                            .zip(terms)
                            .for_each(|(out, (x, taps))| *out += x * taps[tap]);
                    }
                }
            }
            activation.inspect(|apply| apply(cpu.isa, out));
        }
    });
}

/// One token, for the lengths of kernel that models use. With a constant length it is vectorized.
fn filter<const TAPS: usize>(
    isa: Isa,
    rows: [&[f32]; TAPS],
    weight: &[f32],
    bias: &[f32],
    out: &mut [f32],
) {
    isa.vectorize(
        #[inline(always)]
        move || {
            for (first, out) in (0..).step_by(PIECE).zip(out.chunks_mut(PIECE)) {
                // The processor follows none of so many short runs.
                for start in [rows[TAPS - 1][first..].as_ptr(), out.as_ptr()] {
                    prefetch_bytes(start.wrapping_add(AHEAD), size_of::<[f32; PIECE]>());
                }
                let (len, mut rows) = (out.len(), rows);
                rows.iter_mut().for_each(|row| *row = &row[first..][..len]);
                let weight = &weight.as_chunks::<TAPS>().0[first..][..len];
                let bias = &bias[first..][..len];
                for at in 0..len {
                    let mut sum = bias[at];
                    for (row, tap) in rows.iter().zip(weight[at]) {
                        sum += row[at] * tap;
                    }
                    out[at] = sum;
                }
            }
        },
    );
}
