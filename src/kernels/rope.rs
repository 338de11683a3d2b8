//! Rotary position embedding.

use super::index::Integers;
use super::rows::for_each_row;
use super::{Cpu, View};

/// For each position, the cosines and then the sines of its angles, times `magnitude`.
///
/// An angle is one f32 product, as in transformers.
pub(crate) fn rope_table(
    cpu: Cpu<'_>,
    positions: View<'_>,
    frequencies: &[f32],
    magnitude: f32,
    out: &mut [f32],
) {
    const POSITIONS_PER_TASK: usize = 32;
    let width = 2 * frequencies.len();
    cpu.workers.for_each_chunk(out, POSITIONS_PER_TASK * width, |start, out| {
        for (token, out) in (start / width..).zip(out.chunks_mut(width)) {
            let position = Integers::new(positions).get(positions.layout.locate(token)) as f32;
            let (cosines, sines) = out.split_at_mut(frequencies.len());
            for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                let angle = position * frequency;
                (*cos, *sin) = (angle.cos() * magnitude, angle.sin() * magnitude);
            }
        }
    });
}

/// Turns the first `pairs` pairs of each row of `x`, which is `[batch, tokens, heads, width]`.
///
/// A pair is two neighbours, or with `halves` two elements that are `pairs` apart.
pub(crate) fn rope(
    cpu: Cpu<'_>,
    x: View<'_>,
    table: &[f32],
    pairs: usize,
    halves: bool,
    out: &mut [f32],
) {
    let heads = x.layout.sizes[2];
    for_each_row(
        cpu,
        x,
        out,
        #[inline(always)]
        |number, row, out| {
            let (cos, sin) = table[number / heads * 2 * pairs..][..2 * pairs].split_at(pairs);
            let turn =
                |a: f32, b: f32, i: usize| (a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]);
            let ((row, rest), (out, unturned)) =
                (row.split_at(2 * pairs), out.split_at_mut(2 * pairs));
            if halves {
                let ((a, b), (first, second)) = (row.split_at(pairs), out.split_at_mut(pairs));
                for i in 0..pairs {
                    (first[i], second[i]) = turn(a[i], b[i], i);
                }
            } else {
                let (row, out) =
                    (&row.as_chunks::<2>().0[..pairs], &mut out.as_chunks_mut::<2>().0[..pairs]);
                for i in 0..pairs {
                    out[i] = turn(row[i][0], row[i][1], i).into();
                }
            }
            if !rest.is_empty() {
                unturned.copy_from_slice(rest);
            }
        },
    );
}
