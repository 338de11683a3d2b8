//! Tensors made from a few numbers: ranges, random values and attention masks.

use bytemuck::cast_slice_mut;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use super::runs::GRAIN;
use super::{Cpu, View};
use crate::DType;

/// `start + i * step`. For F32 the two numbers are the bits of f64 values.
pub(crate) fn arange(dtype: DType, [start, step]: [i64; 2], out: &mut [u8]) {
    if dtype == DType::F32 {
        let [start, step] = [start, step].map(|bits| f64::from_bits(bits as u64));
        let values = cast_slice_mut::<_, f32>(out).iter_mut().enumerate();
        values.for_each(|(i, out)| *out = (start + i as f64 * step) as f32);
    } else {
        let values = cast_slice_mut::<_, i64>(out).iter_mut().zip(0i64..);
        values.for_each(|(out, i)| *out = start.wrapping_add(i.wrapping_mul(step)));
    }
}

/// Standard normal values, or uniform ones in `[0, 1)`. They do not depend on the thread count.
pub(crate) fn random(cpu: Cpu<'_>, seed: u64, normal: bool, out: &mut [f32]) {
    cpu.workers.for_each_chunk(out, GRAIN, |start, out| {
        let mut generator = Pcg64Mcg::seed_from_u64(seed.wrapping_add(start as u64));
        out.fill_with(
            || if normal { generator.sample(StandardNormal) } else { generator.random() },
        );
    });
}

/// An additive mask with a row for each pair of the I32 `bounds`: 0 inside it, and -inf outside.
///
/// `dtype` is F16 or F32.
pub(crate) fn bounds_mask(bounds: View<'_>, keys: usize, dtype: DType, out: &mut [u8]) {
    fn fill<T: Copy + Default>(bounds: View<'_>, keys: usize, hidden: T, out: &mut [T]) {
        let bound = |i: usize| {
            (bounds.elements::<i32>()[bounds.layout.locate(i)].max(0) as usize).min(keys)
        };
        for (query, row) in out.chunks_mut(keys).enumerate() {
            let (start, end) = (bound(2 * query), bound(2 * query + 1));
            row.fill(hidden);
            row[start.min(end)..end].fill(T::default());
        }
    }
    match dtype {
        DType::F16 => fill(bounds, keys, half::f16::NEG_INFINITY, cast_slice_mut(out)),
        _ => fill(bounds, keys, f32::NEG_INFINITY, cast_slice_mut(out)),
    }
}

/// `[batch, queries, keys]`: how far each key is from each query, the first of which is at its origin.
pub(crate) fn distances(origins: View<'_>, [queries, keys]: [usize; 2], out: &mut [f32]) {
    for (row, out) in out.chunks_exact_mut(keys).enumerate() {
        let origin: i64 = origins.elements()[origins.start(&[row / queries])];
        let position = origin + (row % queries) as i64;
        (0..).zip(out).for_each(|(key, out)| *out = (position - key).abs() as f32);
    }
}
