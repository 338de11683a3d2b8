//! Resampling along one dimension: each result is a weighted sum of a few samples.

use super::runs::rows_per_task;
use super::{Cpu, View};

/// Along the middle of the F32 `x`, which is `[outer, _, inner]`. All three are contiguous.
///
/// The I64 `places` and the F32 `weights` are `[results, taps]`, and a place out of range adds
/// nothing. The `adjoint` spreads `x`, which then has the results' size, back over the samples.
pub(crate) fn resample(
    cpu: Cpu<'_>,
    [x, places, weights]: [View<'_>; 3],
    adjoint: bool,
    out: &mut [f32],
) {
    let (values, taps) = (x.dense::<f32>(), places.layout.sizes[1]);
    let [outer, len, inner] = [0, 1, 2].map(|dim| x.layout.sizes[dim]);
    let table = Table { places: places.dense(), weights: weights.dense(), taps };
    let (source, plane) =
        (|at: usize| &values[at * len * inner..][..len * inner], out.len() / outer);
    if !adjoint && inner > 1 {
        let results = plane / inner;
        return cpu.workers.for_each_chunk(
            out,
            rows_per_task(inner * taps) * inner,
            |start, out| {
                for (row, out) in (start / inner..).zip(out.chunks_mut(inner)) {
                    out.fill(0.0);
                    for (place, weight) in table.taps(row % results, len) {
                        add_scaled(cpu, out, &source(row / results)[place * inner..], weight);
                    }
                }
            },
        );
    }
    let planes = rows_per_task(table.places.len() * inner);
    cpu.workers.for_each_chunk(out, planes * plane, |start, out| {
        for (out, x) in out.chunks_mut(plane).zip((start / plane..).map(source)) {
            // A constant number of taps unrolls.
            match (adjoint, inner, taps) {
                (false, _, 2) => Table { taps: 2, ..table }.gather(x, out),
                (false, _, 4) => Table { taps: 4, ..table }.gather(x, out),
                (false, _, _) => table.gather(x, out),
                (true, 1, 2) => Table { taps: 2, ..table }.spread(x, out),
                (true, 1, _) => table.spread(x, out),
                (true, _, _) => {
                    out.fill(0.0);
                    for (result, row) in x.chunks(inner).enumerate() {
                        for (place, weight) in table.taps(result, plane / inner) {
                            add_scaled(cpu, &mut out[place * inner..], row, weight);
                        }
                    }
                }
            }
        }
    });
}

#[derive(Clone, Copy)]
struct Table<'a> {
    /// Unsigned, so that one comparison finds a negative place too.
    places: &'a [u64],
    weights: &'a [f32],
    taps: usize,
}

impl Table<'_> {
    /// The places below `len` of one result, with their weights.
    #[inline(always)]
    fn taps(self, result: usize, len: usize) -> impl Iterator<Item = (usize, f32)> {
        let own = result * self.taps..(result + 1) * self.taps;
        let taps = self.places[own.clone()].iter().zip(&self.weights[own]);
        taps.filter(move |(place, _)| **place < len as u64)
            .map(|(&place, &weight)| (place as usize, weight))
    }

    #[inline(always)]
    fn gather(self, samples: &[f32], results: &mut [f32]) {
        for (result, out) in results.iter_mut().enumerate() {
            let taps = self.taps(result, samples.len());
            *out = taps.map(|(place, weight)| samples[place] * weight).sum();
        }
    }

    #[inline(always)]
    fn spread(self, results: &[f32], samples: &mut [f32]) {
        samples.fill(0.0);
        for (result, value) in results.iter().enumerate() {
            let taps = self.taps(result, samples.len());
            taps.for_each(|(place, weight)| samples[place] += value * weight);
        }
    }
}

/// As far as the shorter of the two goes.
#[inline]
fn add_scaled(cpu: Cpu<'_>, sums: &mut [f32], terms: &[f32], weight: f32) {
    cpu.isa.vectorize(
        #[inline(always)]
        move || sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term * weight),
    );
}
