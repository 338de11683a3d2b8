//! Stable sorting of rows, whole or only their first few.

use std::sync::OnceLock;

use super::elementwise::maximum;
use super::reduce::fold;
use super::{Cpu, View};
use crate::{DType, Result, fallible};

/// Values that one vectorized step can rule out together.
const GROUP: usize = 64;

/// For each row of the dense F32 or I64 `x`, the indices of its first `count` values in order.
///
/// NaN is the largest value, and equal values keep their order.
pub(crate) fn argsort(
    cpu: Cpu<'_>,
    x: View<'_>,
    descending: bool,
    count: usize,
    out: &mut [i64],
) -> Result<()> {
    const ELEMENTS_PER_TASK: usize = 1 << 12;
    let width = x.layout.sizes[x.layout.rank() - 1];
    let flip = if descending { u64::MAX } else { 0 };
    let failure = OnceLock::new();
    cpu.workers.for_each_chunk(out, ELEMENTS_PER_TASK.div_ceil(width) * count, |start, out| {
        let (mut narrow, mut wide) = (Vec::new(), Vec::new());
        let room = match x.dtype {
            DType::I64 => fallible::reserve(&mut wide, room_for(count).min(width)),
            _ => fallible::reserve(&mut narrow, room_for(count).min(width)),
        };
        if let Err(error) = room {
            return drop(failure.set(error));
        }
        for (row, out) in (start / count..).zip(out.chunks_mut(count)) {
            let range = row * width..(row + 1) * width;
            if x.dtype == DType::I64 {
                let key = |(i, &x): (usize, &i64)| (x as u64 ^ 1 << 63 ^ flip, i);
                smallest(x.dense()[range].iter().enumerate().map(key), count, &mut wide);
                out.iter_mut().zip(&wide).for_each(|(out, key)| *out = key.1 as i64);
                continue;
            }
            let row = &x.dense::<f32>()[range];
            if descending && count == 1 {
                out[0] = cpu.isa.vectorize(
                    #[inline(always)]
                    || argmax(row) as i64,
                );
                continue;
            }
            // The index is in the low half, so sorting the keys is stable.
            let key = |(i, &x): (usize, &f32)| (u64::from(ordered(x)) ^ flip) << 32 | i as u64;
            if descending && width >= 4 * GROUP * count {
                // The largest values all lie in the groups with the largest maxima.
                let maxima: Vec<f32> = cpu.isa.vectorize(
                    #[inline(always)]
                    || group_maxima(row),
                );
                let mut groups = Vec::new();
                smallest(maxima.iter().enumerate().map(key), count, &mut groups);
                let starts = groups.iter().map(|key| *key as u32 as usize * GROUP);
                let candidates = starts.flat_map(|start| (start..).zip(&row[start..]).take(GROUP));
                smallest(candidates.map(key), count, &mut narrow);
            } else {
                smallest(row.iter().enumerate().map(key), count, &mut narrow);
            }
            out.iter_mut().zip(&narrow).for_each(|(out, key)| *out = i64::from(*key as u32));
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

#[inline(always)]
fn argmax(row: &[f32]) -> usize {
    let max = fold(row, f32::NEG_INFINITY, |x| x, maximum);
    let is_max = |x: &f32| (*x == max) | x.is_nan();
    let has_max = |group: &[f32]| group.iter().fold(false, |found, x| found | is_max(x));
    let start = row.chunks(GROUP).position(has_max).unwrap_or(0) * GROUP;
    start + row[start..].iter().position(is_max).unwrap_or(0)
}

#[inline(always)]
fn group_maxima(row: &[f32]) -> Vec<f32> {
    let mut maxima = vec![0.0; row.len().div_ceil(GROUP)];
    for (max, group) in maxima.iter_mut().zip(row.chunks(GROUP)) {
        *max = fold(group, f32::NEG_INFINITY, |x| x, maximum);
    }
    maxima
}

/// An integer that orders as `x` does.
fn ordered(x: f32) -> u32 {
    // Adding zero makes the two zeros one.
    let bits = (x + 0.0).to_bits();
    if x.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) }
}

/// The most keys that are kept while the `count` smallest are sought.
fn room_for(count: usize) -> usize {
    2 * count + 32
}

/// Leaves the `count` smallest keys, in order, at the start of `kept`.
fn smallest<K: Ord + Copy>(mut keys: impl Iterator<Item = K>, count: usize, kept: &mut Vec<K>) {
    let room = room_for(count);
    kept.clear();
    kept.extend(keys.by_ref().take(room));
    while kept.len() > count {
        let is_last = kept.len() < room;
        let limit = *kept.select_nth_unstable(count).1;
        kept.truncate(count);
        if !is_last {
            kept.extend(keys.by_ref().filter(|key| *key < limit).take(room - count));
        }
    }
    kept.sort_unstable();
}
